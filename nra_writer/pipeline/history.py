"""What a build takes over from the archive that it replaces, and what it says of that."""

import os
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.errors import ArchiveError, EncryptionKeyError, StorageError, TransientError
from nra_reader.files import write_whole
from nra_reader.format.crypto import Crypto, FailedCheck
from nra_reader.format.head import Head, volume_name
from nra_reader.format.keys import Key
from nra_reader.reading.opening import crypto_for, read_head
from nra_reader.reading.paged_index import PagedIndex
from nra_reader.storage import open_storage
from nra_writer.manifest import Manifest
from nra_writer.pipeline.interfaces import VolumeFile
from nra_writer.pipeline.plan import Plan, Previous
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.mirror import cache_folder
from nra_writer.pipeline.state.receipts import ShortReceipt
from nra_writer.sources.base import makes_up_keys


class _Packed(Struct):
    volumes: list[ShortReceipt]


def read_previous(address: str, key: Key | None, volumes: Sequence[ShortReceipt] = ()) -> Previous:
    """Nothing, where no archive opens. One under another key is opened with that, if this machine has it."""
    try:
        with closing(open_storage(address)) as storage:
            head, _ = read_head(storage)
            if not isinstance(head, Head):
                return Previous()
            own = key if key and key.fingerprint == head.key_fingerprint else None
            index = PagedIndex(storage, head, crypto_for(head, own, address))
            names = index.features.get(index.label_field or "", {}).get("names", ())
            previous = Previous(address, list(map(str, names)), list(volumes), "one volume")
            if not head.volumes:
                return previous
            previous = replace(previous, volume_digests=frozenset(member.volume.digest for member in index.members))
            return replace(previous, layout="cut by name" if index.members[0].number else "filled in turn")
    except TransientError:
        raise
    except (ArchiveError, StorageError, EncryptionKeyError):
        return Previous()


def of_output(output: str, key: Key | None, volumes: Collection[str]) -> Previous:
    """For `pack`, which has no catalogue. `volumes` are those that the output names now."""
    packed = receipts.load(_record_of(output), _Packed) if volumes else None
    kept = [one for one in packed.volumes if volume_name(one.digest) in volumes] if packed else []
    return read_previous(output, key, kept)


def remember(output: str, volumes: Sequence[VolumeFile]) -> None:
    # Without the record, the next `pack` only takes longer.
    with suppress(OSError):
        if kept := [volume.receipt for volume in volumes if volume.receipt]:
            receipts.save(_record_of(output), _Packed(kept))


def reading_of(output: str, manifest: Manifest, key: Key | None) -> bytes:
    """Return how `pack` has last read these paths for this output. Another key or another source has no record."""
    with suppress(OSError, FailedCheck):
        return Crypto(key).open_page(_reading_file(output).read_bytes(), _place_of(manifest))
    return b""


def remember_reading(output: str, plan: Plan) -> None:
    """The record names folders and columns, so it is sealed with the archive's key."""
    with suppress(OSError):
        file = _reading_file(output)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, plan.context.crypto().seal_page(plan.listing.reading, _place_of(plan.manifest)))


def new_labels(plan: Plan) -> dict[str, int]:
    before, names = plan.previous.label_names, plan.label_names
    if not before or names[: len(before)] != before:
        return {}
    return {name: number for number, name in enumerate(names[len(before) :], len(before))}


def warnings(plan: Plan, name: str) -> list[str]:
    """What the user must hear before this build replaces the archive of this name."""
    said = []
    if plan.reuse.resumes and plan.reuse.has_unknown_inputs:
        said.append(f"{name} resumes from a run that was stopped. If what your code reads has changed, use --force.")
    counts_rows = plan.cuts_by_name and makes_up_keys(plan.tasks[0].shard, plan.manifest.source)
    keys = (
        " The keys that are made up for its rows may change, since they now come from their files' names." * counts_rows
    )
    if keys and plan.previous.layout == "one volume":
        said.append(f"{name} has outgrown one volume.{keys}")
    if plan.previous.layout == "unreadable" and plan.label_names and not plan.previous.label_names:
        said.append(f"{name} does not open here, so its labels are numbered afresh. source.label_names can state them.")
    if plan.cuts_by_name and plan.previous.layout == "filled in turn":
        said.append(
            f"Every volume of {name} is written again, this once: they were filled in turn, and are now cut by "
            f"names, so that a later change rewrites only its own.{keys}"
        )
    numbers = {label: number for number, label in enumerate(plan.label_names)}
    for old, label in enumerate(plan.previous.label_names):
        if numbers.get(label, old) != old:
            said.append(
                f"The labels of {name} get other numbers, as the source or source.label_names states them: "
                f"{label} was {old} and is {numbers[label]}. A model trained on the old numbers will be wrong."
            )
            break
    return said


def _record_of(output: str) -> Path:
    return cache_folder() / "packed" / signature_of(output)


def _reading_file(output: str) -> Path:
    return _record_of(output).with_suffix(".reading")


def _place_of(manifest: Manifest) -> bytes:
    paths = [path if "://" in path else os.path.abspath(path) for path in manifest.source.paths]
    return signature_of("reading", paths).encode()
