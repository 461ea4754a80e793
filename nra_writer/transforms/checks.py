"""The one check that every sample passes, whether a source, a transform or `write` gave it."""

import re
from functools import lru_cache
from typing import Any

from nra_reader.errors import BadValue
from nra_reader.field_types import FieldType, objects, type_named, type_of
from nra_reader.field_types.base import CheckOptions
from nra_reader.files import opened
from nra_reader.text import BYTE_ORDER_MARK, is_text
from nra_writer.formats import BY_EXTENSION, MEDIA_FIELDS, SNIFFED_BYTES, split_extension
from nra_writer.sample import MEDIA_KINDS, Blob, Sample
from nra_writer.transforms.base import SampleRules

# By the last word of a field's name, the kind of file that it is meant for.
_KIND_BY_NAME = {
    "image": re.compile(r"(.*[_ .-])?(image|img|photo|picture|pic|thumbnail|jpe?g|png|webp)\d*", re.IGNORECASE),
    "audio": re.compile(r"(.*[_ .-])?(audio|sound|wav|mp3|flac)\d*", re.IGNORECASE),
}
_WEB_PAGE = re.compile(r"\s*(<!doctype html|<html)", re.IGNORECASE)


class SampleChecker:
    """Checks the samples of one shard, each value by its field's type."""

    def __init__(self, options: CheckOptions, rules: SampleRules) -> None:
        self._options = options
        self._features = rules.features
        # The fields whose features say more than their values do, such as the names of their classes.
        self._declared: dict[str, FieldType] = {
            name: type_of(feature) for name, feature in rules.features.items() if "role" not in feature
        }
        self._objects_feature = rules.features.get(objects.FIELD, {})
        # The kind of media that each field has held so far in this shard.
        self.media_kinds: dict[str, str] = {}

    def check_values(self, sample: Sample) -> None:
        """Put each value that is no file into its type's own form. Raise BadValue if one does not fit."""
        fields = sample.fields
        for name, kind in self._declared.items():
            value = fields.get(name)
            if value is not None and type(value) is not Blob:
                fields[name] = kind.check(value, self._features[name])
        # A dict of boxes and labels under this name has the type even if no feature declares it.
        value = fields.get(objects.FIELD)
        if value is not None and "type" not in self._objects_feature and objects.are_objects(objects.FIELD, value):
            fields[objects.FIELD] = objects.TYPE.check(value, self._objects_feature)

    def leaves_alone(self, columns: dict[str, list[Any]]) -> bool:
        """Return whether rows of arrays, numbers and text, given as columns, would all pass their check unchanged."""
        for name, column in columns.items():
            if _kind_meant_by(name) and str in map(type, column):
                return False
            kind = self._declared.get(name)
            if kind is None:
                continue
            feature = self._features[name]
            try:
                if any(cell is not None and kind.check(cell, feature) is not cell for cell in column):
                    return False
            except BadValue:
                return False
        return True

    def check_files(self, sample: Sample, trust_facts: bool) -> list[str]:
        """Check each of a sample's files and record its facts. Return the topics of notices, or raise BadValue.

        With `trust_facts`, a file that has facts from an earlier check is not read again.
        """
        topics = []
        for name, value in sample.fields.items():
            value_type = type(value)
            if value_type is Blob and value.kind in MEDIA_KINDS:
                self.media_kinds[name] = value.kind
            elif value_type is Blob or value_type is bytes or (value_type is str and value[:1] in "<\r\n"):
                self._require_no_failed_download(name, value)
            if value_type is not Blob or value.segment or (trust_facts and value.facts):
                continue
            try:
                facts, topic, stored_as = type_named(value.kind).check_file(value.content, self._options)
            except BadValue as error:
                raise BadValue(f"{value.id}: {error}") from None
            value.facts = facts or value.facts
            value.kind = stored_as or value.kind
            if topic:
                topics.append(topic)
        return topics

    def _require_no_failed_download(self, field: str, value: Blob | bytes | str) -> None:
        """Raise BadValue if a field that is meant for images or clips holds a web page, other text, or nothing."""
        kind = self.media_kinds.get(field) or _kind_meant_by(field)
        if kind is None or self._options.depth == "none":
            return
        if isinstance(value, str):
            is_failure = bool(_WEB_PAGE.match(value))
        elif isinstance(value, bytes):
            is_failure = _is_text_and_no_media(value[:SNIFFED_BYTES])
        else:
            _, field_by_extension = BY_EXTENSION.get(split_extension(value.id)[1], ("", ""))
            if value.kind not in ("binary", "text") or field_by_extension in MEDIA_FIELDS:
                return
            with opened(value.content) as file:
                is_failure = _is_text_and_no_media(file.read(SNIFFED_BYTES))
        if is_failure:
            raise BadValue(f'its "{field}" is no {kind}: it is empty, or is text such as a web page')


@lru_cache(1024)
def _kind_meant_by(field: str) -> str | None:
    return next((kind for kind, pattern in _KIND_BY_NAME.items() if pattern.fullmatch(field)), None)


def _is_text_and_no_media(start: bytes) -> bool:
    """Return whether a file's first bytes are nothing, or printable text other than an image that is made of text."""
    text = start.decode(errors="replace")
    if _WEB_PAGE.match(text.removeprefix(BYTE_ORDER_MARK)):
        return True
    is_image = "<svg" in text or re.match(r"P[1-6]\s", text) is not None
    return not is_image and (not start or (is_text([start], is_whole=False) and "".join(text.split()).isprintable()))
