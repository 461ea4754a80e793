"""What a build would take, worked out from its listing and one shard."""

import math
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.errors import explain_os_error
from nra_reader.files import make_private_folder
from nra_reader.limits import MAX_VOLUMES
from nra_reader.threads import usable_cores
from nra_reader.units import counted, format_duration, format_size
from nra_writer.pipeline.coordinator.assign import Assigner
from nra_writer.pipeline.coordinator.cuts import FilledInTurn
from nra_writer.pipeline.coordinator.disk import COPIES
from nra_writer.pipeline.coordinator.shard_queue import SHARDS_AHEAD
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.dedup_index import ROW_BYTES
from nra_writer.pipeline.state.receipts import RecordCounts
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.pipeline.tasks.assemble import assemble
from nra_writer.pipeline.tasks.convert import convert
from nra_writer.pipeline.tasks.shard_jobs import fetch_files
from nra_writer.pipeline.tasks.volume_steps import verify_volume
from nra_writer.sources.base import Shard
from nra_writer.sources.cuts import FILES_A_VOLUME, GROUPED_ROWS_A_FILE

_HUB_FREE_PRIVATE_BYTES = 100_000_000_000
_HUB_LARGEST_FILE_BYTES = 200_000_000_000


class Estimate(Struct):
    """What a build is expected to make, and the disk and the time that it needs."""

    shards: int
    # The name of the shard that was built as a trial.
    measured_shard: str
    samples: int
    rejected: int
    source_bytes: int
    # This size still includes the duplicates between shards, which one shard cannot show.
    archive_bytes: int
    volumes: int
    working_disk_bytes: int
    workers: int
    # Fetching and computing overlap, so the longer of the two sets the time. Uploading is not measured.
    fetch_seconds: float
    compute_seconds: float
    seconds: float
    warnings: list[str]

    def __str__(self) -> str:
        rejected = f", with about {self.rejected:,} rejected" if self.rejected else ""
        share = self.archive_bytes / _HUB_FREE_PRIVATE_BYTES
        return "\n".join(
            [
                f"Estimated from the listing of {counted(self.shards, 'shard')} and from {self.measured_shard}:",
                f"  samples       about {self.samples:,}{rejected}",
                f"  source        {format_size(self.source_bytes)}",
                f"  archive       about {format_size(self.archive_bytes)} in {counted(self.volumes, 'volume')}, "
                "less any duplicates between shards",
                f"  working disk  about {format_size(self.working_disk_bytes)}",
                f"  time          about {format_duration(self.seconds)} on {counted(self.workers, 'worker')} (fetching "
                f"{format_duration(self.fetch_seconds)}, beside computing {format_duration(self.compute_seconds)}), "
                "if uploading keeps up",
                f"  on the Hub    {share:.0%} of a free account's private storage, which is 100 GB",
                *(f"Warning: {warning}" for warning in self.warnings),
            ]
        )


class _Trial(NamedTuple):
    """The measurements from building one shard as a volume of its own."""

    shard: Shard
    counts: RecordCounts
    volume_bytes: int
    # The volume's files, as they count towards the limit on a volume's files.
    files: int
    # The size of the side files and the dedup index, which stay on disk after their volume has left.
    side_file_bytes: int
    # Both times count the shard twice if the build needs a first pass.
    fetch_seconds: float
    compute_seconds: float


def estimate(plan: Plan) -> Estimate:
    """Estimate a build from a trial of its median shard, which is built in a temporary folder."""
    try:
        make_private_folder(plan.work)
        with tempfile.TemporaryDirectory(prefix="estimate-", dir=plan.work) as folder:
            return _scale_up(plan, _try_median_shard(plan, WorkFolder(Path(folder))))
    except OSError as error:
        raise explain_os_error(error) from None


def _try_median_shard(plan: Plan, work: WorkFolder) -> _Trial:
    """Fetch, convert, assemble and verify the shard of median size in `work`, and return the measurements."""
    context = replace(plan.context, work=work, threads=1)
    tasks_by_size = sorted(plan.tasks, key=lambda task: task.shard.size)
    task = tasks_by_size[len(tasks_by_size) // 2]

    started_at = time.monotonic()
    if task.shard.downloads:
        fetch_files(context, task.shard.downloads)
    fetched_at = time.monotonic()
    converted = convert(context, task)
    converted_at = time.monotonic()
    assigner = Assigner(context, plan.volume_size, FilledInTurn(plan, [task]))
    assigner.place(task)
    receipts.save(work.volume_file(0, "plan"), assigner.close(None))
    receipt = verify_volume(context, assemble(context, 0, ""))
    verified_at = time.monotonic()

    passes = 2 if plan.needs_first_pass else 1
    files = max(receipt.contents.totals.files, receipt.volume.samples // GROUPED_ROWS_A_FILE)
    side_file_bytes = sum(work.volume_file(0, kind).stat().st_size for kind in receipt.side_files)
    return _Trial(
        shard=task.shard,
        counts=converted.counts,
        volume_bytes=receipt.volume.size,
        files=files,
        side_file_bytes=side_file_bytes + ROW_BYTES * files,
        fetch_seconds=passes * (fetched_at - started_at),
        compute_seconds=passes * (converted_at - fetched_at) + (verified_at - converted_at),
    )


def _scale_up(plan: Plan, trial: _Trial) -> Estimate:
    """Return the estimate for the whole build, by scaling one shard's trial up to the size of the source."""
    source_bytes = sum(task.shard.size for task in plan.tasks)
    # The build is this many times the trial.
    scale = source_bytes / trial.shard.size if trial.shard.size else len(plan.tasks)
    if plan.limit:
        scale = min(scale, plan.limit / max(trial.counts.samples, 1))
    workers = min(plan.manifest.run.workers or usable_cores(), len(plan.tasks))
    least_disk, most_disk = _working_disk_range(plan, trial, scale, workers)

    trial_download_bytes = _download_bytes([trial.shard])
    fetch_seconds = 0.0
    if trial_download_bytes:
        fetch_seconds = trial.fetch_seconds * _download_bytes(task.shard for task in plan.tasks) / trial_download_bytes
    compute_seconds = trial.compute_seconds * scale / workers

    estimated = Estimate(
        shards=len(plan.tasks),
        measured_shard=trial.shard.name,
        samples=round(trial.counts.samples * scale),
        rejected=round(trial.counts.rejected * scale),
        source_bytes=source_bytes,
        archive_bytes=round(trial.volume_bytes * scale),
        volumes=_count_volumes(plan, trial, scale),
        working_disk_bytes=round(max(least_disk, min(most_disk, plan.disk_budget))),
        workers=workers,
        fetch_seconds=fetch_seconds,
        compute_seconds=compute_seconds,
        seconds=max(fetch_seconds, compute_seconds),
        warnings=[],
    )
    estimated.warnings = _warnings(plan, estimated, least_disk)
    return estimated


def _download_bytes(shards: Iterable[Shard]) -> int:
    """Return how many bytes these shards download. A file that several of them share counts once."""
    downloads = {download for shard in shards for download in shard.downloads}
    return sum(download.size for download in downloads)


def _shards_per_volume(plan: Plan, trial: _Trial) -> int:
    """Return how many shards like the trial's fill a volume. It closes after the shard that takes it past a limit."""
    within_size_limit = plan.volume_size // max(trial.volume_bytes, 1)
    within_file_limit = FILES_A_VOLUME // max(trial.files, 1)
    return min(within_size_limit, within_file_limit) + 1


def _count_volumes(plan: Plan, trial: _Trial, scale: float) -> int:
    """Return how many volumes a build of `scale` times the trial makes, by their size or by its cuts at names."""
    volumes = max(math.ceil(scale / _shards_per_volume(plan, trial)), 1)
    if plan.cuts_by_name:
        cuts = sum(task.shard.starts_volume for task in plan.tasks[1:])
        volumes = max(volumes, cuts + 1)
    return volumes


def _working_disk_range(plan: Plan, trial: _Trial, scale: float, workers: int) -> tuple[float, float]:
    """Return the least working disk that a build of `scale` times the trial needs, and the most that it can use.

    At the least, the disk holds one volume and one shard's downloads. At the most, it holds every volume, and the
    downloads of all the shards that are under way.
    """
    all_downloads = _download_bytes(task.shard for task in plan.tasks)
    shard_downloads = _download_bytes([trial.shard])
    bytes_per_shard = COPIES * trial.volume_bytes
    side_files = trial.side_file_bytes * scale
    shards_in_one_volume = min(_shards_per_volume(plan, trial), scale)
    shards_under_way = workers + SHARDS_AHEAD
    least = bytes_per_shard * shards_in_one_volume + min(all_downloads, shard_downloads) + side_files
    most = bytes_per_shard * scale + min(all_downloads, shards_under_way * shard_downloads) + side_files
    return least, most


def _warnings(plan: Plan, estimated: Estimate, least_disk: float) -> list[str]:
    """Return a warning for each limit of the Hub, the format or the disk that the build is expected to pass."""
    warnings = []
    if estimated.archive_bytes > _HUB_FREE_PRIVATE_BYTES:
        warnings.append(
            "It is past a free Hub account's private storage. It needs a paid plan, a storage grant or a folder "
            "target. Replaced volumes count too, while the repo's history holds them."
        )
    if estimated.archive_bytes / estimated.volumes > _HUB_LARGEST_FILE_BYTES:
        warnings.append("Its volumes are past the Hub's limit of 200 GB a file. Lower --volume-size.")
    if estimated.volumes > MAX_VOLUMES:
        warnings.append(f"It has more than the limit of {MAX_VOLUMES:,} volumes. Raise --volume-size.")
    if plan.manifest.run.disk_budget and least_disk > plan.disk_budget:
        warnings.append(
            f"The disk budget of {format_size(plan.disk_budget)} is too small. Raise it, or lower --volume-size."
        )
    free = shutil.disk_usage(plan.work).free
    if estimated.working_disk_bytes > free:
        warnings.append(
            f"The work folder's disk has only {format_size(free)} free. Choose another with --work, or lower "
            "--disk-budget and --volume-size."
        )
    return warnings
