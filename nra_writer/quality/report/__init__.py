"""The report on an archive: its counts, duplicates, leaks and rejects, with samples to look at."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nra_reader.errors import UsageError
from nra_reader.field_types.base import class_name
from nra_reader.format.described import Info
from nra_reader.progress import OnProgress, ignore_progress
from nra_reader.units import counted
from nra_writer.quality.duplicates.counts import describe_search
from nra_writer.quality.duplicates.groups import Groups
from nra_writer.quality.duplicates.matches import MatchKind, Pair
from nra_writer.quality.duplicates.stats_table import Positions, StatsTable
from nra_writer.quality.duplicates.thorough.libraries import require_libraries
from nra_writer.quality.duplicates.thorough.search import ThoroughSearch
from nra_writer.quality.report.digests import comparable, may_repeat
from nra_writer.quality.report.findings import Findings, Match, Overlap, RejectedSample, Report, ShownGroup, SpaceUsage
from nra_writer.quality.report.objects import count_objects
from nra_writer.quality.report.overlap import Comparison
from nra_writer.quality.report.page import render_html
from nra_writer.quality.report.previews import at_passage, make_previews, values_at
from nra_writer.quality.report.relations import Relations
from nra_writer.quality.report.scan import FeatureScope, Scan

if TYPE_CHECKING:
    from nra_reader.reading.archive import Archive

__all__ = ["Findings", "Report", "make_report", "render_html"]

_GROUPS_SHOWN = 24
_LEAKS_SHOWN = 100
_MEMBERS_SHOWN = 5
# For each kind of group, the positions of each group's members.
Members = dict[str, list[list[int]]]


class _GroupToShow(NamedTuple):
    """A group of duplicates for the page: how many members it has, and the positions of the few that are shown."""

    size: int
    positions: list[int]


def make_report(
    archive: "Archive",
    *,
    name: str = "",
    previews: bool = True,
    index_only: bool = False,
    on_progress: OnProgress = ignore_progress,
    thorough: bool = False,
    against: "Archive | None" = None,
    against_name: str = "",
) -> Report:
    """Report on an archive that was opened without `decode` or `transform`.

    Images and clips that the index says nothing of are read and decoded, unless `index_only`.
    Without `previews`, no sample is read for show, and only `findings` is filled.
    `thorough` reads every image and text, to find cropped and edited copies too.
    With `against`, the report also says what the archive shares with that one.
    """
    if index_only and (thorough or against is not None):
        raise UsageError("--thorough and --against read the samples, which --index-only forbids. Leave one out.")
    if thorough:
        require_libraries()
    with TemporaryDirectory(prefix="nra-report-") as folder:

        def scanned(subject: "Archive", other: "Archive | None", subfolder: str) -> Scan:
            """Scan `subject`, and also read whatever it takes to compare it with `other`, if there is one."""
            features: FeatureScope = "none"
            if thorough:
                features = "all"
            elif other is not None:
                features = "text"
            rehash = None
            if other is not None and not comparable(subject, other):
                rehash = may_repeat(other)
            return Scan(
                subject,
                Path(folder, subfolder),
                index_only=index_only,
                on_progress=on_progress,
                features=features,
                rehash=rehash,
            )

        scan = scanned(archive, against, "first")
        groups = Groups(scan.all_stats)
        thorough_pairs: list[Pair] = []
        thorough_counts: dict[str, int] = {}
        if thorough:
            search = ThoroughSearch(groups, on_progress=on_progress)
            thorough_pairs = search.copies()
            thorough_counts = search.counts()
        relations = Relations(groups, thorough_pairs)
        members = groups.members()
        findings = _findings(archive, name, scan, relations, members, thorough_counts)
        if not index_only:
            described = (sample for _, sample in scan.recall(range(findings.samples)))
            findings.objects, findings.boxes_outside = count_objects(archive, described)
        report = _illustrated(archive, scan, relations, members, findings) if previews else Report(findings, [], {})
        if against is not None:
            other_scan = scanned(against, archive, "second")
            comparison = Comparison(scan, other_scan, thorough=thorough, on_progress=on_progress)
            findings.against = _overlap(against, against_name, comparison)
            other_name = against_name or "The other archive"
            findings.warnings += [f"{other_name}: {warning}" for warning in _warnings(against, other_scan)]
            if previews:
                report.groups["against"] = _shown_pairs(comparison, archive, scan, against, other_scan)
    return report


def _illustrated(archive: "Archive", scan: Scan, relations: Relations, members: Members, findings: Findings) -> Report:
    """Return the report of these findings, with previews for the gallery and for the largest groups of each kind."""
    gallery = scan.gallery()
    groups_to_show = _groups_to_show(relations.groups, members)
    positions = set(gallery)
    for group in chain.from_iterable(groups_to_show.values()):
        positions.update(group.positions)
    previews = make_previews(archive, dict(scan.recall(positions)), _label_namer(archive))

    def shown(group: _GroupToShow) -> ShownGroup:
        group_previews = [previews[position] for position in group.positions]
        return ShownGroup(group.size, group_previews, relations.kinds(group.positions))

    shown_groups = {kind: list(map(shown, groups)) for kind, groups in groups_to_show.items()}
    return Report(findings, [previews[position] for position in gallery], shown_groups)


def _shown_pairs(
    comparison: Comparison, archive: "Archive", scan: Scan, other_archive: "Archive", other_scan: Scan
) -> list[ShownGroup]:
    """Return previews of an evenly spread selection of the pairs of samples that two archives share.

    Where one sample quotes the other, the preview of the longer starts at the quoted passage.
    """
    step = max(1, -(-len(comparison.pairs) // _LEAKS_SHOWN))
    # In the comparison, the other archive's positions follow this one's.
    pairs = [Pair(one, other - comparison.second, change) for one, other, change in comparison.pairs[::step]]
    samples = dict(scan.recall({pair.one for pair in pairs}))
    other_samples = dict(other_scan.recall({pair.other for pair in pairs}))
    previews = make_previews(archive, samples, _label_namer(archive))
    other_previews = make_previews(other_archive, other_samples, _label_namer(other_archive))
    groups = []
    for one, other, change in pairs:
        preview = previews[one]
        other_preview = other_previews[other]
        if change in (MatchKind.CONTAINS, MatchKind.CONTAINED):
            values = values_at(archive, one, samples[one])
            other_values = values_at(other_archive, other, other_samples[other])
            if change == MatchKind.CONTAINS:
                preview = at_passage(preview, values, other_values)
            else:
                other_preview = at_passage(other_preview, other_values, values)
        groups.append(ShownGroup(2, [preview, other_preview], [change.words]))
    return groups


def _overlap(other: "Archive", name: str, comparison: Comparison) -> Overlap:
    """Return the report's section on what the archive shares with `other`, which the report calls `name`."""
    table = comparison.groups.table
    pairs = comparison.pairs
    return Overlap(
        name=name,
        samples=table.samples - comparison.second,
        encrypted=other.info.encrypted,
        shared=len({pair.one for pair in pairs}),
        other_shared=len({pair.other for pair in pairs}),
        looked_for=describe_search(comparison.counts),
        matches=_matches(table, pairs),
    )


def _matches(table: StatsTable, pairs: list[Pair]) -> list[Match]:
    """Return pairs of positions as the report lists them: the two samples' keys, and how they differ in words."""
    keys = table.keys_at(np.array([pair[:2] for pair in pairs], np.int64).ravel())
    return [Match(key, other, pair.change.words) for key, other, pair in zip(keys[::2], keys[1::2], pairs, strict=True)]


def _warnings(archive: "Archive", scan: Scan) -> list[str]:
    """Return the archive's own warnings, and one for any images that a search could not compare."""
    warnings = list(archive.info.warnings)
    unsearched = sum(stats.images - stats.fingerprinted for stats in scan.all_stats)
    if unsearched:
        warnings.append(f"{counted(unsearched, 'image')} had no fingerprint, so only exact copies of them were found.")
    if scan.featureless:
        warnings.append(f"{counted(scan.featureless, 'image')} had too little detail for the thorough search.")
    return warnings


def _findings(
    archive: "Archive", name: str, scan: Scan, relations: Relations, members: Members, thorough_counts: dict[str, int]
) -> Findings:
    """Gather all that the report says of one archive, from its index, its scan and its groups of duplicates.

    `thorough_counts` says how many samples the thorough search compared, and is empty if there was none.
    """
    groups = relations.groups
    info = archive.info
    distributions = scan.distributions
    member_keys = _member_keys(groups.table, members)

    label_name = _label_namer(archive)
    labels: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for label in sorted(distributions.labels, key=lambda label: (isinstance(label, str), label)):
        labels[label_name(label)] += distributions.labels[label]

    counts = groups.counts() | thorough_counts
    return Findings(
        name=name,
        samples=distributions.samples,
        encrypted=info.encrypted,
        splits={split: count for split, count in archive.splits.items() if archive.split in (None, split)},
        labels={label: dict(splits) for label, splits in labels.items()},
        counts=counts,
        images=sum(stats.images for stats in scan.all_stats),
        exact_groups=member_keys["exact_groups"],
        near_groups=member_keys["near_groups"],
        leaks=member_keys["leaks"],
        label_conflicts=member_keys["label_conflicts"],
        formats=dict(distributions.formats.most_common()),
        sizes=distributions.sizes.bins(),
        resolutions=distributions.longer_sides.bins(),
        durations=distributions.durations.bins(),
        rejects=[RejectedSample(*reject) for reject in archive.rejects()],
        unreadable=scan.unreadable,
        dropped=info.dropped,
        missing=dict(info.missing),
        bytes=_space(info),
        warnings=_warnings(archive, scan),
        looked_for=describe_search(counts),
        matches=_matches(groups.table, relations.near_pairs()),
    )


def _member_keys(table: StatsTable, members: Members) -> dict[str, list[list[str]]]:
    """Return the groups with each member's key in place of its position. All the keys are read in one go."""
    all_groups = chain.from_iterable(members.values())
    keys = iter(table.keys_at(np.fromiter(chain.from_iterable(all_groups), np.int64)))
    return {kind: [list(islice(keys, len(group))) for group in groups] for kind, groups in members.items()}


def _label_namer(archive: "Archive") -> Callable[[int | str], str]:
    """Return a function that gives a label as text: a class number's name if there is one, or else the label itself."""
    return partial(class_name, feature=archive.features.get(archive.info.label_field or "", {}))


def _space(info: Info) -> SpaceUsage:
    """Return the account of how the source's bytes became the archive's: what was saved, and what was added."""
    return SpaceUsage(
        source=info.file_bytes,
        saved_by_deduplication=info.file_bytes - info.unique_bytes,
        saved_by_compression=info.unique_bytes - info.block_bytes,
        index=info.index_bytes,
        stock_manifest=info.manifest_bytes,
        other=info.archive_bytes - info.block_bytes - info.index_bytes - info.manifest_bytes,
        archive=info.archive_bytes,
    )


def _groups_to_show(groups: Groups, members: Members) -> dict[str, list[_GroupToShow]]:
    """Return the largest groups of each kind, each with the few members that best show why it is of that kind."""
    columns = {"leaks": groups.table.splits, "label_conflicts": groups.table.labels}
    groups_to_show = {}
    for kind, groups_of_kind in members.items():
        # The members of a leak should differ in split, those of a conflict in label, and all others in their bytes.
        traits = groups.exact_firsts
        if groups_of_kind and kind in columns:
            traits = np.concatenate([codes for _, codes in columns[kind]()])
        limit = _LEAKS_SHOWN if kind == "leaks" else _GROUPS_SHOWN
        largest = sorted(groups_of_kind, key=len, reverse=True)[:limit]
        groups_to_show[kind] = [_GroupToShow(len(group), _varied_members(group, traits)) for group in largest]
    return groups_to_show


def _varied_members(group: list[int], traits: Positions) -> list[int]:
    """Return a few of a group's positions, in order: the first with each distinct trait, then the earliest others."""
    _, first_with_each_trait = np.unique(traits[group], return_index=True)
    differing = np.sort(first_with_each_trait)[:_MEMBERS_SHOWN].tolist()
    earliest = range(min(len(group), _MEMBERS_SHOWN))
    indexes = list(dict.fromkeys([*differing, *earliest]))[:_MEMBERS_SHOWN]
    return [group[index] for index in sorted(indexes)]
