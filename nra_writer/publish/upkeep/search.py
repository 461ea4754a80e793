"""Finding every version of a dataset that a target holds."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, field

import nra_reader
from nra_reader.errors import EncryptionKeyError, PublishError
from nra_reader.format.described import Info
from nra_reader.format.records import KEY_FIELD
from nra_reader.reading.archive import Archive
from nra_reader.storage.base import kept_name, root_name
from nra_writer.edit_record import record_in
from nra_writer.publish.catalogue.erasures import dataset_of
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.provenance import recorded_conversion
from nra_writer.publish.catalogue.schema import Catalogue, CatalogueEntry
from nra_writer.publish.targets.base import Snapshot
from nra_writer.publish.upkeep.versions import Location, files_named
from nra_writer.publish.volumes import roots_in


class Version(Struct):
    """One root file of a dataset at one location: current, in `previous/`, or under a tag."""

    location: Location
    file: str
    address: str
    # None where no catalogue describes it, as in `previous/`.
    entry: CatalogueEntry | None
    info: Info
    # The names of its fields, without the label and the computed columns.
    fields: frozenset[str]
    # As `Build.conversion`, or None if that is not known.
    conversion: str | None
    # The key of each purged sample that it has, by the sample's slot, once it has been searched.
    purged: dict[int, str] = field(default_factory=dict)

    @property
    def purged_keys(self) -> list[str]:
        return list(dict.fromkeys(self.purged.values()))

    @property
    def path(self) -> str:
        return self.location.path(self.file)

    def open(self) -> Archive:
        return _open_for_purge(self.address)


def files_of(name: str, *snapshots: Snapshot) -> list[str]:
    """Return the root file names that a dataset may have: encrypted, plain, and the trials that the catalogues list."""
    entries = (listed for snapshot in snapshots for listed in read_catalogue(snapshot).archives.items())
    return sorted({*files_named(name), *(file for file, entry in entries if dataset_of(file, entry) == name)})


def versions_in(
    location: Location, snapshot: Snapshot, files: Sequence[str], main_catalogue: Catalogue
) -> Iterator[Version]:
    """Open each version of the root `files` at a location, kept versions included, and yield what is known of it.

    `main_catalogue` is the target's own catalogue, which has the record of the versions in `previous/`.
    """
    entries = read_catalogue(snapshot).archives
    for file in files:
        if file in entries and file not in snapshot.sizes():
            raise PublishError(
                f"{snapshot.address(file)} is missing, so its volumes cannot be searched. Restore it, or take it off "
                "with `nra-pipeline remove`. Under a tag, delete the tag."
            )
        for root in roots_in(snapshot, file):
            address = snapshot.address(root)
            entry = entries.get(root)
            with _open_for_purge(address) as archive:
                info = archive.info
                columns = record_in(archive.index.features).columns
                fields = frozenset(archive.features) - {info.label_field, KEY_FIELD, *columns}
            if entry and entry.build:
                conversion = recorded_conversion(entry.build)
            else:
                conversion = _kept_conversion(main_catalogue, root, info)
            yield Version(location, root, address, entry, info, fields, conversion)


def _kept_conversion(main_catalogue: Catalogue, root: str, info: Info) -> str | None:
    """Return how a kept version's samples were converted, as the catalogue records it, or None if it does not."""
    file = root_name(root)
    for kept_version in main_catalogue.kept.get(file, []):
        # A purge changes a kept version's identity and keeps its name, so either may match.
        if kept_version.identity == info.identity or kept_name(file, kept_version.identity) == root:
            return kept_version.conversion
    return None


def _open_for_purge(address: str) -> Archive:
    """Open an archive. If its encryption key is missing, the error also says why a purge needs that key."""
    try:
        return nra_reader.open(address)
    except EncryptionKeyError as error:
        raise type(error)(f"{error} A purge reads every version: if that key is lost, delete this one.") from None
