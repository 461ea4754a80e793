"""Verifying an archive, and saying what is damaged and what could not be checked."""

import os
import random
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from nra_reader.errors import (
    DamagedArchiveError,
    EncryptionKeyError,
    NraError,
    StorageError,
    TransientError,
    UsageError,
)
from nra_reader.format.crypto import Crypto, FailedCheck
from nra_reader.format.head import HEAD_BYTES, RECOVERY, VOLUME_LINK, Head, StockHead, parse_head, volume_name
from nra_reader.format.keys import KeyLike, MissingKeyError
from nra_reader.format.records import Table, Volume
from nra_reader.format.stock_manifest import Chunked, read_manifest
from nra_reader.progress import OnProgress, Progress, ignore_progress
from nra_reader.reading.content import Content
from nra_reader.reading.grouped_index import GroupedIndex
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.reading.opening import crypto_for, is_encrypted, open_stock, our_index, read_head, unlock_stock
from nra_reader.reading.paged_index import PagedIndex
from nra_reader.storage import ROOT, Storage, open_storage
from nra_reader.threads import usable_threads
from nra_reader.verification import group_checks, index_checks
from nra_reader.verification.block_checks import Block, Blocks, Checker

Level = Literal["structure", "sample", "full"]
# The level `sample` shares this many blocks among the volumes, but takes a few from each, up to a size.
_BLOCKS_SAMPLED = 128
_BLOCKS_SAMPLED_A_VOLUME = 4
_BYTES_SAMPLED_A_VOLUME = 16_000_000
_PROBLEMS_LISTED = 100


class Verification(Struct):
    """What `verify` found: the problems, the samples that they affect, and what could not be checked."""

    address: str
    level: str
    ok: bool = True
    problems: list[str] = field(default_factory=list)
    # The keys of the damaged samples. For groups of rows, and where the index cannot be read, these are file ids from
    # the stock manifest.
    damaged_samples: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    key_missing: bool = False
    blocks_checked: int = 0
    bytes_checked: int = 0

    def require(self) -> None:
        """Raise unless every check of this level was made, and passed."""
        if self.problems:
            keys = self.damaged_samples
            touched = f" It touches {len(keys):,} samples: {', '.join(keys[:5])}." if keys else ""
            raise DamagedArchiveError(f"{self.address} is damaged: {'; '.join(self.problems[:3])}.{touched} {RECOVERY}")
        if self.key_missing:
            raise EncryptionKeyError(self.unchecked[0])


def verify(
    address: str | os.PathLike[str],
    level: Level = "full",
    *,
    key: KeyLike | None = None,
    token: str | None = None,
    allow_unauthenticated: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> Verification:
    """Check an archive, and return what was found. Damage is reported in the result, and not raised.

    The level `structure` reads the headers, index and manifest; `sample` some blocks too; `full` every byte.
    """
    if level not in ("structure", "sample", "full"):
        raise UsageError(f"{level!r} is no level of verification. Choose structure, sample or full.")
    with closing(open_storage(address, token=token)) as storage:
        return _Verifier(storage, level, key, usable_threads(), on_progress).run(allow_unauthenticated)


def verify_one_file(path: Path, key: KeyLike | None, threads: int) -> Verification:
    """Verify one file in full, as a build has it: a volume without those before it, or a root without its volumes."""
    with closing(open_storage(path)) as storage:
        return _Verifier(storage, "full", key, threads, ignore_progress).run(
            allow_unauthenticated=False, follow_volumes=False
        )


class _Verifier:
    """The state of one verification. It records each problem and goes on, so that all damage is reported."""

    def __init__(
        self, storage: Storage, level: Level, key: KeyLike | None, threads: int, on_progress: OnProgress
    ) -> None:
        self._storage = storage
        self._level = level
        self._key = key
        self._on_progress = on_progress
        self._threads = max(threads, 4) if storage.remote else threads
        self._result = Verification(storage.address, level)
        self._crypto: Crypto | None = None
        self._root: PagedIndex | None = None
        # This dict is an ordered set.
        self._damaged_samples: dict[str, None] = {}
        self._volume_count = self._total_bytes = 0
        self._started = time.monotonic()

    def run(self, allow_unauthenticated: bool, follow_volumes: bool = True) -> Verification:
        """Make every check of the level, and return the result. `follow_volumes` checks a root's volumes too."""
        with self._recording_damage(ROOT):
            head, self._total_bytes = read_head(self._storage)
            if isinstance(head, StockHead):
                self._check_stock(head, allow_unauthenticated)
            else:
                self._check_ours(head, follow_volumes)
        result = self._result
        if self._level != "full":
            rest = "most blocks" if self._level == "sample" else "the blocks"
            result.unchecked.append(f"At the level `{self._level}`, {rest} and the digest are not checked.")
        unlisted = len(result.problems) - _PROBLEMS_LISTED
        if unlisted > 0:
            result.problems[_PROBLEMS_LISTED:] = [f"and {unlisted:,} more"]
        result.ok = not result.problems
        result.damaged_samples = list(self._damaged_samples)
        return result

    def _check_ours(self, head: Head, follow_volumes: bool) -> None:
        """Check an archive that we wrote: its root file, and with `follow_volumes` each volume that the root lists."""
        with self._unless_the_key_is_missing():
            self._crypto = crypto_for(head, self._key, self._storage.address)
        # A root lists its volumes twice: in clear, as a digest and a size each, and in its index.
        links = []
        if head.volumes and follow_volumes:
            (listing,) = self._storage.read([(ROOT, HEAD_BYTES, head.volumes * VOLUME_LINK.size)])
            links = list(VOLUME_LINK.iter_unpack(listing))
            self._volume_count = len(links)
            self._total_bytes = head.size + sum(size for _, size in links)
        root = self._check_file(ROOT, head)
        if root and head.layered and follow_volumes:
            with self._recording_damage(ROOT):
                self._check_layers(LayeredIndex(root), links)
            return
        volumes: list[Volume] = []
        if root and head.volumes and not head.layered:
            with self._recording_damage(ROOT):
                volumes = [member.volume for member in root.members]
                self._root = root
                _require_every_sample_named(root, volumes)
                indexed_links = [(volume.digest, volume.size) for volume in volumes]
                if links and links != indexed_links:
                    # The index is sealed and the clear list is not, so the index says which volumes to check.
                    links = indexed_links
                    raise FailedCheck("its two lists of volumes differ")
        for position, (digest, size) in enumerate(links):
            record = volumes[position] if volumes else None
            self._check_volume(digest, size, record)
        if head.grouped and self._damaged_samples:
            self._result.warnings.append("Each damaged sample named here is a group, and all of its rows are lost.")

    def _check_layers(self, index: LayeredIndex, links: list[tuple[bytes, int]]) -> None:
        """Check each layer as the archive that it is, and at the level `full` that its rows meet their own samples."""
        for layer in index.layers:
            itself = layer.index.itself.volume
            stored = self._check_volume(itself.digest, itself.size, itself)
            if stored and stored.descriptor != layer.index.descriptor:
                self._record_problem(layer.name, "its index is not what the root says")
            if stored and stored.head.volumes:
                with self._recording_damage(layer.name):
                    volumes = [member.volume for member in stored.members]
                    self._root = stored
                    _require_every_sample_named(stored, volumes)
                    for volume in volumes:
                        self._check_volume(volume.digest, volume.size, volume)
        for digest, size in index.root.descriptor.earlier_roots or ():
            self._check_volume(digest, size, None)
        if self._result.problems:
            return
        if links != index.files():
            raise FailedCheck("its two lists of volumes differ")
        if self._level == "full" and index.value_layers:
            deque(index.scan(0, index.contents.totals.samples), maxlen=0)

    def _check_volume(self, digest: bytes, size: int, record: Volume | None) -> PagedIndex | None:
        """Check the volume that the root lists with this digest and size, and return its index if that opens.

        `record` is what the root's index says of the volume, or None if that index could not be read.
        """
        name = volume_name(digest)
        with self._recording_damage(name):
            start = bytes(self._storage.read([(name, 0, HEAD_BYTES)])[0])
            head = parse_head(start, self._storage.size(name), self._storage.address)
            if not isinstance(head, Head) or (head.digest, head.size) != (digest, size):
                raise FailedCheck("it is not the file that the root names")
            index = self._check_file(name, head)
            if index and record and index.itself.volume != record:
                raise FailedCheck("its index is not what the root says")
            return index
        return None

    def _check_file(self, file: str, head: Head) -> PagedIndex | None:
        """Check one volume or root: its index, its stock manifest and its blocks. Return the index if it opens.

        Without the key, or if the index is damaged, the blocks are checked against the stock manifest alone.
        """
        index = manifest = None
        blocks = Blocks()
        borrowed = []
        index_is_sound = False
        if self._crypto:
            with self._recording_damage(file):
                index = our_index(self._storage, head, self._crypto, file)
                manifest = index.manifest(index.itself)
                # Reading the rejected samples through checks their pages.
                deque(index.own_rejects(), maxlen=0)
                borrowed = index_checks.compare(index, manifest, blocks)
                index_is_sound = True
        if manifest is None:
            with self._recording_damage(file):
                parsed = read_manifest(self._storage, file, head.manifest_offset, head.size - head.manifest_offset)
                if not isinstance(parsed, Chunked):
                    raise FailedCheck("its stock manifest has the wrong layout")
                manifest = parsed
        if manifest and not index_is_sound:
            blocks = Blocks()
            with self._recording_damage(file):
                index_checks.expect_listed_chunks(manifest, blocks)
        content = Content(self._storage, self._crypto, {}) if self._crypto else None
        failures = self._check_blocks(file, head, blocks, content)
        if index and index_is_sound:
            if failures:
                self._record_damaged_entries(index, failures)
            self._check_borrowed(borrowed)
            if isinstance(index, GroupedIndex) and self._level == "full" and not failures and not head.volumes:
                with self._recording_damage(file):
                    group_checks.check_rows(index)
        elif manifest:
            self._record_damaged_stock_files(manifest, failures)
        return index

    def _record_damaged_entries(self, index: PagedIndex, failures: dict[int, str]) -> None:
        """Record each sample of a volume that has bytes in one of its failed blocks, which are given by offset.

        A group of rows is recorded by its file's id.
        """
        for entry in index_checks.entries_of(index):
            extents = (extent for file in entry.files for extent in file.extents)
            if any(extent.offset in failures and extent.volume == index.descriptor.number for extent in extents):
                name = entry.files[0].id(entry.key) if index.head.grouped else entry.key
                self._damaged_samples[name] = None

    def _record_damaged_stock_files(self, manifest: Chunked, failures: dict[int, str]) -> None:
        """Record the id of each file in a stock manifest that has a chunk in one of the failed blocks."""
        damaged_chunks = {chunk.hash for chunk in manifest.chunk_table if chunk.offset in failures}
        for file in manifest.files:
            if not damaged_chunks.isdisjoint(file.chunks):
                self._damaged_samples[file.id] = None

    def _check_blocks(self, file: str, head: Head | None, blocks: Blocks, content: Content | None) -> dict[int, str]:
        """Check as many of a file's blocks as the level asks for, and return why each bad one failed, by offset.

        At the level `full` the file's digest is checked too. A stock-written archive has no `head`, and no digest.
        """
        checker = Checker(self._storage, file, content, self._threads, self._report_progress)
        end = head.index_offset if head else self._total_bytes
        chosen = [block for _, block in sorted(blocks.items()) if block.extent.offset + block.extent.stored_size <= end]
        digest_holds = True
        if self._level == "structure":
            chosen = []
        elif self._level == "sample":
            chosen = self._draw_blocks(chosen)
        if head and self._level == "full":
            digest_holds = checker.check_all(head, blocks)
        else:
            checker.check_some(chosen)
        self._result.blocks_checked += len(chosen)
        for offset, cause in sorted(checker.failures.items()):
            self._record_problem(file, f"the block at byte {offset:,} {cause}")
        if not digest_holds:
            self._record_problem(file, "its bytes do not match its digest")
        return checker.failures

    def _draw_blocks(self, blocks: list[Block]) -> list[Block]:
        """Return a random few of one file's blocks. The draw has no seed, so that repeated audits cover more."""
        count = max(_BLOCKS_SAMPLED // max(self._volume_count, 1), _BLOCKS_SAMPLED_A_VOLUME)
        drawn = random.sample(blocks, min(count, len(blocks)))
        size = sum(block.extent.stored_size for block in drawn)
        while len(drawn) > _BLOCKS_SAMPLED_A_VOLUME and size > _BYTES_SAMPLED_A_VOLUME:
            size -= drawn.pop().extent.stored_size
        return drawn

    def _check_borrowed(self, borrowed: list[index_checks.Borrowed]) -> None:
        """Check that the files which a volume shares with earlier volumes match their digests.

        This needs the root's index to find their blocks, and is done only at the level `full`.
        """
        if borrowed and not self._root:
            self._result.unchecked.append("Files that earlier volumes hold are checked only from the root file.")
        if not self._root or self._level != "full":
            return
        content = self._root.content
        sound_files = set()
        for sample_key, extents, digest in borrowed:
            try:
                if (digest, *extents) not in sound_files:
                    chunks = content.read(extents) if len(extents) == 1 else content.stream(extents)
                    if content.crypto.file_digest(list(map(content.crypto.chunk_hash, chunks))) != digest:
                        raise FailedCheck
                    sound_files.add((digest, *extents))
            except TransientError:
                raise
            except (FailedCheck, DamagedArchiveError, StorageError):
                self._damaged_samples[sample_key] = None
                self._record_problem(ROOT, f"sample {sample_key!r} shares a file that its volume does not hold whole")

    def _check_stock(self, head: StockHead, allow_unauthenticated: bool) -> None:
        """Check a stock-written archive's blocks against its stock manifest, which is all that it records of them."""
        index = open_stock(self._storage, head, self._total_bytes)
        if is_encrypted(index):
            with self._unless_the_key_is_missing():
                unlock_stock(index, self._key, allow_unauthenticated)
        self._result.warnings += index.info().warnings
        self._result.unchecked.append(
            "A stock-written archive has no digest, so its header and names are taken on trust."
        )
        blocks = Blocks()
        if isinstance(index.manifest, Chunked):
            index_checks.expect_listed_chunks(index.manifest, blocks)
        else:
            for extent in index.blocks.values():
                blocks.expect(extent, None)
        content = None if self._result.key_missing else index.content
        failures = self._check_blocks(ROOT, None, blocks, content)
        if not failures:
            return
        for entry in index.scan(0, index.contents.totals.samples):
            if any(extent.offset in failures for extent in entry.files[0].extents):
                self._damaged_samples[entry.key] = None

    @contextmanager
    def _unless_the_key_is_missing(self) -> Iterator[None]:
        """Catch a missing key in this block, and record which checks cannot be made without it."""
        try:
            yield
        except MissingKeyError as error:
            self._result.key_missing = True
            self._result.unchecked.append(
                f"Without the key, the index, the blocks' authentication and their BLAKE3 are not checked. {error}"
            )

    @contextmanager
    def _recording_damage(self, file: str) -> Iterator[None]:
        """Catch damage in this block and record it as a problem of `file`, so that the other checks go on.

        A temporary failure, or a root file that cannot be read at all, is no damage, and is raised.
        """
        try:
            yield
        except (FailedCheck, DamagedArchiveError, StorageError) as error:
            if isinstance(error, TransientError) or (isinstance(error, StorageError) and file == ROOT):
                raise
            cause = error.cause if isinstance(error, NraError) else str(error)
            self._record_problem(file, cause.removesuffix("."))

    def _record_problem(self, file: str, cause: str) -> None:
        """Add a problem to the result, and name its volume unless it is in the root file or names the volume itself."""
        if file != ROOT and file not in cause:
            cause = f"in volume {file}, {cause}"
        self._result.problems.append(cause)

    def _report_progress(self, size: int) -> None:
        """Count `size` more bytes as checked, and report the progress. Only the level `full` knows its total."""
        self._result.bytes_checked += size
        done = self._result.bytes_checked
        total = self._total_bytes if self._level == "full" else 0
        seconds = max(time.monotonic() - self._started, 1e-3)
        self._on_progress(Progress("verifying", done, total, done / seconds))


def _require_every_sample_named(root: PagedIndex, volumes: list[Volume]) -> None:
    """Raise FailedCheck if a root's table of names has fewer entries than the archive has samples.

    Grouped rows whose keys are computed need no such table.
    """
    name_count = sum(len(positions) for _, positions in root.buckets())
    volumes_have_names = any(volume.tables.get("names", Table()).pages for volume in volumes)
    computes_keys = root.head.grouped and not volumes_have_names
    if name_count < root.contents.totals.samples and not computes_keys:
        raise FailedCheck("its table of keys lacks samples")
