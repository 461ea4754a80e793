"""Text as people save it: compressed or not, in any encoding, with any line ends, and read a piece at a time."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import BinaryIO

from nra_reader.errors import DamagedShardError, SourceError
from nra_reader.limits import MAX_MEMBER_BYTES, MiB
from nra_reader.text import INVALID, MARK_INVALID, is_text, marked_encoding, stream_encoding
from nra_writer.formats import COMPRESSIONS, split_extension
from nra_writer.sources.containers.members import open_stretches
from nra_writer.sources.containers.streams import UNPACKING_ERRORS, unpacked
from nra_writer.sources.files import HEAD_BYTES, SHARD_BYTES, SourceFile, damaged

# A line's limit is below a file's, since a line is in memory several times over.
MAX_LINE_BYTES = MAX_MEMBER_BYTES // 8
_ROWS_A_PIECE = 100_000
_BATCH_BYTES = 256 * 1024
# The first byte and the end of a piece. None is the end of the file.
Span = tuple[int, int | None]
WHOLE: Span = (0, None)
# For the one file whose lines this process counted last: the offset that it reached, and the lines before that.
_last_line_count: dict[object, tuple[int, int]] = {}


def head_of(file: SourceFile, path: Path | None = None) -> bytes:
    """Return a file's first 256 KiB, decompressed if it is compressed. `path` is a local copy to read."""
    with file.open(path) as raw:
        head = b""
        try:
            stream = unpacked(raw)
            while len(head) < HEAD_BYTES and (more := stream.read1(HEAD_BYTES - len(head))):  # type: ignore[attr-defined]
                head += more
        except UNPACKING_ERRORS:
            pass  # Reading the whole file finds the damage again, and says where.
        return head


def pieces_of(files: list[SourceFile]) -> Callable[[SourceFile], list[Span]]:
    """Return a function that cuts any of these files of lines into spans of bytes, one for each shard.

    The span's size comes from the lines of the first large file, so that short lines make no shard of millions of rows.
    It is a power of two from 1 to 32 MiB. A compressed file stays whole.
    """
    large_file = next((file for file in files if file.size > 2 * MiB and not is_packed(file)), None)
    head = head_of(large_file) if large_file else b""
    ideal_bytes = _ROWS_A_PIECE * len(head) // (head.count(b"\n") + 1)
    piece_bytes = max(MiB, min(SHARD_BYTES, 1 << ideal_bytes.bit_length()))

    def cut(file: SourceFile) -> list[Span]:
        starts = [0] if is_packed(file) else list(range(0, max(1, file.size - piece_bytes // 2), piece_bytes))
        return list(zip(starts, [*starts[1:], None], strict=True))

    return cut


def lines_in(file: SourceFile) -> int:
    """Estimate a file's number of lines from its start. A compressed file is taken to unpack to four times its size."""
    head = head_of(file)
    unpacked_size = 4 * file.size if is_packed(file) else file.size
    return head.count(b"\n") * unpacked_size // max(len(head), 1)


def is_packed(file: SourceFile) -> bool:
    """Tell whether a file is compressed, or is in a zip, and so can be read only from its start."""
    return split_extension(file.name)[1] in COMPRESSIONS or bool(file.member and file.member.method is not None)


class TextFile:
    """One file's text, without its byte order mark, and with INVALID in the place of any invalid bytes.

    `head` is the text's start, and `invalid` is the reason for rejecting a row that holds INVALID. With no stated
    `encoding` and no mark, a file that is not UTF-8 text is refused.
    """

    def __init__(self, file: SourceFile, path: Path | None, encoding: str | None) -> None:
        self.name = file.name
        self._file = file
        self._path = path
        # The offset in the file of the piece that is being read.
        self._piece_start = 0
        if not file.size and not file.remote and split_extension(file.name)[1] in COMPRESSIONS:
            raise damaged(file.name, "at its start", "it has no bytes at all")
        head = head_of(file, path)
        is_whole = len(head) < HEAD_BYTES
        self.encoding, self._mark_length = stream_encoding(head, encoding)
        decoder = codecs.getincrementaldecoder(self.encoding)(MARK_INVALID)
        self.head = decoder.decode(head[self._mark_length :], is_whole)
        # A file of nothing but a mark, as Notepad saves an empty one, has one empty line.
        self._is_only_a_mark = self._mark_length > 0 and not self.head
        if not encoding and not marked_encoding(head):
            self._require_text(head, is_whole)
        self.invalid = f"it is not valid {self.encoding}: set source.encoding if the file is in another"
        # A piece's start is found by looking for a line feed among the bytes. That fails in UTF-16 and UTF-32, and in
        # the ISO-2022 encodings, which have a state.
        self.can_be_cut = "\n".encode(self.encoding) == b"\n" and "2022" not in self.encoding

    @contextmanager
    def lines(
        self, span: Span = WHOLE, *, newline: str | None = None, opens: Callable[[str], object] | None = None
    ) -> Iterator[Iterator[str]]:
        """Provide the lines that start within `span`, with their line ends. The arguments are those of `stream`."""
        with self.stream(span, newline=newline, opens=opens) as text:
            yield iter([""]) if self._is_only_a_mark else self._limited_lines(text)

    def line_batches(self, span: Span) -> Iterator[list[str]]:
        """Yield the lines that start within `span`, without their ends, many at a time. It needs `can_be_cut`."""
        if self._is_only_a_mark:
            yield [""]
        for piece in self._whole_lines(span):
            encoded_lines = piece.splitlines() if b"\r" in piece else piece.removesuffix(b"\n").split(b"\n")
            # Each line is decoded by itself, since one wide character would widen a whole batch, at twice the cost.
            lines = list(map(str, encoded_lines, repeat(self.encoding), repeat(MARK_INVALID)))
            if len(piece) >= MAX_LINE_BYTES:
                line_end_length = 1 if piece.endswith((b"\n", b"\r")) else 0
                self._require_short(max(map(len, lines)) + line_end_length)
            yield lines

    def _whole_lines(self, span: Span) -> Iterator[bytes]:
        """Yield the bytes of a span in pieces that each end at a line's end. Raise if a line is over the limit."""
        unfinished_line = [b""]
        unfinished_characters = 0
        with self.stream(span) as text:
            while piece := bytes(text.buffer.read(_BATCH_BYTES)):
                # A carriage return at the very end may be half of a line end.
                end = max(piece.rfind(b"\n"), piece.rfind(b"\r", 0, -1)) + 1
                if end:
                    yield b"".join([*unfinished_line, piece[:end]])
                    unfinished_line = [piece[end:]]
                    unfinished_characters = 0
                else:
                    unfinished_line.append(piece)
                    # A character that is cut in two counts up to three too many.
                    unfinished_characters += len(str(piece, self.encoding, MARK_INVALID)) - 3
                    self._require_short(unfinished_characters)
        if any(unfinished_line):
            yield b"".join(unfinished_line)

    @contextmanager
    def stream(
        self, span: Span = WHOLE, *, newline: str | None = None, opens: Callable[[str], object] | None = None
    ) -> Iterator[io.TextIOWrapper]:
        """Provide the text of the lines that start within `span` as a stream. `newline` is as for `open`.

        With `opens`, each end of the span moves on to a line that starts a unit, such as an article: `opens` is given
        a line and the next, and tells whether they do. A file that cannot be cut belongs whole to its first span.
        """
        is_first_piece = not span[0]
        with ExitStack() as stack:
            raw = stack.enter_context(self._file.open(self._path))
            with self._file.explaining_damage():
                stream = unpacked(raw)
            if stream is raw and self.can_be_cut and span != WHOLE:
                start, end = (self._boundary(raw, offset, opens) for offset in span)
                self._piece_start = raw.seek(start or 0)
                if end is not None:
                    stream = open_stretches(raw, self._piece_start, None, end - self._piece_start)
            elif not is_first_piece:
                stream = io.BytesIO()
            try:
                if is_first_piece and self._mark_length:
                    stream.read(self._mark_length)
                yield io.TextIOWrapper(stream, self.encoding, MARK_INVALID, newline)
            except UNPACKING_ERRORS as error:
                raise damaged(self._file.name, f"before byte {raw.tell():,}", error) from None

    def line_in_file(self, line: int) -> int:
        """Return a line's number in the file, from its number in the piece that is being read.

        This reads the file up to the piece, so it is only for error messages.
        """
        if not self._piece_start:
            return line
        # A worker's pieces come in order, so counting goes on from its last count, and reads the file once at most.
        version = (self._file.location, self._file.name, self._file.stamp)
        offset, lines = _last_line_count.get(version, (0, 0))
        if offset > self._piece_start:
            offset = lines = 0
        with self._file.open(self._path) as raw:
            raw.seek(offset)
            while offset < self._piece_start and (piece := raw.read(min(MiB, self._piece_start - offset))):
                offset = offset + len(piece)
                lines = lines + piece.count(b"\n")
        _last_line_count.clear()
        _last_line_count[version] = offset, lines
        return lines + line

    def _require_text(self, head: bytes, is_whole: bool) -> None:
        """Raise unless the file's start, `head`, is UTF-8 text. The message says which setting would read it."""
        # A stray bad byte costs only its line. Where bad bytes outnumber the good letters outside ASCII, the file is in
        # another encoding, and every line with such a letter would be lost.
        letters_outside_ascii = len(self.head) - len(self.head.encode("ascii", "ignore")) - self.head.count(INVALID)
        is_workbook = head.startswith(b"PK\x03\x04")
        if not is_workbook and is_text([head], is_whole=is_whole, allowed_faults=letters_outside_ascii):
            return
        if is_workbook or "\0" in self.head[:2]:
            raise SourceError(
                f"{self.name} is not text, or is UTF-16 with no byte order mark. Save a workbook as CSV, "
                "or set source.encoding, to utf-16-le for instance.",
                settings=["encoding"],
            )
        line = self.head.count("\n", 0, self.head.index(INVALID)) + 1
        raise SourceError(
            f"{self.name} is not UTF-8 (see line {line}). Set source.encoding to its encoding, which from Windows is "
            "often cp1252, or to utf-8 to set the bad lines aside.",
            settings=["encoding"],
        )

    def _limited_lines(self, text: io.TextIOWrapper) -> Iterator[str]:
        """Yield a stream's lines. Raise at a line that is over the limit, without reading all of it."""
        for line in iter(partial(text.readline, MAX_LINE_BYTES), ""):
            if len(line) == MAX_LINE_BYTES:
                self._require_short(len(line))
            yield line

    def _require_short(self, length: int) -> None:
        """Raise if a line of this many characters is over the limit."""
        if length >= MAX_LINE_BYTES:
            cause = f"{self._file.name} has a line over the limit of {MAX_LINE_BYTES:,} characters."
            advice = "Store the file whole, with source.unit set to file."
            raise DamagedShardError(f"{cause}\n{advice}", cause=cause, advice=advice, settings=["unit"])

    def _boundary(self, raw: BinaryIO, offset: int | None, opens: Callable[[str], object] | None) -> int | None:
        """Return the offset of the first line that starts at or after `offset`. An offset of 0 or None stays as it is.

        With `opens`, it is the first such line that `opens` accepts together with the line after it, or else the end of
        the file.
        """
        if not offset:
            return offset
        raw.seek(offset - 1)
        while (rest := raw.readline(MiB)) and not rest.endswith(b"\n"):
            pass
        position = raw.tell()
        if opens is None:
            return position
        line = raw.readline(MAX_LINE_BYTES)
        while line:
            following = raw.readline(MAX_LINE_BYTES)
            if opens((line + following).decode(self.encoding, MARK_INVALID).replace("\r\n", "\n")):
                break
            position = position + len(line)
            line = following
        return position
