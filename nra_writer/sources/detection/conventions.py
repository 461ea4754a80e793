"""Well-known layouts, whose files say which tables describe the samples and what their columns are."""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from nra_reader.errors import NraError, SourceError
from nra_reader.limits import MAX_YAML_BYTES
from nra_reader.text import decode_text
from nra_writer.manifest.source import WHITESPACE, JoinSettings
from nra_writer.sources.detection.survey import Survey, files_of, spread
from nra_writer.sources.files import SourceFile
from nra_writer.sources.folder.join import rows_of
from nra_writer.sources.table.json_rows import outline
from nra_writer.sources.text.lines import TextFile, head_of

_MOST_CLASSES = 1_000_000
_MOST_LOOKED_AT = 100


class Convention(Struct):
    """What a well-known layout says of a source."""

    name: str = ""
    joins: list[JoinSettings] = []
    # The field of the files under each of these folders.
    fields: dict[str, str] = {}
    class_names: dict[str, list[str]] = {}
    # The split of each of these folders' names.
    splits: dict[str, str] = {}
    # The layout's files that say nothing more of the samples.
    spare: list[SourceFile] = []


class _Source:
    """What a layout may look at: the names of the source's folders, and its files that are no media."""

    def __init__(self, survey: Survey) -> None:
        self.settings = survey.settings
        self.folders = {name for family in survey.families for name in family.folder.split("/")}
        self._families = [family for family in survey.families if not family.media]
        self._strays = [file for files in survey.strays.values() for file in files]

    def named(self, pattern: str, *extensions: str) -> list[SourceFile]:
        matches = re.compile(f"(.*/)?(?:{pattern})", re.IGNORECASE).fullmatch
        files = files_of(family for family in self._families if family.extension in extensions)
        return [file for file in [*files, *self._strays] if matches(file.name)]

    def head(self, file: SourceFile) -> str:
        return decode_text(head_of(file), self.settings.encoding or "utf-8", "replace")


def convention_of(survey: Survey) -> Convention:
    source = _Source(survey)
    found = [one for describe in _LAYOUTS if (one := describe(source))]
    return Convention(
        " and ".join(one.name for one in found),
        [join for one in found for join in one.joins],
        {folder: field for one in found for folder, field in one.fields.items()},
        {field: names for one in found for field, names in one.class_names.items()},
        {folder: split for one in found for folder, split in one.splits.items()},
        [file for one in found for file in one.spare],
    )


def _coco(source: _Source) -> Convention | None:
    files = source.named(r".*\.json", "json")
    if len(files) > _MOST_LOOKED_AT:
        files = [file for file in files if re.search("coco|instances|annot", posixpath.basename(file.name), re.I)]
    keys = {file.name: own for file in files[:_MOST_LOOKED_AT] if (own := _keys_of_coco(source, file))}
    kinds: dict[str, list[SourceFile]] = {}
    for file in files:
        if file.name in keys:
            prefix = re.match(r"instances|captions|person_keypoints|panoptic|stuff", posixpath.basename(file.name))
            kinds.setdefault(prefix[0] if prefix else "", []).append(file)
    joins = []
    for kind, tables in kinds.items():
        joins.append(JoinSettings([file.name for file in tables], column="file_name", records="images"))
        if annotated := [file.name for file in tables if "annotations" in keys[file.name]]:
            classes = _categories(source, [file for file in tables if "categories" in keys[file.name]])
            names = _by_number(list(classes), tables[0])
            field = "annotations" if kind in ("", "instances") or len(kinds) == 1 else kind
            joins.append(
                JoinSettings(annotated, column="image_id", to="id", field=field, records="annotations", names=names)
            )
    return Convention("COCO", joins) if joins else None


def _keys_of_coco(source: _Source, file: SourceFile) -> set[str]:
    if not re.search(r'(?s)\A\s*\{.*"(images|annotations|categories|licenses)"\s*:\s*\[', source.head(file)):
        return set()
    keys = set(outline(file, TextFile(file, None, source.settings.encoding)).records)
    if "images" not in keys:
        return set()
    first = next(rows_of(file, JoinSettings(file.name, records="images"), source.settings), None)
    return keys if isinstance(first, dict) and {"id", "file_name"} <= first.keys() else set()


def _categories(source: _Source, files: list[SourceFile]) -> Iterator[tuple[Any, Any]]:
    for file in files:
        for row in rows_of(file, JoinSettings(file.name, records="categories"), source.settings):
            if isinstance(row, dict):
                yield row.get("id"), row.get("name")


def _yolo(source: _Source) -> Convention | None:
    texts = source.named(r"labels/.*\.txt", "txt") if "labels" in source.folders else []
    if not any(re.match(r"\s*\d+( +[\d.e-]+){4,}\s*$", source.head(file), re.MULTILINE) for file in spread(texts, 20)):
        return None
    lists = source.named(r"classes\.txt|[^/]*\.names", "txt", "names")
    spare = [*lists, *source.named(r"[^/]*\.(cache|data)", "cache", "data")]
    convention = Convention("YOLO", fields={"labels": "labels"}, spare=spare)
    names = [line.strip() for line in source.head(lists[0]).splitlines() if line.strip()] if lists else None
    for file, document in _yaml_documents(source):
        stated = document.get("names")
        if isinstance(stated, dict | list):
            names = _by_number(list(stated.items() if isinstance(stated, dict) else enumerate(stated)), file)
            convention.splits = _yolo_splits(document, source.folders)
            break
    convention.class_names = {"labels": names} if names else {}
    return convention


def _yaml_documents(source: _Source) -> Iterator[tuple[SourceFile, dict[str, Any]]]:
    from nra_writer.manifest.document import parse_document

    for file in source.named(r"[^/]*\.ya?ml", "yaml", "yml")[:10]:
        # Another YAML file may be anything, but without this one the classes would lose their names.
        passing = () if posixpath.basename(file.name).lower().startswith("data") else (NraError,)
        with suppress(*passing), file.open() as opened:
            yield file, parse_document(opened.read(MAX_YAML_BYTES + 1), file.name)


def _yolo_splits(document: dict[str, Any], folders: set[str]) -> dict[str, str]:
    """Return the split of each folder that data.yaml names, unless the folders' own names say as much."""
    splits: dict[str, str] = {}
    for key, split in (("train", "train"), ("val", "validation"), ("test", "test")):
        paths = document.get(key)
        for path in paths if isinstance(paths, list) else [paths]:
            names = [name for name in re.split(r"[/\\]", str(path)) if name in folders and name not in ("images", "")]
            if names:
                splits.setdefault(names[-1], split)
    return {} if all(re.match("train|val|test", name, re.IGNORECASE) for name in splits) else splits


def _pascal_voc(source: _Source) -> Convention | None:
    if not {"JPEGImages", "Annotations"} <= source.folders:
        return None
    fields = {"Annotations": "annotations", "SegmentationClass": "mask", "SegmentationObject": "instance_mask"}
    main = "Main" if "Main" in source.folders else "Segmentation"
    joins = []
    for name, split in (("train", "train"), ("val", "validation"), ("test", "test"), ("trainval", "trainval")):
        if lists := [file.name for file in source.named(rf"ImageSets/({main}/)?{name}\.txt", "txt")]:
            join = JoinSettings(
                lists,
                column="file_name",
                columns=["file_name"],
                delimiter=WHITESPACE,
                split=split,
                rest=name == "trainval",
            )
            joins.append(join)
    return Convention("Pascal VOC", joins, fields, spare=source.named(r"ImageSets/.*", "txt") if joins else [])


def _ljspeech(source: _Source) -> Convention | None:
    joins = []
    for file in source.named(r"metadata\.(csv|txt)", "csv", "txt") if "wavs" in source.folders else ():
        cells = source.head(file).lstrip().partition("\n")[0].split("|")
        if len(cells) in (2, 3) and re.search(r"\d", cells[0]) and "," not in cells[0]:
            columns = ["id", "text", "normalized_text"][: len(cells)]
            joins.append(JoinSettings(file.name, column="id", columns=columns, delimiter="|", quoted=False))
    return Convention("LJSpeech", joins) if joins else None


def _common_voice(source: _Source) -> Convention | None:
    joins = []
    # validated.tsv repeats the first three, and holds clips that are in none of them.
    for name in ("train", "dev", "test", "validated", "other", "invalidated") if "clips" in source.folders else ():
        files = source.named(rf"{name}\.tsv", "tsv")
        if tables := [file.name for file in files if source.head(file).startswith("client_id\tpath")]:
            split = "validation" if name == "dev" else name
            is_rest = name not in ("train", "dev", "test")
            joins.append(JoinSettings(tables, column="path", quoted=False, split=split, rest=is_rest))
    return Convention("Common Voice", joins, spare=source.named(r".*\.tsv", "tsv")) if joins else None


def _kaldi(source: _Source) -> Convention | None:
    """With `segments`, an utterance is a span of a recording, which no join can say."""
    scripts = source.named(r"wav\.scp", "scp")
    if not scripts or source.named("segments", ""):
        return None
    names = [file.name for file in scripts]
    joins = [JoinSettings(names, column="file_name", columns=["utterance", "file_name"], delimiter=WHITESPACE)]
    for name, column in (("text", "text"), ("utt2spk", "speaker")):
        if tables := [file.name for file in source.named(name, "")]:
            columns = ["utterance", column]
            joins.append(
                JoinSettings(tables, column="utterance", to="utterance", columns=columns, delimiter=WHITESPACE)
            )
    return Convention("Kaldi", joins, spare=source.named(r"(spk2|utt2|reco2)\w+|\w+\.scp", "", "scp"))


_LAYOUTS: tuple[Callable[[_Source], Convention | None], ...] = (
    _coco,
    _yolo,
    _pascal_voc,
    _ljspeech,
    _common_voice,
    _kaldi,
)


def _by_number(classes: list[tuple[Any, Any]], file: SourceFile) -> list[str] | None:
    """Return each name at its number's place. A number that is not used has no name."""
    names: dict[int, str] = {}
    for number, name in classes:
        if not str(number).isdecimal() or int(number) > _MOST_CLASSES:
            return None
        if names.setdefault(int(number), str(name)) != str(name):
            raise SourceError(
                f"{file.name} and a file of its kind call the class {number} both {names[int(number)]!r} and "
                f"{name!r}. Number the classes alike in all of them, or choose one in source.join.",
                settings=["join"],
            )
    return [names.get(number, "") for number in range(max(names, default=-1) + 1)] or None
