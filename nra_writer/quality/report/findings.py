"""What a report holds. `Findings` is the JSON that the command prints, so its names are public."""

from msgspec import Struct

from nra_reader.field_types.chats import Turn
from nra_writer.quality.report.statistics import Bin


class RejectedSample(Struct):
    """A sample that the build set aside as bad, with its shard and the reason."""

    key: str
    shard: str
    reason: str


class Unreadable(Struct):
    """A stored image or clip that the report could not decode."""

    key: str
    field: str
    reason: str


class StrayBox(Struct):
    """An object whose box reaches outside its image. `box` is its left, top, right and bottom."""

    key: str
    label: str
    box: list[float]
    # The image's size, such as "640 by 480".
    image: str


class SpaceUsage(Struct):
    """Where the bytes went. The source, less the two savings and plus the rest, is the archive."""

    source: int
    saved_by_deduplication: int
    # This saving is below zero when encryption adds more than compression saves.
    saved_by_compression: int
    index: int
    stock_manifest: int
    other: int
    archive: int


class Match(Struct):
    """Two samples, by key, and how they differ."""

    key: str
    other: str
    kind: str


class Overlap(Struct):
    """What the archive shares with another."""

    name: str
    samples: int
    encrypted: bool
    # How many samples of this archive have a match, and how many of the other.
    shared: int
    other_shared: int
    looked_for: str
    # A match's `key` is in this archive. Each shared sample of either archive is in at least one match.
    matches: list[Match]


class Findings(Struct, kw_only=True):
    """All that a report says of an archive, without the previews. A group is a list of sample keys."""

    name: str
    samples: int
    encrypted: bool
    splits: dict[str, int]
    # For each label, its samples in each split. The split "" is none.
    labels: dict[str, dict[str, int]]
    # The same counts as in a build's summary.
    counts: dict[str, int]
    # Samples whose main file is an image. `counts["fingerprinted"]` of them were compared.
    images: int
    exact_groups: list[list[str]]
    near_groups: list[list[str]]
    leaks: list[list[str]]
    label_conflicts: list[list[str]]
    formats: dict[str, int]
    # These are histograms of files' sizes in bytes, images' longer sides in pixels, and clips' durations in seconds.
    sizes: list[Bin]
    resolutions: list[Bin]
    durations: list[Bin]
    rejects: list[RejectedSample]
    unreadable: list[Unreadable]
    dropped: int
    missing: dict[str, int]
    bytes: SpaceUsage
    warnings: list[str]
    looked_for: str = ""
    # The pairs that make the near groups.
    matches: list[Match] = []
    against: Overlap | None = None
    # For each class of object, how many there are in each split.
    objects: dict[str, dict[str, int]] = {}
    boxes_outside: list[StrayBox] = []


class PreviewField(Struct):
    """One field of a sample on show: a JPEG, an MP3, or text alone."""

    field: str
    text: str
    image: bytes = b""
    audio: bytes = b""
    turns: tuple[Turn, ...] = ()
    # Whether the image is a strip of a video's frames.
    is_strip: bool = False


class SamplePreview(Struct):
    """One sample as the page shows it."""

    key: str
    split: str | None
    label: str | None
    parts: list[PreviewField]


class ShownGroup(Struct):
    """A group of duplicates as the page shows it: its full size, and previews of a few members."""

    size: int
    previews: list[SamplePreview]
    # The kind of match of each preview but the first.
    kinds: list[str] = []


class Report(Struct):
    """The findings on an archive, with the previews that its HTML page shows."""

    findings: Findings
    gallery: list[SamplePreview]
    # Some groups of each kind, by the kind's name in `findings`. The groups under `against` are pairs.
    groups: dict[str, list[ShownGroup]]
