"""Text as people save it: compressed or not, in any encoding, with any line ends, and read a piece at a time."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import BinaryIO, cast

from nra_reader.errors import DamagedShardError, SourceError
from nra_reader.limits import MAX_MEMBER_BYTES, MiB
from nra_reader.text import marked_encoding
from nra_writer.formats import COMPRESSIONS, split_extension
from nra_writer.sources.containers.members import open_stretches
from nra_writer.sources.containers.streams import UNPACKING_ERRORS, unpacked
from nra_writer.sources.files import HEAD_BYTES, SHARD_BYTES, SourceFile, damaged

# Stands in decoded text for bytes that are not valid. No valid text holds it.
INVALID = "\udcff"
codecs.register_error("nra-mark", lambda error: (INVALID, cast(UnicodeDecodeError, error).end))

# A line is in memory several times over.
MAX_LINE_BYTES = MAX_MEMBER_BYTES // 8
_ROWS_A_PIECE = 100_000
_BATCH_BYTES = 256 * 1024
# For a file without the mark that these codecs expect.
_LITTLE_ENDIAN = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
# The first byte and the end of a piece. None is the end of the file.
Span = tuple[int, int | None]
WHOLE: Span = (0, None)
_counted: dict[object, tuple[int, int]] = {}


def head_of(file: SourceFile, path: Path | None = None) -> bytes:
    with file.open(path) as raw:
        head = b""
        try:
            stream = unpacked(raw)
            while len(head) < HEAD_BYTES and (more := stream.read1(HEAD_BYTES - len(head))):  # type: ignore[attr-defined]
                head += more
        except UNPACKING_ERRORS:
            pass  # Reading the file itself finds this again, and says where.
        return head


def pieces_of(files: list[SourceFile]) -> Callable[[SourceFile], list[Span]]:
    """Cuts files of lines by size. The first large file's lines set the size, so that short ones make no huge shard."""
    large = next((file for file in files if file.size > 2 * MiB and not is_packed(file)), None)
    head = head_of(large) if large else b""
    ideal = _ROWS_A_PIECE * len(head) // (head.count(b"\n") + 1)
    step = max(MiB, min(SHARD_BYTES, 1 << ideal.bit_length()))

    def cut(file: SourceFile) -> list[Span]:
        starts = [0] if is_packed(file) else list(range(0, max(1, file.size - step // 2), step))
        return list(zip(starts, [*starts[1:], None], strict=True))

    return cut


def lines_in(file: SourceFile) -> int:
    """An estimate, from its start. A compressed file is taken to unpack to four times its size."""
    head = head_of(file)
    return head.count(b"\n") * file.size * (4 if is_packed(file) else 1) // max(len(head), 1)


def is_packed(file: SourceFile) -> bool:
    """Whether it can be read only from its start."""
    return split_extension(file.name)[1] in COMPRESSIONS or bool(file.member and file.member.method is not None)


class TextFile:
    """One file's text. `head` is its start, decoded."""

    def __init__(self, file: SourceFile, path: Path | None, encoding: str | None) -> None:
        self.name = file.name
        self._file, self._path, self._start = file, path, 0
        if not file.size and not file.remote and split_extension(file.name)[1] in COMPRESSIONS:
            raise damaged(file.name, "at its start", "it has no bytes at all")
        head = head_of(file, path)
        self.encoding = marked_encoding(head) or _LITTLE_ENDIAN.get(
            named := codecs.lookup(encoding or "utf-8").name, named
        )
        self.head = codecs.getincrementaldecoder(self.encoding)("nra-mark").decode(head, len(head) < HEAD_BYTES)
        self.head = self.head.removeprefix("\ufeff")
        if not encoding and not marked_encoding(head):
            self._require_text()
        self.invalid = f"it is not valid {self.encoding}: set source.encoding if the file is in another"
        # Only then can a piece be found by looking for a line feed among the bytes.
        self.can_be_cut = "\n".encode(self.encoding) == b"\n" and "2022" not in self.encoding

    @contextmanager
    def lines(
        self, span: Span = WHOLE, *, newline: str | None = None, opens: Callable[[str], object] | None = None
    ) -> Iterator[Iterator[str]]:
        """The lines that start within `span`. With `opens`, a piece starts only at two lines that it accepts."""
        with self.stream(span, newline=newline, opens=opens) as text:
            yield self._limited(text, first=not span[0])

    def line_batches(self, span: Span) -> Iterator[list[str]]:
        """The same lines without their ends, many at a time. Only for a file that `can_be_cut`."""
        first = not span[0]
        for piece in self._whole_lines(span):
            encoded = piece.splitlines() if b"\r" in piece else piece.removesuffix(b"\n").split(b"\n")
            # Line by line, since one wide character would widen the whole batch, at twice the cost.
            lines = list(map(str, encoded, repeat(self.encoding), repeat("nra-mark")))
            if len(piece) >= MAX_LINE_BYTES:
                self._require_short(max(map(len, lines)) + piece.endswith((b"\n", b"\r")))
            if first:
                lines[0], first = lines[0].removeprefix("\ufeff"), False
            yield lines

    def _whole_lines(self, span: Span) -> Iterator[bytes]:
        begun, characters = [b""], 0
        with self.stream(span) as text:
            while piece := bytes(text.buffer.read(_BATCH_BYTES)):
                # A carriage return at the very end may be half of a line end.
                if end := max(piece.rfind(b"\n"), piece.rfind(b"\r", 0, -1)) + 1:
                    yield b"".join([*begun, piece[:end]])
                    begun, characters = [piece[end:]], 0
                else:
                    begun.append(piece)
                    # A character that is cut in two counts up to three too many.
                    self._require_short(characters := characters + len(str(piece, self.encoding, "nra-mark")) - 3)
        if any(begun):
            yield b"".join(begun)

    @contextmanager
    def stream(
        self, span: Span = WHOLE, *, newline: str | None = None, opens: Callable[[str], object] | None = None
    ) -> Iterator[io.TextIOWrapper]:
        with ExitStack() as stack:
            raw = stack.enter_context(self._file.open(self._path))
            with self._file.explaining_damage():
                stream = unpacked(raw)
            if stream is raw and self.can_be_cut and span != WHOLE:
                start, end = (self._boundary(raw, offset, opens) for offset in span)
                self._start = raw.seek(start or 0)
                stream = raw if end is None else open_stretches(raw, self._start, None, end - self._start)
            elif span[0]:
                # The first piece has taken the whole file.
                stream = io.BytesIO()
            try:
                yield io.TextIOWrapper(stream, self.encoding, "nra-mark", newline)
            except UNPACKING_ERRORS as error:
                raise damaged(self._file.name, f"before byte {raw.tell():,}", error) from None

    def line_in_file(self, line: int) -> int:
        """From its number in the piece that is being read. The lines before are counted only when an error asks."""
        if not self._start:
            return line
        # A worker's pieces come in order, so it goes on from its last count, and reads the file once at most.
        version = (self._file.location, self._file.name, self._file.stamp)
        offset, lines = _counted.get(version, (0, 0))
        offset, lines = (offset, lines) if offset <= self._start else (0, 0)
        with self._file.open(self._path) as raw:
            raw.seek(offset)
            while offset < self._start and (piece := raw.read(min(MiB, self._start - offset))):
                offset, lines = offset + len(piece), lines + piece.count(b"\n")
        _counted.clear()
        _counted[version] = offset, lines
        return lines + line

    def _require_text(self) -> None:
        name, head = self._file.name, self.head
        if "\0" in head[:2] or head.startswith("PK\x03\x04"):
            raise SourceError(
                f"{name} is not text, or is UTF-16 with no byte order mark. Save a workbook as CSV, "
                "or set source.encoding, to utf-16-le for instance.",
                settings=["encoding"],
            )
        # A stray bad byte costs its line alone. Where most letters outside ASCII are bad, every such line would be.
        if 2 * head.count(INVALID) > len(head) - len(head.encode("ascii", "ignore")):
            line = head.count("\n", 0, head.index(INVALID)) + 1
            raise SourceError(
                f"{name} is not UTF-8 (see line {line}). Set source.encoding to its encoding, which from Windows is "
                "often cp1252, or to utf-8 to set the bad lines aside.",
                settings=["encoding"],
            )

    def _limited(self, text: io.TextIOWrapper, *, first: bool) -> Iterator[str]:
        for line in iter(partial(text.readline, MAX_LINE_BYTES), ""):
            if len(line) == MAX_LINE_BYTES:
                self._require_short(len(line))
            if first:
                line, first = line.removeprefix("\ufeff"), False
            yield line

    def _require_short(self, length: int) -> None:
        if length >= MAX_LINE_BYTES:
            cause = f"{self._file.name} has a line over the limit of {MAX_LINE_BYTES:,} characters."
            advice = "Store the file whole, with source.unit set to file."
            raise DamagedShardError(f"{cause}\n{advice}", cause=cause, advice=advice, settings=["unit"])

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
