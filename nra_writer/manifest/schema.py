"""The keys of a dataset's manifest."""

import re
from typing import Annotated, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from nra_reader.errors import UsageError
from nra_reader.units import parse_size
from nra_writer.manifest.base import Name, Section
from nra_writer.manifest.normalize import NormalizeSettings
from nra_writer.manifest.publish import PublishSettings
from nra_writer.manifest.quality import QualitySettings
from nra_writer.manifest.schedule import Schedule
from nra_writer.manifest.source import CODE_NAME, SourceSettings

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
DropDuplicates = Literal["none", "samples", "media"]
RowStorage = Literal["files", "grouped"]
# A row of this many tokens is well within what a group holds.
_LONGEST_GROUPED_ROW = 1 << 22


def _refuse_a_key_itself(name: str | None, where: str) -> None:
    """Raise UsageError if the setting `where`, which should name an encryption key, holds the key's hex digits."""
    if name and re.search(r"[0-9a-fA-F]{64}", name) and "/" not in name:
        raise UsageError(f"`{where}` holds a key itself. Move it to a key file, and give that file's name or path.")


class ArchiveSettings(Section, frozen=True):
    """How the archive is written."""

    name: Annotated[Name | None, Meta(description="The file's name without `.nra`. Default: the manifest's name.")] = (
        None
    )
    encrypt: Annotated[bool, Meta(description="Encrypt the blocks and the index.")] = True
    key: Annotated[
        str | None, Meta(description="A key's name in the key folder, or a key file's path. Never the key itself.")
    ] = None
    opaque_names: Annotated[
        bool | None,
        Meta(description="Hide file ids, and so splits and labels, without the key. Default: true if encrypted."),
    ] = None
    volume_size: Annotated[int | str, Meta(description="About the most that one volume holds.")] = "8GB"
    drop_duplicates: Annotated[
        DropDuplicates,
        Meta(description="Drop a sample that repeats an earlier one in every field (`samples`) or in its `media`."),
    ] = "none"
    rows: Annotated[
        RowStorage | None,
        Meta(description="`grouped` stores many small samples in one file. Default: only for `normalize.tokens`."),
    ] = None

    def __post_init__(self) -> None:
        parse_size(self.volume_size)
        if self.rows == "grouped" and self.drop_duplicates != "none":
            raise UsageError("Single rows cannot be dropped from a group. Leave out `drop_duplicates` or `rows`.")
        if self.opaque_names and not self.encrypt:
            raise UsageError("Opaque names hide nothing in a plain archive. Encrypt it, or leave the names visible.")
        _refuse_a_key_itself(self.key, "archive.key")

    @property
    def hides_names(self) -> bool:
        """Whether the archive gets opaque file names, which an encrypted one does unless `opaque_names` is false."""
        return self.encrypt and self.opaque_names is not False


class Expectations(Section, frozen=True):
    """What the build must find. One that finds otherwise fails before it publishes."""

    samples: Annotated[Count | None, Meta(description="The exact number of samples.")] = None
    min_samples: Annotated[Count | None, Meta(description="The least number of samples.")] = None
    splits: Annotated[dict[str, Count] | None, Meta(description="The exact number in each split.")] = None
    fields: Annotated[list[str] | None, Meta(description="Fields that must exist.")] = None
    labels: Annotated[Count | None, Meta(description="The number of label names.")] = None
    tensors: Annotated[Count | None, Meta(description="The number of tensors in safetensors files.")] = None


class RunSettings(Section, frozen=True):
    """What a build may use. None of it changes the archive's bytes."""

    workers: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="Worker processes. Default: one a core.")
    ] = None
    disk_budget: Annotated[
        int | str | None, Meta(description="The most that the work folder holds. Default: four volumes.")
    ] = None
    dask: Annotated[str | None, Meta(description="`local`, or the address of a Dask scheduler.")] = None

    def __post_init__(self) -> None:
        if self.disk_budget is not None:
            parse_size(self.disk_budget)


class ColumnSettings(Section, frozen=True):
    """A field that your code computes from each sample."""

    function: Annotated[str, Meta(description="A function or a class of your own, as package.module:name.")]
    fields: Annotated[
        str | list[str] | None, Meta(description="The only fields that it gets. Default: all but the label.")
    ] = None
    batch_size: Annotated[Positive | None, Meta(description="The samples in one call. Default: 32.")] = None
    workers: Annotated[Positive | None, Meta(description="Default: one for a class, or one for each GPU.")] = None
    gpus: Annotated[Count | None, Meta(description="How many of a machine's GPUs the workers share out.")] = None
    decode: Annotated[bool | None, Meta(description="Give it decoded images and clips, and not their bytes.")] = None


class Manifest(Section, frozen=True):
    """One dataset: where it comes from, what is done to it, and where it goes."""

    name: Annotated[Name, Meta(description="Names the build, its work folder and its deployment.")]
    source: SourceSettings
    extends: Annotated[
        str | None, Meta(description="Another manifest's name or path. Its keys hold where this one is silent.")
    ] = None
    description: Annotated[str, Meta(description="A line for the card.")] = ""
    license: Annotated[str, Meta(description="The source's licence or terms, for the card.")] = ""
    credit: Annotated[str, Meta(description="Who made the source, for the card.")] = ""
    max_rejected: Annotated[
        Count | str | None,
        Meta(description="Fail past this many bad samples, as `N` or `P%`. Default: 10 or 1%, whichever is more."),
    ] = None
    normalize: NormalizeSettings = field(default_factory=NormalizeSettings)
    archive: ArchiveSettings = field(default_factory=ArchiveSettings)
    quality: QualitySettings = field(default_factory=QualitySettings)
    expect: Expectations = field(default_factory=Expectations)
    publish: PublishSettings = field(default_factory=PublishSettings)
    run: RunSettings = field(default_factory=RunSettings)
    schedule: Schedule | None = None
    transform: Annotated[
        str | None, Meta(description="A function of your own, as package.module:name, that each sample goes through.")
    ] = None
    columns: Annotated[
        dict[str, str | ColumnSettings] | None,
        Meta(description="Fields that your code computes, by name: package.module:name, or that with settings."),
    ] = None
    update: Annotated[
        str | dict[str, dict[str, str]] | None,
        Meta(description="New values: a table with a __key__ column, or the fields to set under each key."),
    ] = None
    drop: Annotated[
        str | list[str] | None, Meta(description="The keys of samples to leave out, or a file with one a line.")
    ] = None
    python_path: Annotated[
        list[str] | None, Meta(description="Folders that your code is imported from. Default: the manifest's own.")
    ] = None
    depends_on: Annotated[
        str | list[str] | None,
        Meta(description="The files, folders or patterns that your code reads. Without it, each run runs your code."),
    ] = None

    def __post_init__(self) -> None:
        """Raise UsageError for a malformed value, or for settings of different sections that contradict each other."""
        # This call is made only because it raises if `max_rejected` is malformed.
        self.rejects_allowed(0)
        if not all(entry.strip() for entry in self.dependencies or ()):
            raise UsageError("`depends_on` has an empty name. For code that reads no file, write `depends_on: []`.")
        if self.transform is not None and not re.fullmatch(CODE_NAME, self.transform):
            raise UsageError(f"`transform` is {self.transform!r}. Write it as package.module:function.")
        for name, column in (self.columns or {}).items():
            function = column if isinstance(column, str) else column.function
            if not re.fullmatch(CODE_NAME, function):
                raise UsageError(f"`columns.{name}` is {function!r}. Write it as package.module:name.")
        _refuse_a_key_itself(self.source.archive_key, "source.archive_key")
        if self.quality.report == "publish" and self.archive.encrypt:
            raise UsageError(
                "A report shows what an encrypted archive hides. Use `report: write`, and share it yourself."
            )
        takes_fingerprints = self.quality.fingerprints and self.normalize.check == "decode"
        if self.quality.near_duplicates == "drop" and not takes_fingerprints:
            raise UsageError("`quality.near_duplicates: drop` needs fingerprints, and so `normalize.check: decode`.")

    @property
    def code(self) -> dict[str, str]:
        """The names of the user's code that a build runs, as package.module:name, by the manifest key of each."""
        names = {}
        if self.transform:
            names["transform"] = self.transform
        if self.source.kind and self.source.is_users:
            names["source.kind"] = self.source.kind
        return names

    @property
    def settled_archive(self) -> ArchiveSettings:
        """The `archive` section with its `rows` decided. Rows of tokens are grouped, unless groups cannot hold them."""
        archive = self.archive
        tokens = self.normalize.tokens
        suit_groups = tokens is not None and tokens.length <= _LONGEST_GROUPED_ROW and archive.drop_duplicates == "none"
        return replace(archive, rows=archive.rows or ("grouped" if suit_groups else "files"))

    @property
    def edits(self) -> list[str]:
        """Those of the keys `columns`, `update` and `drop` that are set."""
        return [key for key in ("columns", "update", "drop") if getattr(self, key)]

    @property
    def dependencies(self) -> list[str] | None:
        """The entries of `depends_on`. None if the user has not said what the code depends on."""
        return [self.depends_on] if isinstance(self.depends_on, str) else self.depends_on

    @property
    def file_name(self) -> str:
        """The archive's file name: NAME.enc.nra if it is encrypted, and otherwise NAME.nra."""
        suffix = ".enc.nra" if self.archive.encrypt else ".nra"
        return f"{self.archive.name or self.name}{suffix}"

    def rejects_allowed(self, records: float) -> float:
        """Return how many of this many records may be rejected before the build fails, by `max_rejected`."""
        if self.max_rejected is None:
            return max(10, records / 100)
        limit = str(self.max_rejected).strip()
        if re.fullmatch(r"[0-9]+", limit):
            return int(limit)
        match = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*%", limit)
        if match and float(match[1]) <= 100:
            return records * float(match[1]) / 100
        raise UsageError(f"{limit!r} is no limit on rejected samples. Write a count such as 50, or a share such as 2%.")
