"""The patterns of `source.files`, which give each file its field and the named parts of its path."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from nra_reader.errors import UsageError
from nra_writer.formats import COMPRESSIONS, MEDIA_FIELDS, field_of, is_documentation
from nra_writer.sources.discovery.patterns import expression_of

# The field name that puts each file in the usual field of its kind, such as `image` for a JPEG.
ANY_FIELD = "*"
ID = "id"
LABEL = "label"
SPLIT = "split"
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
        self.text = text
        self.field = field
        self.parts: list[str] = []
        # The number of characters that are spelt out. Of two patterns that match, the higher number wins.
        self.precision = 0
        if len(text) > MAX_PATTERN_CHARACTERS:
            raise self._malformed(f"it is over the limit of {MAX_PATTERN_CHARACTERS:,} characters")
        stem = unicodedata.normalize("NFC", text).removeprefix("./")
        extension = re.search(r"\.(\*|[A-Za-z0-9]+)\Z", stem)
        extension_regex = ""
        if extension:
            stem = stem[: extension.start()]
            extension_regex = _ANY_EXTENSION if extension[1] == "*" else rf"\.(?i:{extension[1]})"
            self.precision += len(extension[1].strip("*"))
        self._takes_any_extension = extension_regex == _ANY_EXTENSION
        # A media field whose pattern leaves the extension open takes only files of that medium.
        self._takes_one_kind = field in MEDIA_FIELDS and (self._takes_any_extension or not extension_regex)
        try:
            self._fullmatch = re.compile("".join(self._expressions(stem)) + extension_regex, re.DOTALL).fullmatch
        except re.error as error:
            raise self._malformed(error.msg) from None

    def match(self, name: str) -> dict[str, str] | None:
        """Return the named parts of a path, or None if the pattern does not match it."""
        match = self._fullmatch(name)
        # `.*` also matches a file that has no extension at all.
        if match is None and self._takes_any_extension and not _has_extension(name):
            match = self._fullmatch(f"{name}.none")
        if match is None or (self._takes_one_kind and not self._is_of_its_kind(name)):
            return None
        return match.groupdict("")

    def _is_of_its_kind(self, name: str) -> bool:
        """Tell whether a file's extension is of this pattern's medium. A file with none passes, unless it is a note."""
        return field_of(name) == self.field or not (_has_extension(name) or is_documentation(name))

    def _expressions(self, stem: str) -> Iterator[str]:
        """Yield the regular expression for each token of the pattern, and record its parts and its precision.

        Raise if the pattern is malformed, or has so many wildcards that matching could take very long.
        """
        tokens = _TOKEN.findall(stem)
        wildcards_in_name = 0
        for token in tokens:
            if token == "/":
                wildcards_in_name = 0
            elif token[0] in "{*":
                wildcards_in_name += 1
            if wildcards_in_name > MAX_WILDCARDS_A_NAME:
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
        """Return the regular expression for `{jpg,png}` (a choice), `{id}` (a part) or `{id:a*,b*}` (a limited part).

        A part that appears again must match the same text as the first time.
        """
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
        # A split is a short word, so it matches as little as it can. Any other part matches as much as it can.
        return f"(?P<{name}>[^/]+?)" if name == SPLIT else f"(?P<{name}>[^/]+)"

    def _choice(self, globs: str) -> str:
        """Return the regular expression for any of the comma-separated globs. The shortest adds to the precision."""
        choices = globs.split(",")
        self.precision += min(len(re.sub(r"[*?]", "", choice)) for choice in choices)
        return "|".join(map(expression_of, choices))

    def _malformed(self, cause: str) -> UsageError:
        return UsageError(f"The pattern {self.text[:200]!r} is malformed: {cause}.", settings=["files"])


class PathMatch(NamedTuple):
    """The pattern that matched a path, and the text of each of its named parts."""

    pattern: PathPattern
    parts: dict[str, str]


class FilePatterns:
    """All the patterns of a source. The first field holds the samples' own files."""

    def __init__(self, setting: FilesSetting) -> None:
        by_field = {ANY_FIELD: setting} if isinstance(setting, str) else setting
        self.fields = list(by_field)
        patterns_and_fields: list[tuple[str, str]] = []
        for field, texts in by_field.items():
            if isinstance(texts, str):
                texts = [texts]
            patterns_and_fields += [(text, field) for text in texts]
        if len(patterns_and_fields) > MAX_PATTERNS:
            raise UsageError(f"source.files has over the limit of {MAX_PATTERNS:,} patterns.", settings=["files"])
        self.patterns = [PathPattern(text, field) for text, field in patterns_and_fields]
        self.patterns.sort(key=lambda pattern: -pattern.precision)
        # The patterns of the samples' own files.
        self.main = [pattern for pattern in self.patterns if pattern.field == self.fields[0]]
        self.parts = list(dict.fromkeys(part for pattern in self.patterns for part in pattern.parts))
        clashes = [part for part in self.parts if is_field(part) and part in self.fields]
        if clashes:
            raise UsageError(
                f'In source.files, "{clashes[0]}" is both a field and a part of a path. Rename one.', settings=["files"]
            )

    def match(self, name: str, among: list[PathPattern] | None = None) -> PathMatch | None:
        """Return the match of the most precise pattern that fits a path, or None. `among` limits the patterns tried."""
        for pattern in among or self.patterns:
            parts = pattern.match(name)
            if parts is not None:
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
    """Return the regular expression for a literal token, which matches an accented letter composed or decomposed.

    macOS stores an accent apart from its letter, and a keyboard types the two as one character.
    """
    if token.isascii() or len(token) > 1:
        return expression_of(token)
    return f"(?:{re.escape(token)}|{re.escape(unicodedata.normalize('NFD', token))})"
