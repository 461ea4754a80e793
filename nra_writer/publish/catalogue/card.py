"""The dataset card. One marked section of it is ours, and is written from the catalogue alone."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from nra_reader.errors import PublishError
from nra_reader.text import decode_text
from nra_reader.units import counted, format_size
from nra_writer.publish.catalogue.card_code import CardCode
from nra_writer.publish.catalogue.copies import encrypted_name, is_stale
from nra_writer.publish.catalogue.front_matter import metadata_of, with_front_matter
from nra_writer.publish.catalogue.schema import (
    Catalogue,
    CatalogueEntry,
    FieldSummary,
    ReleasedArchive,
    ReleaseRecord,
)
from nra_writer.publish.targets.base import CATALOGUE, Repo, report_name
from nra_writer.quality.duplicates.counts import describe_duplicates

CARD = "README.md"
BEGIN = "<!-- nra-pipeline: begin. Write above this line or below the end: what lies between is rewritten. -->"
END = "<!-- nra-pipeline: end -->"

# This comment in our section records which keys of the front matter we set, with their values. The record is not kept
# in the YAML, because the Hub's editor rewrites that.
_OUR_METADATA_NOTE = re.compile(r"<!-- nra-pipeline set in the front matter: (.*) -->")
# A card with our section and without that comment is from an early nra-pipeline, which set just these keys.
_METADATA_WITHOUT_NOTE = {"tags": ["nra"], "viewer": False}
_METHOD = (
    "*Source* is the size of the source's files, and *deduplication* the stored files' size over that of the distinct "
    "ones. *First batch* runs from `nra_reader.open` to a first shuffled batch, and *read rate* is taken over the "
    "shuffled batches after it, for up to two seconds; both are from one run in one process, with every block checked "
    "and none decoded. From `disk` means the releasing machine's own file, probably in its page cache, so expect less "
    "over a network; from `network` means streamed from here to that machine."
)


def with_our_section(
    old: bytes | None, catalogue: Catalogue, repo: Repo | None, where: str, *, in_tag: bool = False
) -> bytes:
    """Return the card `old` with our section and our keys of the front matter rewritten from the catalogue.

    The owner's text and line endings are kept. `where` is the card's address, and `in_tag` says that the card lies in a
    tag's own folder.
    """
    before, after = split_card(old, where)
    newline = "\r\n" if "\r\n" in before + after else "\n"
    before, our_metadata = with_front_matter(before, metadata_of(catalogue), _our_last_metadata(old), newline)
    section = _section(catalogue, CardCode(catalogue, repo, where, in_tag=in_tag), our_metadata)
    return (before + section.replace("\n", newline) + after).encode()


def card_of_tag(catalogue: Catalogue, where: str) -> bytes:
    """Return a new card for a tag's own folder, with nothing but our front matter and our section."""
    front_matter, our_metadata = with_front_matter("", metadata_of(catalogue), {}, "\n")
    section = _section(catalogue, CardCode(catalogue, None, where, in_tag=True), our_metadata)
    return f"{front_matter}{section}\n".encode()


def split_card(content: bytes | None, where: str) -> tuple[str, str]:
    """Return the card's text before our section, and its text after it.

    A card without our section is split at its end, so that the section is appended. Raise PublishError if the card is
    not UTF-8 text, or if its begin and end comments are not one pair.
    """
    try:
        card = decode_text(content or b"")
    except UnicodeDecodeError:
        card = None
    if card is None or "\0" in card:
        raise PublishError(f"{where} is not UTF-8 text, so our section cannot be added to it. Save it as UTF-8.")
    markers = list(re.finditer(r"<!--\s*nra-pipeline: (begin|end)\b.*?-->", card, re.DOTALL))
    if not markers:
        newline = "\r\n" if "\r\n" in card else "\n"
        # A blank line sets our section off from the owner's text.
        if card.endswith("\n"):
            card += newline
        elif card:
            card += newline * 2
        return card, newline
    if [marker[1] for marker in markers] != ["begin", "end"]:
        raise PublishError(
            f"{where} must have one `nra-pipeline: begin` comment and then one `nra-pipeline: end`, so that your text "
            "can be told from ours. Put the missing one back, or delete them all."
        )
    begin, end = markers
    return card[: begin.start()], card[end.end() :]


def text(words: str) -> str:
    """Escape a user's words as one line of Markdown that shows just those words.

    The result must not be put at the start of a line, where `#` or `-` would still be markup.
    """
    # Control characters and lone surrogates become spaces.
    visible = re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", words)
    # Unicode's bidirectional controls are removed, since they would reverse the rest of the table's row.
    line = " ".join(re.sub("[\u202a-\u202e\u2066-\u2069]", "", visible).split())
    return re.sub(r"[\\`*_\[\]<>&|~$]", lambda match: f"&#{ord(match[0])};", line)


def _our_last_metadata(content: bytes | None) -> Mapping[str, Any]:
    """Return the front matter keys and values that we set when the card was last written, as the card records them."""
    card = decode_text(content or b"")
    note = _OUR_METADATA_NOTE.search(card)
    if note:
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(note[1], type=dict[str, str | bool | list[str]])
    return _METADATA_WITHOUT_NOTE if "nra-pipeline: begin" in card else {}


def _section(catalogue: Catalogue, code: CardCode, our_metadata: Mapping[str, Any]) -> str:
    """Return the Markdown of our whole section. `our_metadata` is what we set in the front matter."""
    release = catalogue.releases[-1] if catalogue.releases else None
    archive_rows = [_archive_row(file, entry) for file, entry in catalogue.archives.items()]
    source_rows = [_source_row(file, entry) for file, entry in catalogue.archives.items()]
    paragraphs = [
        BEGIN,
        f"<!-- nra-pipeline set in the front matter: {json.dumps(our_metadata)} -->",
        *code.quick_start(),
        "## Archives",
        f"These are NRA archives, written by nra-pipeline. `{CATALOGUE}` has the SHA-256 of every file, "
        "and how each archive was made.",
        _table(("Archive", "Samples", "Size", "Key", "Findings", "About"), archive_rows),
        *_stale_warnings(catalogue, release),
        *_feature_paragraphs(catalogue),
        "### Sources and terms",
        _table(("Archive", "Source", "Licence", "Credit"), source_rows),
    ]
    if release:
        paragraphs += _release_paragraphs(release, catalogue.releases[:-1])
    paragraphs += [*code.usage(), END]
    return "\n\n".join(paragraphs)


def _stale_warnings(catalogue: Catalogue, latest_release: ReleaseRecord | None) -> Iterable[str]:
    """Yield a paragraph for each plain copy that is older than its encrypted archive."""
    for file in catalogue.archives:
        if is_stale(catalogue, file):
            warning = f"**`{file}` is stale.** `{encrypted_name(file)}` has changed since this plain copy was made."
            if latest_release and file in latest_release.archives:
                warning += " Under a release's tag, the two agree."
            yield warning


def _archive_row(file: str, entry: CatalogueEntry) -> Sequence[str]:
    """Return an archive's cells in the card's table of archives: name, samples, size, key, findings, description."""
    counts = entry.counts
    samples = f"{counts.samples:,}"
    if counts.splits:
        splits = ", ".join(f"{text(name)} {count:,}" for name, count in counts.splits.items())
        samples += f" ({splits})"
    size = format_size(entry.total_size)
    if entry.volumes:
        size += f" in {counted(len(entry.volumes), 'volume')}"
    fingerprint = text(entry.key_fingerprint or "") if entry.encrypted else "none: plain"
    findings = []
    if counts.quality:
        findings.append(describe_duplicates(counts.quality))
    if counts.rejected:
        findings.append(f"{counts.rejected:,} rejected")
    if counts.dropped:
        findings.append(f"{counts.dropped:,} dropped")
    if entry.purged:
        findings.append(f"{entry.purged.samples:,} of those by a purge")
    if entry.report:
        findings.append(f"[report]({report_name(file)})")
    return f"`{file}`", samples, size, fingerprint, ", ".join(findings), text(entry.description)


def _feature_paragraphs(catalogue: Catalogue) -> Iterable[str]:
    """Yield the card's paragraphs on fields and labels, with a table row for each field of each plain archive."""
    yield "### Fields and labels"
    rows = []
    for file, entry in catalogue.archives.items():
        for name, field in (entry.features or {}).items():
            rows.append((f"`{file}`", text(name), text(field.type), _labels(field)))
    if rows:
        yield _table(("Archive", "Field", "Type", "Label names, from 0"), rows)
    note = "Once an archive is open, `data.features` has them all."
    if any(entry.encrypted for entry in catalogue.archives.values()):
        note += " Those of an encrypted archive are not shown here, since they need its key."
    yield note


def _labels(field: FieldSummary) -> str:
    """Return the table cell with a field's label names, and with the number of those that the catalogue leaves out."""
    cell = ", ".join(map(text, field.names))
    omitted = field.classes - len(field.names)
    if omitted > 0:
        cell += f", and {omitted:,} more"
    return cell


def _source_row(file: str, entry: CatalogueEntry) -> Sequence[str]:
    """Return an archive's cells in the card's table of sources: name, source, licence and credit."""
    source = "not stated"
    if entry.build and entry.build.source:
        source = entry.build.source
        if entry.build.commit:
            source += f" at {entry.build.commit[:12]}"
    return f"`{file}`", text(source), text(entry.license) or "not stated", text(entry.credit) or "not stated"


def _release_paragraphs(release: ReleaseRecord, earlier: Sequence[ReleaseRecord]) -> Iterable[str]:
    """Yield the card's paragraphs on the latest release: its purges, figures and changes, and the earlier tags."""
    yield f"## Release `{release.tag}`"
    yield f"The release `{release.name}` of {text(release.published[:10])}. {text(release.description)}".rstrip()
    for file, archive in release.archives.items():
        purged = archive.purged
        if purged:
            yield f"**`{file}` was altered** on {text(purged.date[:10])}: {counted(purged.samples, 'sample')} purged."
    heads = ("Archive", "Size", "Of source", "Deduplication", "First batch", "Read rate", "From")
    yield _table(heads, [_figures_row(file, archive) for file, archive in release.archives.items()])
    machines = sorted({archive.reading.machine for archive in release.archives.values() if archive.reading})
    method = _METHOD
    if machines:
        method += f" Measured on {text('; '.join(machines))}."
    yield method
    if release.previous:
        yield f"### Changes since `{release.previous}`"
        yield _table(("Archive", "Change"), ((f"`{file}`", text(change)) for file, change in release.changes.items()))
    if earlier:
        tags = ", ".join(f"`{other.tag}`" for other in reversed(earlier))
        yield f"Earlier releases: {tags}."


def _figures_row(file: str, archive: ReleasedArchive) -> Sequence[str]:
    """Return a released archive's cells in the card's table of figures: its sizes, and then its read speeds."""
    share_of_source = ""
    if archive.source_bytes:
        share_of_source = f"{archive.size / archive.source_bytes:.1%} of {format_size(archive.source_bytes)}"
    deduplication = ""
    if archive.unique_bytes:
        deduplication = f"{archive.file_bytes / archive.unique_bytes:.2f} to 1"
    size_cells = (f"`{file}`", format_size(archive.size), share_of_source, deduplication)
    speed = archive.reading
    if speed is None:
        return *size_cells, "not measured", "not measured", ""
    batch = counted(speed.batch_size, speed.unit.removesuffix("s"))
    first_batch = f"{speed.first_batch_seconds * 1000:,.1f} ms for {batch}"
    read_rate = f"{speed.per_second:,.0f} {speed.unit}/s, {format_size(speed.bytes_per_second)}/s"
    place = "disk" if speed.place == "disk" else "network"
    return *size_cells, first_batch, read_rate, place


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table of cells that are escaped already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))
