"""A file that is stored and read as bytes."""

from typing import Any

from nra_reader.field_types.base import PREVIEW_CHARACTERS, Feature, FieldType, Preview, short_text


class BinaryType(FieldType):
    is_media = True

    def preview(self, value: Any, feature: Feature) -> Preview:
        """Show the start of a file that is printable text, since a stock archive does not say which files are."""
        if not isinstance(value, bytes):
            return super().preview(value, feature)
        # A character takes up to four bytes.
        start = value[: 4 * PREVIEW_CHARACTERS].decode(errors="replace")
        characters = "".join(start[:PREVIEW_CHARACTERS].split())
        if characters and characters.isprintable() and "\N{REPLACEMENT CHARACTER}" not in characters:
            return Preview(short_text(start))
        return Preview()


TYPE = BinaryType()
