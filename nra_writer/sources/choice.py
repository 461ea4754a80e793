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
from nra_writer.sources.folder.join import lacks_its_file
from nra_writer.sources.folder.source import listed_samples
from nra_writer.sources.kinds import list_by, module_of

_MOST_OFFERED = 8
# So many rejects pass under the default limit.
_MOST_ROWS_WITHOUT_FILES = 10
_MOST_ROWS_COUNTED = 200_000
_WHAT = {
    "table": "a table, with a sample for each row",
    "arrays": "arrays, with a sample for each row",
    "webdataset": "WebDataset shards",
    "model": "a model, with a sample for each file",
    "archive": "an archive",
    "synthetic": "generated files",
}


class _Offer(NamedTuple):
    candidate: Candidate
    lines: list[str]


def choose(proposals: Proposals, stated: SourceSettings, number: int | None) -> Candidate:
    """`number` is the user's choice among the readings that a refusal has shown."""
    passing = [candidate for candidate in proposals.candidates if not candidate.doubts]
    if len(passing) == 1 and number in (None, 1):
        return passing[0]
    failing = [candidate for candidate in proposals.candidates if candidate.doubts]
    offers = _offers([*passing, *failing], proposals, stated, with_counts=number is None)
    if number is None:
        raise _refusal(offers, proposals.found.origin)
    if not 1 <= number <= len(offers):
        raise UsageError(
            f"{proposals.found.origin} has no reading {number}. Leave --reading out to see its {len(offers)}."
        )
    return offers[number - 1].candidate


def section_of(candidate: Candidate) -> dict[str, Any]:
    """Return a reading as the `source` section of a manifest, with no password in its addresses."""
    paths = [public_address(path) for path in candidate.settings.paths]
    return candidate.as_manifest() | ({"path": paths[0] if len(paths) == 1 else paths} if paths else {})


def described(candidate: Candidate, containers: list[str], listing: Listing) -> list[str]:
    """Return the summary's lines on how the source is read. They reach Prefect, so they name no class."""
    settings, label = candidate.settings, listing.label_field
    what = _in_words(candidate) + (f", inside {some_of(containers)}" if containers else "")
    splits = [split or "none" for split in dict.fromkeys(shard.split for shard in listing.shards)]
    labels = f'in "{label}"' if label else "none"
    if names := listing.features.get(label or "", {}).get("names"):
        are_folders = settings.kind == "folder" and listing.label_in_ids
        labels = f"{len(names):,} {'from folders' if are_folders else labels}"
    lines = [f"Read as {what}. Splits: {some_of(splits, 8)}. Labels: {labels}."]
    if listing.joined:
        lines.append(f"Joined: {'; '.join(listing.joined[:8])}.")
    if left_out := _left_out(listing):
        lines.append(f"Left out: {some_of(left_out)}.")
    return lines


def _left_out(listing: Listing) -> list[str]:
    """Return the names of the skipped files, without the private ones and the rows of joined tables."""
    skips = [one for one in listing.remarks if isinstance(one, Skip) and one.rule not in (JUNK, *PRIVATE_RULES)]
    return [skip.key for skip in skips if ", row " not in skip.key]


def _in_words(candidate: Candidate) -> str:
    settings = candidate.settings
    if settings.kind == "folder":
        return f"{candidate.layout or 'a folder'}, with a sample for each file"
    if settings.kind == "text":
        return f"text, with a sample for each {settings.unit or 'line'}"
    return _WHAT[str(settings.kind)] + (f' under "{settings.records}"' if settings.records else "")


def _offers(
    candidates: list[Candidate], proposals: Proposals, stated: SourceSettings, *, with_counts: bool
) -> list[_Offer]:
    """List the source by each reading, so that only those are offered which can be carried out."""
    offers: list[_Offer] = []
    failures: list[NraError] = []
    seen = []
    for candidate in candidates:
        if len(offers) == _MOST_OFFERED:
            break
        section = candidate.as_manifest()
        if section in seen:
            continue
        seen.append(section)
        try:
            listing = list_by(candidate.settings, stated, candidate.files_in(proposals.found))
            joins = candidate.settings.join
            # The offer says what it leaves out, so taking it must not fail for those rows.
            if isinstance(joins, list) and sum(map(lacks_its_file, listing.remarks)) > _MOST_ROWS_WITHOUT_FILES:
                candidate = candidate.with_settings(join=[replace(join, partial=True) for join in joins])
        except TransientError:
            raise
        except (SourceError, UsageError) as error:
            failures.append(error)
            continue
        if listing.shards:
            offers.append(_Offer(candidate, _lines_of(candidate, listing) if with_counts else []))
    # Storing every file whole is no answer to a source whose real reading has failed.
    has_a_real_offer = bool(offers) and (offers[0].candidate.settings.unit != "file" or stated.unit == "file")
    if failures and not has_a_real_offer:
        raise failures[0]
    return offers


def _lines_of(candidate: Candidate, listing: Listing) -> list[str]:
    first = f"{_count_of(candidate.settings, listing)}: {_in_words(candidate)}"
    if names := listing.features.get(listing.label_field or "", {}).get("names"):
        first += f", in the classes {some_of(names)}"
    lines = [first]
    if listing.example:
        lines.append(f"Such as: {listing.example}")
    if candidate.settings.split_values and candidate.settings.join:
        meanings = [f"{value} is {split}" for value, split in candidate.settings.split_values.items()]
        lines.append(f"Splits: {', '.join(meanings)}")
    rejects = [remark for remark in listing.remarks if isinstance(remark, Reject)]
    if rejects:
        lines.append(f"Sets aside {len(rejects):,}, such as {rejects[0].key}: {rejects[0].reason}")
    if left_out := _left_out(listing):
        lines.append(f"Leaves out: {some_of(left_out)}")
    return lines


def _count_of(settings: SourceSettings, listing: Listing) -> str:
    counts: Counter[str | None] = Counter()
    if settings.kind == "folder":
        for shard in listing.shards:
            counts[shard.split] += len(listed_samples(shard))
    elif any(shard.downloads for shard in listing.shards) or sum(one.size for one in listing.shards) > 2 * SHARD_BYTES:
        return f"The rows of {counted(len(listing.shards), 'shard')}"
    else:
        records = (record for shard in listing.shards for record in module_of(shard.kind).read(shard, settings, {}))
        try:
            counts.update(one.split for one in islice(records, _MOST_ROWS_COUNTED) if isinstance(one, Sample))
        except NraError as error:
            return f"{counted(counts.total(), 'sample')} before an error ({error.cause})"
    if settings.kind != "folder" and counts.total() > 0.99 * _MOST_ROWS_COUNTED:
        return f"At least {counted(counts.total(), 'sample')}"
    splits = ", ".join(f"{split} {count:,}" for split, count in islice(counts.items(), 8) if split)
    return counted(counts.total(), "sample") + (f" ({splits})" if splits else "")


def _refusal(offers: list[_Offer], origin: str) -> SourceError:
    if not offers:
        return SourceError(f"{origin} holds nothing to pack. Check the path.")
    doubts = list(dict.fromkeys(doubt for offer in offers for doubt in offer.candidate.doubts[:1]))
    is_guess = all(offer.candidate.doubts for offer in offers)
    why = f": {doubts[0]}" if is_guess else ", and nothing tells which is meant"
    lines = [f"{origin} is not read without your choice{why}. It can be read in these ways:"]
    # A doubt that holds for every reading is said once, above them.
    shared = [doubt for doubt in doubts[:1] if all(doubt in offer.candidate.doubts for offer in offers)]
    for number, offer in enumerate(offers, 1):
        lines.append(f"  {number}. {offer.lines[0]}")
        against = [f"In doubt: {doubt}" for doubt in offer.candidate.doubts if doubt not in shared]
        lines += [f"     {line}" for line in [*offer.lines[1:], *against[:1]]]
    advice = (
        "Choose with `pack --reading N`. `nra-pipeline init SOURCE --reading N` prints it as a manifest, where "
        "source.files can say any other layout."
    )
    readings = [section_of(offer.candidate) for offer in offers]
    return SourceError("\n".join([*lines, advice]), advice=advice, readings=readings)
