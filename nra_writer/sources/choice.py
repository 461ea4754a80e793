"""Chooses the one reading that passes the checks. Where none does, or several do, it refuses and offers them."""

from collections import Counter
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from nra_reader.errors import NraError, SourceError, TransientError, UsageError
from nra_reader.storage.addresses import public_address
from nra_reader.units import counted
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Reject, Sample, Skip
from nra_writer.sources.base import Listing, some_of
from nra_writer.sources.detection.candidate import Candidate
from nra_writer.sources.detection.propose import Proposals
from nra_writer.sources.discovery.private import PRIVATE_RULES
from nra_writer.sources.discovery.walk import JUNK
from nra_writer.sources.files import SHARD_BYTES
from nra_writer.sources.folder.row_matching import AMBIGUOUS_ROW, NO_FILE, lacks_its_file
from nra_writer.sources.folder.source import listed_samples
from nra_writer.sources.kinds import list_by, module_of

_MOST_OFFERED = 8
# This many rejected rows still pass under a build's default limit of rejects.
_MOST_ROWS_WITHOUT_FILES = 10
_MOST_ROWS_COUNTED = 200_000
_KINDS_IN_WORDS = {
    "table": "a table, with a sample for each row",
    "arrays": "arrays, with a sample for each row",
    "webdataset": "WebDataset shards",
    "model": "a model, with a sample for each file",
    "archive": "an archive",
    "synthetic": "generated files",
}


class _Offer(NamedTuple):
    """A reading that the user can choose, with the lines that describe it in a refusal."""

    candidate: Candidate
    lines: list[str]


def choose(proposals: Proposals, stated: SourceSettings, number: int | None) -> Candidate:
    """Return the one candidate with no doubts. If there is not exactly one, raise an error that offers the readings.

    `number` is the user's choice, from 1, among the readings that such an error has shown.
    """
    passing = [candidate for candidate in proposals.candidates if not candidate.doubts]
    if len(passing) == 1 and number in (None, 1):
        return passing[0]
    failing = [candidate for candidate in proposals.candidates if candidate.doubts]
    offers = _offers([*passing, *failing], proposals, stated, describe=number is None)
    if number is None:
        raise _refusal(offers, proposals.found.origin)
    if not 1 <= number <= len(offers):
        raise UsageError(
            f"{proposals.found.origin} has no reading {number}. Leave --reading out to see its {len(offers)}."
        )
    return offers[number - 1].candidate


def _public_section(candidate: Candidate) -> dict[str, Any]:
    """Return a reading as the `source` section of a manifest, with no password in its addresses."""
    section = candidate.as_manifest()
    paths = [public_address(path) for path in candidate.settings.paths]
    if paths:
        section["path"] = paths[0] if len(paths) == 1 else paths
    return section


def described(candidate: Candidate, containers: list[str], listing: Listing) -> list[str]:
    """Return the summary's lines on how the source is read. They reach Prefect, so they name no class."""
    what = _in_words(candidate)
    if containers:
        what += f", inside {some_of(containers)}"
    splits = [split or "none" for split in dict.fromkeys(shard.split for shard in listing.shards)]
    lines = [f"Read as {what}. Splits: {some_of(splits, 8)}. Labels: {_labels_in_words(candidate, listing)}."]
    if listing.joined:
        lines.append(f"Joined: {'; '.join(listing.joined[:8])}.")
    left_out = _left_out(listing)
    if left_out:
        lines.append(f"Left out: {some_of(left_out)}.")
    return lines


def _labels_in_words(candidate: Candidate, listing: Listing) -> str:
    """Return how many classes there are and where they come from, such as `10 from folders` or `3 in "kind"`."""
    place = f'in "{listing.label_field}"' if listing.label_field else "none"
    classes = _class_names(listing)
    if not classes:
        return place
    if candidate.settings.kind == "folder" and listing.label_in_ids:
        place = "from folders"
    return f"{len(classes):,} {place}"


def _class_names(listing: Listing) -> list[str]:
    """Return the names of the classes in a listing's label field, or none if it has no such field or no names."""
    return listing.features.get(listing.label_field or "", {}).get("names") or []


def _left_out(listing: Listing) -> list[str]:
    """Return the names of the skipped files, without junk, the private ones and the rows of joined tables."""
    skips = [remark for remark in listing.remarks if isinstance(remark, Skip)]
    unnamed = (JUNK, NO_FILE, AMBIGUOUS_ROW, *PRIVATE_RULES)
    return [skip.key for skip in skips if skip.rule not in unnamed and ", row " not in skip.key]


def _in_words(candidate: Candidate) -> str:
    """Return what a reading takes the source for, such as "a table, with a sample for each row"."""
    settings = candidate.settings
    if settings.kind == "folder":
        return f"{candidate.layout_name or 'a folder'}, with a sample for each file"
    if settings.kind == "text":
        return f"text, with a sample for each {settings.unit or 'line'}"
    words = _KINDS_IN_WORDS[str(settings.kind)]
    if settings.records:
        words += f' under "{settings.records}"'
    return words


def _offers(
    candidates: list[Candidate], proposals: Proposals, stated: SourceSettings, *, describe: bool
) -> list[_Offer]:
    """List the source by each distinct candidate, and return the first few by which that works and finds samples.

    If no real reading works, raise the error of the first that failed. Without `describe` the offers have no lines,
    which saves counting their samples.
    """
    offers: list[_Offer] = []
    failures: list[NraError] = []
    tried_sections = []
    for candidate in candidates:
        if len(offers) == _MOST_OFFERED:
            break
        section = candidate.as_manifest()
        if section in tried_sections:
            continue
        tried_sections.append(section)
        try:
            listing = list_by(candidate.settings, stated, candidate.files_in(proposals.found))
            joins = candidate.settings.join
            # The offer shows that some rows lack their files, so taking it must not fail for those rows.
            if isinstance(joins, list) and sum(map(lacks_its_file, listing.remarks)) > _MOST_ROWS_WITHOUT_FILES:
                candidate = candidate.with_settings(join=[replace(join, partial=True) for join in joins])
        except TransientError:
            raise
        except (SourceError, UsageError) as error:
            failures.append(error)
            continue
        if listing.shards:
            lines = _lines_of_offer(candidate, listing) if describe else []
            offers.append(_Offer(candidate, lines))
    # Storing every file whole is no answer to a source whose real reading has failed.
    has_a_real_offer = bool(offers) and (offers[0].candidate.settings.unit != "file" or stated.unit == "file")
    if failures and not has_a_real_offer:
        raise failures[0]
    return offers


def _lines_of_offer(candidate: Candidate, listing: Listing) -> list[str]:
    """Return the lines by which a user can judge a reading: its samples and classes, an example, and what it drops."""
    headline = f"{_sample_count_in_words(candidate.settings, listing)}: {_in_words(candidate)}"
    classes = _class_names(listing)
    if classes:
        headline += f", in the classes {some_of(classes)}"
    lines = [headline]
    if listing.example:
        lines.append(f"Such as: {listing.example}")
    if candidate.settings.split_values and candidate.settings.join:
        meanings = [f"{value} is {split}" for value, split in candidate.settings.split_values.items()]
        lines.append(f"Splits: {', '.join(meanings)}")
    rejects = [remark for remark in listing.remarks if isinstance(remark, Reject)]
    if rejects:
        lines.append(f"Sets aside {len(rejects):,}, such as {rejects[0].key}: {rejects[0].reason}")
    left_out = _left_out(listing)
    if left_out:
        lines.append(f"Leaves out: {some_of(left_out)}")
    return lines


def _sample_count_in_words(settings: SourceSettings, listing: Listing) -> str:
    """Return how many samples a listing has, such as "120 samples (train 100, test 20)".

    Rows must be read to be counted, so that is done only for a small local source, and only up to a limit.
    """
    counts: Counter[str | None] = Counter()
    if settings.kind == "folder":
        for shard in listing.shards:
            counts[shard.split] += len(listed_samples(shard))
    else:
        needs_downloads = any(shard.downloads for shard in listing.shards)
        if needs_downloads or sum(shard.size for shard in listing.shards) > 2 * SHARD_BYTES:
            return f"The rows of {counted(len(listing.shards), 'shard')}"
        records = (record for shard in listing.shards for record in module_of(shard.kind).read(shard, settings, {}))
        try:
            counts.update(record.split for record in islice(records, _MOST_ROWS_COUNTED) if isinstance(record, Sample))
        except NraError as error:
            return f"{counted(counts.total(), 'sample')} before an error ({error.cause})"
        # A few of the records that count towards the limit may be rejects.
        if counts.total() > 0.99 * _MOST_ROWS_COUNTED:
            return f"At least {counted(counts.total(), 'sample')}"
    total = counted(counts.total(), "sample")
    by_split = ", ".join(f"{split} {count:,}" for split, count in islice(counts.items(), 8) if split)
    return f"{total} ({by_split})" if by_split else total


def _refusal(offers: list[_Offer], origin: str) -> SourceError:
    """Return the error that shows the offered readings by number, each with its first doubt, and asks for a choice."""
    if not offers:
        return SourceError(f"{origin} holds nothing to pack. Check the path.")
    reason = ", and nothing tells which is meant"
    shared_doubt = None
    if all(offer.candidate.doubts for offer in offers):
        first_doubt = offers[0].candidate.doubts[0]
        reason = f": {first_doubt}"
        # A doubt that holds for every reading is said once, above them.
        if all(first_doubt in offer.candidate.doubts for offer in offers):
            shared_doubt = first_doubt
    lines = [f"{origin} is not read without your choice{reason}. It can be read in these ways:"]
    for number, offer in enumerate(offers, 1):
        headline, *details = offer.lines
        own_doubts = [doubt for doubt in offer.candidate.doubts if doubt != shared_doubt]
        if own_doubts:
            details.append(f"In doubt: {own_doubts[0]}")
        lines.append(f"  {number}. {headline}")
        lines += [f"     {detail}" for detail in details]
    advice = (
        "Choose with `pack --reading N`. `nra-pipeline init SOURCE --reading N` prints it as a manifest, where "
        "source.files can say any other layout."
    )
    readings = [_public_section(offer.candidate) for offer in offers]
    return SourceError("\n".join([*lines, advice]), advice=advice, readings=readings)
