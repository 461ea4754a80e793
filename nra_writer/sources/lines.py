"""Text as people save it: compressed or not, in any encoding, with any line ends, and read a piece at a time."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from nra_writer.errors import DamagedShardError, SourceError
from nra_writer.formats import COMPRESSIONS, split_extension
from nra_writer.limits import MAX_MEMBER_BYTES, MiB
from nra_writer.marks import marked_encoding
from nra_writer.sources.files import HEAD_BYTES, SHARD_BYTES, File, damaged
from nra_writer.sources.streams import UNPACKING_ERRORS, unpacked, window

# Stands in decoded text for bytes that are not valid. No valid text holds it.
INVALID = "\udcff"
codecs.register_error("nra-mark", lambda error: (INVALID, cast(UnicodeDecodeError, error).end))

# A line is in memory several times over.
MAX_LINE_BYTES = MAX_MEMBER_BYTES // 8
_ROWS_A_PIECE = 100_000
# The first byte and the end of a piece. None is the end of the file.
Span = tuple[int, int | None]
WHOLE: Span = (0, None)


def head_of(file: File, path: Path | None = None) -> bytes:
    with file.open(path) as raw:
        stream, head = unpacked(raw), b""
        try:
            while len(head) < HEAD_BYTES and (more := stream.read1(HEAD_BYTES - len(head))):  # type: ignore[attr-defined]
                head += more
        except UNPACKING_ERRORS:
            pass  # Reading the file itself finds this again, and says where.
        return head


def pieces_of(files: list[File]) -> Callable[[File], list[Span]]:
    """Cuts files of lines by size. The first large file's lines set the size, so that short ones make no huge shard."""
    large = next((file for file in files if file.size > 2 * MiB and not is_packed(file)), None)
    head = head_of(large) if large else b""
    ideal = _ROWS_A_PIECE * len(head) // (head.count(b"\n") + 1)
    step = max(MiB, min(SHARD_BYTES, 1 << ideal.bit_length()))

    def cut(file: File) -> list[Span]:
        starts = [0] if is_packed(file) else list(range(0, max(1, file.size - step // 2), step))
        return list(zip(starts, [*starts[1:], None], strict=True))

    return cut


def is_packed(file: File) -> bool:
    return split_extension(file.name)[1] in COMPRESSIONS


class Text:
    """One file's text. `head` is its start, decoded."""

    def __init__(self, file: File, path: Path | None, encoding: str | None) -> None:
        self._file, self._path = file, path
        head = head_of(file, path)
        self.encoding = _encoding(file.name, head, encoding)
        self.head = head.decode(self.encoding, "nra-mark").removeprefix("\ufeff")
        self.invalid = f"it is not valid {self.encoding}: set source.encoding if the file is in another"
        # Only then can a piece be found by looking for a line feed among the bytes.
        self.can_be_cut = "\n".encode(self.encoding) == b"\n" and "2022" not in self.encoding

    @contextmanager
    def lines(
        self, span: Span = WHOLE, *, newline: str | None = None, opens: Callable[[str], object] | None = None
    ) -> Iterator[Iterator[str]]:
        """The lines that start within `span`. With `opens`, a piece starts only at two lines that it accepts."""
        with ExitStack() as stack:
            raw = stack.enter_context(self._file.open(self._path))
            stream = unpacked(raw)
            if stream is raw and self.can_be_cut and span != WHOLE:
                start, end = (self._boundary(raw, offset, opens) for offset in span)
                raw.seek(start or 0)
                stream = raw if end is None else window(raw, end)
            elif span[0]:
                # The first piece has taken the whole file.
                stream = io.BytesIO()
            text = io.TextIOWrapper(stream, self.encoding, "nra-mark", newline)
            try:
                yield self._limited(text, first=not span[0])
            except UNPACKING_ERRORS as error:
                raise damaged(self._file.name, f"before byte {raw.tell():,}", error) from None

    def _limited(self, text: io.TextIOWrapper, *, first: bool) -> Iterator[str]:
        for line in iter(partial(text.readline, MAX_LINE_BYTES), ""):
            if len(line) == MAX_LINE_BYTES:
                raise DamagedShardError(
                    f"{self._file.name} has a line over the limit of {MAX_LINE_BYTES:,} characters.\n"
                    "Store the file whole, with source.unit set to file."
                )
            if first:
                line, first = line.removeprefix("\ufeff"), False
            yield line

    def _boundary(self, raw: BinaryIO, offset: int | None, opens: Callable[[str], object] | None) -> int | None:
        if not offset:
            return offset
        raw.seek(offset - 1)
        while (rest := raw.readline(MiB)) and not rest.endswith(b"\n"):
            pass
        position = raw.tell()
        line = raw.readline(MAX_LINE_BYTES) if opens else b""
        while line and opens:
            following = raw.readline(MAX_LINE_BYTES)
            if opens((line + following).decode(self.encoding, "nra-mark").replace("\r\n", "\n")):
                break
            position, line = position + len(line), following
        return position


def _encoding(name: str, head: bytes, given: str | None) -> str:
    if marked := marked_encoding(head):
        return marked
    if given:
        found = codecs.lookup(given).name
        return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(found, found)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SourceError(f"{name} is a workbook or a zip file, not text. Save it as CSV, or unpack it.")
    if head[:64].count(0) * 5 > len(head[:64]):
        order = "be" if head[0:64:2].count(0) > head[1:64:2].count(0) else "le"
        raise SourceError(
            f"{name} is not text, or is UTF-16 with no byte order mark. Set source.encoding to utf-16-{order}, "
            "or leave the file out with source.exclude."
        )
    text = (
        codecs.getincrementaldecoder("utf-8")("nra-mark").decode(head)
        if len(head) == HEAD_BYTES
        else head.decode("utf-8", "nra-mark")
    )
    # Stray bad bytes among good UTF-8 cost their lines alone. With little else, the whole file is in another encoding.
    if (bad := text.count(INVALID)) and bad * 2 > len(text) - len(text.encode("ascii", "ignore")):
        line = text.count("\n", 0, text.index(INVALID)) + 1
        raise SourceError(
            f"{name} is not UTF-8 (see line {line}). Set source.encoding to its encoding, which from Windows is "
            "often cp1252, or to utf-8 to set the bad lines aside."
        )
    return "utf-8"
