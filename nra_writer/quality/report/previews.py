"""Samples as the page shows them: thumbnails, excerpts and the start of each text."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nra_reader.errors import ArchiveError, BadValue
from nra_reader.field_types import type_named
from nra_reader.field_types.base import Feature, short_text, whole_text
from nra_reader.field_types.maps import picture_field_among
from nra_reader.field_types.objects import Objects
from nra_reader.field_types.pictures import drawn_preview
from nra_reader.format.described import Described, DescribedFile
from nra_reader.format.records import ONE_VALUE
from nra_reader.reading.columns import Features
from nra_reader.reading.recordings import StoredVideo
from nra_reader.reading.samples import with_stored_videos
from nra_reader.units import format_size
from nra_writer.quality.duplicates.thorough.words import WORD
from nra_writer.quality.report.findings import PreviewField, SamplePreview

if TYPE_CHECKING:
    from nra_reader.reading.archive import Archive

# A larger sample, such as a model's weights, is named but not read.
LARGEST_SHOWN = 32 << 20
_AT_ONCE = 16
_MOST_FIELDS = 8
# A passage is sought by several phrases from its first characters, since some of its words may have been changed.
_PHRASE_WORDS = 6
_PHRASES = 16
_MOST_SOUGHT = 1000


def make_previews(
    archive: "Archive", samples: dict[int, Described], label_name: Callable[[int | str], str]
) -> dict[int, SamplePreview]:
    """Read these samples from the archive, and return a preview of each by its position.

    A sample that is too large to read, or does not parse, gets only a caption for each of its files.
    """
    # A strip needs only a few frames, so a video of any size is shown.
    archive = with_stored_videos(archive)
    previews = {}
    small_positions = []
    for position, sample in samples.items():
        label = None if sample.label is None else label_name(sample.label)
        captions = [PreviewField(file.field, caption_of(file)) for file in sample.files]
        previews[position] = SamplePreview(sample.key, sample.split, label, captions)
        if sum(file.size for file in sample.files if not _is_read_in_part(file)) <= LARGEST_SHOWN:
            small_positions.append(position)
    label_field = archive.index.label_field
    for start in range(0, len(small_positions), _AT_ONCE):
        positions = small_positions[start : start + _AT_ONCE]
        for position, fetched in zip(positions, archive.fetch(positions), strict=True):
            # A build without checks may have stored text or JSON that does not parse.
            with suppress(ArchiveError):
                (values,) = archive.present([fetched])
                previews[position].parts = _preview_fields(samples[position], values, label_field, archive.features)
    return previews


def at_passage(document: SamplePreview, values: dict[str, Any], quoted: dict[str, Any]) -> SamplePreview:
    """Return a document's preview with each text starting where it quotes another sample.

    `values` are the document's fields, and `quoted` the other sample's.
    """
    phrase_patterns = []
    for name, value in quoted.items():
        if name == "__key__":
            continue
        words = WORD.findall(whole_text(value)[:_MOST_SOUGHT])
        for start in range(min(len(words) - _PHRASE_WORDS + 1, _PHRASES)):
            phrase = words[start : start + _PHRASE_WORDS]
            phrase_patterns.append(r"\W*".join(map(re.escape, phrase)))
    pattern = re.compile("|".join(phrase_patterns), re.IGNORECASE)
    parts = []
    for part in document.parts:
        text = whole_text(values.get(part.field))
        match = pattern.search(text)
        if match and match.start() > 0:
            part = PreviewField(part.field, "\N{HORIZONTAL ELLIPSIS}" + short_text(text[match.start() :]))
        parts.append(part)
    return replace(document, parts=parts)


def values_at(archive: "Archive", position: int, sample: Described) -> dict[str, Any]:
    """Read the fields of the sample at a position, or return {} if it is too large to show or cannot be read."""
    with suppress(ArchiveError):
        if sum(file.size for file in sample.files) <= LARGEST_SHOWN:
            return dict(archive[position])
    return {}


def own_files(sample: Described) -> dict[str, DescribedFile]:
    """Return a sample's files by field, without those in which an edit has stored a plain value."""
    return {file.field: file for file in sample.files if file.kind != ONE_VALUE}


def _preview_fields(
    sample: Described, values: dict[str, Any], label_field: str | None, features: Features
) -> list[PreviewField]:
    """Return previews of the first few of a sample's fields, those of bytes first, and its picture drawn on.

    The key, the label and None are left out.
    """
    files = own_files(sample)
    fields = [name for name, value in values.items() if value is not None and name not in ("__key__", label_field)]
    fields.sort(
        key=lambda name: (not isinstance(values[name], bytes | StoredVideo), not isinstance(values[name], Objects))
    )
    previews = [_preview_field(name, values[name], features[name], files.get(name)) for name in fields[:_MOST_FIELDS]]
    image_fields = [file.field for file in sample.files if file.kind == "image"]
    # The preview of a damaged image says so already.
    with suppress(BadValue):
        drawn = drawn_preview(values, image_fields, features)
        for preview in previews:
            if drawn and preview.field == picture_field_among(image_fields):
                preview.image = drawn
    return previews


def _preview_field(field: str, value: Any, feature: Feature, file: DescribedFile | None) -> PreviewField:
    """Return the preview that a field's type gives. A file that it has no words for gets a caption.

    `file` is None for a field that has no file of its own.
    """
    is_video = isinstance(value, StoredVideo)
    kind = type_named("video") if is_video else type_named(file.kind if file else feature["type"])
    try:
        preview = kind.preview(value, feature)
    except BadValue as error:
        return PreviewField(field, f"does not decode: {error}")
    text = caption_of(file) if file and isinstance(value, bytes | StoredVideo) and not preview.text else preview.text
    return PreviewField(field, text, preview.image, preview.audio, preview.turns, is_strip=is_video)


def _is_read_in_part(file: DescribedFile) -> bool:
    return file.kind == "video" or "start" in (file.facts or ())


def caption_of(file: DescribedFile) -> str:
    """Return a short description of a file: its format, its size in pixels or its duration if known, and its bytes."""
    facts = file.facts or {}
    words = [str(facts.get("format") or file.kind).lower()]
    if "width" in facts:
        words.append(f"{facts['width']}\N{MULTIPLICATION SIGN}{facts['height']}")
    if "duration" in facts:
        words.append(f"{facts['duration']:.1f} s")
    if "start" in facts:
        return ", ".join([*words, f"from {facts['start']:.1f} s"])
    return ", ".join([*words, format_size(file.size).replace(" ", "\N{NO-BREAK SPACE}")])
