"""Checks each sample, records what its media really is, and makes the changes that a manifest asks for."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nra_reader.errors import BadValue
from nra_reader.field_types.base import CheckOptions
from nra_reader.format.values import is_array
from nra_writer.formats import BY_EXTENSION, split_extension
from nra_writer.manifest.normalize import NormalizeSettings
from nra_writer.pictures import picture_of
from nra_writer.sample import Blob, Notice, Record, Reject, Sample, Skip
from nra_writer.transforms.base import SampleRules, blaming
from nra_writer.transforms.checks import SampleChecker
from nra_writer.transforms.text import TextNormalizer
from nra_writer.transforms.user import Transform, transformed

if TYPE_CHECKING:
    from PIL.Image import Image

    from nra_writer.transforms.segments import SegmentChecker

__all__ = ["SampleRules", "normalized", "pinned"]
_NO_RULES = SampleRules()


def normalized(
    records: Iterable[Record],
    settings: NormalizeSettings,
    *,
    fingerprints: bool,
    transform: Transform | None = None,
    rules: SampleRules = _NO_RULES,
) -> Iterator[Record]:
    """Return the records with each sample checked, passed through the user's transform, and changed by the settings.

    The transform gets only samples that passed their check, and what it makes is checked in turn. A bad sample becomes
    a Reject. With `fingerprints`, each decoded image gets one.
    """
    fingerprint = _fingerprint if fingerprints else None
    checker = SampleChecker(CheckOptions(settings.check, fingerprint), rules)
    if transform:
        # The maps are fitted to their pictures only once, after the transform.
        only_checks = _Normalizer(NormalizeSettings(settings.check), checker, rules._replace(drawn_on="upright"))
        records = only_checks.run(records, trust_facts=False)
    # A file that the transform left alone needs no second check, unless it may have to be converted.
    trust_facts = transform is not None and not (settings.images or settings.audio)
    records = _Normalizer(settings, checker, rules).run(transformed(records, transform, rules), trust_facts)
    if settings.tokens:
        from nra_writer.transforms.tokens import tokenized

        return tokenized(records, settings.tokens)
    return records


def pinned(settings: NormalizeSettings) -> NormalizeSettings:
    """Return the settings with the tokenizer pinned to one commit, so that every shard of a build uses the same one."""
    for name in ("tensors", "tokens"):
        section = getattr(settings, name)
        if section:
            from nra_writer.transforms.tokenizer import commit_of

            return replace(settings, **{name: replace(section, revision=commit_of(section))})
    return settings


class _Normalizer:
    """Checks and changes samples as far as the settings ask. A modality's libraries are imported when it is met."""

    def __init__(self, settings: NormalizeSettings, checker: SampleChecker, rules: SampleRules) -> None:
        self._settings = settings
        self._checker = checker
        self._rules = rules
        annotation_fields = [name for name, feature in rules.features.items() if feature.get("role") == "annotation"]
        self._tidy_text = TextNormalizer(settings.text, annotation_fields) if settings.text else None
        self._segment_checker: SegmentChecker | None = None
        self._to_tensors = None
        if settings.tensors:
            from nra_writer.transforms.tensors import TensorMaker

            self._to_tensors = TensorMaker(settings.tensors, rules)

    def run(self, records: Iterable[Record], trust_facts: bool) -> Iterator[Record]:
        """Yield each sample after any Notices about it, or a Reject or a Skip in its place. Other records pass."""
        for record in records:
            if type(record) is not Sample:
                yield record
                continue
            try:
                topics = self._check_and_convert(record, trust_facts)
                if self._tidy_text and not self._tidy_text(record):
                    yield Skip(record.key, "blank text")
                    continue
                if self._to_tensors:
                    topics += self._to_tensors(record)
            except BadValue as error:
                yield Reject(record.key, str(error))
                continue
            for topic in topics:
                yield Notice(record.key, topic)
            yield record
        if self._tidy_text:
            for name in sorted(self._tidy_text.unseen):
                yield Notice(name, f'a shard with no text in "{name}", which normalize.text.fields names')

    def _check_and_convert(self, sample: Sample, trust_facts: bool) -> list[str]:
        """Check a sample, with its images and clips converted first. Return the topics of notices about it."""
        settings = self._settings
        self._checker.check_values(sample)
        topics = []
        for value in sample.fields.values():
            if type(value) is Blob and value.segment:
                topics += self._check_segment(value, sample)
        if settings.images or settings.audio:
            topics += self._convert_files(sample)
        if not settings.images and len(sample.fields) > 1 and _may_have_maps(sample):
            topics += self._fit_maps(sample)
        return topics + self._checker.check_files(sample, trust_facts)

    def _check_segment(self, file: Blob, sample: Sample) -> list[str]:
        """Find a segment in its recording, which is converted and checked only once for all its segments."""
        if self._segment_checker is None:
            from nra_writer.transforms.segments import SegmentChecker

            self._segment_checker = SegmentChecker(self._settings)
        return self._segment_checker.check(file, sample)

    def _convert_files(self, sample: Sample) -> list[str]:
        """Convert a sample's images and clips, and note those in formats that are not decoded."""
        settings = self._settings
        files = [value for value in sample.fields.values() if type(value) is Blob]
        topics = []
        if settings.images and any(file.kind == "image" for file in files):
            from nra_writer.transforms.images import convert_images

            topics += convert_images(settings.images, sample, self._rules)
        for file in files:
            if file.kind == "audio" and settings.audio and not file.segment:
                from nra_writer.transforms.audio import convert_clip

                with blaming(file):
                    topics += filter(None, [convert_clip(settings.audio, file, sample)])
            elif file.kind == "binary":
                _, field = BY_EXTENSION.get(split_extension(file.id)[1], ("", ""))
                if (field == "image" and settings.images) or (field == "audio" and settings.audio):
                    topics.append(f"{field} in a format that is not decoded, stored unconverted")
        return topics

    def _fit_maps(self, sample: Sample) -> list[str]:
        """Make sure that a sample's masks and maps fit its picture, if EXIF turns that picture."""
        from nra_reader.media.image_check import shape_of_picture
        from nra_writer.transforms.followers import Followers

        picture = picture_of(sample)
        if picture is None or self._rules.drawn_on == "upright":
            return []
        try:
            shape = shape_of_picture(picture.content)
        except BadValue:
            # Whether a damaged picture rejects its sample is for the check to say.
            return []
        if shape.orientation == 1:
            return []
        return Followers(sample, picture, shape, self._rules).fit_stored_picture()


def _may_have_maps(sample: Sample) -> bool:
    """Return whether a sample has an image, and another value that could be a mask or a map of it."""
    images = others = 0
    for value in sample.fields.values():
        if type(value) is Blob:
            images += value.kind == "image"
            others += value.kind in ("tensor", "binary")
        else:
            others += is_array(value)
    return images > 0 and images + others > 1


def _fingerprint(image: "Image") -> Any:
    from nra_writer.quality.duplicates.fingerprint import fingerprint

    return fingerprint(image)
