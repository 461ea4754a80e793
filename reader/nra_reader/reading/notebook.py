"""What a notebook shows for an archive, a view or a mixture: a summary, and a table of the first samples."""

import base64
from contextlib import suppress
from html import escape
from typing import Any

from nra_reader.errors import BadValue, NraError
from nra_reader.field_types import type_named
from nra_reader.field_types.base import Feature, Preview, class_name, short_text
from nra_reader.field_types.maps import picture_field_among
from nra_reader.field_types.pictures import drawn_preview
from nra_reader.format.records import KEY_FIELD
from nra_reader.limits import MiB
from nra_reader.reading.access import SampleAccess
from nra_reader.reading.columns import SPLIT
from nra_reader.units import counted

_SAMPLES = 5
_FIELDS = 12
_TURNS = 4
# Of a larger sample, such as a model's weights, only the key and the split are read.
_LARGEST_SHOWN = 8 * MiB
# These classes keep Jupyter from taking text between dollar signs for a formula.
_CLASSES = "tex2jax_ignore mathjax_ignore"
_CELL = '<td style="text-align: left; vertical-align: top; max-width: 30em; white-space: pre-wrap">'


def summary_html(access: SampleAccess, splits: dict[str, int]) -> str:
    """Return the summary and the first samples, as they are stored. `access` must not decode."""
    fields = list(access.features)[:_FIELDS]
    summary = counted(len(access), "sample")
    if splits:
        summary += f" ({', '.join(f'{name} {count:,}' for name, count in splits.items())})"
    if len(access.features) > _FIELDS:
        summary += f", with {_FIELDS} of {len(access.features):,} fields shown"
    heads = [KEY_FIELD, SPLIT, *(f"{name} ({access.features[name]['type']})" for name in fields)]
    head = "".join(f'<th style="text-align: left">{escape(name)}</th>' for name in heads)
    try:
        rows = "".join(f"<tr>{''.join(f'{_CELL}{cell}</td>' for cell in row)}</tr>" for row in _rows(access, fields))
    except NraError as error:
        rows = f'<tr><td colspan="{len(heads)}">{escape(str(error))}</td></tr>'
    page = (
        f'<div class="{_CLASSES}"><p><b>{escape(access.name)}</b>: {escape(summary)}</p>'
        f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>"
    )
    # A notebook is saved as UTF-8, which cannot hold half of a surrogate pair.
    return page.encode(errors="backslashreplace").decode()


def _rows(access: SampleAccess, fields: list[str]) -> list[list[str]]:
    """Return the markup of each cell of the first samples."""
    places = access.places(range(min(_SAMPLES, len(access))))
    small_places = [place for place, size in zip(places, access.sizes(places), strict=True) if size <= _LARGEST_SHOWN]
    samples = dict(zip(small_places, access.rows(small_places, fields, media=True), strict=True))
    rows = []
    for place, origin in zip(places, access.rows(places, [KEY_FIELD, SPLIT], media=False), strict=True):
        cells = [escape(origin[KEY_FIELD]), escape(origin[SPLIT] or "")]
        if place in samples:
            cells += _cells(samples[place], fields, access)
        else:
            cells.append("too large to show")
        rows.append(cells)
    return rows


def _cells(sample: dict[str, Any], fields: list[str], access: SampleAccess) -> list[str]:
    """Return the markup of each field's preview, with any boxes and masks drawn on the picture."""
    features = access.features
    previews = {name: _preview(sample[name], features[name]) for name in fields}
    images = [name for name in fields if features[name]["type"] == "image" and isinstance(sample[name], bytes)]
    picture = picture_field_among(images)
    with suppress(BadValue, ImportError):
        drawn = drawn_preview(sample, images, features)
        if drawn and picture:
            previews[picture] = Preview(image=drawn)
    return [_markup(preview) for preview in previews.values()]


def _preview(value: Any, feature: Feature) -> Preview:
    if value is None:
        return Preview()
    if feature["type"] == "label":
        return Preview(class_name(value, feature))
    kind = type_named(feature["type"])
    if kind.datasets_file_feature and not isinstance(value, bytes):
        # A source of a mixture has decoded the file.
        return Preview(short_text(value))
    try:
        return kind.preview(value, feature)
    except BadValue as error:
        return Preview(f"does not decode: {error}")
    except (ImportError, NraError):
        # The reader was installed without the extra that decodes this type.
        return Preview(short_text(value))


def _markup(preview: Preview) -> str:
    if preview.image:
        return f'<img alt="" style="max-height: 112px" src="data:image/jpeg;base64,{_encoded(preview.image)}">'
    if preview.audio:
        return f'<audio controls src="data:audio/mpeg;base64,{_encoded(preview.audio)}"></audio>'
    if preview.turns:
        lines = [f"<b>{escape(speaker)}</b> {escape(short_text(text))}" for speaker, text in preview.turns[:_TURNS]]
        if len(preview.turns) > _TURNS:
            lines.append("\N{HORIZONTAL ELLIPSIS}")
        return "<br>".join(lines)
    return escape(preview.text)


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()
