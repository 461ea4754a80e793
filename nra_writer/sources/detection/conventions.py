"""Well-known dataset layouts, whose files say which tables describe the samples and what their columns are."""

import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from nra_reader.errors import NraError, SourceError
from nra_reader.limits import MAX_YAML_BYTES
from nra_reader.text import decode_text
from nra_writer.manifest.source import WHITESPACE, JoinSettings
from nra_writer.sources.detection.segments import KALDI_COLUMNS
from nra_writer.sources.detection.survey import Survey, evenly_spaced, files_of
from nra_writer.sources.files import SourceFile
from nra_writer.sources.table.joined_tables import named_by, rows_of
from nra_writer.sources.table.json_rows import outline
from nra_writer.sources.text.lines import TextFile, head_of

_MOST_CLASSES = 1_000_000
# A detector's results in COCO's form are a bare list of rows, each with an image's id and a score.
_COCO_RESULTS = re.compile(r'\s*\[\s*\{(?=[^{}]*"image_id")(?=[^{}]*"score")')
_MOST_LOOKED_AT = 100
# A line of YOLO's labels is a class's number and at least four coordinates.
_YOLO_LINE = re.compile(r"\s*\d+( +[\d.e-]+){4,}\s*$", re.MULTILINE)


class Convention(Struct):
    """What a well-known dataset layout, such as COCO, says of a source."""

    name: str = ""
    joins: list[JoinSettings] = []
    # The field of the files under each of these folders.
    fields: dict[str, str] = {}
    class_names: dict[str, list[str]] = {}
    # The split of each of these folders' names.
    splits: dict[str, str] = {}
    # The layout's files that say nothing more of the samples.
    unneeded: list[SourceFile] = []


class _Source:
    """What a source's layout is recognized by: the names of its folders, and its files that are no media."""

    def __init__(self, survey: Survey) -> None:
        self.settings = survey.settings
        self.folder_names = {name for family in survey.families for name in family.folder.split("/")}
        self._families = [family for family in survey.families if not family.media]
        self._strays = [file for files in survey.strays.values() for file in files]

    def find(self, pattern: str, *extensions: str) -> list[SourceFile]:
        """Return the files, in any folder and strays included, whose paths end in a match of a regular expression.

        `extensions` are those that a match can have. They save a look at the other families.
        """
        matches = re.compile(f"(.*/)?(?:{pattern})", re.IGNORECASE).fullmatch
        files = files_of(family for family in self._families if family.extension in extensions)
        return [file for file in [*files, *self._strays] if matches(file.name)]

    def head(self, file: SourceFile) -> str:
        """Return the start of a file as text, with any bytes that cannot be decoded replaced."""
        return decode_text(head_of(file), self.settings.encoding or "utf-8", "replace")


def convention_of(survey: Survey) -> Convention:
    """Return what all the well-known layouts that a source follows say of it, merged into one."""
    source = _Source(survey)
    merged = Convention()
    names = []
    for recognize in _LAYOUTS:
        convention = recognize(source)
        if convention:
            names.append(convention.name)
            merged.joins += convention.joins
            merged.fields |= convention.fields
            merged.class_names |= convention.class_names
            merged.splits |= convention.splits
            merged.unneeded += convention.unneeded
    merged.name = " and ".join(names)
    return merged


def coco_among_stated(survey: Survey, joins: list[JoinSettings]) -> Convention | None:
    """Return COCO's joins if the user's joins do nothing but name COCO files, and otherwise None."""
    if not joins or not all(join.table and join == JoinSettings(join.table) for join in joins):
        return None
    source = _Source(survey)
    tables = [file for join in joins for file in named_by(join, survey.found.files)]
    if not tables or not all(file.name.lower().endswith(".json") and _coco_sections(source, file) for file in tables):
        return None
    convention = _coco(source, tables)
    if convention:
        others = (file for file in source.find(r".*\.json", "json")[:_MOST_LOOKED_AT] if file not in tables)
        convention.unneeded += (file for file in others if _coco_sections(source, file))
    return convention


def _coco(source: _Source, tables: list[SourceFile] | None = None) -> Convention | None:
    """Return the joins of a source's COCO files, or None if it has none.

    Each kind of file, such as `instances` or `captions`, has one join for its `images`, and one for its `annotations`,
    which find their images by id. `tables` are the only files to join, if the user has named any.
    """
    files = source.find(r".*\.json", "json")
    if len(files) > _MOST_LOOKED_AT:
        files = [file for file in files if re.search("coco|instances|annot", posixpath.basename(file.name), re.I)]
    sections = {file.name: _coco_sections(source, file) for file in files[:_MOST_LOOKED_AT]}
    files_by_kind: dict[str, list[SourceFile]] = {}
    for file in files:
        if sections.get(file.name) and (tables is None or file in tables):
            prefix = re.match(r"instances|captions|person_keypoints|panoptic|stuff", posixpath.basename(file.name))
            kind = prefix[0] if prefix else ""
            files_by_kind.setdefault(kind, []).append(file)
    joins = []
    for kind, own_files in files_by_kind.items():
        joins.append(JoinSettings([file.name for file in own_files], column="file_name", records="images"))
        annotated = [file.name for file in own_files if "annotations" in sections[file.name]]
        if annotated:
            classes = _coco_categories(source, [file for file in own_files if "categories" in sections[file.name]])
            names = _names_by_number(classes, own_files[0])
            # The panoptic rows describe masks, which lie in the folder `annotations` and so have that field.
            is_only_kind = len(files_by_kind) == 1 and kind != "panoptic"
            field = "annotations" if kind in ("", "instances") or is_only_kind else kind
            joins.append(
                JoinSettings(annotated, column="image_id", to="id", field=field, records="annotations", names=names)
            )
    if not joins:
        return None
    results = [file for file in files[:_MOST_LOOKED_AT] if _COCO_RESULTS.match(source.head(file))]
    return Convention("COCO", joins, unneeded=results)


def _coco_sections(source: _Source, file: SourceFile) -> set[str]:
    """Return the keys under which a COCO file has lists, such as `images`. For any other JSON, return an empty set."""
    if not re.search(r'(?s)\A\s*\{.*"(images|annotations|categories|licenses)"\s*:\s*\[', source.head(file)):
        return set()
    sections = set(outline(file, TextFile(file, None, source.settings.encoding)).records)
    if "images" not in sections:
        return set()
    first_image = next(rows_of(file, JoinSettings(file.name, records="images"), source.settings), None)
    is_coco = isinstance(first_image, dict) and {"id", "file_name"} <= first_image.keys()
    return sections if is_coco else set()


def _coco_categories(source: _Source, files: list[SourceFile]) -> list[tuple[Any, Any]]:
    """Return the id and the name of every category in these COCO files."""
    categories = []
    for file in files:
        for row in rows_of(file, JoinSettings(file.name, records="categories"), source.settings):
            if isinstance(row, dict):
                categories.append((row.get("id"), row.get("name")))
    return categories


def _yolo(source: _Source) -> Convention | None:
    """Return the class names and splits of a source with YOLO's boxes in `labels/*.txt`, or None if it has none.

    The names come from a YAML file such as data.yaml, or else from a list such as classes.txt.
    """
    if "labels" not in source.folder_names:
        return None
    label_files = source.find(r"labels/.*\.txt", "txt")
    if not any(_YOLO_LINE.match(source.head(file)) for file in evenly_spaced(label_files, 20)):
        return None
    class_lists = source.find(r"classes\.txt|[^/]*\.names", "txt", "names")
    unneeded = [*class_lists, *source.find(r"[^/]*\.(cache|data)", "cache", "data")]
    convention = Convention("YOLO", fields={"labels": "labels"}, unneeded=unneeded)
    names = None
    if class_lists:
        names = [line.strip() for line in source.head(class_lists[0]).splitlines() if line.strip()]
    for file, document in yolo_documents(source.find(r"[^/]*\.ya?ml", "yaml", "yml")):
        if isinstance(document.get("names"), list | dict):
            names = yolo_class_names(document, file)
            convention.splits = _yolo_splits(document, source.folder_names)
            break
    if names:
        convention.class_names = {"labels": names}
    return convention


def yolo_class_names(document: dict[str, Any], file: SourceFile) -> list[str] | None:
    """Return the `names` of a data.yaml, each at its class's number, or None if it has none."""
    classes = document.get("names")
    if isinstance(classes, list):
        classes = dict(enumerate(classes))
    return _names_by_number(list(classes.items()), file) if isinstance(classes, dict) else None


def yolo_documents(yaml_files: list[SourceFile]) -> Iterator[tuple[SourceFile, dict[str, Any]]]:
    """Yield the first few YAML files of a source with their contents, without malformed ones other than data.yaml."""
    from nra_writer.manifest.document import parse_document

    for file in yaml_files[:10]:
        try:
            with file.open() as opened:
                document = parse_document(opened.read(MAX_YAML_BYTES + 1), file.name)
        except NraError:
            # Another YAML file may be anything, but without data.yaml the classes would lose their names.
            if posixpath.basename(file.name).lower().startswith("data"):
                raise
            continue
        yield file, document


def _yolo_splits(document: dict[str, Any], folder_names: set[str]) -> dict[str, str]:
    """Return the split of each folder that YOLO's data.yaml names, or none if the folders' own names say as much."""
    splits: dict[str, str] = {}
    named_after_their_splits = set()
    for yaml_key, split in (("train", "train"), ("val", "validation"), ("test", "test")):
        paths = document.get(yaml_key)
        if not isinstance(paths, list):
            paths = [paths]
        for path in paths:
            names = re.split(r"[/\\]", str(path))
            folders = [name for name in names if name in folder_names and name not in ("images", "")]
            if not folders:
                continue
            # A folder that serves as two splits belongs to the one that it is named after, or else to the first.
            if folders[-1].lower().startswith(yaml_key):
                named_after_their_splits.add(folders[-1])
                splits[folders[-1]] = split
            else:
                splits.setdefault(folders[-1], split)
    return {} if named_after_their_splits == splits.keys() else splits


def _pascal_voc(source: _Source) -> Convention | None:
    """Return the fields of Pascal VOC's folders and the joins of its lists of splits, or None for any other source."""
    if not {"JPEGImages", "Annotations"} <= source.folder_names:
        return None
    fields = {"Annotations": "annotations", "SegmentationClass": "mask", "SegmentationObject": "instance_mask"}
    task = "Main" if "Main" in source.folder_names else "Segmentation"
    joins = []
    for name, split in (("train", "train"), ("val", "validation"), ("test", "test"), ("trainval", "trainval")):
        lists = [file.name for file in source.find(rf"ImageSets/({task}/)?{name}\.txt", "txt")]
        if lists:
            join = JoinSettings(
                lists,
                column="file_name",
                columns=["file_name"],
                delimiter=WHITESPACE,
                split=split,
                # trainval.txt repeats train.txt and val.txt, so it takes only the pictures that those lack.
                rest=name == "trainval",
            )
            joins.append(join)
    unneeded = source.find(r"ImageSets/.*", "txt") if joins else []
    return Convention("Pascal VOC", joins, fields, unneeded=unneeded)


def _ljspeech(source: _Source) -> Convention | None:
    """Return the join of LJSpeech's headerless `id|text` metadata beside `wavs`, or None for any other source."""
    if "wavs" not in source.folder_names:
        return None
    joins = []
    for file in source.find(r"metadata\.(csv|txt)", "csv", "txt"):
        first_line = source.head(file).lstrip().partition("\n")[0]
        cells = first_line.split("|")
        starts_with_id = re.search(r"\d", cells[0]) and "," not in cells[0]
        if len(cells) in (2, 3) and starts_with_id:
            columns = ["id", "text", "normalized_text"][: len(cells)]
            joins.append(JoinSettings(file.name, column="id", columns=columns, delimiter="|", quoted=False))
    return Convention("LJSpeech", joins) if joins else None


def _common_voice(source: _Source) -> Convention | None:
    """Return a join for each of Common Voice's tables of a split beside `clips`, or None for any other source."""
    if "clips" not in source.folder_names:
        return None
    joins = []
    for name in ("train", "dev", "test", "validated", "other", "invalidated"):
        files = source.find(rf"{name}\.tsv", "tsv")
        tables = [file.name for file in files if source.head(file).startswith("client_id\tpath")]
        if tables:
            split = "validation" if name == "dev" else name
            # validated.tsv repeats the first three, and holds clips that are in none of them.
            takes_only_the_rest = name not in ("train", "dev", "test")
            joins.append(JoinSettings(tables, column="path", quoted=False, split=split, rest=takes_only_the_rest))
    if not joins:
        return None
    return Convention("Common Voice", joins, unneeded=source.find(r".*\.tsv", "tsv"))


def _kaldi(source: _Source) -> Convention | None:
    """Return the joins of Kaldi's `wav.scp`, `text` and `utt2spk`, or None for any other source.

    With `segments`, `wav.scp` names recordings, and each utterance is a span of one.
    """
    audio_lists = [file.name for file in source.find(r"wav\.scp", "scp")]
    if not audio_lists:
        return None
    segment_lists = [file.name for file in source.find("segments", "")]
    named = "recording" if segment_lists else "utterance"
    joins = [JoinSettings(audio_lists, column="file_name", columns=[named, "file_name"], delimiter=WHITESPACE)]
    if segment_lists:
        joins.append(JoinSettings(segment_lists, column=named, to=named, columns=KALDI_COLUMNS, delimiter=WHITESPACE))
    for name, column in (("text", "text"), ("utt2spk", "speaker")):
        tables = [file.name for file in source.find(name, "")]
        if tables:
            columns = ["utterance", column]
            joins.append(
                JoinSettings(tables, column="utterance", to="utterance", columns=columns, delimiter=WHITESPACE)
            )
    return Convention("Kaldi", joins, unneeded=source.find(r"(spk2|utt2|reco2)\w+|\w+\.scp", "", "scp"))


_LAYOUTS: tuple[Callable[[_Source], Convention | None], ...] = (
    _coco,
    _yolo,
    _pascal_voc,
    _ljspeech,
    _common_voice,
    _kaldi,
)


def _names_by_number(classes: list[tuple[Any, Any]], file: SourceFile) -> list[str] | None:
    """Turn pairs of a class's number and name into a list with each name at its number, and "" at unused numbers.

    Return None if there are no classes, or if a number cannot be an index. Raise if one number has two names.
    """
    names: dict[int, str] = {}
    for number, name in classes:
        if not str(number).isdecimal() or int(number) > _MOST_CLASSES:
            return None
        # A class with no name is known by its number.
        name = number if name is None else name
        first_name = names.setdefault(int(number), str(name))
        if first_name != str(name):
            raise SourceError(
                f"{file.name} and a file of its kind call the class {number} both {first_name!r} and "
                f"{name!r}. Number the classes alike in all of them, or choose one in source.join.",
                settings=["join"],
            )
    if not names:
        return None
    return [names.get(number, "") for number in range(max(names) + 1)]
