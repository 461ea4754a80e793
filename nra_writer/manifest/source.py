"""The keys of a manifest's `source` section: where the samples come from, and how they are read."""

import re
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from nra_reader.errors import UsageError
from nra_writer.manifest.base import Section

KINDS = ("folder", "table", "text", "arrays", "webdataset", "model", "synthetic", "archive")
# The user's code is named as package.module:name.
CODE_NAME = r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*(\.[^\W\d]\w*)*"
ColumnType = Literal[
    "string", "int", "float", "bool", "json", "image", "audio", "video",
    "uint8", "int16", "int32", "int64", "float16", "float32", "float64",
]  # fmt: skip
Word = Annotated[str, Meta(min_length=1)]
Words = Annotated[list[Word], Meta(min_length=1)]
# A split's name becomes the first folder of a file id.
SplitName = Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z", max_length=100)]
Delimiter = Annotated[str, Meta(pattern=r"^([\s\S]|whitespace)\Z")]
# This delimiter cuts at any stretch of spaces and tabs, and gives the last column the rest of the line.
WHITESPACE = "whitespace"
UNITS_OF_TEXT = ("line", "block", "article")
LineNumber = Annotated[int, Meta(ge=1)]


class SyntheticSettings(Section, frozen=True):
    """Files generated from a seed."""

    seed: Annotated[int, Meta(ge=0, description="The same seed gives the same files.")] = 0
    files: Annotated[int, Meta(ge=1, description="How many files to make.")] = 100_000
    duplicates: Annotated[
        float, Meta(ge=0, le=0.9, description="The share of the files that repeat an earlier one.")
    ] = 0.1


class JoinSettings(Section, frozen=True):
    """Tables, or a tree of files, that describe the source's other files."""

    table: Annotated[Word | Words | None, Meta(description="Tables whose rows name files, by path or glob.")] = None
    tree: Annotated[Word | None, Meta(description="A folder or glob of files that belong to those of equal stems.")] = (
        None
    )
    column: Annotated[
        Word | Words | None, Meta(description="The columns that name files, by path, name, stem or number.")
    ] = None
    part: Annotated[
        Word | None, Meta(description="A pattern for the cells of `column`, whose {id} is what names the file.")
    ] = None
    to: Annotated[
        Word | None, Meta(description="Match `column` to this column of an earlier join, and not to names.")
    ] = None
    field: Annotated[
        Word | None, Meta(description="The field for a tree's file, or for the list of all of a file's rows.")
    ] = None
    suffix: Annotated[Word | None, Meta(description="What a tree's stems end in, such as _mask.")] = None
    split: Annotated[SplitName | None, Meta(description="The split of the files that the table names.")] = None
    rest: Annotated[bool, Meta(description="Take only the rows of files that no earlier table has named.")] = False
    folders: Annotated[
        bool, Meta(description="`column` names folders, and a row is for every sample in its folder.")
    ] = False
    partial: Annotated[bool, Meta(description="Skip, and do not reject, rows that name no file or several.")] = False
    names: Annotated[list[str] | None, Meta(description="The names of the class numbers within `field`.")] = None
    records: Annotated[Word | None, Meta(description="As source.records, for this table.")] = None
    columns: Annotated[Words | None, Meta(description="As source.columns, for this table.")] = None
    delimiter: Annotated[Delimiter | None, Meta(description="As source.delimiter, for this table.")] = None
    quoted: Annotated[bool | None, Meta(description="As source.quoted, for this table.")] = None
    header_line: Annotated[LineNumber | None, Meta(description="As source.header_line, for this table.")] = None

    def __post_init__(self) -> None:
        """Raise UsageError unless the join has either a table or a tree, and only the keys that go with it."""
        if (self.table is None) == (self.tree is None):
            raise UsageError("A join has either a `table` or a `tree`.")
        table_only = (
            self.column,
            self.to,
            self.split,
            self.rest,
            self.records,
            self.columns,
            self.delimiter,
            self.part,
        )
        if (self.tree and any(table_only)) or (self.table and self.suffix):
            raise UsageError("A join of a `tree` takes only `field`, `suffix` and `names`, and a `table` no `suffix`.")
        if self.names and not (self.field or self.tree):
            raise UsageError("A join's `names` are those within its `field`. Name that.")


class ObjectSettings(Section, frozen=True):
    """The annotations from which the field `objects` is made."""

    format: Annotated[Literal["coco", "voc", "yolo", "labelme"], Meta(description="The annotations' format.")]
    field: Annotated[Word, Meta(description="The field that holds them.")]
    keypoints: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=10_000)], Literal[2, 3]] | None,
        Meta(description="For YOLO poses, as kpt_shape: the keypoints of an object, and the numbers of each."),
    ] = None
    other_size: Annotated[
        Literal["scale", "ignore"] | None,
        Meta(description="For an annotation that states another size than its image has. Default: reject it."),
    ] = None


class SegmentSettings(Section, frozen=True):
    """The columns that make each row a segment of the recording that it names."""

    start: Annotated[Word, Meta(description="The column with each segment's start.")]
    end: Annotated[Word | None, Meta(description="The column with its end. Give either this or `duration`.")] = None
    duration: Annotated[Word | None, Meta(description="The column with its length.")] = None
    per_second: Annotated[
        float, Meta(gt=0, le=1e12, description="How many of the columns' units make a second: 1000 for milliseconds.")
    ] = 1
    field: Annotated[Word | None, Meta(description="The field of the recording, where a sample has several.")] = None

    def __post_init__(self) -> None:
        """Raise UsageError unless the segments have either an end or a duration."""
        if (self.end is None) == (self.duration is None):
            raise UsageError("`segments` has either an `end` or a `duration`.")

    @property
    def columns(self) -> tuple[str, str]:
        return self.start, self.end or self.duration or ""


class SourceSettings(Section, frozen=True):
    """Where the samples come from."""

    path: Annotated[
        str | list[str], Meta(description="A folder, a file, a glob or brace pattern, a URL or an hf:// address.")
    ] = ""
    kind: Annotated[
        Word | None, Meta(description=f"{', '.join(KINDS)}, or package.module:name. Detected when left out.")
    ] = None
    files: Annotated[
        Word | Annotated[dict[Word, Word | Words], Meta(min_length=1)] | None,
        Meta(description="A path pattern for each field, such as {split}/{label}/{id}.jpg. Detected when left out."),
    ] = None
    revision: Annotated[Word | None, Meta(description="A branch, tag or commit on the Hub.")] = None
    config: Annotated[Word | None, Meta(description="Which config of a Hub dataset.")] = None
    include: Annotated[
        Words | None,
        Meta(description="Take only the files that match one of these globs. Hidden and key files must be spelt out."),
    ] = None
    exclude: Annotated[list[Word] | None, Meta(description="Leave out the files that match one of these globs.")] = None
    splits: Annotated[Words | None, Meta(description="Take only these splits.")] = None
    split: Annotated[SplitName | None, Meta(description="Put every sample in this split.")] = None
    label: Annotated[
        Word | Literal[False] | None, Meta(description="The field that holds the class, or false for no labels.")
    ] = None
    label_names: Annotated[Words | None, Meta(description="The classes, in the order of their numbers.")] = None
    class_names: Annotated[
        dict[Word, list[str]] | None, Meta(description="For a field of annotations, the names of its class numbers.")
    ] = None
    objects: Annotated[
        ObjectSettings | Literal[False] | None,
        Meta(description="The annotations that give the field `objects`, or false. Detected when left out."),
    ] = None
    drawn_on: Annotated[
        Literal["upright", "stored"] | None,
        Meta(description="Which way up boxes and masks were drawn on photos that EXIF turns, where no size tells."),
    ] = None
    key: Annotated[Word | None, Meta(description="A table's column whose values name the samples.")] = None
    fields: Annotated[Words | None, Meta(description="Keep only these fields, by their names in the source.")] = None
    rename: Annotated[dict[str, Word] | None, Meta(description="New names for fields, by their old names.")] = None
    types: Annotated[
        dict[str, ColumnType] | None, Meta(description="Columns' types. A CSV's are strings unless listed here.")
    ] = None
    encoding: Annotated[
        Word | None, Meta(description="Of text and tables. Default: UTF-8, or what a byte order mark says.")
    ] = None
    zip_encoding: Annotated[Word | None, Meta(description="Of the names in a zip. Default: UTF-8.")] = None
    delimiter: Annotated[
        Delimiter | None,
        Meta(description="Between a CSV's cells: a character, or whitespace. Detected when left out."),
    ] = None
    header_line: Annotated[
        LineNumber | None, Meta(description="The line of a CSV's header. Detected when left out.")
    ] = None
    columns: Annotated[Words | None, Meta(description="The columns' names, for rows that have none.")] = None
    quoted: Annotated[
        bool | None, Meta(description="Whether a CSV's quotes enclose cells. False if they are only text.")
    ] = None
    unit: Annotated[
        Literal["file", "line", "block", "article"] | None,
        Meta(description="One sample of text. Default: a file, or a line for kind text."),
    ] = None
    article_start: Annotated[
        Word | None, Meta(description="A regular expression for an article's first line. Default: ` = Title = `.")
    ] = None
    first_rows: Annotated[
        Annotated[int, Meta(ge=1)] | None, Meta(description="Keep only this many rows of each table or text file.")
    ] = None
    salvage: Annotated[bool, Meta(description="Keep what comes before the damage in a damaged shard.")] = False
    archive_key: Annotated[
        Word | None, Meta(description="The name or file of the key that opens a source that is an archive.")
    ] = None
    allow_unauthenticated: Annotated[
        bool, Meta(description="Read an encrypted archive that has no authenticated index, as stock ones have not.")
    ] = False
    synthetic: SyntheticSettings | None = None
    records: Annotated[
        Word | None, Meta(description="The path to the rows in JSON or XML, such as data.paragraphs.qas.")
    ] = None
    split_column: Annotated[
        Word | Literal[False] | None, Meta(description="The column that gives each row's split, or false for none.")
    ] = None
    split_values: Annotated[
        dict[str | int, SplitName | None] | None,
        Meta(description="The split that each value of split_column or of {split} stands for."),
    ] = None
    rest_split: Annotated[SplitName | None, Meta(description="The split of the files that are given no other.")] = None
    join: Annotated[
        Word | Literal[False] | JoinSettings | list[JoinSettings] | None,
        Meta(description="A table or a sibling tree that describes the media files, or false. Detected when left out."),
    ] = None
    segments: Annotated[
        SegmentSettings | Literal[False] | None,
        Meta(description="The columns that give each row's span of its recording, or false. Detected when left out."),
    ] = None
    options: Annotated[
        dict[str, str | list[str]] | None, Meta(description="For a source of your own, which gets them as text.")
    ] = None

    def __post_init__(self) -> None:
        """Raise UsageError for a bad value or for keys that contradict each other.

        A built-in `kind` is put in lower case, and the keys of `split_values` become text.
        """
        if self.kind and self.kind.lower() in KINDS:
            force_setattr(self, "kind", self.kind.lower())
        elif self.kind and not re.fullmatch(CODE_NAME, self.kind):
            raise UsageError(
                f"`source.kind` cannot be {self.kind!r}. Choose one of: {', '.join(KINDS)}; "
                "or name a source of your own as package.module:name."
            )
        for encoding in filter(None, (self.encoding, self.zip_encoding)):
            try:
                b"\0\0\0\0".decode(encoding, "ignore")
            except (LookupError, ValueError):
                raise UsageError(f"{encoding!r} is no encoding. Write one such as utf-8 or cp1252.") from None
        if self.split_values:
            # YAML reads the key 0 as a number, and cells are compared as text.
            force_setattr(self, "split_values", {str(value): split for value, split in self.split_values.items()})
        if isinstance(self.files, dict) and "__key__" in self.files:
            raise UsageError("`__key__` is the sample's key, and cannot name a field of `files`.")
        if self.article_start:
            try:
                re.compile(self.article_start)
            except re.error as error:
                raise UsageError(f"`article_start` is no regular expression: {error}.") from None
            if self.unit != "article":
                raise UsageError("`article_start` has no effect without `unit: article`.")
        if self.delimiter and self.delimiter in '"\r\n':
            raise UsageError("A quote or a line end cannot be the delimiter.")
        if self.split and self.split_column:
            raise UsageError("`split` and `split_column` each give the split. Remove one of them.")
        if self.label_names and self.label is False:
            raise UsageError("`label_names` has no effect with `label: false`. Remove one of them.")
        for key, names in (("label_names", self.label_names), ("columns", self.columns)):
            if names and len(set(names)) < len(names):
                raise UsageError(f"`{key}` holds a name twice.")
        if "__key__" in (self.rename or {}).values():
            raise UsageError("`__key__` is the sample's key, and cannot name a field. Use `key` to choose it.")

    @property
    def is_users(self) -> bool:
        """Whether `kind` names a source of the user's own code, and not a built-in one."""
        return self.kind is not None and self.kind not in KINDS

    @property
    def paths(self) -> list[str]:
        """`path` as a list, without empty entries."""
        paths = [self.path] if isinstance(self.path, str) else self.path
        return [path for path in paths if path]
