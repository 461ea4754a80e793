"""The catalogue's record of purged samples. A key or a value may itself name a person, so only hashes are kept."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, msgpack
from msgspec.structs import replace

import nra_reader
from nra_reader.errors import EncryptionKeyError, PublishError
from nra_reader.format.keys import Key, reading_key
from nra_reader.format.records import VALUES, Entry
from nra_reader.reading.archive import Archive
from nra_writer.pipeline.erased import Erased, files_hash, is_position, key_hash, place_hash
from nra_writer.pipeline.marks import HASH_BYTES, Mark, Matcher
from nra_writer.pipeline.plan import Plan, without_erased
from nra_writer.pipeline.signatures import signature_of
from nra_writer.publish.catalogue.provenance import conversion_of, source_version
from nra_writer.publish.catalogue.schema import Catalogue, CatalogueEntry, Erasure
from nra_writer.publish.catalogue.sealing import sealed, unsealed
from nra_writer.sample import OWN_FILE_BYTES
from nra_writer.sources.archive import samples_of

_PLAIN = "plain"
_HASHES = "record of an erasure"
_CONTENTS = "record of an erasure's contents"


class PurgedContent(Struct, frozen=True):
    """What a purge knows its samples by."""

    marks: tuple[Mark, ...]
    # How the versions that the marks were taken from had converted their source. None stands for an unknown way.
    conversions: tuple[str | None, ...]
    # The `place_hash` of each converted sample in the source's files.
    places: tuple[bytes, ...] = ()

    def can_be_seen_after(self, conversion: str) -> bool:
        """Whether a build can know the samples by the marks, either as it reads them or as it stores them."""
        return "" in self.conversions or conversion in self.conversions


class Purge(Struct, frozen=True):
    """An erasure's record, opened."""

    hashes: frozenset[bytes]
    # None for a purge that goes by keys.
    contents: PurgedContent | None
    samples: int
    # Whether it has to be run again.
    is_pending: bool = False

    @property
    def id(self) -> str:
        return signature_of(sorted(self.hashes), msgpack.encode(self.contents))


def dataset_of(file: str, entry: CatalogueEntry | None = None) -> str:
    """The name that an archive shares with its plain copy and its trials."""
    name = file.removesuffix(".nra").removesuffix(".enc")
    limit = entry.build.limit if entry and entry.build else None
    return name.removesuffix(f"-first{limit}") if limit else name


def opened(erasure: Erasure, key: Key | None = None) -> Purge:
    """Open a record with `key`, or else with any key in the environment or the key folder."""
    if _PLAIN in erasure.hashes:
        key = None
    elif not (key and key.fingerprint in erasure.hashes):
        key = _any_key(erasure)
    joined = unsealed(erasure.hashes[_name_of(key)], key, _HASHES)
    hashes = frozenset(joined[at : at + HASH_BYTES] for at in range(0, len(joined), HASH_BYTES))
    contents = None
    if erasure.contents:
        if _name_of(key) not in erasure.contents:
            key = _any_key(erasure, erasure.contents)
        contents = msgpack.decode(unsealed(erasure.contents[_name_of(key)], key, _CONTENTS), type=PurgedContent)
    return Purge(hashes, contents, erasure.samples, not erasure.finished or erasure.copies_remain)


def sealed_for(erasure: Erasure, purge: Purge, keys: Iterable[Key | None]) -> Erasure:
    """The record, so that these keys open it too. None stands for no key at all."""
    hashes, contents = dict(erasure.hashes), dict(erasure.contents or {})
    for key in keys:
        hashes[_name_of(key)] = sealed(b"".join(sorted(purge.hashes)), key, _HASHES)
        if purge.contents:
            contents[_name_of(key)] = sealed(msgpack.encode(purge.contents), key, _CONTENTS)
    return replace(erasure, hashes=hashes, contents=contents or erasure.contents)


def purges_of(catalogue: Catalogue, name: str, key: Key | None = None) -> list[Purge]:
    return [opened(erasure, key) for erasure in catalogue.erasures if erasure.name == name]


def without_purged(plan: Plan, purges: Sequence[Purge]) -> Plan:
    if not purges:
        return plan
    conversion, version = conversion_of(plan), source_version(plan)
    hashes: set[bytes] = set()
    for purge in purges:
        # A build that converts samples in a new way cannot know them by their content, so their keys have to serve.
        if not (purge.contents and purge.contents.can_be_seen_after(conversion)):
            hashes |= purge.hashes
        if purge.contents:
            hashes.update(purge.contents.places)
    # A transform may cut a record into several samples, and a purge of one of them must not take the whole record.
    unconverted = [purge for purge in purges if purge.contents and "" in purge.contents.conversions]
    of_source = unconverted if plan.context.transform else purges
    erased = Erased(
        marks=tuple(_marks_of(purges)),
        source_marks=tuple(_marks_of(of_source)) if plan.context.converts else (),
        hashes=frozenset(hashes),
        source_version=version if place_hash(version) in hashes else "",
        former_keys=frozenset().union(*(purge.hashes for purge in purges)),
        samples=sum(purge.samples for purge in purges),
        purges=ids_of(purges),
    )
    return without_erased(plan, erased)


def ids_of(purges: Iterable[Purge]) -> frozenset[str]:
    return frozenset(purge.id for purge in purges)


def purged_keys_in(
    address: str, purges: Sequence[Purge], key: Key | None = None, *, or_in_doubt: bool = False
) -> list[str]:
    """The keys under which an archive holds purged samples. It reads the index, and each sample that may be one."""
    if not purges:
        return []
    matcher = Matcher(_marks_of(purges))
    hashes = frozenset().union(*(purge.hashes for purge in purges if not purge.contents))
    with nra_reader.open(address, key=key) as archive:
        label_field = archive.index.label_field
        samples = samples_of(archive, iter(entries_to_read(archive, matcher)))
        verdicts = ("marked", "in doubt") if or_in_doubt else ("marked",)
        found = [sample.key for sample in samples if matcher.verdict(sample, label_field) in verdicts]
        if hashes:
            found += (entry.key for entry in archive.entries() if _is_listed(archive, entry, hashes))
    return list(dict.fromkeys(found))


def entries_to_read(archive: Archive, matcher: Matcher) -> Iterable[Entry]:
    """Those that may match. The index does not tell the sizes of what lies in a grouped row or among plain values."""

    def may_match(entry: Entry) -> bool:
        may_hold_files = any(file.field == VALUES and file.size >= OWN_FILE_BYTES for file in entry.files)
        return may_hold_files or matcher.may_match(file.size for file in entry.files)

    return archive.entries() if archive.info.rows == "grouped" else filter(may_match, archive.entries())


def has_unfinished_purge(catalogue: Catalogue, name: str) -> bool:
    return any(erasure.name == name and not erasure.finished for erasure in catalogue.erasures)


def readable_with(erasures: list[Erasure], name: str, key: Key | None) -> list[Erasure]:
    """When an archive gets a new key its erasures follow, so that the old key can be retired."""
    return [
        sealed_for(erasure, opened(erasure), [key])
        if key and erasure.name == name and erasure.hashes.keys().isdisjoint([_PLAIN, key.fingerprint])
        else erasure
        for erasure in erasures
    ]


def require_honoured(catalogue: Catalogue, name: str, honoured: frozenset[str], key: Key | None, file: str) -> None:
    if not ids_of(purges_of(catalogue, name, key)) <= honoured:
        raise PublishError(
            f"Samples were purged from {name} while {file} was made, and it may hold them. Run it again."
        )


def _marks_of(purges: Sequence[Purge]) -> list[Mark]:
    return [mark for purge in purges if purge.contents for mark in purge.contents.marks]


def _is_listed(archive: Archive, entry: Entry, hashes: frozenset[bytes]) -> bool:
    """Whether a purge that goes by keys erased this sample. A row at a purged position may be another row."""
    if key_hash(entry.key) not in hashes:
        return False
    if not is_position(entry.key):
        return True
    ((_, files),) = archive.fetch_entries([entry])
    return files_hash(files) in hashes


def _name_of(key: Key | None) -> str:
    return key.fingerprint if key else _PLAIN


def _any_key(erasure: Erasure, fingerprints: Iterable[str] = ()) -> Key:
    for fingerprint in fingerprints or erasure.hashes:
        try:
            return reading_key(fingerprint, address=f"The record of the samples purged from {erasure.name}")
        except EncryptionKeyError as error:
            failure = error
    raise failure
