"""A sample as the page shows it: in brief as the report does, or in full."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from nra_reader.errors import ArchiveError, BadValue, UsageError
from nra_reader.field_types import type_named
from nra_reader.field_types.base import short_text, whole_text
from nra_reader.field_types.chats import Turn
from nra_reader.field_types.maps import picture_field_among
from nra_reader.field_types.pictures import drawn_preview
from nra_reader.format.described import Described, DescribedFile
from nra_reader.format.records import KEY_FIELD, Entry, Extent, File
from nra_reader.format.values import is_array
from nra_reader.media.excerpts import excerpt
from nra_reader.media.viewing import as_jpeg, thumbnail
from nra_reader.reading.archive import Archive
from nra_reader.reading.recordings import is_video
from nra_writer.quality.report.previews import LARGEST_SHOWN, caption_of, make_previews, own_files

_FULL_SIDE = 1600
_MOST_CHARACTERS = 200_000
_TURNS_IN_BRIEF = 4
_CONVERTED_SECONDS = 600


class ShownField(Struct, omit_defaults=True):
    """One field on the page. Its image is a JPEG and its audio an MP3, both of our own encoding."""

    field: str
    text: str = ""
    image: bytes = b""
    audio: bytes = b""
    turns: list[Turn] = []
    # The picture with its boxes and masks on it.
    drawn: bytes = b""
    # The element that plays the field's file, which the page asks for by ranges.
    player: Literal["audio", "video"] | None = None


def in_brief(archive: Archive, positions: Sequence[int]) -> list[list[ShownField]]:
    """Return the report's previews of these samples. A sample that cannot be read says why, and hides no other."""
    described = dict(zip(positions, _described(archive, positions), strict=True))
    try:
        previews = make_previews(archive, described, str)
    except ArchiveError as error:
        if len(positions) == 1:
            return [[ShownField("error", str(error))]]
        return [in_brief(archive, [position])[0] for position in positions]
    samples = []
    for position in positions:
        parts = previews[position].parts
        samples.append(
            [ShownField(part.field, part.text, part.image, part.audio, _brief(part.turns)) for part in parts]
        )
    return samples


def in_full(archive: Archive, position: int) -> list[ShownField]:
    """Return every field of a sample. Clips and large files are not read, and a clip is played by ranges."""
    (entry,) = archive.index.entries([position])
    (described,) = _described(archive, [position])
    players = {file.field: _player_of(file) for file in entry.files}
    to_read = [file for file in entry.files if file.size <= LARGEST_SHOWN and not players[file.field]]
    (fetched,) = archive.fetch_entries([Entry(entry.key, entry.label, to_read)])
    values = archive.access.sample_of(*fetched)
    files = own_files(described)
    shown = {}
    for name, value in values.items():
        file = files.get(name)
        if value is None and file:
            shown[name] = ShownField(name, caption_of(file), player=players[name])
        elif value is not None and name not in (KEY_FIELD, archive.index.label_field):
            shown[name] = _whole_field(name, value, archive.features[name], file)
    if any(file.size > LARGEST_SHOWN and file.field not in values for file in entry.files):
        shown[""] = ShownField("values", "They are too large to show.")
    images = [name for name, field in shown.items() if field.image]
    picture = picture_field_among(images)
    # The field of a damaged image says so already.
    with suppress(BadValue):
        if picture:
            shown[picture].drawn = drawn_preview(values, images, archive.features, _FULL_SIDE) or b""
    return sorted(shown.values(), key=lambda field: (not field.drawn, not (field.image or field.player)))


def playable_file(archive: Archive, position: int, field: str) -> File:
    """Return a sample's clip or video. No other file is ever sent as it is stored."""
    (entry,) = archive.index.entries([position])
    for file in entry.files:
        if file.field == field and _player_of(file):
            return file
    raise UsageError(f"{entry.key!r} has no clip or video in {field!r}.")


def pieces_of(file: File, span: range, read_chunk: Callable[[Extent], bytes]) -> Iterator[bytes]:
    """Yield a span of a file's bytes. A chunk is fetched only when it is asked for, so that a player can seek."""
    start = 0
    for extent in file.extents:
        if start < span.stop and start + extent.size > span.start:
            yield read_chunk(extent)[max(span.start - start, 0) : span.stop - start]
        start += extent.size


def converted_clip(archive: Archive, position: int, field: str) -> bytes:
    """Return a segment cut out of its recording, or a clip as an MP3 for a browser that cannot play its encoding."""
    file = playable_file(archive, position, field)
    if file.segment:
        (entry,) = archive.index.entries([position])
        (values,) = archive.present(archive.fetch_entries([Entry(entry.key, entry.label, [file])]))
        return bytes(values[field])
    if file.size > 8 * LARGEST_SHOWN:
        raise UsageError("This clip is too large to convert.")
    return excerpt(b"".join(archive.index.content.stream(file.extents)), _CONVERTED_SECONDS)


def _described(archive: Archive, positions: Sequence[int]) -> Iterator[Described]:
    """Yield what the index records of these samples' files, without their digests."""
    index = archive.index
    for entry, all_facts in zip(index.entries(positions), index.facts_at(positions), strict=True):
        with_facts = zip(entry.files, chain(all_facts, repeat(None)), strict=False)
        files = [DescribedFile(file.field, file.kind, file.size, b"", facts) for file, facts in with_facts]
        yield Described(entry.key, None, entry.label, files)


def _brief(turns: Sequence[Turn]) -> list[Turn]:
    brief = [Turn(short_text(speaker), short_text(text)) for speaker, text in turns[:_TURNS_IN_BRIEF]]
    if len(turns) > _TURNS_IN_BRIEF:
        brief.append(Turn("", f"and {len(turns) - _TURNS_IN_BRIEF:,} more"))
    return brief


def _player_of(file: File) -> Literal["audio", "video"] | None:
    if file.kind == "audio":
        return "audio"
    return "video" if is_video(file) else None


def _whole_field(name: str, value: Any, feature: dict[str, Any], file: DescribedFile | None) -> ShownField:
    """Return a field without the cuts that its preview makes."""
    try:
        if file and file.kind == "image":
            return ShownField(name, caption_of(file), as_jpeg(thumbnail(value, _FULL_SIDE)))
        preview = type_named(file.kind if file else feature["type"]).preview(value, feature)
    except BadValue as error:
        return ShownField(name, f"does not decode: {error}")
    if preview.turns:
        return ShownField(name, turns=[Turn(speaker, _bounded(text)) for speaker, text in preview.turns])
    if is_array(value):
        return ShownField(name, f"{preview.text}\n{np.array2string(value, threshold=4096)}")
    if isinstance(value, bytes):
        # The preview has text only for a file that is printable, such as an SVG.
        if file and not preview.text:
            return ShownField(name, caption_of(file))
        return ShownField(name, _bounded(whole_text(value)) if file else preview.text)
    if type_named(feature["type"]).is_loaded and isinstance(value, dict):
        members = [f"{member}: {item.tolist()}" for member, item in value.items() if is_array(item)]
        return ShownField(name, _bounded("\n".join([preview.text, *members])))
    return ShownField(name, _bounded(whole_text(value)))


def _bounded(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    return f"{text[:_MOST_CHARACTERS]}\n\N{HORIZONTAL ELLIPSIS} and {len(text) - _MOST_CHARACTERS:,} more characters"
