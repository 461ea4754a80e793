"""Making the root file of an archive that has several volumes."""

from collections.abc import Sequence

from nra_reader.errors import BrokenRuleError
from nra_reader.format.records import Contents
from nra_reader.format.shared import Places
from nra_writer.pipeline.executors.runner import StepRunner
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.state.receipts import VolumeReceipt
from nra_writer.pipeline.state.work import STATS, WorkFolder
from nra_writer.pipeline.tasks import volume_steps
from nra_writer.pipeline.tasks.assemble import RepeatedKey, SharedPlaces
from nra_writer.writer.volume import UNIQUE_KEYS_ADVICE


def make_root(
    plan: Plan, runner: StepRunner, volumes: Sequence[VolumeReceipt], shared_places: Places | None, verify: bool
) -> Contents:
    """Write the root over these volumes into the work folder, and return what the whole archive holds."""
    work = plan.context.work
    if shared_places is not None:
        work.save(work.shared_blocks, SharedPlaces(shared_places))
    numbers = [receipt.number for receipt in volumes]
    result = runner.run(volume_steps.assembling_root(work, numbers, plan.overview(), plan.cuts_by_name))
    if isinstance(result, RepeatedKey):
        sample_key = _sample_key_at(work, volumes, result.first)
        raise BrokenRuleError(
            f"The samples at {result.first:,} and {result.second:,} both have the key {sample_key!r}. "
            f"{UNIQUE_KEYS_ADVICE}"
        )
    if verify:
        runner.run(volume_steps.verifying_root(work))
    return result


def _sample_key_at(work: WorkFolder, volumes: Sequence[VolumeReceipt], position: int) -> str:
    """Return the key of the archive's sample at `position`, from a stats file, since the volumes may have left."""
    from nra_writer.quality.duplicates.sample_stats import SampleStats

    for receipt in volumes:
        if position < receipt.volume.samples:
            break
        position -= receipt.volume.samples
    (stats_file,) = work.local_copies([work.volume_file(receipt.number, STATS)])
    return SampleStats(stats_file).keys()[position]
