"""Finds the annotations, in a chosen reading of loose files, from which the field `objects` is made."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from nra_reader.errors import SourceError
from nra_reader.field_types.objects import FIELD
from nra_reader.text import decode_text
from nra_writer.formats import field_of, split_extension
from nra_writer.manifest.source import JoinSettings, ObjectSettings, SourceSettings
from nra_writer.sources.detection.conventions import yolo_class_names, yolo_documents
from nra_writer.sources.detection.survey import evenly_spaced
from nra_writer.sources.discovery.path_patterns import FilePatterns
from nra_writer.sources.files import SourceFile
from nra_writer.sources.folder.annotations import parse_file
from nra_writer.sources.table.joined_tables import named_by, rows_of

_FORMAT_OF_EXTENSION = {"xml": "voc", "txt": "yolo", "json": "labelme"}
_FILES_MATCHED = 400
_FILES_READ = 7
_ROWS_READ = 20
_LARGEST_FILE = 64 << 20
# The lists in which labelImg, Darknet and Roboflow keep the names of YOLO's classes.
_CLASS_LIST = re.compile(r"classes\.txt|.*\.names|_darknet\.labels", re.IGNORECASE)


def with_objects_found(reading: SourceSettings, files: list[SourceFile]) -> SourceSettings:
    """Return the reading with `objects` stated, if a field of its samples holds annotations of a known format.

    `files` are all the source's files, with those that the reading leaves out, such as a data.yaml.
    """
    if reading.kind != "folder" or not reading.files or reading.objects is False:
        return reading
    if reading.objects is None and (not reading.fields or FIELD in reading.fields):
        reading = replace(reading, objects=_coco_rows(reading, files) or _annotation_files(reading, files))
    if reading.objects and reading.objects.format == "yolo":
        return _with_yolos_own_settings(reading, reading.objects, files)
    return reading


def _coco_rows(reading: SourceSettings, files: list[SourceFile]) -> ObjectSettings | None:
    """Return the settings for the first join that lists COCO's annotations with boxes or masks, or None."""
    joins = reading.join if isinstance(reading.join, list) else []
    lists = [join for join in joins if join.field and join.field != FIELD and join.records == "annotations"]
    # Instances come before the same people's keypoints.
    for join in sorted(lists, key=lambda join: join.field != "annotations"):
        rows = islice(_first_rows(join, reading, files), _ROWS_READ)
        if any("category_id" in row and ("bbox" in row or "segmentation" in row) for row in rows):
            return ObjectSettings("coco", str(join.field))
    return None


def _first_rows(join: JoinSettings, reading: SourceSettings, files: list[SourceFile]) -> Iterator[dict[str, Any]]:
    for table in named_by(join, files):
        for row in rows_of(table, join, reading):
            if isinstance(row, dict):
                yield row


def _annotation_files(reading: SourceSettings, files: list[SourceFile]) -> ObjectSettings | None:
    """Return the settings for the first field, beside images, of which most files hold objects. Or return None."""
    assert reading.files
    patterns = FilePatterns(reading.files)
    if len(patterns.fields) < 2 or FIELD in patterns.fields:
        return None
    if not any(field_of(file.name) == "image" and patterns.match(file.name) for file in files):
        return None
    files_by_extension: defaultdict[str, list[SourceFile]] = defaultdict(list)
    for file in files:
        if file.name[-5:].lower().endswith((".xml", ".txt", ".json")) and 0 < file.size < _LARGEST_FILE:
            files_by_extension[split_extension(file.name)[1]].append(file)
    for extension, format_name in _FORMAT_OF_EXTENSION.items():
        files_by_field: defaultdict[str, list[SourceFile]] = defaultdict(list)
        for file in evenly_spaced(files_by_extension[extension], _FILES_MATCHED):
            match = patterns.match(file.name)
            if match and match.pattern.field != patterns.fields[0]:
                files_by_field[match.pattern.field].append(file)
        for field, own_files in files_by_field.items():
            settings = msgspec.convert({"format": format_name, "field": field}, ObjectSettings)
            if _mostly_hold_objects(evenly_spaced(own_files, _FILES_READ), settings, reading.encoding):
                return settings
    return None


def _mostly_hold_objects(files: Sequence[SourceFile], settings: ObjectSettings, encoding: str | None) -> bool:
    """Return whether at least half of these files that are not blank are annotations of this format."""
    verdicts = []
    for file in files:
        with suppress(PermissionError, FileNotFoundError), file.open() as opened:
            content = opened.read()
            if content.strip():
                verdicts.append(_holds_objects(content, settings, encoding))
    return any(verdicts) and 2 * sum(verdicts) >= len(verdicts)


def _holds_objects(content: bytes, settings: ObjectSettings, encoding: str | None) -> bool:
    # A file in another encoding is still an annotation. Its own sample is rejected later, with the advice.
    text = decode_text(content, encoding or "utf-8", "replace")
    if settings.format == "yolo":
        # The keypoints of a pose are left off, since only data.yaml tells them from a polygon.
        text = "\n".join(" ".join(line.replace(",", " ").split()[:5]) for line in text.splitlines())
    try:
        annotation = parse_file(text.encode(), settings)
    except ValueError:
        return False
    if settings.format == "yolo":
        # A line of whole numbers is a list of classes.
        return bool(annotation.objects) and "." in text
    return bool(annotation.objects or annotation.size)


def _with_yolos_own_settings(
    reading: SourceSettings, objects: ObjectSettings, files: list[SourceFile]
) -> SourceSettings:
    """Return the reading with the class names and the shape of keypoints that YOLO's other files state."""
    names = (reading.class_names or {}).get(objects.field)
    yaml_files = [file for file in files if file.name.endswith((".yaml", ".yml"))]
    for file, document in yolo_documents(yaml_files):
        names = names or yolo_class_names(document, file)
        if objects.keypoints is None and "kpt_shape" in document:
            objects = replace(objects, keypoints=_keypoint_shape(document["kpt_shape"], file))
    if not names:
        class_lists = (file for file in files if _CLASS_LIST.fullmatch(posixpath.basename(file.name)))
        for file in islice(class_lists, 1):
            with file.open() as opened:
                text = decode_text(opened.read(_LARGEST_FILE), reading.encoding or "utf-8", "replace")
            names = [line.strip() for line in text.splitlines() if line.strip()]
    class_names = (reading.class_names or {}) | {objects.field: names} if names else reading.class_names
    return replace(reading, objects=objects, class_names=class_names)


def _keypoint_shape(value: Any, file: SourceFile) -> Any:
    """Return data.yaml's `kpt_shape` as a pair of numbers, or raise if it is none."""
    stated = {"format": "yolo", "field": "labels", "keypoints": value}
    try:
        return msgspec.convert(stated, ObjectSettings, strict=False).keypoints
    except msgspec.ValidationError:
        raise SourceError(
            f"The kpt_shape of {file.name} is not a count of keypoints and then 2 or 3. Mend it."
        ) from None
