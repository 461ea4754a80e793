"""Plain copies, and whether one has fallen behind the encrypted archive of its name.

A build never publishes a plain copy that its manifest does not ask for, so the copy is flagged and not replaced.
"""

from collections.abc import Mapping

from msgspec import UNSET
from msgspec.structs import replace

from nra_reader.format.keys import Key
from nra_writer.publish.catalogue.provenance import made_alike
from nra_writer.publish.catalogue.schema import Catalogue, CatalogueEntry


def plain_name(file: str) -> str:
    """Return `NAME.nra` for either `NAME.enc.nra` or `NAME.nra`."""
    return file.removesuffix(".nra").removesuffix(".enc") + ".nra"


def encrypted_name(plain: str) -> str:
    return plain.removesuffix(".nra") + ".enc.nra"


def describe_stale(plain: str) -> str:
    """Return the message that tells the user that a plain copy is out of date, and what to do."""
    return (
        f"{plain} is stale: {encrypted_name(plain)} has changed since this plain copy was made. "
        "Make a new release, or build it with --no-encrypt."
    )


def is_stale(catalogue: Catalogue, file: str) -> bool:
    """Return whether `file` is a plain copy that is older than the encrypted archive of its name.

    The entry's `stale` flag decides. Without a flag, as from a writer that sets none, the copy is stale if it was
    released beside the encrypted archive, but never beside that archive's current bytes.
    """
    entry = catalogue.archives.get(file)
    original = encrypted_name(file)
    if entry is None or entry.encrypted or original not in catalogue.archives:
        return False
    if entry.stale is not UNSET:
        return entry.stale
    hashes_released_with_copy = {
        release.archives[original].sha256
        for release in catalogue.releases
        if {file, original} <= release.archives.keys() and release.archives[file].sha256 == entry.sha256
    }
    return bool(hashes_released_with_copy) and catalogue.archives[original].sha256 not in hashes_released_with_copy


def with_stale_flags(
    catalogue: Catalogue, entries: Mapping[str, CatalogueEntry], encryption_keys: Mapping[str, Key | None]
) -> dict[str, CatalogueEntry]:
    """Return the `entries` of one commit with their `stale` flags set, and the other plain copies that it affects.

    A commit affects a plain copy when it gives the encrypted archive new bytes and leaves the copy as it is.
    """
    result = dict(entries)
    for file, entry in entries.items():
        old = catalogue.archives.get(file)
        if entry.encrypted:
            plain = plain_name(file)
            copy = catalogue.archives.get(plain)
            if copy and plain not in entries and old and old.sha256 != entry.sha256:
                result[plain] = replace(copy, stale=not _still_agrees(copy, old, entry, encryption_keys[file]))
        elif encrypted_name(file) in entries:
            # The copy is committed together with its original, so the two agree.
            result[file] = replace(entry, stale=UNSET)
        elif old and old.sha256 == entry.sha256:
            # The copy was built again and came out the same, which shows that it is up to date.
            stale = False if is_stale(catalogue, file) else old.stale
            result[file] = replace(entry, stale=stale)
    return result


def _still_agrees(copy: CatalogueEntry, old: CatalogueEntry, new: CatalogueEntry, key: Key | None) -> bool:
    """Return whether a plain copy still has the encrypted archive's samples after that went from `old` to `new`.

    That is so when the copy was built first, or when only the key or the volumes' size has changed.
    """
    if not (old.build and new.build and made_alike(copy.build, new.build, key)):
        return False
    same_archive_settings = old.build.settings.get("archive") == new.build.settings.get("archive")
    # New bytes with no cause on record come from a withheld setting or a library, which the copy has not had.
    return not (same_archive_settings and made_alike(copy.build, old.build, key))
