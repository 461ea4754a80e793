"""One JSON document, read a value at a time, so that a long array is never in memory whole."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from nra_reader.limits import MAX_NESTING, MiB
from nra_reader.text import BYTE_ORDER_MARK, INVALID
from nra_writer.sources.text.lines import MAX_LINE_BYTES

# Files that were joined with `cat` have byte order marks between their values, which count as white space.
_SPACE = re.compile(rf"[ \t\r\n{BYTE_ORDER_MARK}]*")
_decode = json.JSONDecoder().raw_decode
# A word or an escape that the buffer's end has cut in two fails within this many characters of that end.
_LONGEST_TOKEN = 16


class JsonError(ValueError):
    """JSON is malformed at this line, counted from one."""

    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


class JsonDocument:
    """A cursor in a JSON document. Each method reads on from where the last one stopped."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._buffer = ""
        self._position = 0
        self._lines_before = 0

    def peek(self) -> str:
        """Skip white space, and return the next character without consuming it, or "" at the end."""
        while (position := _SPACE.match(self._buffer, self._position).end()) == len(self._buffer):  # type: ignore[union-attr]
            self._position = position
            if not self._read_more():
                return ""
        self._position = position
        return self._buffer[position]

    def value(self) -> Any:
        """Parse and return the next whole value, reading more of the file until the buffer holds all of it."""
        self.peek()
        while True:
            try:
                value, end = _decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self._buffer) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if not (may_go_on and self._read_more()):
                    raise self._error(error.msg, error.pos) from None
            except (RecursionError, ValueError):
                raise self._error(f"it nests more than {MAX_NESTING} deep, or has too long a number") from None
            else:
                # A number may go on in what has not been read yet.
                if end < len(self._buffer) - _LONGEST_TOKEN or not self._read_more():
                    self._position = end
                    return value

    def items(self) -> Iterator[Any]:
        """Yield each item of the array that comes next."""
        for _ in self._members("[", "]"):
            yield self.value()

    def keys(self) -> Iterator[str]:
        """Yield each key of the object that comes next. The caller must read or skip its value before the next key."""
        for _ in self._members("{", "}"):
            key = self.value()
            if not isinstance(key, str):
                raise self._error("a key is not in quotes")
            self._expect(":")
            yield key

    def skip(self, depth: int = 0) -> None:
        """Pass over the next value.

        Arrays, and objects down to the second level, are passed a member at a time, so that they are never in memory
        whole.
        """
        if self.peek() == "[":
            for _ in self.items():
                pass
        elif self.peek() == "{" and depth < 2:
            for _ in self.keys():
                self.skip(depth + 1)
        else:
            self.value()

    def require_end(self) -> None:
        if self.peek():
            raise self._error("more follows the end of the document")

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        """Step through an array or an object, and pause before each member for the caller to read it."""
        self._expect(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._position += 1
                yield
        self._expect(closing)

    def _expect(self, mark: str) -> None:
        """Consume the punctuation `mark`, or raise if something else comes next."""
        if self.peek() != mark:
            cause = f"`{mark}` is missing" if self.peek() else "it is cut short"
            raise self._error(cause)
        self._position += 1

    def _read_more(self) -> bool:
        """Drop the parsed text from the buffer, and append more of the file. Return False at the end of the file."""
        unparsed_length = len(self._buffer) - self._position
        if unparsed_length > MAX_LINE_BYTES:
            raise self._error(f"one value is over the limit of {MAX_LINE_BYTES:,} characters")
        # The unparsed text is at least doubled, so that a large value is parsed only a few times.
        more = self._text.read(max(MiB, unparsed_length))
        if not more:
            return False
        self._lines_before += self._buffer.count("\n", 0, self._position)
        self._buffer = self._buffer[self._position :] + more
        self._position = 0
        if INVALID in more:
            raise self._error("it is not valid in its encoding: set source.encoding", self._buffer.index(INVALID))
        return True

    def _error(self, cause: str, at: int | None = None) -> JsonError:
        """Return the error for a position in the buffer, by default the current one, with its line in the file."""
        position = self._position if at is None else at
        return JsonError(cause, self._lines_before + self._buffer.count("\n", 0, position) + 1)
