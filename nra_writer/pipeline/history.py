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
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.reading.opening import crypto_for, read_head
from nra_reader.reading.paged_index import PagedIndex
from nra_reader.storage import open_storage
from nra_writer.edit_record import record_in
from nra_writer.manifest import Manifest
from nra_writer.pipeline.interfaces import VolumeFile
from nra_writer.pipeline.plan import Plan, Previous, lasting_class_names
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.mirror import cache_folder
from nra_writer.pipeline.state.receipts import ShortReceipt
from nra_writer.sources.base import makes_up_keys


class _Packed(Struct):
    """The receipts of the volumes that `pack` last wrote for one output. They are kept in the user's cache folder."""

    volumes: list[ShortReceipt]


def read_previous(address: str, key: Key | None, volumes: Sequence[ShortReceipt] = ()) -> Previous:
    """Return what a build takes over from the archive at `address`: its label names and how it was cut into volumes.

    The result is empty if no archive opens there. An archive under another key is opened with that key, if this machine
    has it. `volumes` are the receipts of its volumes, where the caller has them.
    """
    try:
        with closing(open_storage(address)) as storage:
            head, _ = read_head(storage)
            if not isinstance(head, Head):
                return Previous()
            matching_key = key if key and key.fingerprint == head.key_fingerprint else None
            index = PagedIndex(storage, head, crypto_for(head, matching_key, address))
            label_names = lasting_class_names(index.features, index.label_field)
            edits = record_in(index.features).by_hand
            previous = Previous(address, list(map(str, label_names)), list(volumes), "one volume", edits=edits)
            if head.layered:
                index = LayeredIndex(index).layers[0].index
            if not index.head.volumes:
                return previous
            previous = replace(previous, volume_digests=frozenset(member.volume.digest for member in index.members))
            # Volumes that are filled in turn are numbered from 0.
            if index.members[0].number:
                return replace(previous, layout="cut by name")
            return replace(previous, layout="filled in turn")
    except TransientError:
        raise
    except (ArchiveError, StorageError, EncryptionKeyError):
        return Previous()


def of_output(output: str, key: Key | None, volumes: Collection[str]) -> Previous:
    """Return what `pack` takes over from the archive at `output`. With no catalogue, its receipts come from the cache.

    `volumes` are the names of the volumes that the output has now. Receipts of any others are ignored.
    """
    packed = receipts.load(_packed_file(output), _Packed) if volumes else None
    current_receipts = (
        [receipt for receipt in packed.volumes if volume_name(receipt.digest) in volumes] if packed else []
    )
    return read_previous(output, key, current_receipts)


def remember(output: str, volumes: Sequence[VolumeFile]) -> None:
    """Save the volumes' receipts in the cache, so that the next `pack` to this output can keep those volumes."""
    # Without the record, the next `pack` only takes longer.
    with suppress(OSError):
        volume_receipts = [volume.receipt for volume in volumes if volume.receipt]
        if volume_receipts:
            receipts.save(_packed_file(output), _Packed(volume_receipts))


def reading_of(output: str, manifest: Manifest, key: Key | None) -> bytes:
    """Return the encoded reading that `pack` last used for this output. It is empty for another key or source."""
    with suppress(OSError, FailedCheck):
        return Crypto(key).open_page(_reading_file(output).read_bytes(), _source_id(manifest))
    return b""


def remember_reading(output: str, plan: Plan) -> None:
    """Save how the source was read, so that the next `pack` to this output notices if it would read it otherwise.

    The record names folders and columns, so it is sealed with the archive's key.
    """
    with suppress(OSError):
        file = _reading_file(output)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, plan.context.crypto().seal_page(plan.listing.reading, _source_id(plan.manifest)))


def new_labels(plan: Plan) -> dict[str, int]:
    """Return the labels that this build adds after those of the archive that it replaces, with their numbers.

    The result is empty if that archive had no labels, or if its labels do not keep their numbers.
    """
    before = plan.previous.label_names
    names = plan.label_names
    if not before or names[: len(before)] != before:
        return {}
    return {name: number for number, name in enumerate(names[len(before) :], len(before))}


def warnings(plan: Plan, name: str) -> list[str]:
    """Return the warnings that the user must see before this build replaces the archive `name`."""
    messages = []
    if plan.reuse.resumes and plan.reuse.has_unknown_inputs:
        messages.append(
            f"{name} resumes from a run that was stopped. If what your code reads has changed, use --force."
        )
    if plan.discards_edits:
        messages.append(f"{name} was edited by hand, and this build discards those edits.")
    keys_may_change = plan.cuts_by_name and makes_up_keys(plan.tasks[0].shard, plan.manifest.source)
    about_keys = ""
    if keys_may_change:
        about_keys = " The keys that are made up for its rows may change, since they now come from their files' names."
    if keys_may_change and plan.previous.layout == "one volume":
        messages.append(f"{name} has outgrown one volume.{about_keys}")
    if plan.previous.layout == "unreadable" and plan.label_names and not plan.previous.label_names:
        messages.append(
            f"{name} does not open here, so its labels are numbered afresh. source.label_names can state them."
        )
    is_compacted = plan.changes and not plan.key_fingerprint
    if plan.cuts_by_name and plan.previous.layout == "filled in turn" and not is_compacted:
        messages.append(
            f"Every volume of {name} is written again, this once: they were filled in turn, and are now cut by "
            f"names, so that a later change rewrites only its own.{about_keys}"
        )
    numbers = {label: number for number, label in enumerate(plan.label_names)}
    for old_number, label in enumerate(plan.previous.label_names):
        if numbers.get(label, old_number) != old_number:
            messages.append(
                f"The labels of {name} get other numbers, as the source or source.label_names states them: "
                f"{label} was {old_number} and is {numbers[label]}. A model trained on the old numbers will be wrong."
            )
            break
    return messages


def _packed_file(output: str) -> Path:
    """Return the cache file that holds the volume receipts of this output."""
    return cache_folder() / "packed" / signature_of(output)


def _reading_file(output: str) -> Path:
    """Return the cache file that holds how this output's source was read."""
    return _packed_file(output).with_suffix(".reading")


def _source_id(manifest: Manifest) -> bytes:
    """Return a hash of the source's paths. A reading is sealed under it, so that it opens for that source alone."""
    paths = [path if "://" in path else os.path.abspath(path) for path in manifest.source.paths]
    return signature_of("reading", paths).encode()
