"""The patterns of `source.files`, which give each file its field and the named parts of its path."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from nra_reader.errors import UsageError
from nra_writer.formats import COMPRESSIONS, MEDIA_FIELDS, field_of, is_documentation
from nra_writer.sources.discovery.patterns import expression_of

# Under this name, each file goes in the field of its own kind.
ANY_FIELD = "*"
ID, LABEL, SPLIT = "id", "label", "split"
MAX_PATTERN_CHARACTERS = 4096
MAX_PATTERNS = 10_000
# A match may try every way to share one name among its wildcards, so their number is bounded.
MAX_WILDCARDS_A_NAME = 8
_TOKEN = re.compile(r"\[!?[^\]/]+\]|\{[^{}]*\}|\*\*/|\*\*|.", re.DOTALL)
_PART = re.compile(r"\{([^\W\d]\w*)(?::(.+))?\}", re.DOTALL)
_ANY_EXTENSION = rf"\.[^./]+(?:\.(?:{'|'.join(COMPRESSIONS)}))?"
_ESCAPES = {ord(mark): f"[{mark}]" for mark in "*?[{}"}
FilesSetting = str | Mapping[str, str | list[str]]


def literal(text: str) -> str:
    """Return the pattern that matches this very text."""
    return text if text.isalnum() else text.translate(_ESCAPES)


def is_field(part: str) -> bool:
    """Tell whether a named part is kept as a field. The others only bring files together, or give the split."""
    return part not in (ID, SPLIT) and not part.startswith("_")


class PathPattern:
    """One pattern, such as `{split}/{label}/{id}.jpg`."""

    def __init__(self, text: str, field: str = ANY_FIELD) -> None:
        self.text, self.field = text, field
        self.parts: list[str] = []
        # The number of characters that are spelt out. Of two patterns that match, the higher number wins.
        self.precision = 0
        if len(text) > MAX_PATTERN_CHARACTERS:
            raise self._malformed(f"it is over the limit of {MAX_PATTERN_CHARACTERS:,} characters")
        stem = unicodedata.normalize("NFC", text).removeprefix("./")
        extension = re.search(r"\.(\*|[A-Za-z0-9]+)\Z", stem)
        ending = ""
        if extension:
            stem = stem[: extension.start()]
            ending = _ANY_EXTENSION if extension[1] == "*" else rf"\.(?i:{extension[1]})"
            self.precision += len(extension[1].strip("*"))
        self._takes_any_extension = ending == _ANY_EXTENSION
        self._takes_one_kind = field in MEDIA_FIELDS and (self._takes_any_extension or not ending)
        try:
            self._fullmatch = re.compile("".join(self._expressions(stem)) + ending, re.DOTALL).fullmatch
        except re.error as error:
            raise self._malformed(error.msg) from None

    def match(self, name: str) -> dict[str, str] | None:
        """Return the named parts of a path, or None if the pattern does not match it."""
        found = self._fullmatch(name)
        if found is None and self._takes_any_extension and not _has_extension(name):
            found = self._fullmatch(f"{name}.none")
        if found is None or (self._takes_one_kind and not self._is_of_its_kind(name)):
            return None
        return found.groupdict("")

    def _is_of_its_kind(self, name: str) -> bool:
        return field_of(name) == self.field or not (_has_extension(name) or is_documentation(name))

    def _expressions(self, stem: str) -> Iterator[str]:
        tokens = _TOKEN.findall(stem)
        wildcards = 0
        for token in tokens:
            wildcards = 0 if token == "/" else wildcards + (token[0] in "{*")
            if wildcards > MAX_WILDCARDS_A_NAME:
                raise self._malformed(f"one name has over the limit of {MAX_WILDCARDS_A_NAME} parts and wildcards")
            if token in ("{", "}"):
                raise self._malformed("its braces are unbalanced. Write a brace of the name itself as [{] or [}]")
            if token[0] == "{":
                yield self._braces(token)
            elif token[0] in "*?":
                yield expression_of(token)
            else:
                self.precision += 1
                yield _in_either_unicode_form(token)
        if sum(token.count("**") for token in tokens) > 2:
            raise self._malformed("it has over the limit of two `**`")

    def _braces(self, token: str) -> str:
        part = _PART.fullmatch(token)
        if part is None and "," not in token:
            raise self._malformed(f"{token} is neither a part such as {{id}} nor a choice such as {{jpg,png}}")
        if part is None:
            return f"(?:{self._choice(token[1:-1])})"
        name, globs = part.groups()
        if name in self.parts:
            return f"(?P={name})"
        self.parts.append(name)
        if globs:
            return f"(?P<{name}>{self._choice(globs)})"
        # A split is a short word, so it takes as little as it can. Any other part takes as much.
        return f"(?P<{name}>[^/]+?)" if name == SPLIT else f"(?P<{name}>[^/]+)"

    def _choice(self, globs: str) -> str:
        choices = globs.split(",")
        self.precision += min(len(re.sub(r"[*?]", "", choice)) for choice in choices)
        return "|".join(map(expression_of, choices))

    def _malformed(self, cause: str) -> UsageError:
        return UsageError(f"The pattern {self.text[:200]!r} is malformed: {cause}.", settings=["files"])


class PathMatch(NamedTuple):
    pattern: PathPattern
    parts: dict[str, str]


class FilePatterns:
    """All the patterns of a source. The first field holds the samples' own files."""

    def __init__(self, setting: FilesSetting) -> None:
        by_field = {ANY_FIELD: setting} if isinstance(setting, str) else setting
        self.fields = list(by_field)
        texts = [
            (text, field) for field, some in by_field.items() for text in ([some] if isinstance(some, str) else some)
        ]
        if len(texts) > MAX_PATTERNS:
            raise UsageError(f"source.files has over the limit of {MAX_PATTERNS:,} patterns.", settings=["files"])
        self.patterns = sorted((PathPattern(*one) for one in texts), key=lambda pattern: -pattern.precision)
        self.main = [pattern for pattern in self.patterns if pattern.field == self.fields[0]]
        self.parts = list(dict.fromkeys(part for pattern in self.patterns for part in pattern.parts))
        if clashes := [part for part in self.parts if is_field(part) and part in self.fields]:
            raise UsageError(
                f'In source.files, "{clashes[0]}" is both a field and a part of a path. Rename one.', settings=["files"]
            )

    def match(self, name: str, among: list[PathPattern] | None = None) -> PathMatch | None:
        """Return the match of the pattern that spells out the most of this path."""
        for pattern in among or self.patterns:
            if (parts := pattern.match(name)) is not None:
                return PathMatch(pattern, parts)
        return None

    def require_each_field(self, matched: Collection[str], examples: list[str]) -> None:
        """Refuse a field that took no file, since its pattern is most likely mistyped."""
        for pattern in self.patterns:
            if pattern.field not in matched:
                raise UsageError(
                    f"No file matches {pattern.text}. A pattern spans a whole path within the source, such as "
                    f"{' or '.join(examples)}. Change source.files.",
                    settings=["files"],
                )


def _has_extension(name: str) -> bool:
    return name.rfind(".") > name.rfind("/") + 1


def _in_either_unicode_form(token: str) -> str:
    """macOS stores an accent apart from its letter, and a keyboard types the two as one character."""
    if token.isascii() or len(token) > 1:
        return expression_of(token)
    return f"(?:{re.escape(token)}|{re.escape(unicodedata.normalize('NFD', token))})"
