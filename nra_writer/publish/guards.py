"""The guards, which refuse to publish an archive in public or in the place of another.

Settings can lift them, except the guard against a newer build. Each is checked before the build where it can be, and
again at the commit.
"""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import TypeVar

from msgspec import Struct

from nra_reader.errors import PublishError
from nra_writer.pipeline.edits.packed import changed_meanwhile
from nra_writer.publish.catalogue.schema import Build, CatalogueEntry
from nra_writer.publish.targets.base import Snapshot, Target

T = TypeVar("T")

_REPLACE = (
    "To replace it all the same, pass --replace or set `publish.replace: true`. Or give the new one another name."
)


class ReplacementRefusedError(PublishError):
    """The new archive may not take the old one's place."""


class Guards(Struct, frozen=True):
    """The checks on publishing one archive, with the settings (`public` and `replace`) that lift them."""

    file: str
    public: bool
    replace: bool
    # When the build listed the archive's source.
    listed: datetime | None = None
    # The SHA-256 of the version that was published at that time.
    follows: str = ""
    # Whether the archive is an edit of that version, and so may replace no other.
    must_follow: bool = False

    def check_audience(self, snapshot: Snapshot) -> None:
        """Raise if anyone could read the archive at this target, and it is not marked as public."""
        if not self.public:
            refuse_if_public(snapshot, [self.file])

    def check_order(self, snapshot: Snapshot, old: CatalogueEntry | None) -> None:
        """Raise if a build that listed the source later than this one has published `old` while this one ran.

        Clocks are compared only where two builds overlap, so a wrong clock cannot shut later builds out.
        """
        if self.must_follow and (old is None or old.sha256 != self.follows):
            raise changed_meanwhile(snapshot.address(self.file))
        if self.listed is None or old is None or old.sha256 == self.follows:
            return
        old_listed = old.listed or datetime.fromisoformat(old.published)
        if old_listed > self.listed:
            raise ReplacementRefusedError(
                f"{snapshot.address(self.file)} was published by a newer build while this one ran, so it stays. "
                "To publish what the source holds now, run this again."
            )

    def check_succession(
        self, snapshot: Snapshot, old: CatalogueEntry | None, key_fingerprint: str | None, build: Build | None
    ) -> None:
        """Refuse to replace a file that the catalogue does not list, or an archive of another key or another source.

        `old` is the entry in the archive's place. `key_fingerprint` and `build` describe the new archive, and are known
        before it is built.
        """
        if old is None:
            if self.file in snapshot.sizes():
                self.refuse(snapshot, "is not in the catalogue, so it may be someone else's")
        elif old.key_fingerprint != key_fingerprint:
            old_key = _describe_key(old.key_fingerprint)
            new_key = _describe_key(key_fingerprint)
            self.refuse(snapshot, f"has {old_key} and the new archive has {new_key}, so its readers could be shut out")
        elif build and (old.build is None or old.build.source_id != build.source_id):
            self.refuse(
                snapshot,
                f"is from another source ({_describe_source(old.build)}; the new one: {_describe_source(build)})",
            )

    def check_edits(self, snapshot: Snapshot, old: CatalogueEntry | None, edits: Sequence[str]) -> None:
        """Refuse to replace `old` if it has edits by hand that are not among the new archive's `edits`."""
        if old and not set(old.edits or ()) <= set(edits):
            self.refuse(
                snapshot,
                "was edited by hand, and the new archive lacks those edits. To keep them, put them in the manifest's "
                "`columns`, `update` and `drop`, and appended samples in its source",
            )

    def check_samples(self, snapshot: Snapshot, old: CatalogueEntry | None, samples: int) -> None:
        """Refuse to replace `old` by an archive that has over a tenth fewer samples."""
        if old and samples * 10 < old.counts.samples * 9:
            self.refuse(
                snapshot, f"has {old.counts.samples:,} samples and the new archive {samples:,}, over a tenth fewer"
            )

    def refuse(self, snapshot: Snapshot, why: str) -> None:
        """Raise ReplacementRefusedError with the reason `why`, unless the user has allowed the replacement."""
        if not self.replace:
            raise ReplacementRefusedError(f"{snapshot.address(self.file)} {why}. {_REPLACE}")


def refuse_if_public(snapshot: Snapshot, private_files: Sequence[str]) -> None:
    """Raise if anyone could read one of these archives at the target, with no credentials."""
    exposed_files = [file for file in private_files if snapshot.is_public(file)]
    if not exposed_files:
        return
    if snapshot.repo:
        place = f"hf://datasets/{snapshot.repo.id}"
        kind = "repo"
    else:
        place = snapshot.address("").rstrip("/")
        kind = "bucket"
    verb = "is" if len(exposed_files) == 1 else "are"
    raise PublishError(
        f"{place} is public, and {', '.join(exposed_files)} {verb} not marked for that. "
        f"Publish to a private {kind}; or, where the source's terms allow it, set "
        "`publish.public: true` in the manifest, or `public: true` beside its name in a release (for a packed file, "
        "pass --public)."
    )


def check_ahead(target: Target, check: Callable[[Snapshot], T]) -> T:
    """Return what `check` gives for the target's latest files, and retry once if a guard refuses.

    A check ahead of the commit holds no lock. So it may race with another publisher, and see that publisher's root file
    before its catalogue entry.
    """
    try:
        return check(target.snapshot())
    except ReplacementRefusedError:
        return check(target.snapshot())


def _describe_key(fingerprint: str | None) -> str:
    return f"the key {fingerprint}" if fingerprint else "no key"


def _describe_source(build: Build | None) -> str:
    """Return how a refusal names an archive's source. An archive with no record of a build came from `pack`."""
    if build is None:
        return "a packed file"
    return build.source or "a source that the catalogue does not name"
