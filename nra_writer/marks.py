"""Byte order marks."""

import codecs

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a file's first bytes declare. The mark itself decodes to U+FEFF."""
    return next((encoding for mark, encoding in _MARKS if start.startswith(mark)), None)
