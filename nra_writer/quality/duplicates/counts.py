"""The headline counts of duplicates that every build reports, taken from the stats files that it wrote."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from nra_reader.format.described import Described
from nra_reader.units import counted
from nra_writer.quality.duplicates.matches import ThoroughMatches
from nra_writer.quality.duplicates.sample_stats import DIGEST_SIZE, SampleStats, write_stats

__all__ = ["count_among", "count_duplicates", "describe_duplicates", "describe_search", "write_stats"]

_COUNTS = ("exact_groups", "near_groups", "leaks", "label_conflicts", "redundant_samples", "leaked_samples")
# For the count of images that each search compared, the changes to an image that the search sees through.
_IMAGE_CHANGES = {
    "fingerprinted": ("re-encoded", "resized"),
    "mirror_searched": ("mirrored", "turned"),
    "crop_searched": ("cropped", "bordered", "overlaid"),
}
# Up to this many samples, a Python set finds that nothing repeats sooner than NumPy can be imported.
_FEW_SAMPLES = 200_000
_SAMPLES_A_FILE = 500_000


def count_duplicates(paths: Sequence[Path], thorough: ThoroughMatches | None = None) -> dict[str, int]:
    """Return how many groups of each kind there are, how many samples they involve, and how many each search compared.

    `paths` are the stats files of the archive's samples. `thorough` is what a first pass matched, if there was one.
    """
    all_stats = [SampleStats(path) for path in paths]
    if thorough is None and _plainly_distinct(all_stats):
        return dict.fromkeys((*_COUNTS, "fingerprinted"), 0)
    from nra_writer.quality.duplicates.groups import Groups

    groups = Groups(all_stats)
    if thorough is None:
        return groups.counts()
    from nra_writer.quality.duplicates.thorough.carried import by_position

    groups.join(by_position(groups.table, thorough))
    return groups.counts() | thorough.counts


def count_among(samples: Iterator[Described]) -> dict[str, int]:
    """Return the counts of `count_duplicates` for the samples of a finished archive, which does not store them.

    The samples' stats go through temporary files, which bounds the memory.
    """
    with TemporaryDirectory() as folder:
        paths: list[Path] = []
        for first in samples:
            paths.append(Path(folder, str(len(paths))))
            write_stats(paths[-1], chain([first], islice(samples, _SAMPLES_A_FILE - 1)))
        return count_duplicates(paths)


def describe_duplicates(counts: Mapping[str, int]) -> str:
    """Return the counts as one line of text.

    The line also names the kinds of copy that were looked for, so that 0 is not read as an all-clear.
    """
    parts = [counted(counts.get("exact_groups", 0), "exact-duplicate group")]
    if any(map(counts.get, ("fingerprinted", "crop_searched", "text_searched"))):
        parts.append(counted(counts.get("near_groups", 0), "near-duplicate group"))
    parts.append(f"{counted(counts.get('leaks', 0), 'leak')} between splits")
    parts.append(counted(counts.get("label_conflicts", 0), "label conflict"))
    return f"{', '.join(parts)} ({describe_search(counts)})"


def describe_search(counts: Mapping[str, int]) -> str:
    """Return a phrase that says which kinds of copy were looked for.

    A kind is named only if `counts` shows that some samples were compared in that way.
    """
    kinds = ["exact copies"]
    changes = [word for name, words in _IMAGE_CHANGES.items() if counts.get(name) for word in words]
    if changes:
        kinds.append(f"images {', '.join(changes[:-1])} or {changes[-1]}")
    if counts.get("text_searched"):
        kinds.append("text with other case, spacing or a few other words")
    if counts.get("passage_searched"):
        kinds.append("passages inside longer text")
    text = f"looked for {'; '.join(kinds)}" if len(kinds) > 1 else "looked for exact copies only"
    lookalikes = counts.get("lookalikes")
    if lookalikes:
        text += f"; {lookalikes:,} images look too alike to tell copies among them"
    return text


def _plainly_distinct(all_stats: list[SampleStats]) -> bool:
    """Return True if a quick check without NumPy shows that no sample repeats another.

    False only means that the full search is needed: there are many samples, fingerprints to compare, or equal digests.
    """
    samples = sum(stats.samples for stats in all_stats)
    if samples > _FEW_SAMPLES or any(stats.fingerprinted for stats in all_stats):
        return False
    digests = b"".join(stats.column("digest") for stats in all_stats)
    return len({digests[start : start + DIGEST_SIZE] for start in range(0, len(digests), DIGEST_SIZE)}) == samples
