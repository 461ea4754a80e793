"""Taking an archive off a target. A tag has its own links, copies or commit, so no release loses a file."""

from functools import partial

from msgspec import Struct

from nra_reader.errors import PublishError
from nra_reader.units import counted
from nra_writer.publish.builds import check_files
from nra_writer.publish.catalogue.croissant import CROISSANT, plain_archives
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.texts import texts_with
from nra_writer.publish.targets.base import Change, Snapshot, Target, report_name
from nra_writer.publish.upkeep.versions import (
    CURRENT,
    files_named,
    no_such_archive,
    untagged_locations,
)
from nra_writer.publish.volumes import remove_unused_volumes, roots_in, volumes_in


class Removed(Struct):
    """What removing an archive did, or in a dry run would do."""

    target: str
    dry_run: bool
    # Root files and reports, by path.
    removed: list[str]
    volumes: int
    # The tags of the releases that still hold the archive.
    kept: list[str]
    # Whether the Hub's history still holds the archive.
    in_history: bool

    def __str__(self) -> str:
        items = list(self.removed)
        if self.volumes:
            items.append(counted(self.volumes, "volume"))
        verb = "Would remove" if self.dry_run else "Removed"
        lines = [f"{verb} {', '.join(items)} from {self.target}."]
        if self.kept:
            lines.append(f"These releases keep their own: {', '.join(self.kept)}. To retire one, delete its tag.")
        if self.in_history:
            lines.append("The repo's history keeps the files, and they count against its quota, until it is squashed.")
        return "\n".join(lines)


def remove_archive(name: str, target: Target, *, dry_run: bool = False) -> Removed:
    """Take an archive off the target, with its volumes, its report and its kept versions. Releases keep theirs.

    A bare name stands for the encrypted archive and the plain one. It is safe to repeat after a kill.
    """
    files = files_named(name)
    snapshot = target.snapshot()
    catalogue = check_files(snapshot)
    # A root file that the catalogue does not list may be someone else's. Where the root file is gone, a killed run may
    # have left volumes or kept versions.
    our_files = [file for file in files if file in catalogue.archives or file not in snapshot.sizes()]
    removed_paths: list[str] = []
    volumes = 0
    for location in untagged_locations(snapshot):
        location_snapshot = location.snapshot(target)
        if location_snapshot:
            for file in our_files:
                is_listed = location == CURRENT and file in catalogue.archives
                roots = [file] if is_listed else roots_in(location_snapshot, file)
                removed_paths += map(location.path, roots)
            volumes += sum(len(volumes_in(location_snapshot, file)) for file in our_files)
    removed_paths += _reports(snapshot, our_files)
    tags = target.tags()
    holding_tags = [
        release.tag
        for release in catalogue.releases
        if release.tag in tags and not release.archives.keys().isdisjoint(files)
    ]
    if not removed_paths and not volumes:
        foreign_files = [file for file in files if file not in our_files]
        if foreign_files:
            raise PublishError(
                f"{snapshot.address(foreign_files[0])} is not in the catalogue, so it may be someone else's. If it is "
                "yours, delete it by hand."
            )
        if holding_tags:
            raise PublishError(
                f"{target.address} has {name} only in releases ({', '.join(holding_tags)}). Delete their tags."
            )
        raise no_such_archive(target, name, catalogue)
    if not dry_run:
        target.check_access(create=False)
        for location in untagged_locations(snapshot):
            decide = _change_unlisting if location == CURRENT else _change_deleting_roots
            with location.editing(target) as place:
                place.commit(partial(decide, our_files))
                for file in our_files:
                    remove_unused_volumes(place, file)
        target.discard_uploads(our_files)
    return Removed(target.address, dry_run, removed_paths, volumes, holding_tags, snapshot.repo is not None)


def _change_unlisting(files: list[str], snapshot: Snapshot) -> Change:
    """Return the change that removes the listed ones of these archives: root files, reports and catalogue entries."""
    listed_files = [file for file in files if file in read_catalogue(snapshot).archives]
    change = _change_deleting_roots(listed_files, snapshot)
    change.removals += _reports(snapshot, listed_files)
    if listed_files:
        # An entry of None, and an empty list of kept versions, take the archive out of the catalogue.
        change.texts = texts_with(snapshot, dict.fromkeys(listed_files), kept={file: [] for file in listed_files})
        if CROISSANT in change.texts and set(plain_archives(read_catalogue(snapshot))) <= set(listed_files):
            # The last plain archive is going, and so its metadata goes too.
            del change.texts[CROISSANT]
            change.removals.append(CROISSANT)
    return change


def _change_deleting_roots(files: list[str], snapshot: Snapshot) -> Change:
    """Return the change that removes these archives' root files, including those of their kept versions."""
    return Change(f"Remove {', '.join(files)}", removals=[root for file in files for root in roots_in(snapshot, file)])


def _reports(snapshot: Snapshot, files: list[str]) -> list[str]:
    """Return the paths of these archives' reports that exist, and that the catalogue says are ours."""
    entries = read_catalogue(snapshot).archives
    pages = (report_name(file) for file in files if file in entries and entries[file].report)
    return [page for page in pages if page in snapshot.sizes()]
