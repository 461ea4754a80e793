"""What a worker is told: the settings of the build, and the shard that it is to convert."""

from typing import Any

from msgspec import Struct, field

from nra_reader.format.crypto import Crypto
from nra_reader.format.records import Naming
from nra_writer.held_keys import find_key
from nra_writer.manifest.normalize import NormalizeSettings
from nra_writer.manifest.schema import ArchiveSettings
from nra_writer.manifest.source import SourceSettings
from nra_writer.pipeline.erased import Erased
from nra_writer.pipeline.fitting import Fit
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.sources.base import Shard
from nra_writer.usercode.code import UserCode


class BuildContext(Struct, frozen=True):
    """The settings that every step of a build gets. The context is pickled, so it holds no encryption key."""

    work: WorkFolder
    source: SourceSettings
    normalize: NormalizeSettings
    archive: ArchiveSettings
    # Whether images get a perceptual fingerprint, by which near duplicates are found.
    fingerprints: bool
    key_fingerprint: str | None
    naming: Naming
    threads: int
    transform: UserCode | None = None
    source_code: UserCode | None = None
    # Whether a first pass also takes what the thorough search for copies needs.
    thorough: bool = False
    # The samples that were purged from the target, if any were.
    erased: Erased | None = None
    # What the listing declares of the fields, such as the names of their classes.
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Set only for a source that is appended to an archive.
    fit: Fit | None = None

    @property
    def converts(self) -> bool:
        """Whether a sample may be stored with other content than its source gives."""
        return self.transform is not None or self.normalize != NormalizeSettings(self.normalize.check)

    def crypto(self) -> Crypto:
        """Return the build's cipher and hashes, with the encryption key as this machine finds it."""
        if self.key_fingerprint is None:
            return Crypto(None)
        return Crypto(find_key(self.key_fingerprint, self.archive.key))


class ShardTask(Struct, frozen=True):
    """One shard to convert, with whatever else decides the part that it becomes."""

    shard: Shard
    # A hash of the shard's version and of the settings that its part depends on.
    cache_key: str
    # In a trial, the most samples to take.
    take: int | None = None
    # The rows that a first pass chose to leave out, each with the reason.
    drops: dict[int, str] = field(default_factory=dict)
    # A signature of the context's purged samples, or nothing if it has none.
    erased: str = ""

    @property
    def signature(self) -> str:
        """The hash of all that the part depends on. The part's files are named by it."""
        signature = self.cache_key
        if self.erased:
            signature = signature_of(signature, self.erased)
        if self.take or self.drops:
            signature = signature_of(signature, self.take, self.drops)
        return signature
