"""The steps that compare all of a build's samples with each other, from their stats files."""

from functools import partial
from pathlib import Path

from nra_writer.manifest.quality import QualitySettings
from nra_writer.pipeline.context import BuildContext
from nra_writer.pipeline.executors.runner import Step
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.quality.duplicates import policy
from nra_writer.quality.duplicates.counts import count_duplicates

# The rows that each shard drops, each with its reason, and what the thorough search found if it ran.
_Drops = tuple[list[dict[int, str]], policy.ThoroughMatches | None]


def choosing_drops(work: WorkFolder, stats_files: list[Path], quality: QualitySettings) -> Step[_Drops]:
    names = [work.name_of(path) for path in stats_files]
    return Step("choose what to drop", partial(_choose_drops, names=names, quality=quality), inputs=stats_files)


def counting_duplicates(
    work: WorkFolder, stats_files: list[Path], matches: policy.ThoroughMatches | None
) -> Step[dict[str, int]]:
    names = [work.name_of(path) for path in stats_files]
    return Step("count duplicates and leaks", partial(_count, names=names, matches=matches), inputs=stats_files)


def _choose_drops(context: BuildContext, names: list[str], quality: QualitySettings) -> _Drops:
    return policy.decide([context.work.path / name for name in names], quality)


def _count(context: BuildContext, names: list[str], matches: policy.ThoroughMatches | None) -> dict[str, int]:
    return count_duplicates([context.work.path / name for name in names], matches)
