"""Checks each sample, records what its media really is, and makes the changes that a manifest asks for."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec.structs import replace

from nra_writer.formats import BY_EXTENSION, split_extension
from nra_writer.manifest.normalize import NormalizeSettings
from nra_writer.sample import Blob, Notice, Record, Reject, Sample, Skip
from nra_writer.transforms import documents
from nra_writer.transforms.base import BadSample, Normalizer
from nra_writer.transforms.text import TextNormalizer
from nra_writer.transforms.user import Transform, transformed

__all__ = ["normalized", "pinned"]


def normalized(
    records: Iterable[Record], settings: NormalizeSettings, *, fingerprints: bool, transform: Transform | None = None
) -> Iterator[Record]:
    """Return the records with each sample checked, passed through the user's transform, and changed by the settings.

    The transform gets only samples that passed their check, and what it makes is checked in turn. A bad sample becomes
    a Reject. With `fingerprints`, each decoded image gets one.
    """
    if transform:
        records = _checked(records, NormalizeSettings(settings.check), fingerprints, trust_facts=False)
    # A file that the transform left alone needs no second check, unless it may have to be converted.
    trust_facts = transform is not None and not (settings.images or settings.audio)
    records = _checked(transformed(records, transform), settings, fingerprints, trust_facts)
    if settings.tokens:
        from nra_writer.transforms.tokens import tokenized

        return tokenized(records, settings.tokens)
    return records


def _checked(
    records: Iterable[Record], settings: NormalizeSettings, fingerprints: bool, trust_facts: bool
) -> Iterator[Record]:
    """Check and convert each sample's files, tidy its text and make its tensors, as far as the settings ask.

    Yield each sample after any Notices about it, or a Reject or a Skip in its place. Other records pass through.
    With `trust_facts`, a file that already has facts from an earlier check is not read again.
    """
    steps = _Normalizers(settings, fingerprints)
    tidy_text = TextNormalizer(settings.text) if settings.text else None
    to_tensors: Callable[[Sample], str | None] | None = None
    if settings.tensors:
        from nra_writer.transforms.tensors import TensorMaker

        to_tensors = TensorMaker(settings.tensors)
    for record in records:
        if type(record) is not Sample:
            yield record
            continue
        try:
            for value in record.fields.values():
                if type(value) is not Blob or (trust_facts and value.facts):
                    continue
                step = steps[value.kind]
                topic = step(value, record) if step else None
                if topic:
                    yield Notice(record.key, topic)
            # A failure from here on is the whole sample's, so its reason must not name the last file.
            value = None
            if tidy_text and not tidy_text(record):
                yield Skip(record.key, "blank text")
                continue
            topic = to_tensors(record) if to_tensors else None
            if topic:
                yield Notice(record.key, topic)
        except BadSample as error:
            reason = f"{value.id}: {error}" if isinstance(value, Blob) else str(error)
            yield Reject(record.key, reason)
        else:
            yield record
    if tidy_text:
        for name in sorted(tidy_text.unseen):
            yield Notice(name, f'a shard with no text in "{name}", which normalize.text.fields names')


def pinned(settings: NormalizeSettings) -> NormalizeSettings:
    """Return the settings with the tokenizer pinned to one commit, so that every shard of a build uses the same one."""
    for name in ("tensors", "tokens"):
        section = getattr(settings, name)
        if section:
            from nra_writer.transforms.tokenizer import commit_of

            return replace(settings, **{name: replace(section, revision=commit_of(section))})
    return settings


def _notice_unconverted(settings: NormalizeSettings, blob: Blob, sample: Sample) -> str | None:
    """Return a notice's topic if a binary file is an image or a clip by its extension, and those are to be converted.

    The file is in a format that is not decoded, so it is stored as it is.
    """
    _, extension = split_extension(blob.id)
    _, field = BY_EXTENSION.get(extension, ("", ""))
    if (field == "image" and settings.images) or (field == "audio" and settings.audio):
        return f"{field} in a format that is not decoded, stored unconverted"
    return None


class _Normalizers(dict[str, Normalizer | None]):
    """The step that checks and converts each kind of file, or None for a kind that needs none.

    A modality's libraries are imported when its first file comes.
    """

    def __init__(self, settings: NormalizeSettings, fingerprints: bool) -> None:
        super().__init__(documents.STEPS)
        self._settings = settings
        self._fingerprints = fingerprints

    def __missing__(self, kind: str) -> Normalizer | None:
        """Make and cache the step for a kind of file that is met for the first time.

        None means that it needs no step.
        """
        settings = self._settings
        step = None
        if kind == "image" and (settings.check != "none" or settings.images):
            from nra_writer.transforms.images import normalize_image

            step = partial(normalize_image, settings.check, settings.images, self._fingerprints)
        elif kind == "audio" and (settings.check != "none" or settings.audio):
            from nra_writer.transforms.audio import normalize_audio

            step = partial(normalize_audio, settings.check, settings.audio)
        elif kind == "binary" and (settings.images or settings.audio):
            step = partial(_notice_unconverted, settings)
        self[kind] = step
        return step
