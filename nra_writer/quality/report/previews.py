"""Samples as the page shows them: thumbnails, excerpts and the start of each text."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from nra_reader.errors import ArchiveError
from nra_reader.format.described import Described, DescribedFile
from nra_reader.text import decode_text
from nra_reader.units import format_size
from nra_writer.quality import media
from nra_writer.quality.decoding import UnreadableError
from nra_writer.quality.duplicates.thorough.words import WORD
from nra_writer.quality.report.findings import Preview, PreviewField

if TYPE_CHECKING:
    from nra_reader.reading.archive import Archive

# A larger sample, such as a model's weights, is named but not read.
_LARGEST_SHOWN = 32 << 20
_AT_ONCE = 16
_MOST_FIELDS = 8
_MOST_CHARACTERS = 240
# A passage is sought by several phrases from its first characters, since some of its words may have been changed.
_PHRASE_WORDS = 6
_PHRASES = 16
_MOST_SOUGHT = 1000


def make_previews(
    archive: "Archive", samples: dict[int, Described], label_name: Callable[[int | str], str]
) -> dict[int, Preview]:
    """Read these samples from the archive, and return a preview of each by its position.

    A sample that is too large to read, or does not parse, gets only a caption for each of its files.
    """
    previews = {}
    small_positions = []
    for position, sample in samples.items():
        label = None if sample.label is None else label_name(sample.label)
        captions = [PreviewField(file.field, _caption(file)) for file in sample.files]
        previews[position] = Preview(sample.key, sample.split, label, captions)
        if sum(file.size for file in sample.files) <= _LARGEST_SHOWN:
            small_positions.append(position)
    label_field = archive.info.label_field
    for start in range(0, len(small_positions), _AT_ONCE):
        positions = small_positions[start : start + _AT_ONCE]
        for position, fetched in zip(positions, archive.fetch(positions), strict=True):
            # A build without checks may have stored text or JSON that does not parse.
            with suppress(ArchiveError):
                (values,) = archive.present([fetched])
                previews[position].parts = _preview_fields(samples[position], values, label_field)
    return previews


def at_passage(document: Preview, values: dict[str, Any], quoted: dict[str, Any]) -> Preview:
    """Return a document's preview with each text starting where it quotes another sample.

    `values` are the document's fields, and `quoted` the other sample's.
    """
    phrase_patterns = []
    for name, value in quoted.items():
        if name == "__key__":
            continue
        words = WORD.findall(_whole_text(value)[:_MOST_SOUGHT])
        for start in range(min(len(words) - _PHRASE_WORDS + 1, _PHRASES)):
            phrase = words[start : start + _PHRASE_WORDS]
            phrase_patterns.append(r"\W*".join(map(re.escape, phrase)))
    pattern = re.compile("|".join(phrase_patterns), re.IGNORECASE)
    parts = []
    for part in document.parts:
        text = _whole_text(values.get(part.field))
        match = pattern.search(text)
        if match and match.start() > 0:
            part = PreviewField(part.field, "\N{HORIZONTAL ELLIPSIS}" + _short_text(text[match.start() :]))
        parts.append(part)
    return replace(document, parts=parts)


def values_at(archive: "Archive", position: int, sample: Described) -> dict[str, Any]:
    """Read the fields of the sample at a position, or return {} if it is too large to show or cannot be read."""
    with suppress(ArchiveError):
        if sum(file.size for file in sample.files) <= _LARGEST_SHOWN:
            return dict(archive[position])
    return {}


def _whole_text(value: Any) -> str:
    """Return any value as text in full: bytes decoded, a list or a dict as JSON, and the rest by `str`."""
    if isinstance(value, bytes):
        return decode_text(value, errors="replace")
    nested = isinstance(value, list | tuple | dict)
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=_short_text) if nested else str(value)


def _preview_fields(sample: Described, values: dict[str, Any], label_field: str | None) -> list[PreviewField]:
    """Return previews of the first few of a sample's fields, those of bytes first.

    The key, the label and None are left out.
    """
    files = {file.field: file for file in sample.files}
    fields = [name for name, value in values.items() if value is not None and name not in ("__key__", label_field)]
    fields.sort(key=lambda name: not isinstance(values[name], bytes))
    return [_preview_field(name, values[name], files.get(name)) for name in fields[:_MOST_FIELDS]]


def _preview_field(field: str, value: Any, file: DescribedFile | None) -> PreviewField:
    """Return the preview of one field: a thumbnail or an excerpt with a caption for media, and otherwise short text.

    `file` is None for a field that has no file of its own.
    """
    if file is None or not isinstance(value, bytes):
        return PreviewField(field, _short_text(value))
    if file.kind == "binary":
        # A character takes up to four bytes.
        start = value[: 4 * _MOST_CHARACTERS].decode(errors="replace")
        if _reads_as_text(start):
            return PreviewField(field, _short_text(start))
    try:
        image = media.thumbnail(value) if file.kind == "image" else b""
        audio = media.excerpt(value) if file.kind == "audio" else b""
    except UnreadableError as error:
        return PreviewField(field, f"does not decode: {error}")
    return PreviewField(field, _caption(file), image, audio)


def _reads_as_text(start: str) -> bool:
    """Return whether the decoded start of a binary file is printable text, and so is worth showing.

    An archive that the stock tools wrote does not say which of its files are text.
    """
    characters = "".join(start[:_MOST_CHARACTERS].split())
    return bool(characters) and characters.isprintable() and "\N{REPLACEMENT CHARACTER}" not in characters


def _caption(file: DescribedFile) -> str:
    """Return a short description of a file: its format, its size in pixels or its duration if known, and its bytes."""
    facts = file.facts or {}
    words = [str(facts.get("format") or file.kind).lower()]
    if "width" in facts:
        words.append(f"{facts['width']}\N{MULTIPLICATION SIGN}{facts['height']}")
    if "duration" in facts:
        words.append(f"{facts['duration']:.1f} s")
    return ", ".join([*words, format_size(file.size).replace(" ", "\N{NO-BREAK SPACE}")])


def _short_text(value: Any) -> str:
    """Return a value as short text for the page: an array's type and shape, the size of bytes, or else its start."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array of shape {list(value.shape)}"
    if isinstance(value, bytes):
        return format_size(len(value))
    text = _whole_text(value)
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "\N{HORIZONTAL ELLIPSIS}"
