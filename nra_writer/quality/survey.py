"""The headline counts that every build takes, from the surveys that it wrote as it went."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nra_writer.quality.survey_file import DIGEST_SIZE, Survey, write_survey
from nra_writer.units import counted

__all__ = ["describe_headline", "headline", "write_survey"]

_COUNTS = ("exact_groups", "near_groups", "leaks", "label_conflicts", "redundant_samples", "leaked_samples")
# Up to here, a Python set finds that nothing repeats sooner than NumPy can be imported.
_FEW_SAMPLES = 200_000


def headline(paths: Sequence[Path]) -> dict[str, int]:
    """How many groups of each kind there are, how many samples they involve, and how many images were compared."""
    surveys = [Survey(path) for path in paths]
    if _plainly_distinct(surveys):
        return dict.fromkeys((*_COUNTS, "fingerprinted"), 0)
    from nra_writer.quality.groups import Groups

    return Groups(surveys).counts()


def describe_headline(counts: Mapping[str, int]) -> str:
    """The counts in a line. It claims nothing of near-duplicates unless they were looked for."""
    parts = [counted(counts.get("exact_groups", 0), "exact-duplicate group")]
    if counts.get("fingerprinted"):
        parts.append(counted(counts.get("near_groups", 0), "near-duplicate group"))
    parts.append(f"{counted(counts.get('leaks', 0), 'leak')} between splits")
    parts.append(counted(counts.get("label_conflicts", 0), "label conflict"))
    return ", ".join(parts)


def _plainly_distinct(surveys: list[Survey]) -> bool:
    samples = sum(survey.samples for survey in surveys)
    if samples > _FEW_SAMPLES or any(survey.fingerprinted for survey in surveys):
        return False
    digests = b"".join(survey.column("digest") for survey in surveys)
    return len({digests[start : start + DIGEST_SIZE] for start in range(0, len(digests), DIGEST_SIZE)}) == samples
