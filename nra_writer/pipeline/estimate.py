"""What a build would take, worked out from its listing and one shard."""

import math
import shutil
import tempfile
import time
from pathlib import Path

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
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.pipeline.tasks.assemble import assemble
from nra_writer.pipeline.tasks.convert import convert
from nra_writer.pipeline.tasks.shard_jobs import fetch_files
from nra_writer.pipeline.tasks.volume_steps import verify_volume
from nra_writer.sources.cuts import FILES_A_VOLUME, GROUPED_ROWS_A_FILE

_HUB_FREE_PRIVATE_BYTES = 100_000_000_000
_HUB_LARGEST_FILE_BYTES = 200_000_000_000


class Estimate(Struct):
    shards: int
    # The one that was converted.
    measured_shard: str
    samples: int
    rejected: int
    source_bytes: int
    # Before duplicates between shards, which one shard cannot show.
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


def estimate(plan: Plan) -> Estimate:
    """It fetches, converts, assembles and verifies the shard of middling size, in a folder that it then removes."""
    try:
        make_private_folder(plan.work)
        with tempfile.TemporaryDirectory(prefix="estimate-", dir=plan.work) as folder:
            return _estimate(plan, WorkFolder(Path(folder)))
    except OSError as error:
        raise explain_os_error(error) from None


def _estimate(plan: Plan, work: WorkFolder) -> Estimate:
    context = replace(plan.context, work=work, threads=1)
    task = sorted(plan.tasks, key=lambda one: one.shard.size)[len(plan.tasks) // 2]
    started = time.monotonic()
    if task.shard.downloads:
        fetch_files(context, task.shard.downloads)
    fetched = time.monotonic()
    converted = convert(context, task)
    converting = time.monotonic() - fetched
    assigner = Assigner(context, plan.volume_size, FilledInTurn(plan, [task]))
    assigner.place(task)
    receipts.save(work.volume_file(0, "plan"), assigner.close(None))
    volume = verify_volume(context, assemble(context, 0, ""))
    passes = 2 if plan.needs_first_pass else 1
    computing = time.monotonic() - fetched + (passes - 1) * converting

    source_bytes = sum(one.shard.size for one in plan.tasks)
    scale = source_bytes / task.shard.size if task.shard.size else len(plan.tasks)
    if plan.limit:
        scale = min(scale, plan.limit / max(converted.counts.samples, 1))
    downloads = {download for one in plan.tasks for download in one.shard.downloads}
    download_bytes, shard_download = sum(one.size for one in downloads), sum(one.size for one in task.shard.downloads)
    workers = min(plan.manifest.run.workers or usable_cores(), len(plan.tasks))
    size, files = volume.volume.size, volume.contents.totals.files
    files = max(files, volume.volume.samples // GROUPED_ROWS_A_FILE)
    shards_a_volume = min(plan.volume_size // max(size, 1), FILES_A_VOLUME // max(files, 1)) + 1
    volumes = max(math.ceil(scale / shards_a_volume), 1)
    if plan.cuts_by_name:
        volumes = max(volumes, 1 + sum(one.shard.starts_volume for one in plan.tasks[1:]))
    in_the_window = workers + SHARDS_AHEAD
    kept = sum(work.volume_file(0, kind).stat().st_size for kind in volume.side_files) + ROW_BYTES * files
    least = COPIES * size * min(shards_a_volume, scale) + min(download_bytes, shard_download) + kept * scale
    most = COPIES * size * scale + min(download_bytes, in_the_window * shard_download) + kept * scale
    fetch_seconds = passes * (fetched - started) * download_bytes / shard_download if shard_download else 0.0
    found = Estimate(
        shards=len(plan.tasks),
        measured_shard=task.shard.name,
        samples=round(converted.counts.samples * scale),
        rejected=round(converted.counts.rejected * scale),
        source_bytes=source_bytes,
        archive_bytes=round(size * scale),
        volumes=volumes,
        working_disk_bytes=round(max(least, min(most, plan.disk_budget))),
        workers=workers,
        fetch_seconds=fetch_seconds,
        compute_seconds=computing * scale / workers,
        seconds=max(fetch_seconds, computing * scale / workers),
        warnings=[],
    )
    found.warnings = _warnings(plan, found, least)
    return found


def _warnings(plan: Plan, found: Estimate, least_disk: float) -> list[str]:
    free = shutil.disk_usage(plan.work).free
    checks = {
        "It is past a free Hub account's private storage. It needs a paid plan, a storage grant or a folder target. "
        "Replaced volumes count too, while the repo's history holds them.": found.archive_bytes
        > _HUB_FREE_PRIVATE_BYTES,
        "Its volumes are past the Hub's limit of 200 GB a file. Lower --volume-size.": (
            found.archive_bytes / found.volumes > _HUB_LARGEST_FILE_BYTES
        ),
        f"It has more than the limit of {MAX_VOLUMES:,} volumes. Raise --volume-size.": found.volumes > MAX_VOLUMES,
        f"The disk budget of {format_size(plan.disk_budget)} is too small. Raise it, or lower --volume-size.": (
            bool(plan.manifest.run.disk_budget) and least_disk > plan.disk_budget
        ),
        f"The work folder's disk has only {format_size(free)} free. Choose another with --work, or lower "
        "--disk-budget and --volume-size.": found.working_disk_bytes > free,
    }
    return [warning for warning, applies in checks.items() if applies]
