"""Samples that a purge has erased, and that a build therefore leaves out. Only hashes of them are known."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from blake3 import blake3
from msgspec import Struct

from nra_reader.errors import SourceError
from nra_reader.format.records import Naming
from nra_writer.pipeline.marks import Mark, Matcher, hash_of
from nra_writer.sample import Drop, Notice, Record, Reject, Sample
from nra_writer.writer.sample_files import files_of

_POSITION = re.compile(r"(\A|/)[0-9]{5,}(-[0-9]{6,})+\Z")
_REASON = "it was purged from the target"


class Erased(Struct, frozen=True, kw_only=True):
    """The purged samples that one build leaves out, as marks and hashes."""

    marks: tuple[Mark, ...] = ()
    # The marks that a sample is also tried against before it is converted.
    source_marks: tuple[Mark, ...] = ()
    # A sample that has one of these hashes is erased, with no need of a mark. Each is a `key_hash`, a `place_hash` or a
    # `files_hash`.
    hashes: frozenset[bytes] = frozenset()
    # The version of the source's files, if `hashes` has places in these very files.
    source_version: str = ""
    # The hashes of the keys that the samples had. Another sample may have such a key now, and it stays.
    former_keys: frozenset[bytes] = frozenset()
    # How many samples were erased.
    samples: int = 0
    # The ids of the purges that all this comes from.
    purges: frozenset[str] = frozenset()


def is_position(key: str) -> bool:
    """Return whether a sample key has the form of the keys that are made up from a row's position."""
    return bool(_POSITION.search(key))


def key_hash(key: str) -> bytes:
    """Return the hash by which the record of a purge knows a sample key without showing it."""
    return hash_of("key", key.encode(errors="surrogatepass"))


def files_hash(files: Iterable[bytes]) -> bytes:
    """Return a hash of a row's stored files, in any order. The record of a purge with no marks knows rows by it."""
    return hash_of("content", b"".join(sorted(blake3(content).digest() for content in files)))


def place_hash(source_version: str, key: str = "") -> bytes:
    """Return a hash of a sample key within one version of the source's files.

    The hash of the empty key records that a purge has such hashes for that version.
    """
    return hash_of("position", ascii((source_version, key)).encode())


def drop_before_converting(records: Iterator[Record], erased: Erased, naming: Naming) -> Iterator[Record]:
    """Yield the source's records, with a Drop in place of each sample that surely matches a purged one.

    A sample that is in doubt goes on, since its converted form may leave no doubt.
    """
    matcher = Matcher(erased.source_marks)
    for record in records:
        is_marked = isinstance(record, Sample) and matcher.verdict(record, naming.label_field) == "marked"
        yield Drop(record.key, _REASON) if is_marked else record


def _drop_marked(records: Iterator[Record], erased: Erased, naming: Naming) -> Iterator[Record]:
    """Yield the records, with a Drop in place of each sample that matches a mark. Raise for a sample in doubt."""
    matcher = Matcher(erased.marks)
    for record in records:
        verdict = matcher.verdict(record, naming.label_field) if isinstance(record, Sample) else "unmarked"
        if verdict == "unmarked":
            yield record
        elif verdict == "marked":
            yield Drop(record.key, _REASON)
        else:
            raise SourceError(
                f"{record.key} may hold a sample that was purged: it has that sample's text as one of its lines, or "
                "its values in other columns. If so, take that out of the source. If only the columns' names have "
                "changed, give them their old ones in source.rename."
            )


def drop_erased(records: Iterator[Record], erased: Erased, naming: Naming, *, counts_rows: bool) -> Iterator[Record]:
    """Yield the converted records, with a Drop in place of each that a purge has erased.

    Other content under a purged sample's key stays, with a Notice. `counts_rows` says that the keys are rows'
    positions, which pass to other rows when the source changes.
    """

    def is_listed(record: Sample | Reject) -> bool:
        """Return whether the purges' hashes name this record: by its place, by its key, or, for a row, by its files."""
        if erased.source_version and place_hash(erased.source_version, record.key) in erased.hashes:
            return True
        if not (counts_rows and is_position(record.key)):
            return key_hash(record.key) in erased.hashes
        if isinstance(record, Sample):
            # The writer rejects a sample that cannot be stored.
            with suppress(ValueError):
                _, files, _ = files_of(record, naming)
                return files_hash(blob.read() for _, blob in files) in erased.hashes
        return False

    for record in _drop_marked(records, erased, naming):
        if erased.hashes and isinstance(record, Sample | Reject) and is_listed(record):
            yield Drop(record.key, _REASON)
            continue
        if isinstance(record, Sample) and key_hash(record.key) in erased.former_keys:
            yield Notice(record.key, "other content under a purged sample's key (purge it if it is that sample)")
        yield record
