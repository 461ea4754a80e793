"""What a listing learns of a source's objects: their classes, and whether they have masks and keypoints."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.errors import UsageError
from nra_reader.field_types.objects import BACKGROUND, FIELD
from nra_reader.threads import map_ahead
from nra_writer.manifest.source import JoinSettings, ObjectSettings, SourceSettings
from nra_writer.sources.base import Listing
from nra_writer.sources.files import SourceFile
from nra_writer.sources.folder.annotations import coco, parse_file
from nra_writer.sources.folder.annotations.shapes import DrawnObject
from nra_writer.sources.table.joined_tables import named_by, rows_of
from nra_writer.sources.table.rows import split_value

_REMOTE_FILES_AT_ONCE = 16
# If the classes are known, this many remote files are read to see whether they hold masks or keypoints.
_REMOTE_FILES_SAMPLED = 200
_LARGEST_FILE = 256 << 20
_MOST_CLASSES = 1_000_000


class ObjectScheme(Struct, frozen=True):
    """All that a worker needs to make each sample's objects alike. Each shard of the source carries it."""

    settings: ObjectSettings
    # The class number of each category, which is a name or an id as the annotations have it.
    numbers: dict[str, int]
    has_masks: bool
    # The keypoints' numbers or names, in the order in which they are stored.
    keypoints: list[Any]


class ClassFinder:
    """Gathers the classes from every annotation of a source, and then states them in the listing."""

    def __init__(self, settings: SourceSettings, files: list[SourceFile]) -> None:
        assert isinstance(settings.objects, ObjectSettings)
        self._source = settings
        self._settings = settings.objects
        self._files = files
        self._stated_names = (settings.class_names or {}).get(FIELD)
        self._categories: set[str] = set()
        self._has_masks = False
        self._keypoints: set[Any] = set()
        self._ids = coco.IdCheck()

    def add_row(self, join: JoinSettings, table: SourceFile, row: Mapping[str, Any]) -> None:
        """Take in a row of a joined table. Raise if it repeats an id of a COCO file."""
        if self._settings.format != "coco":
            return
        holds_objects = join.field in (self._settings.field, coco.KEYPOINTS_FIELD)
        if holds_objects or join.records == "images":
            self._ids.add(table.name, "annotations" if holds_objects else "images", row)
        if holds_objects:
            # A malformed row rejects its sample later, when the reason can be recorded.
            with suppress(ValueError):
                self._add_objects([coco.object_of(row)])

    def add_files(self, files: Sequence[SourceFile]) -> None:
        """Read the samples' files of annotations."""
        is_remote = any(file.remote for file in files)
        if is_remote and (self._stated_names or self._names_of_numbers()):
            files = files[:: len(files) // _REMOTE_FILES_SAMPLED + 1]
        threads = _REMOTE_FILES_AT_ONCE if is_remote else 1
        for objects in map_ahead(self._objects_in, files, threads, ahead=4 * threads):
            self._add_objects(objects)

    def finish(self, listing: Listing, known_classes: Sequence[str]) -> ObjectScheme:
        """Add the features of `objects` and of the annotations to the listing, and return the workers' scheme.

        `known_classes` are those of the archive that is being replaced. They keep their numbers if the source has none.
        """
        names_by_category = self._names_by_category()
        names = self._ordered_names(names_by_category, known_classes)
        number_of_name = {name: number for number, name in enumerate(names) if number}
        numbers = {category: number_of_name[name] for category, name in names_by_category.items()}
        if names == self._names_at_coco_ids(names_by_category):
            # Two ids may have one name, as a Roboflow export's first class and its parent have.
            numbers = {category: int(category) for category in names_by_category}
        keypoints = sorted(self._keypoints)

        feature: dict[str, Any] = {"type": "objects", "names": names}
        if keypoints:
            feature["keypoints"] = len(keypoints)
        if keypoints and isinstance(keypoints[0], str):
            feature["keypoint_names"] = keypoints
        listing.features[FIELD] = feature
        for field in self._annotation_fields():
            role = {"role": "annotation", "format": self._settings.format}
            # The other formats state sizes, which decide for each sample.
            if self._settings.format == "yolo" and self._source.drawn_on:
                role["drawn_on"] = self._source.drawn_on
            listing.features[field] = listing.features.get(field, {}) | role
        return ObjectScheme(self._settings, dict(sorted(numbers.items())), self._has_masks, keypoints)

    def _objects_in(self, file: SourceFile) -> list[DrawnObject]:
        """Return a file's objects. A file that cannot be read has none here, and rejects its sample later."""
        try:
            with file.open() as opened:
                content = opened.read(_LARGEST_FILE)
            return parse_file(content, self._settings, self._source.encoding).objects
        except (ValueError, PermissionError, FileNotFoundError):
            return []

    def _add_objects(self, objects: Iterable[DrawnObject]) -> None:
        for drawn in objects:
            self._categories.add(drawn.category)
            self._keypoints.update(drawn.keypoints)
            self._has_masks |= drawn.draw_mask is not None

    def _joins(self) -> list[JoinSettings]:
        return self._source.join if isinstance(self._source.join, list) else []

    def _annotation_fields(self) -> list[str]:
        """Return the fields that hold the source's own form of the objects."""
        if self._settings.format != "coco":
            return [self._settings.field]
        fields = {self._settings.field, coco.KEYPOINTS_FIELD, "stuff"}
        return [join.field for join in self._joins() if join.field and join.field in fields]

    def _names_of_numbers(self) -> list[str] | None:
        """Return the names that the reading gives the annotations' own class numbers, with "" for an unused one."""
        field = self._settings.field
        join_names = next((join.names for join in self._joins() if join.field == field), None)
        return (self._source.class_names or {}).get(field) or join_names

    def _names_by_category(self) -> dict[str, str]:
        """Return the class name of each category that the source may use, in the source's own order if it has one."""
        if self._settings.format in ("voc", "labelme"):
            return {
                name: name for name in sorted(self._categories.union(self._stated_names or ())) if name != BACKGROUND
            }
        names = self._names_of_numbers()
        if names:
            return {str(number): name for number, name in enumerate(names) if name}
        if self._settings.format == "yolo":
            highest = max((int(category) for category in self._categories if int(category) < _MOST_CLASSES), default=-1)
            return {str(number): str(number) for number in range(highest + 1)}
        return self._coco_categories() or {category: category for category in sorted(self._categories) if category}

    def _coco_categories(self) -> dict[str, str]:
        """Read the categories of the COCO files, whose ids may be any text."""
        categories = {}
        for join in self._joins():
            if join.field != self._settings.field:
                continue
            for table in named_by(join, self._files):
                # A file need not have the section.
                with suppress(UsageError):
                    for row in rows_of(table, replace(join, records="categories"), self._source):
                        if isinstance(row, dict):
                            categories[split_value(row.get("id"))] = str(row.get("name", row.get("id")))
        return categories

    def _ordered_names(self, names_by_category: dict[str, str], known_classes: Sequence[str]) -> list[str]:
        """Return the names of the classes at their numbers, with the background first."""
        present = list(dict.fromkeys(names_by_category.values()))
        if self._stated_names:
            unknown = [name for name in present if name not in self._stated_names]
            if unknown:
                raise UsageError(
                    f'The class "{unknown[0]}" is not in source.class_names.{FIELD}. Add it.', settings=["class_names"]
                )
            return [BACKGROUND, *(name for name in self._stated_names if name != BACKGROUND)]
        if self._settings.format in ("voc", "labelme") and not set(present).isdisjoint(known_classes):
            present = [*known_classes, *present]
        return self._names_at_coco_ids(names_by_category) or list(dict.fromkeys([BACKGROUND, *present]))

    def _names_at_coco_ids(self, names_by_category: dict[str, str]) -> list[str] | None:
        """Return the names at COCO's own ids, with "" for an unused id, or None if the ids cannot be class numbers.

        Pretrained detectors and COCO's evaluation use those ids, so they are kept unless one is 0 or most are unused.
        """
        if self._settings.format != "coco" or not all(category.isdecimal() for category in names_by_category):
            return None
        names = {int(category): name for category, name in names_by_category.items()}
        if not names or min(names) == 0 or max(names) > 2 * len(names) + 100:
            return None
        return [BACKGROUND, *(names.get(number, "") for number in range(1, max(names) + 1))]
