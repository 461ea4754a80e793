"""The catalogue's record of purged samples. A key or a value may itself name a person, so only hashes are kept."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct, msgpack
from msgspec.structs import replace

import nra_reader
from nra_reader.errors import EncryptionKeyError, PublishError
from nra_reader.format.keys import Key, reading_key
from nra_reader.format.records import ONE_VALUE, VALUES, Entry
from nra_reader.reading.archive import Archive
from nra_writer.pipeline.erased import Erased, files_hash, is_position, key_hash, place_hash
from nra_writer.pipeline.marks import HASH_BYTES, Mark, Matcher
from nra_writer.pipeline.plan import Plan, without_erased
from nra_writer.pipeline.signatures import signature_of
from nra_writer.publish.catalogue.provenance import conversion_of, source_version
from nra_writer.publish.catalogue.schema import Catalogue, CatalogueEntry, Erasure
from nra_writer.publish.catalogue.sealing import sealed, unsealed
from nra_writer.publish.catalogue.stored_samples import stored_samples
from nra_writer.sample import OWN_FILE_BYTES, Sample

_PLAIN = "plain"
_HASHES = "record of an erasure"
_CONTENTS = "record of an erasure's contents"


class PurgedContent(Struct, frozen=True):
    """The hashes by which a purge, and each later build, recognises the purged samples' content."""

    marks: tuple[Mark, ...]
    # How the versions that the marks were taken from had converted their source. None stands for an unknown way.
    conversions: tuple[str | None, ...]
    # The `place_hash` of each converted sample in the source's files.
    places: tuple[bytes, ...] = ()

    def can_be_seen_after(self, conversion: str) -> bool:
        """Return whether a build with this `conversion` can recognise the purged samples by their marks.

        It can if the marks are of unconverted samples (the conversion ""), which it sees as it reads the source, or if
        it converts samples in the same way, so that it sees them as it stores them.
        """
        return "" in self.conversions or conversion in self.conversions


class Purge(Struct, frozen=True):
    """The unsealed content of an `Erasure`, which is the catalogue's record of one purge."""

    # The hashes of the purged samples' keys.
    hashes: frozenset[bytes]
    # None for a purge that knows its samples by their keys alone.
    contents: PurgedContent | None
    samples: int
    # Whether the purge has to be run again, because it did not finish or because copies remain.
    is_pending: bool = False

    @property
    def id(self) -> str:
        """A hash of what the purge erases, which is the same under whichever key its record is sealed."""
        return signature_of(sorted(self.hashes), msgpack.encode(self.contents))


def dataset_of(file: str, entry: CatalogueEntry | None = None) -> str:
    """Return the dataset's name, which an archive shares with its plain copy and its trials.

    A trial is a build of only the first N samples, and its file name ends in `-firstN`.
    """
    name = file.removesuffix(".nra").removesuffix(".enc")
    limit = entry.build.limit if entry and entry.build else None
    return name.removesuffix(f"-first{limit}") if limit else name


def unseal_erasure(erasure: Erasure, key: Key | None = None) -> Purge:
    """Unseal an erasure's record with `key`, or else with any key in the environment or the key folder."""
    if _PLAIN in erasure.hashes:
        key = None
    elif not (key and key.fingerprint in erasure.hashes):
        key = _any_key(erasure)
    joined_hashes = unsealed(erasure.hashes[_name_of(key)], key, _HASHES)
    hashes = frozenset(joined_hashes[start : start + HASH_BYTES] for start in range(0, len(joined_hashes), HASH_BYTES))
    contents = None
    if erasure.contents:
        if _name_of(key) not in erasure.contents:
            key = _any_key(erasure, erasure.contents)
        contents = msgpack.decode(unsealed(erasure.contents[_name_of(key)], key, _CONTENTS), type=PurgedContent)
    is_pending = not erasure.finished or erasure.copies_remain
    return Purge(hashes, contents, erasure.samples, is_pending)


def sealed_for(erasure: Erasure, purge: Purge, encryption_keys: Iterable[Key | None]) -> Erasure:
    """Return the erasure with the purge sealed under each of these encryption keys too.

    A key of None stands for a copy that anyone can read.
    """
    hashes = dict(erasure.hashes)
    contents = dict(erasure.contents or {})
    for key in encryption_keys:
        hashes[_name_of(key)] = sealed(b"".join(sorted(purge.hashes)), key, _HASHES)
        if purge.contents:
            contents[_name_of(key)] = sealed(msgpack.encode(purge.contents), key, _CONTENTS)
    return replace(erasure, hashes=hashes, contents=contents or erasure.contents)


def purges_of(catalogue: Catalogue, dataset: str, key: Key | None = None) -> list[Purge]:
    """Return every purge of the dataset that the catalogue records, unsealed with `key` or with any key at hand."""
    return [unseal_erasure(erasure, key) for erasure in catalogue.erasures if erasure.name == dataset]


def without_purged(plan: Plan, purges: Sequence[Purge]) -> Plan:
    """Return the plan, changed so that its build leaves out the samples of these purges.

    Samples are recognised by the marks of their content where the build can see those, and otherwise by hashes of their
    keys.
    """
    if not purges:
        return plan
    conversion = conversion_of(plan)
    version = source_version(plan)
    hashes: set[bytes] = set()
    for purge in purges:
        # A build that converts samples in a new way cannot know them by their content, so their keys have to serve.
        if not (purge.contents and purge.contents.can_be_seen_after(conversion)):
            hashes |= purge.hashes
        if purge.contents:
            hashes.update(purge.contents.places)
    # A transform may cut a record into several samples, and a purge of one of them must not take the whole record.
    unconverted = [purge for purge in purges if purge.contents and "" in purge.contents.conversions]
    source_purges = unconverted if plan.context.transform else purges
    source_marks = _marks_of(source_purges) if plan.context.converts else []
    # The places of converted samples hold only while the source's files are those that the purge saw.
    version_with_places = version if place_hash(version) in hashes else ""
    erased = Erased(
        marks=tuple(_marks_of(purges)),
        source_marks=tuple(source_marks),
        hashes=frozenset(hashes),
        source_version=version_with_places,
        former_keys=frozenset().union(*(purge.hashes for purge in purges)),
        samples=sum(purge.samples for purge in purges),
        purges=ids_of(purges),
    )
    return without_erased(plan, erased)


def ids_of(purges: Iterable[Purge]) -> frozenset[str]:
    return frozenset(purge.id for purge in purges)


def purged_samples_in(
    address: str, purges: Sequence[Purge], key: Key | None = None, *, or_in_doubt: bool = False
) -> dict[int, str]:
    """Return the key of each purged sample that the archive at `address` holds, dropped ones too, by its slot.

    This reads the index, and each sample that may match a mark. With `or_in_doubt`, samples that only may be purged
    ones count too. `key` is the archive's encryption key.
    """
    if not purges:
        return {}
    matcher = Matcher(_marks_of(purges))
    key_hashes = frozenset().union(*(purge.hashes for purge in purges if not purge.contents))
    verdicts = ("marked", "in doubt") if or_in_doubt else ("marked",)
    with nra_reader.open(address, key=key) as archive:
        label_field = archive.index.label_field
        candidates = samples_that_may_match(archive, matcher)
        found = {slot: sample.key for slot, sample in candidates if matcher.verdict(sample, label_field) in verdicts}
        if key_hashes:
            listed = stored_samples(archive, lambda entry: _is_listed(archive, entry, key_hashes))
            found |= {slot: sample.key for slot, sample in listed}
    return found


def samples_that_may_match(archive: Archive, matcher: Matcher) -> Iterator[tuple[int, Sample]]:
    """Return the stored samples that may match a mark, judged by the sizes of their files, each after its slot.

    The index does not tell the sizes of what lies in a grouped row or among plain values, so such samples are always
    included.
    """
    is_grouped = archive.info.rows == "grouped"

    def may_match(entry: Entry) -> bool:
        value_files = (file for file in entry.files if file.field == VALUES or file.kind == ONE_VALUE)
        may_hold_files = any(file.size >= OWN_FILE_BYTES for file in value_files)
        return is_grouped or may_hold_files or matcher.may_match(file.size for file in entry.files)

    return stored_samples(archive, may_match)


def has_unfinished_purge(catalogue: Catalogue, dataset: str) -> bool:
    return any(erasure.name == dataset and not erasure.finished for erasure in catalogue.erasures)


def resealed_with(erasures: list[Erasure], dataset: str, key: Key | None) -> list[Erasure]:
    """Return the erasures, with each of this dataset's also sealed under `key` if that key cannot open it yet.

    When an archive gets a new key its erasures follow, so that the old key can be retired.
    """
    result = []
    for erasure in erasures:
        if key and erasure.name == dataset and erasure.hashes.keys().isdisjoint([_PLAIN, key.fingerprint]):
            erasure = sealed_for(erasure, unseal_erasure(erasure), [key])
        result.append(erasure)
    return result


def require_purges_honoured(
    catalogue: Catalogue, dataset: str, honoured_ids: frozenset[str], key: Key | None, file: str
) -> None:
    """Raise if the catalogue has a purge of the dataset that the build of `file` did not know about.

    `honoured_ids` are the ids of the purges whose samples the build left out. Any other was recorded while it ran.
    """
    if not ids_of(purges_of(catalogue, dataset, key)) <= honoured_ids:
        raise PublishError(
            f"Samples were purged from {dataset} while {file} was made, and it may hold them. Run it again."
        )


def _marks_of(purges: Sequence[Purge]) -> list[Mark]:
    return [mark for purge in purges if purge.contents for mark in purge.contents.marks]


def _is_listed(archive: Archive, entry: Entry, hashes: frozenset[bytes]) -> bool:
    """Return whether a purge that has no marks, only `hashes`, erased this sample.

    A key that is a row's position may have passed to another row, so for such a key the hash of the row's files must be
    listed too.
    """
    if key_hash(entry.key) not in hashes:
        return False
    if not is_position(entry.key):
        return True
    ((_, files),) = archive.fetch_entries([entry])
    return files_hash(files) in hashes


def _name_of(key: Key | None) -> str:
    """Return the name under which an erasure stores what is sealed with this encryption key, or with none."""
    return key.fingerprint if key else _PLAIN


def _any_key(erasure: Erasure, fingerprints: Iterable[str] = ()) -> Key:
    """Return the first encryption key on this machine with one of `fingerprints`, or raise EncryptionKeyError.

    The fingerprints default to those under which the erasure's hashes are sealed.
    """
    for fingerprint in fingerprints or erasure.hashes:
        try:
            return reading_key(fingerprint, address=f"The record of the samples purged from {erasure.name}")
        except EncryptionKeyError as error:
            failure = error
    raise failure
