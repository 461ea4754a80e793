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
from nra_reader.reading.opening import crypto_for, is_encrypted, open_stock, our_index, read_head, unlock_stock
from nra_reader.reading.paged_index import PagedIndex
from nra_reader.storage import ROOT, Storage, open_storage
from nra_reader.threads import usable_threads
from nra_reader.verification import group_checks, index_checks
from nra_reader.verification.block_checks import Blocks, Checker

Level = Literal["structure", "sample", "full"]
_BLOCKS_SAMPLED, _BLOCKS_SAMPLED_A_VOLUME = 128, 4
_BYTES_SAMPLED_A_VOLUME = 16_000_000
_PROBLEMS_LISTED = 100


class Verification(Struct):
    address: str
    level: str
    ok: bool = True
    problems: list[str] = field(default_factory=list)
    # Their keys. Where the index cannot be read, these are ids from the stock manifest, as they are
    # for groups of rows.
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
    """`structure` reads the headers, index and manifest; `sample` some blocks too; `full` every byte."""
    if level not in ("structure", "sample", "full"):
        raise UsageError(f"{level!r} is no level of verification. Choose structure, sample or full.")
    with closing(open_storage(address, token=token)) as storage:
        return _Verifier(storage, level, key, usable_threads(), on_progress).run(allow_unauthenticated)


def verify_one_file(path: Path, key: KeyLike | None, threads: int) -> Verification:
    """A volume without the volumes before it, or a root without its volumes, as a build has them."""
    with closing(open_storage(path)) as storage:
        return _Verifier(storage, "full", key, threads, ignore_progress).run(False, follow_volumes=False)


class _Verifier:
    def __init__(
        self, storage: Storage, level: Level, key: KeyLike | None, threads: int, on_progress: OnProgress
    ) -> None:
        self._storage, self._level, self._key, self._on_progress = storage, level, key, on_progress
        self._threads = max(threads, 4) if storage.remote else threads
        self._result = Verification(storage.address, level)
        self._crypto: Crypto | None = None
        self._root: PagedIndex | None = None
        self._touched: dict[str, None] = {}
        self._volumes = self._total_bytes = 0
        self._started = time.monotonic()

    def run(self, allow_unauthenticated: bool, follow_volumes: bool = True) -> Verification:
        with self._noting(ROOT):
            head, self._total_bytes = read_head(self._storage)
            if isinstance(head, StockHead):
                self._check_stock(head, allow_unauthenticated)
            else:
                self._check_ours(head, follow_volumes)
        result = self._result
        if self._level != "full":
            rest = "most blocks" if self._level == "sample" else "the blocks"
            result.unchecked.append(f"At the level `{self._level}`, {rest} and the digest are not checked.")
        if (more := len(result.problems) - _PROBLEMS_LISTED) > 0:
            result.problems[_PROBLEMS_LISTED:] = [f"and {more:,} more"]
        result.ok, result.damaged_samples = not result.problems, list(self._touched)
        return result

    def _check_ours(self, head: Head, follow_volumes: bool) -> None:
        with self._unless_the_key_is_missing():
            self._crypto = crypto_for(head, self._key, self._storage.address)
        links = []
        if head.volumes and follow_volumes:
            (listing,) = self._storage.read([(ROOT, HEAD_BYTES, head.volumes * VOLUME_LINK.size)])
            links = list(VOLUME_LINK.iter_unpack(listing))
            self._volumes, self._total_bytes = len(links), head.size + sum(size for _, size in links)
        root = self._check_file(ROOT, head)
        volumes: list[Volume] = []
        if root and head.volumes:
            with self._noting(ROOT):
                volumes = [member.volume for member in root.members]
                self._root = root
                named = sum(len(positions) for _, positions in root.buckets())
                computes_keys = head.grouped and not any(
                    volume.tables.get("names", Table()).pages for volume in volumes
                )
                if named < root.contents.totals.samples and not computes_keys:
                    raise FailedCheck("its table of keys lacks samples")
                if links and [(volume.digest, volume.size) for volume in volumes] != links:
                    links = [(volume.digest, volume.size) for volume in volumes]
                    raise FailedCheck("its two lists of volumes differ")
        for number, (digest, size) in enumerate(links):
            name = volume_name(digest)
            with self._noting(name):
                start = bytes(self._storage.read([(name, 0, HEAD_BYTES)])[0])
                own = parse_head(start, self._storage.size(name), self._storage.address)
                if not isinstance(own, Head) or (own.digest, own.size) != (digest, size):
                    raise FailedCheck("it is not the file that the root names")
                index = self._check_file(name, own)
                if index and volumes and index.itself.volume != volumes[number]:
                    raise FailedCheck("its index is not what the root says")
        if head.grouped and self._touched:
            self._result.warnings.append("Each damaged sample named here is a group, and all of its rows are lost.")

    def _check_file(self, file: str, head: Head) -> PagedIndex | None:
        index = manifest = None
        blocks, borrowed, is_indexed = Blocks(), [], False
        if self._crypto:
            with self._noting(file):
                index = our_index(self._storage, head, self._crypto, file)
                manifest = index.manifest(index.itself)
                deque(index.own_rejects(), maxlen=0)
                borrowed, is_indexed = index_checks.compare(index, manifest, blocks), True
        if manifest is None:
            with self._noting(file):
                listed = read_manifest(self._storage, file, head.manifest_offset, head.size - head.manifest_offset)
                if not isinstance(listed, Chunked):
                    raise FailedCheck("its stock manifest has the wrong layout")
                manifest = listed
        if manifest and not is_indexed:
            blocks = Blocks()
            with self._noting(file):
                index_checks.expect_listed_chunks(manifest, blocks)
        content = Content(self._storage, self._crypto, {}) if self._crypto else None
        failures = self._check_blocks(file, head, blocks, content)
        if index and is_indexed:
            for entry in index_checks.entries_of(index) if failures else ():
                extents = (extent for one in entry.files for extent in one.extents)
                if any(extent.offset in failures and extent.volume == index.descriptor.number for extent in extents):
                    self._touched[entry.files[0].id(entry.key) if head.grouped else entry.key] = None
            self._check_borrowed(borrowed)
            if isinstance(index, GroupedIndex) and self._level == "full" and not (failures or head.volumes):
                with self._noting(file):
                    group_checks.check_rows(index)
        elif manifest:
            bad = {chunk.hash for chunk in manifest.chunk_table if chunk.offset in failures}
            self._touched.update((one.id, None) for one in manifest.files if not bad.isdisjoint(one.chunks))
        return index

    def _check_blocks(self, file: str, head: Head | None, blocks: Blocks, content: Content | None) -> dict[int, str]:
        checker = Checker(self._storage, file, content, self._threads, self._advance)
        end = head.index_offset if head else self._total_bytes
        chosen = [block for _, block in sorted(blocks.items()) if block.extent.offset + block.extent.stored_size <= end]
        digest_holds = True
        if self._level == "structure":
            chosen = []
        elif self._level == "sample":
            # Drawn anew each time, so that repeated audits cover more and more.
            count = max(_BLOCKS_SAMPLED // max(self._volumes, 1), _BLOCKS_SAMPLED_A_VOLUME)
            chosen = random.sample(chosen, min(count, len(chosen)))
            while len(chosen) > 4 and sum(block.extent.stored_size for block in chosen) > _BYTES_SAMPLED_A_VOLUME:
                chosen.pop()
        if head and self._level == "full":
            digest_holds = checker.check_all(head, blocks)
        else:
            checker.check_some(chosen)
        self._result.blocks_checked += len(chosen)
        for offset, cause in sorted(checker.failures.items()):
            self._note(file, f"the block at byte {offset:,} {cause}")
        if not digest_holds:
            self._note(file, "its bytes do not match its digest")
        return checker.failures

    def _check_borrowed(self, borrowed: list[index_checks.Borrowed]) -> None:
        if borrowed and not self._root:
            self._result.unchecked.append("Files that earlier volumes hold are checked only from the root file.")
        if not self._root or self._level != "full":
            return
        content, sound = self._root.content, set()
        for key, extents, digest in borrowed:
            try:
                if (digest, *extents) not in sound:
                    chunks = content.read(extents) if len(extents) == 1 else content.stream(extents)
                    if content.crypto.file_digest(list(map(content.crypto.chunk_hash, chunks))) != digest:
                        raise FailedCheck
                    sound.add((digest, *extents))
            except TransientError:
                raise
            except (FailedCheck, DamagedArchiveError, StorageError):
                self._touched[key] = None
                self._note(ROOT, f"sample {key!r} shares a file that its volume does not hold whole")

    def _check_stock(self, head: StockHead, allow_unauthenticated: bool) -> None:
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
        failures = self._check_blocks(ROOT, None, blocks, None if self._result.key_missing else index.content)
        for entry in index.scan(0, index.contents.totals.samples) if failures else ():
            if any(extent.offset in failures for extent in entry.files[0].extents):
                self._touched[entry.key] = None

    @contextmanager
    def _unless_the_key_is_missing(self) -> Iterator[None]:
        try:
            yield
        except MissingKeyError as error:
            self._result.key_missing = True
            self._result.unchecked.append(
                f"Without the key, the index, the blocks' authentication and their BLAKE3 are not checked. {error}"
            )

    @contextmanager
    def _noting(self, file: str) -> Iterator[None]:
        """Damage ends one check, and not the others. A server that cannot be reached is no damage."""
        try:
            yield
        except (FailedCheck, DamagedArchiveError, StorageError) as error:
            if isinstance(error, TransientError) or (isinstance(error, StorageError) and file == ROOT):
                raise
            self._note(file, (error.cause if isinstance(error, NraError) else str(error)).removesuffix("."))

    def _note(self, file: str, cause: str) -> None:
        self._result.problems.append(cause if file in cause else f"in volume {file}, {cause}")

    def _advance(self, size: int) -> None:
        self._result.bytes_checked += size
        done = self._result.bytes_checked
        total = self._total_bytes if self._level == "full" else 0
        self._on_progress(Progress("verifying", done, total, done / max(time.monotonic() - self._started, 1e-3)))
