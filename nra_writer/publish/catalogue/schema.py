"""The catalogue: what a target holds, and how each archive was made. docs/publishing.md gives the format."""

import json
from collections.abc import Collection, Mapping
from datetime import datetime
from itertools import zip_longest
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from nra_reader.errors import PublishError
from nra_reader.limits import MAX_CATALOGUE_BYTES, MAX_NESTING, MAX_VOLUMES
from nra_reader.nesting import nests_too_deeply
from nra_reader.storage import volume_folder
from nra_reader.text import decode_text
from nra_reader.units import format_size
from nra_writer.manifest.base import Name
from nra_writer.manifest.release import GitUrl
from nra_writer.publish.targets.base import CATALOGUE

FORMAT = "nra-catalogue"
VERSION = 1

# File names become paths, and words in the card's code, so their form is strict.
FileName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*\.nra\Z", max_length=200)]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Moment = Annotated[datetime, Meta(tz=True)]
Figure = Annotated[float, Meta(ge=0, le=1e30)]


class CatalogueVolume(Struct, frozen=True):
    """One volume of a published archive."""

    name: FileName
    size: Count
    sha256: Sha256
    # The volume's sealed receipt, which lets a later build reuse the volume.
    receipt: str | UnsetType = UNSET


class Counts(Struct, kw_only=True):
    """The numbers of an archive's samples, files and bytes, and of the records that its build left out."""

    samples: Count
    files: Count
    rejected: Count
    dropped: Count
    duplicates: Count
    file_bytes: Count
    unique_bytes: Count
    # An archive does not know these two of itself, so one that was packed and then published lacks them.
    skipped: Count | None = None
    source_bytes: Count | None = None
    # Samples that a transform or tokenizing made, if any.
    added: Count | UnsetType = UNSET
    # The layers of an archive that has edits which are not folded in.
    layers: Count | UnsetType = UNSET
    # The samples in each split. When names are opaque, `splits` is empty and `sealed_splits` holds it, sealed.
    splits: dict[str, Count] = field(default_factory=dict)
    sealed_splits: str | UnsetType = UNSET
    quality: dict[str, Count] = field(default_factory=dict)


class Build(Struct, kw_only=True):
    """The record of how an archive was built: its source, its settings and the libraries' versions."""

    manifest: Name
    # The source's address, or None when that is private or would tell what the encryption hides.
    source: str | None
    # A hash that is equal for two builds of one source.
    source_id: str
    commit: str | None
    # A hash of the source files' versions.
    source_version: str
    # A hash of those versions, the settings and the key.
    recipe: str
    limit: Count | None
    # The manifest's sections that decide the bytes, less the keys in `withheld`.
    settings: dict[str, dict[str, Any]]
    withheld: list[str]
    # Sealed: the values of those withheld settings that only the encryption hides.
    sealed_settings: str | UnsetType = UNSET
    libraries: dict[str, str]
    transform: str | UnsetType = UNSET
    # A hash of what changed the samples on their way from the source. Empty if nothing did.
    conversion: str | UnsetType = UNSET
    # Unset where volumes were filled in turn.
    cut_by_name: bool | UnsetType = UNSET
    # Each label's name, by its number. Sealed for an encrypted archive.
    label_names: list[str] | str | UnsetType = UNSET
    # How the source was read, as JSON. Sealed for an encrypted archive.
    reading: str | UnsetType = UNSET


class FieldSummary(Struct, omit_defaults=True):
    """One field of a plain archive, as the card shows it."""

    type: str
    # How many label names the field has, and the start of their list.
    classes: Count = 0
    names: list[str] = field(default_factory=list)


class Purged(Struct):
    """What purges have done to one version of an archive."""

    # The date of the latest purge.
    date: str
    samples: Count
    # The root file's hash before each purge.
    was: list[Sha256]


class Erasure(Struct, kw_only=True):
    """The record of one purge. It outlasts the archives, so that no later archive brings the samples back."""

    name: Name
    date: str
    samples: Count
    # The hashes of the samples' keys: under `plain`, or sealed under each fingerprint.
    hashes: Annotated[dict[str, str], Meta(min_length=1)]
    finished: bool
    # The marks of the samples' content, under the same names as `hashes`. Without them, the keys decide.
    contents: dict[str, str] | UnsetType = UNSET
    # Whether a copy of ours was still out of reach when the purge last ran.
    copies_remain: bool = False


class KeptVersion(Struct):
    """A version that was replaced, and stays for those who were reading it."""

    identity: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
    replaced: Moment
    until: Moment
    # As `Build.conversion`, or None if that is not known.
    conversion: str | None = None


class CatalogueEntry(Struct, kw_only=True):
    """What the catalogue records of one published archive."""

    # The size and the hash are those of the root file alone.
    size: Count
    sha256: Sha256
    volumes: Annotated[list[CatalogueVolume], Meta(max_length=MAX_VOLUMES)]
    encrypted: bool
    key_fingerprint: str | None
    opaque_names: bool
    counts: Counts
    published: str
    # When the build listed its source. Of two builds that overlap, the one that listed it later wins.
    listed: Moment | UnsetType = UNSET
    description: str = ""
    license: str = ""
    credit: str = ""
    # Whether a quality report of ours lies beside the archive, under `report_name`.
    report: bool = False
    build: Build | None = None
    # These two are for plain archives alone. `catalogue.copies` says what an unset `stale` means.
    features: dict[str, FieldSummary] | UnsetType = UNSET
    stale: bool | UnsetType = UNSET
    # Set when these bytes were written by a purge, from those that `build` made.
    purged: Purged | UnsetType = UNSET
    # The ids of the edits that were made by hand, which `build` does not account for.
    edits: list[str] | UnsetType = UNSET

    @property
    def total_size(self) -> int:
        return self.size + sum(volume.size for volume in self.volumes)

    @property
    def first_volume(self) -> str | None:
        return self.volumes[0].name if self.volumes else None

    def files(self, root: str) -> dict[str, tuple[int, str]]:
        """Return the size and SHA-256 of each of the archive's files, by path: the volumes, and then `root`."""
        volumes = {f"{volume_folder(root)}/{volume.name}": (volume.size, volume.sha256) for volume in self.volumes}
        return volumes | {root: (self.size, self.sha256)}


class ReadSpeed(Struct, kw_only=True):
    """How fast an archive was read when it was released."""

    # "hub" stands for any target that is read over the network.
    place: Literal["disk", "hub"]
    unit: Literal["samples", "tensors"]
    batch_size: Count
    first_batch_seconds: Figure
    # How many of `unit` the rates were taken over.
    measured: Count
    per_second: Figure
    bytes_per_second: Figure
    machine: str


class ReleasedArchive(Struct, kw_only=True):
    """What the card and the next release need of an archive, once a build has replaced its entry."""

    size: Count
    sha256: Sha256
    first_volume: FileName | None
    samples: Count
    key_fingerprint: str | None
    source_id: str
    commit: str | None
    source_bytes: Count
    file_bytes: Count
    unique_bytes: Count
    reading: ReadSpeed | None
    layers: Count | UnsetType = UNSET
    purged: Purged | UnsetType = UNSET


class ReleaseRecord(Struct, kw_only=True):
    """What the catalogue records of one release."""

    tag: Name
    name: Name
    description: str
    published: str
    archives: Annotated[dict[FileName, ReleasedArchive], Meta(min_length=1)]
    # The tag of the release of this name that came before.
    previous: Name | None
    # What became of each archive of either release, in words.
    changes: dict[FileName, str]
    reader_url: GitUrl | UnsetType = UNSET


class Catalogue(Struct):
    """A target's list of its archives, releases, purges and kept versions."""

    archives: dict[FileName, CatalogueEntry] = field(default_factory=dict)
    # Oldest first.
    releases: list[ReleaseRecord] = field(default_factory=list)
    erasures: list[Erasure] = field(default_factory=list)
    # For each archive, oldest first.
    kept: dict[FileName, list[KeptVersion]] = field(default_factory=dict)

    def release(self, tag: str) -> ReleaseRecord | None:
        return next((release for release in self.releases if release.tag == tag), None)


def parse(content: bytes, where: str = CATALOGUE) -> Catalogue:
    """Return the catalogue that these bytes hold. Any other bytes raise PublishError, which names `where`."""
    try:
        return msgspec.convert(_document(content, where), Catalogue)
    except msgspec.ValidationError as error:
        raise _damaged(where, str(error)) from None


def updated(
    content: bytes | None,
    entries: Mapping[str, CatalogueEntry | None],
    release: ReleaseRecord | None = None,
    tags: Collection[str] = (),
    *,
    altered: ReleaseRecord | None = None,
    erasures: list[Erasure] | None = None,
    kept: Mapping[str, list[KeptVersion]] | None = None,
) -> bytes:
    """Return the catalogue's JSON with these entries and records put in. An entry of None is taken out.

    `content` is the old JSON, which `parse` has accepted, or None. It is edited as plain JSON, so that keys which a
    later nra-pipeline wrote are kept.

    A new `release` is appended, and drops the records of its name whose tag is not in `tags`: those releases were cut
    short, or deleted. An `altered` release, which a purge has changed, keeps its place. `erasures` is the whole new
    list, and `kept` replaces the kept versions of the archives that it names.
    """
    blank: dict[str, Any] = {"format": FORMAT, "version": VERSION}
    document = blank if content is None else _document(content, CATALOGUE)
    archives = document.get("archives", {}) | msgspec.to_builtins(entries)
    document["archives"] = {file: entry for file, entry in sorted(archives.items()) if entry is not None}
    releases = document.setdefault("releases", [])
    for other in releases:
        if altered and other["tag"] == altered.tag:
            for file, archive in altered.archives.items():
                other["archives"][file] |= msgspec.to_builtins(archive)
    if erasures:
        # The list of erasures only grows, so each new record is merged over the old one at its position.
        pairs = zip_longest(document.get("erasures", []), msgspec.to_builtins(erasures), fillvalue=dict[str, Any]())
        document["erasures"] = [old | new for old, new in pairs]
    if kept:
        all_kept = document.pop("kept", {}) | msgspec.to_builtins(kept)
        if any(all_kept.values()):
            document["kept"] = {file: versions for file, versions in sorted(all_kept.items()) if versions}
    if release:
        other_releases = (other for other in releases if other["tag"] != release.tag)
        staying = [other for other in other_releases if other["name"] != release.name or other["tag"] in tags]
        document["releases"] = [*staying, msgspec.to_builtins(release)]
    content = json.dumps(document, indent=2).encode() + b"\n"
    # A catalogue that cannot be read would shut every later publisher out.
    parse(content, f"The new {CATALOGUE}")
    return content


def _document(content: bytes, where: str) -> dict[str, Any]:
    """Decode a catalogue to plain JSON values, and raise unless its size, format, version and depth are fit."""
    if len(content) > MAX_CATALOGUE_BYTES:
        raise _damaged(where, f"it is over {format_size(MAX_CATALOGUE_BYTES)}")
    try:
        document = msgspec.json.decode(decode_text(content))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _damaged(where, str(error)) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise PublishError(
            f"{where} is not a catalogue of archives, so it is left alone. Move it, or publish elsewhere."
        )
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise _damaged(where, "it has no version")
    if version > VERSION:
        raise PublishError(
            f"{where} is a catalogue of version {version}, and this nra-pipeline knows up to {VERSION}. Upgrade it."
        )
    if nests_too_deeply(document):
        raise _damaged(where, f"it nests deeper than {MAX_NESTING}")
    return document


def _damaged(where: str, cause: str) -> PublishError:
    return PublishError(f"{where} cannot be read as a catalogue: {cause[:300]}. Restore it from history or a backup.")
