"""Writes an archive's samples as WebDataset shards."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nra_reader.errors import UsageError
from nra_reader.files import write_whole, written_aside
from nra_reader.format.records import VALUES
from nra_reader.progress import OnProgress, Progress, ignore_progress
from nra_reader.reading.archive import Archive, Fetched, in_batches

SHARD_BYTES = 1_000_000_000
SHARD_SAMPLES = 100_000
# The shards of samples that have no split are called so.
NO_SPLIT = "data"
# WebDataset ends a key at the first dot of its last part, and passes over names that start with two underscores.
# The rest would let `tar x` write outside its folder, or cannot be in a name.
_UNSAFE = re.compile(r"[%\\\x00-\x1f]|\.(?=[^/]*\Z)|(?<![^/])\.(?=\.?/)|(?<![^/])/|/\Z|\A_(?=_)")


def extract_webdataset(archive: Archive, folder: Path, on_progress: OnProgress = ignore_progress) -> int:
    """Shards are named `<split>-000000.tar`. Returns the number of samples written."""
    from webdataset import TarWriter

    if earlier := sorted(folder.glob("*-[0-9][0-9][0-9][0-9][0-9][0-9].tar")):
        raise UsageError(f"{earlier[0]} is there already, and would mix with the new shards. Name an empty folder.")
    total = archive.info.file_bytes
    started, written, done_bytes = time.monotonic(), 0, 0
    numbers: dict[str, int] = {}
    with ExitStack() as shard:
        writer, current, size, count = None, "", 0, 0
        for split, fetched in _samples(archive):
            if writer is None or split != current or size >= SHARD_BYTES or count >= SHARD_SAMPLES:
                shard.close()
                number = numbers[split] = numbers.get(split, -1) + 1
                file = shard.enter_context(written_aside(folder / f"{split}-{number:06d}.tar"))
                # PAX holds names of any length, and a fixed time makes the shards the same on every run.
                writer = shard.enter_context(TarWriter(file, encoder=False, format="PAX_FORMAT", mtime=0))
                current, size, count = split, 0, 0
            added = writer.write(_members(fetched, archive.index.label_field))
            size, count, written, done_bytes = size + added, count + 1, written + 1, done_bytes + added
            if written % 256 == 0 or added > 1_000_000:
                rate = done_bytes / (time.monotonic() - started)
                on_progress(Progress("extracting", done_bytes, total, rate, f"{written:,} samples"))
    if renamed := {name: split for split, name in _shard_names(archive).items() if name != (split or NO_SPLIT)}:
        write_whole(folder / "splits.json", json.dumps(renamed, indent=1).encode())
    write_whole(folder / "features.json", json.dumps(archive.features, indent=1).encode())
    return written


def _shard_names(archive: Archive) -> dict[str | None, str]:
    """Return how each split's shards are called. No two splits share a name, and none takes that of no split."""
    names: dict[str | None, str] = {None: NO_SPLIT}
    for split in filter(None, dict.fromkeys(split for split, _ in archive.index.contents.runs)):
        name = re.sub(r"[^\w-]", "_", split)
        while name in names.values():
            name += "_"
        names[split] = name
    return names


def _samples(archive: Archive) -> Iterator[tuple[str, Fetched]]:
    runs = [(split, length) for split, length in archive.index.contents.runs if archive.split in (None, split)]
    shard_names = _shard_names(archive)
    names = (shard_names[split] for split, length in runs for _ in range(length))
    samples = (fetched for batch in in_batches(archive.entries()) for fetched in archive.fetch_entries(batch))
    return zip(names, samples, strict=True)


def _members(fetched: Fetched, label_field: str | None) -> dict[str, Any]:
    """WebDataset decodes a member by how its name ends, so each keeps its file's extension."""
    entry, contents = fetched
    members: dict[str, Any] = {"__key__": _escaped(entry.key)}
    for file, content in zip(entry.files, contents, strict=True):
        base = file.id(entry.key).rpartition("/")[2]
        # A sample that came from a tar gets its own member names back.
        if file.field != VALUES and base.lower().endswith(f".{file.field.lower()}"):
            extension = file.field
        else:
            extension = base.rpartition(".")[2] if "." in base else "bin"
            alike = sum(other.id(entry.key).lower().endswith(f".{extension.lower()}") for other in entry.files)
            if alike > 1 or extension == "npy":
                extension = f"{file.field or 'fields'}.{extension}"
        members[_free(extension, members)] = content
    if type(entry.label) is int:
        if members.get("cls", b"").strip() != str(entry.label).encode():
            members[_free("cls", members)] = str(entry.label).encode()
    elif entry.label is not None:
        members[_free(f"{label_field}.txt", members)] = str(entry.label).encode()
    return members


def _free(extension: str, members: dict[str, Any]) -> str:
    """Readers fold these to lower case, and the writer leaves out any that starts with an underscore."""
    name = re.sub(r"[/\\\x00-\x1f]", "-", extension.lower()) or "bin"
    while name in members or name[0] == "_":
        name = f"x.{name}"
    return name


def _escaped(key: str) -> str:
    return _UNSAFE.sub(lambda mark: f"%{ord(mark[0]):02X}", key)
