"""What a manifest does about leaks and near-duplicates."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nra_reader.errors import BuildError
from nra_reader.units import counted
from nra_writer.manifest.quality import QualitySettings
from nra_writer.quality.duplicates.matches import ThoroughMatches
from nra_writer.quality.duplicates.sample_stats import SampleStats

__all__ = ["ThoroughMatches", "decide", "drops", "enforce", "needs_first_pass"]


def needs_first_pass(settings: QualitySettings) -> bool:
    """Return whether the settings need a pass over all the samples before the archive is written."""
    return settings.thorough or "drop" in (settings.leaks, settings.near_duplicates)


def decide(paths: Sequence[Path], settings: QualitySettings) -> tuple[list[dict[int, str]], ThoroughMatches | None]:
    """Return what a build drops, and what the thorough search matched, from the stats files of its first pass.

    The drops are, for each stats file, the rows to drop, each with a reason that names a sample that stays. The matches
    are None without `thorough`. They are returned because `count_duplicates` cannot find them again without the
    samples.
    """
    from nra_writer.quality.duplicates.dropping import choose_drops
    from nra_writer.quality.duplicates.groups import Groups

    groups = Groups([SampleStats(path) for path in paths])
    matches = None
    if settings.thorough:
        from nra_writer.quality.duplicates.thorough.carried import by_key
        from nra_writer.quality.duplicates.thorough.search import ThoroughSearch

        search = ThoroughSearch(groups)
        pairs = search.copies()
        matches = by_key(groups, pairs, search.counts())
        groups.join((one, other) for one, other, _ in pairs)
    return choose_drops(groups, settings), matches


def drops(paths: Sequence[Path], settings: QualitySettings) -> list[dict[int, str]]:
    """Return, for each stats file, the rows to drop with their reasons: the first half of what `decide` returns."""
    return decide(paths, settings)[0]


def enforce(counts: Mapping[str, int], settings: QualitySettings) -> None:
    """Raise BuildError if the build's counts show leaks between splits and its manifest says `leaks: fail`."""
    if settings.leaks == "fail" and counts["leaks"]:
        flag = " --thorough" if settings.thorough else ""
        raise BuildError(
            f"The splits overlap: {counted(counts['leaks'], 'leak')} among {counts['leaked_samples']:,} samples, "
            f"and quality.leaks is `fail`. Set it to `drop` to remove them from {settings.train_split!r}, "
            f"or to `keep`, and see them with `nra-pipeline report{flag}`."
        )
