"""Turns bytes into text: by the byte order mark if there is one, else in the stated encoding, else as UTF-8.

This module also holds the one rule for whether bytes are text at all.
"""

import codecs
from collections.abc import Iterable
from itertools import chain
from typing import cast

from charset_normalizer.utils import identify_sig_or_bom

BYTE_ORDER_MARK = "\ufeff"
# The codec error handler named MARK_INVALID puts INVALID in the place of invalid bytes. No valid text holds INVALID.
INVALID = "\udcff"
MARK_INVALID = "nra-mark"
codecs.register_error(MARK_INVALID, lambda error: (INVALID, cast(UnicodeDecodeError, error).end))

# The marks that are trusted. The library also knows a mark of UTF-7, but plain ASCII text can start with that.
_CODEC_OF_MARK = {"utf_8": "utf-8", "utf_16": "utf-16", "utf_32": "utf-32"}
# These codecs expect a mark. A file that has none is read with the codec beside each.
_CODEC_WITHOUT_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}


def marked_encoding(start: bytes) -> str | None:
    """Return the encoding that a file's byte order mark names, or None if the file starts with no mark."""
    encoding, _ = identify_sig_or_bom(start)
    return _CODEC_OF_MARK.get(encoding or "")


def decode_text(content: bytes, encoding: str = "utf-8", errors: str = "strict") -> str:
    """Return the text of a whole file, without its byte order mark. A mark overrides `encoding`."""
    return content.decode(marked_encoding(content) or encoding, errors).removeprefix(BYTE_ORDER_MARK)


def stream_encoding(start: bytes, stated: str | None) -> tuple[str, int]:
    """Return the codec for a file that is decoded piece by piece, and the number of bytes to skip at its start.

    What remains decodes to the text that `decode_text` gives. The UTF-16 and UTF-32 codecs drop a mark themselves, so
    only a mark that the codec would leave in the text is skipped.
    """
    name = codecs.lookup(stated or "utf-8").name
    encoding = marked_encoding(start) or _CODEC_WITHOUT_MARK.get(name, name)
    _, mark = identify_sig_or_bom(start)
    # UTF-7's mark, the only one in ASCII, does not end on a whole byte.
    if not mark.isascii() and start[:8].decode(encoding, "ignore").startswith(BYTE_ORDER_MARK):
        return encoding, len(mark)
    return encoding, 0


def is_text(pieces: Iterable[bytes], *, is_whole: bool = True, allowed_faults: int = 0) -> bool:
    """Tell whether a file's bytes are text: valid in the encoding that its byte order mark names, or else in UTF-8.

    `pieces` are the bytes in order, with any mark whole in the first piece. Unless `is_whole`, they are only the file's
    start, and may end within a character. Up to `allowed_faults` invalid byte sequences are forgiven.
    """
    pieces = iter(pieces)
    first = next(pieces, b"")
    encoding = marked_encoding(first)
    # UTF-16 without its mark would pass for UTF-8, with a NUL beside each letter.
    if not encoding and b"\0" in first[:2]:
        return False
    errors = MARK_INVALID if allowed_faults else "strict"
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")(errors)
    try:
        faults = sum(decoder.decode(piece).count(INVALID) for piece in chain([first], pieces))
        faults += decoder.decode(b"", final=is_whole).count(INVALID)
    except UnicodeError:
        return False
    return faults <= allowed_faults
