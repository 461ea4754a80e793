"""Recognizing a sample by its content, whatever its key, its label or its place.

A mark is a hash that a sample matches or does not. A short value is hashed together with others, since anyone who can
read a mark could find a single short value by trying them all.
"""

import datetime
import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from nra_reader.files import opened
from nra_reader.format import values
from nra_reader.format.records import KEY_FIELD
from nra_reader.limits import MiB
from nra_writer.sample import OWN_FILE_BYTES, Blob, Sample

HASH_BYTES = 16
# A shorter value, such as a count or a row's number, may recur by chance.
DISTINCTIVE_BYTES = 8
# A wide row whose values are all of one size could be searched in millions of ways.
_MOST_CHOICES = 256
_TRAILING_ZEROS = re.compile(rb"(-?\d+)(?:\.0*|(\.\d*?[1-9])0*)")
_TIME = re.compile(rb"(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)(?::00(?:\.0+)?|(:[\d.]+))?(?:Z|\+00:00)?)?")
LONGEST_SCALAR = 40
_LARGEST_TEXT = 64 * MiB


class Part(NamedTuple):
    """One field's value, in a form that does not depend on how a source or an archive stores it."""

    digest: bytes
    size: int
    kind: Literal["file", "text", "array"]
    # The value itself, if it is text.
    text: bytes = b""
    # The files and longer texts that lie inside a list or a dict, such as a row's images or a chat's messages.
    inner: tuple["Part", ...] = ()


# A sample's parts by their fields' names. The label is not content, and neither is a field with no value.
Content = dict[str, Part]


class Mark(Struct, frozen=True, order=True, array_like=True):
    """What a sample must have to match, which depends on `kind`.

    - `values`: it has these values in this order, in any fields and among any others.
    - `fields`: the named `fields` have the values, and it has none of the fields in `lacking`.
    - `renamed`: as `values`, if it also has a field that is not among `fields` and lacks one of those in `lacking`.
    """

    kind: Literal["values", "fields", "renamed"]
    digest: bytes
    # The size of each value, by which the values are found among a sample's others.
    sizes: tuple[int, ...] = ()
    fields: tuple[str, ...] = ()
    lacking: tuple[str, ...] = ()
    # Every sample that matches has a file of this size. It is 0 if that is not known.
    file_size: int = 0

    def is_in_doubt_among(self, values: int) -> bool:
        """Return whether a match in a sample with this many values may be chance.

        That is so when a row with more fields could have the same few digits somewhere.
        """
        are_all_short = max(self.sizes, default=0) < DISTINCTIVE_BYTES
        return self.kind == "renamed" and are_all_short and values > len(self.sizes)


def content_of(sample: Sample, label_field: str | None) -> Content:
    """Return a sample's values by field, without its label, its key and its empty values.

    Raise ValueError for a value that no archive can store.
    """
    parts = {name: _part_of(value) for name, value in sample.fields.items() if name not in (label_field, KEY_FIELD)}
    return {name: part for name, part in parts.items() if part.size}


def values_mark(parts: Sequence[Part]) -> Mark:
    """Return a mark that matches a sample with these values in this order, in any fields."""
    return Mark("values", _values_digest(parts), tuple(part.size for part in parts), file_size=_file_size(parts))


def fields_mark(content: Content, fields: Collection[str], lacking: Collection[str] = ()) -> Mark:
    """Return a mark that matches a sample whose `fields` are as in `content`, and that has none of `lacking`."""
    names = tuple(sorted(fields))
    file_size = _file_size(content[name] for name in names if name in content)
    digest = _fields_digest(content, names)
    return Mark("fields", digest, fields=names, lacking=tuple(sorted(lacking)), file_size=file_size)


def renamed_mark(content: Content, fields: Collection[str]) -> Mark:
    """Return a mark that matches this content after a field is renamed. `fields` are the names in its own archive."""
    mark = values_mark(list(content.values()))
    return replace(mark, kind="renamed", fields=tuple(sorted(fields)), lacking=tuple(sorted(content)))


def hash_of(purpose: str, content: bytes) -> bytes:
    """Return a short BLAKE3 hash of `content`. Hashes for different purposes never equal each other."""
    return blake3(content, derive_key_context=f"nra-pipeline 1 erased {purpose}").digest(HASH_BYTES)


class Matcher:
    """Finds the marks that a sample matches, without trying each mark."""

    def __init__(self, marks: Iterable[Mark]) -> None:
        # A shape is a mark without its digest. A sample is tried only against the shapes whose largest size it has.
        self._marks: dict[Mark, dict[bytes, list[Mark]]] = defaultdict(lambda: defaultdict(list))
        self._shapes: dict[int, set[Mark]] = defaultdict(set)
        self._file_sizes: set[int] = set()
        for mark in set(marks):
            shape = replace(mark, digest=b"", file_size=0)
            self._marks[shape][mark.digest].append(mark)
            self._shapes[max(mark.sizes, default=0)].add(shape)
            self._file_sizes.add(mark.file_size)

    def may_match(self, file_sizes: Iterable[int]) -> bool:
        """Return whether a sample with files of these sizes could match a mark, and so has to be read."""
        return 0 in self._file_sizes or not self._file_sizes.isdisjoint(file_sizes)

    def verdict(self, sample: Sample, label_field: str | None) -> Literal["marked", "in doubt", "unmarked"]:
        """Return whether a sample matches a mark. It is in doubt if it may match by chance, or quotes a marked text."""
        may_hold_files = any(isinstance(value, list | tuple | dict) for value in sample.fields.values())
        if not may_hold_files and not self.may_match(map(_size_of, sample.fields.values())):
            return "unmarked"
        try:
            content = content_of(sample, label_field)
        except ValueError:
            # The writer rejects this sample.
            return "unmarked"
        marks = self.marks_of(content)
        if any(not mark.is_in_doubt_among(len(content)) for mark in marks):
            return "marked"
        if marks or self.quoted_in(content):
            return "in doubt"
        return "unmarked"

    def marks_of(self, content: Content) -> list[Mark]:
        """Return the marks that a sample's content matches."""
        matches = []
        for size in {0, *(part.size for part in all_parts(content))}:
            for shape in self._shapes.get(size, ()):
                for digest in _digests_for(shape, content):
                    matches += self._marks[shape].get(digest, [])
        return matches

    def quoted_in(self, content: Content) -> list[Mark]:
        """Return the marks of single values that are one line of a longer text here, like a paragraph in an article."""
        matches = []
        for part in content.values():
            for line in lines_of(part):
                shape = Mark("values", b"", (len(line),))
                if shape in self._marks:
                    matches += self._marks[shape].get(_values_digest([part_of_text(line)]), [])
        return matches


def all_parts(content: Content) -> list[Part]:
    """Return each field's value, followed by the files and longer texts that are nested inside it."""
    return [part_or_inner for part in content.values() for part_or_inner in (part, *part.inner)]


def lines_of(part: Part) -> list[bytes]:
    """Return the stripped lines of a text that has several, and nothing for any other value."""
    if b"\n" not in part.text.strip():
        return []
    return [line.strip() for line in part.text.split(b"\n")]


def _digests_for(shape: Mark, content: Content) -> set[bytes]:
    """Return each digest with which a mark of this shape would match `content`. A shape is a mark with no digest."""
    names = content.keys()
    if shape.kind == "fields":
        return {_fields_digest(content, shape.fields)} if names.isdisjoint(shape.lacking) else set()
    if shape.kind == "renamed" and (names <= set(shape.fields) or names >= set(shape.lacking)):
        return set()
    parts = all_parts(content) if shape.kind == "values" else list(content.values())
    choices = _choices(parts, shape.sizes)
    return {_values_digest(choice) for choice in islice(choices, _MOST_CHOICES)}


def _choices(parts: list[Part], sizes: tuple[int, ...]) -> Iterator[list[Part]]:
    """Yield each way to pick, in order, parts that have these sizes. The search is depth-first, with a stack."""
    # This is the last place that each size can take, so that no choice leads to a dead end.
    last_places: list[int] = []
    end = len(parts)
    for size in reversed(sizes):
        end = next((place for place in reversed(range(end)) if parts[place].size == size), -1)
        if end < 0:
            return
        last_places.insert(0, end)

    beginnings: list[list[int]] = [[]]
    while beginnings:
        places = beginnings.pop()
        taken = len(places)
        if taken == len(sizes):
            yield [parts[place] for place in places]
            continue
        first_place = places[-1] + 1 if places else 0
        possible = range(first_place, last_places[taken] + 1)
        beginnings += [[*places, place] for place in reversed(possible) if parts[place].size == sizes[taken]]


def _fields_digest(content: Content, fields: Sequence[str]) -> bytes:
    """Return one hash of the values of these fields, in which a field that is absent counts as zeros."""
    absent = bytes(blake3.digest_size)
    return hash_of("fields", b"".join(content[name].digest if name in content else absent for name in fields))


def _values_digest(parts: Iterable[Part]) -> bytes:
    """Return one hash of these values, in their order."""
    return hash_of("values", b"".join(part.digest for part in parts))


def _file_size(parts: Iterable[Part]) -> int:
    """Return the size of the largest value that is surely stored as a file of its own, or 0 if there is none.

    A smaller file may be stored among a sample's plain values, where the index does not tell its size.
    """
    return max((part.size for part in parts if part.kind == "file" and part.size >= OWN_FILE_BYTES), default=0)


def _size_of(value: Any) -> int:
    """Return the size of a field's value if it is a file or bytes, and otherwise 0."""
    content = value.content if isinstance(value, Blob) else value
    if isinstance(content, Path):
        return content.stat().st_size
    return len(content) if isinstance(content, bytes) else 0


def _part_of(value: Any) -> Part:
    """Return the digest, size and kind of a field's value. A number, a list or a dict counts as its JSON text."""
    if value is None:
        return part_of_text(b"")
    if isinstance(value, Blob):
        return _part_of_file(value)
    if isinstance(value, bytes):
        return Part(blake3(value).digest(), len(value), "file")
    if values.is_array(value):
        encoded = values.encode_array(value)
        return Part(blake3(encoded).digest(), len(encoded), "array")
    if isinstance(value, str):
        return part_of_text(value.encode(errors="surrogatepass"))
    if isinstance(value, Decimal | datetime.date | datetime.time):
        return part_of_text(str(value).encode())
    as_json = values.encode_values({"": value}).removeprefix(b'{"":').removesuffix(b"}")
    return part_of_text(as_json)._replace(inner=tuple(map(_part_of, _contents_in(value))))


def _contents_in(value: Any) -> Iterator[bytes | str]:
    """Yield the bytes and texts within a nested value that are long enough not to recur by chance."""
    if isinstance(value, bytes | str) and len(value) >= DISTINCTIVE_BYTES:
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _contents_in(inner)


def _part_of_file(blob: Blob) -> Part:
    """Return the digest, size and kind of a file. A text or JSON file counts as its text, unless it is huge."""
    size = _size_of(blob)
    if blob.kind in ("text", "json") and size <= _LARGEST_TEXT:
        return part_of_text(blob.read())
    if blob.segment and isinstance(blob.content, Path):
        digest = _digest_of_recording(blob.content, blob.content.stat().st_mtime_ns, size)
    else:
        digest = _digest_of(blob.content)
    return Part(digest, size, "array" if blob.kind == "tensor" else "file")


@lru_cache(maxsize=1)
def _digest_of_recording(path: Path, modified: int, size: int) -> bytes:
    """Hash a recording once for all its segments in a row. A segment is known by its whole recording."""
    return _digest_of(path)


def _digest_of(content: bytes | Path) -> bytes:
    hasher = blake3()
    with opened(content) as file:
        while piece := file.read(MiB):
            hasher.update(piece)
    return hasher.digest()


def part_of_text(text: bytes) -> Part:
    """Return the digest and size of a text in its normal form.

    A text that an editor has saved with other line ends, a byte order mark or a space at its end stays the same text.
    """
    text = text.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n")
    usual = _usual_spelling(text.strip()) if len(text) <= LONGEST_SCALAR else text.strip()
    return Part(blake3(usual).digest(), len(usual), "text", text)


def _usual_spelling(text: bytes) -> bytes:
    """Return one spelling for all the ways to write a boolean, a number or a time. Other text is unchanged.

    A cell may be text in one version of a source and typed in the next, as "7.50" and 7.5 are.
    """
    if text.lower() in (b"true", b"false"):
        return text.lower()
    if match := _TRAILING_ZEROS.fullmatch(text) or _TIME.fullmatch(text):
        return b"".join(piece for piece in match.groups() if piece)
    return text
