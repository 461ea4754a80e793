"""Measuring the read speeds that a release states. The card describes the method."""

import os
import platform
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Literal

import nra_reader
from nra_reader.limits import MiB
from nra_reader.reading.archive import Archive
from nra_reader.storage import volume_folder
from nra_reader.storage.addresses import is_remote
from nra_writer.publish.catalogue.schema import ReadSpeed
from nra_writer.publish.commit import PendingArchive
from nra_writer.publish.targets.base import Snapshot

_BATCH_SIZE = 32
_SECONDS = 2.0
_MOST_READ = 4096
# A batch of larger samples would not fit in a modest machine's memory.
_MOST_BATCH_BYTES = 256 * MiB


def measure(pending: PendingArchive, snapshot: Snapshot) -> ReadSpeed | None:
    """Measure how fast an archive of a release reads, or return None if it cannot be measured.

    The release's commit has to hold the figures, so this runs before that commit, when the root file may still be local
    while the volumes are at the target.
    """
    remote = is_remote(snapshot.address(pending.file))
    if pending.root is None:
        place: Literal["disk", "hub"] = "hub" if remote else "disk"
        return _measure(snapshot.address(pending.file), pending, place)
    if not pending.entry.volumes:
        return _measure(str(pending.root), pending, "disk")
    if remote:
        # The volumes are only at the remote target, where no root file leads to them yet.
        return None
    with TemporaryDirectory() as folder:
        # A reader looks for the volumes beside the root file, so a copy of the root gets a symlink to them.
        root = Path(folder, pending.file)
        volumes = volume_folder(pending.file)
        root.write_bytes(pending.root.read_bytes())
        root.with_name(volumes).symlink_to(snapshot.address(volumes))
        return _measure(str(root), pending, "disk")


def _measure(address: str, pending: PendingArchive, place: Literal["disk", "hub"]) -> ReadSpeed | None:
    """Time the first shuffled batch from `address`, and then the read rate over later batches for `_SECONDS`.

    Return None if the archive is empty, or if one sample is too large for a batch. `place` only labels the result.
    """
    counts = pending.entry.counts
    sample_bytes = counts.file_bytes / max(1, counts.samples)
    # Opening the archive once here also does the imports, which the timing must leave out.
    with nra_reader.open(address, key=pending.key) as archive:
        tensor_names = list(archive.tensors)

    def read_tensors(archive: Archive, batch: Sequence[int]) -> float:
        """Read the tensors at these positions, and return their size in bytes."""
        return sum(archive.tensors[tensor_names[number]].nbytes for number in batch)

    def read_samples(archive: Archive, batch: Sequence[int]) -> float:
        """Read the samples at these positions, and return an estimate of their size in bytes."""
        return len(archive.get_batch(list(batch))) * sample_bytes

    # A model's samples are its few files, and what people read of it is tensors.
    unit: Literal["samples", "tensors"] = "tensors" if tensor_names else "samples"
    read: Callable[[Archive, Sequence[int]], float] = read_tensors if tensor_names else read_samples
    count = len(tensor_names) or counts.samples
    batch_size = 1 if tensor_names else min(_BATCH_SIZE, count, int(_MOST_BATCH_BYTES / max(1, sample_bytes)))
    if batch_size == 0:
        return None
    order = random.Random(0).sample(range(count), min(count, _MOST_READ))
    first_batch, *later_batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]

    start_time = perf_counter()
    with nra_reader.open(address, key=pending.key) as archive:
        read(archive, first_batch)
        first_batch_end = perf_counter()
        measured = 0
        bytes_read = 0.0
        seconds = 0.0
        # An archive with a single batch has that batch read again.
        for batch in later_batches or [first_batch]:
            bytes_read += read(archive, batch)
            measured += len(batch)
            seconds = perf_counter() - first_batch_end
            if seconds > _SECONDS:
                break
    return ReadSpeed(
        place=place,
        unit=unit,
        batch_size=batch_size,
        first_batch_seconds=round(first_batch_end - start_time, 5),
        measured=measured,
        per_second=round(measured / seconds, 1),
        bytes_per_second=round(bytes_read / seconds),
        machine=f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}",
    )
