"""Writes an archive's samples as WebDataset shards."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nra_reader.errors import UsageError
from nra_reader.files import write_whole, written_aside
from nra_reader.format.records import VALUES
from nra_reader.progress import OnProgress, Progress, ignore_progress
from nra_reader.reading.archive import Archive, Fetched, in_batches
from nra_reader.reading.columns import Features

SHARD_BYTES = 1_000_000_000
SHARD_SAMPLES = 100_000
# The shards of samples that have no split get this name in the place of a split's.
NO_SPLIT = "data"
# WebDataset ends a key at the first dot of its last part, and passes over names that start with two underscores.
# The pattern's other characters would let `tar x` write outside its folder, or cannot be in a name.
_UNSAFE = re.compile(r"[%\\\x00-\x1f]|\.(?=[^/]*\Z)|(?<![^/])\.(?=\.?/)|(?<![^/])/|/\Z|\A_(?=_)")


def extract_webdataset(archive: Archive, folder: Path, on_progress: OnProgress = ignore_progress) -> int:
    """Write an archive's samples to tars named `<split>-000000.tar` in `folder`, and return how many there were.

    `features.json` is written too, and so is `splits.json` if any split's shards had to take another name.
    """
    from webdataset import TarWriter

    earlier = sorted(folder.glob("*-[0-9][0-9][0-9][0-9][0-9][0-9].tar"))
    if earlier:
        raise UsageError(f"{earlier[0]} is there already, and would mix with the new shards. Name an empty folder.")
    total = archive.info.file_bytes
    started = time.monotonic()
    written = done_bytes = 0
    shard_counts: Counter[str] = Counter()
    with ExitStack() as shard:
        writer = None
        shard_split = ""
        shard_bytes = shard_samples = 0
        for split, fetched in _samples(archive):
            is_full = shard_bytes >= SHARD_BYTES or shard_samples >= SHARD_SAMPLES
            if writer is None or split != shard_split or is_full:
                shard.close()
                file = shard.enter_context(written_aside(folder / f"{split}-{shard_counts[split]:06d}.tar"))
                # PAX holds names of any length, and a fixed time makes the shards the same on every run.
                writer = shard.enter_context(TarWriter(file, encoder=False, format="PAX_FORMAT", mtime=0))
                shard_counts[split] += 1
                shard_split = split
                shard_bytes = shard_samples = 0
            sample_bytes = writer.write(_members(fetched, archive.index.label_field, archive.features))
            shard_bytes += sample_bytes
            shard_samples += 1
            done_bytes += sample_bytes
            written += 1
            if written % 256 == 0 or sample_bytes > 1_000_000:
                rate = done_bytes / (time.monotonic() - started)
                on_progress(Progress("extracting", done_bytes, total, rate, f"{written:,} samples"))
    renamed = {name: split for split, name in _shard_names(archive).items() if name != (split or NO_SPLIT)}
    if renamed:
        write_whole(folder / "splits.json", json.dumps(renamed, indent=1).encode())
    write_whole(folder / "features.json", json.dumps(archive.features, indent=1).encode())
    return written


def _shard_names(archive: Archive) -> dict[str | None, str]:
    """Return the name of each split's shards, which is safe in a file name. No two are the same, or NO_SPLIT."""
    names: dict[str | None, str] = {None: NO_SPLIT}
    for split in filter(None, dict.fromkeys(split for split, _ in archive.index.contents.runs)):
        name = re.sub(r"[^\w-]", "_", split)
        while name in names.values():
            name += "_"
        names[split] = name
    return names


def _samples(archive: Archive) -> Iterator[tuple[str, Fetched]]:
    """Return each sample in order, with its files fetched, after the name of its split's shards."""
    stretches = [(split, length) for split, length in archive.index.contents.runs if archive.split in (None, split)]
    shard_names = _shard_names(archive)
    names = (shard_names[split] for split, length in stretches for _ in range(length))
    samples = (fetched for batch in in_batches(archive.entries()) for fetched in archive.fetch_entries(batch))
    return zip(names, samples, strict=True)


def _members(fetched: Fetched, label_field: str | None, features: Features) -> dict[str, Any]:
    """Return a sample as WebDataset's writer takes it: its key, and the bytes of each file and the label by extension.

    WebDataset decodes a member by how its name ends, so each file keeps its extension. The field's name goes before an
    extension that is `npy` or that several files share, and before that of a mask whose classes have names.
    """
    entry, contents = fetched
    members: dict[str, Any] = {"__key__": _escaped(entry.key)}
    for file, content in zip(entry.files, contents, strict=True):
        base = file.id(entry.key).rpartition("/")[2]
        # A sample that came from a tar gets its own member names back.
        if file.field != VALUES and base.lower().endswith(f".{file.field.lower()}"):
            extension = file.field
        else:
            extension = base.rpartition(".")[2] if "." in base else "bin"
            files_with_extension = sum(
                other.id(entry.key).lower().endswith(f".{extension.lower()}") for other in entry.files
            )
            is_mask_of_classes = file.kind == "image" and "names" in features.get(file.field, {})
            if files_with_extension > 1 or extension == "npy" or is_mask_of_classes:
                extension = f"{file.field or 'fields'}.{extension}"
        members[_unused_extension(extension, members)] = content
    if type(entry.label) is int:
        if members.get("cls", b"").strip() != str(entry.label).encode():
            members[_unused_extension("cls", members)] = str(entry.label).encode()
    elif entry.label is not None:
        members[_unused_extension(f"{label_field}.txt", members)] = str(entry.label).encode()
    return members


def _unused_extension(extension: str, members: dict[str, Any]) -> str:
    """Return a safe form of `extension` that none of a sample's `members` has, with `x.` before it if need be.

    WebDataset's readers fold extensions to lower case, and its writer leaves out any that starts with an underscore.
    """
    name = re.sub(r"[/\\\x00-\x1f]", "-", extension.lower()) or "bin"
    while name in members or name[0] == "_":
        name = f"x.{name}"
    return name


def _escaped(key: str) -> str:
    """Return a sample's key with each character that WebDataset or `tar x` would misread escaped as `%XX`."""
    return _UNSAFE.sub(lambda mark: f"%{ord(mark[0]):02X}", key)
