"""What a purge did or would do, and what it cannot reach."""

from msgspec import Struct

from nra_reader.units import counted, format_size
from nra_writer.publish.targets.base import Snapshot, Target

_SHOWN = 10


class PurgedVersion(Struct):
    """A version that holds some of the purged samples, and that the purge rewrites."""

    # `FILE`, `previous/FILE` or `TAG/FILE`.
    path: str
    # The keys that the samples have in this version.
    keys: list[str]
    # The version's size before the purge. All of it is read and written again.
    size: int


class PurgeResult(Struct, kw_only=True):
    """What a purge did, or in a dry run would do."""

    name: str
    target: str
    dry_run: bool
    keys: list[str]
    # Keys of an earlier purge that had not finished. These keys were not looked up again.
    resumed: list[str]
    versions: list[PurgedVersion]
    # The tags whose files change.
    releases: list[str]
    reports: list[str]
    # Volumes that no root needs. They cannot be searched, so they are removed.
    unused_volumes: list[str]
    # Reports and builds' work in the work folder, which are removed.
    work_files: list[str]
    # What the store keeps of files that were replaced, or that this purge replaces. These copies are deleted.
    old_copies: list[str]
    # Where a copy of ours stays, each with the cause.
    remaining: list[str]
    out_of_reach: list[str]

    def __str__(self) -> str:
        """Return the report for the user. A dry run's report says what would happen."""
        samples = counted(len(self.keys), "sample")
        to_be = "to be " if self.dry_run else ""
        would = "would " if self.dry_run else ""
        if self.versions:
            verb = "Would erase" if self.dry_run else "Erased"
            lines = [f"{verb} {samples} of {self.name} from {self.target}:"]
        else:
            lines = [f"No version of {self.name} in {self.target} has the {samples} any more."]
        lines += [
            f"  {version.path} ({format_size(version.size)}): {some_of(version.keys)}" for version in self.versions
        ]
        lines += [f"  {report}: {to_be}made again" for report in self.reports]
        if self.unused_volumes:
            lines.append(f"  {counted(len(self.unused_volumes), 'unused volume')}: {to_be}removed")
        lines += [f"  {path}: {to_be}removed" for path in self.work_files]
        lines += [f"  {copy}: {to_be}deleted for good" for copy in self.old_copies]
        if self.resumed:
            lines.append(
                f"An earlier purge of {some_of(self.resumed)} had not finished, so this run takes up that purge's "
                "samples, wherever they are now."
            )
        if self.releases:
            verb = "would alter" if self.dry_run else "altered"
            lines.append(f"It {verb} these releases: {', '.join(self.releases)}.")
        lines.append(f"Later builds to this target {would}leave out what is erased, under any key.")
        lines += ["A purge cannot reach:", *(f"  {place}" for place in self.out_of_reach)]
        if self.remaining:
            lines.append(f"Copies {would}remain here. See to them, and run the purge again:")
            lines += [f"  {place}" for place in self.remaining]
        if self.dry_run:
            lines.append("Nothing was changed. Add --yes to do it.")
        return "\n".join(lines)


def out_of_reach(target: Target, snapshot: Snapshot) -> list[str]:
    """Return a line for each kind of place where copies may survive a purge of this kind of target."""
    places = ["Copies that others have: downloads, caches and backups.", "The source, and other work folders."]
    if snapshot.repo:
        return places
    if target.remote:
        return ["Replicas of the bucket.", *places]
    return ["Snapshots of the file system, and links to the old files from elsewhere.", *places]


def some_of(names: list[str]) -> str:
    """Return the first few names, quoted for a message, with the number of those that are left out."""
    text = ", ".join(map(repr, names[:_SHOWN]))
    if len(names) > _SHOWN:
        text += f" and {len(names) - _SHOWN:,} more"
    return text
