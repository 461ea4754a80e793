"""Purging segments. A recording is stored whole, so a segment's sound is gone only when all its segments are."""

from collections.abc import Iterator, Sequence

from nra_reader.errors import UsageError
from nra_reader.format.records import Entry
from nra_writer.pipeline.marks import Part, content_of
from nra_writer.publish.catalogue.stored_samples import stored_samples
from nra_writer.publish.upkeep.picking import PickedSample
from nra_writer.publish.upkeep.purge_result import some_of


def with_whole_recordings(picked: Sequence[PickedSample], *, may_add: bool, exact: bool) -> list[PickedSample]:
    """Return the picked samples, and with `may_add` every other sample of a recording that one is a segment of.

    Raise UsageError if a recording would stay: without `may_add`, or with `exact`, which spares other versions' cuts.
    """
    segments = [sample for sample in picked if sample.segment_fields]
    others: list[PickedSample] = []
    for path in dict.fromkeys(segment.version.path for segment in segments):
        others += _others_of_recordings([segment for segment in segments if segment.version.path == path], picked)
    if (segments and exact) or (others and not may_add):
        named_key = (others or segments)[0].named_key
        sharing = [other.key for other in others if other.named_key == named_key]
        rest = f" These samples use it too: {some_of(sharing)}." if sharing else ""
        raise UsageError(
            f"Nothing was changed: {named_key!r} is a segment of a recording that is stored whole, so it cannot be "
            f"erased alone.{rest} To erase the whole recording, with all its segments, give --similar."
        )
    return [*picked, *others]


def _others_of_recordings(segments: list[PickedSample], picked: Sequence[PickedSample]) -> Iterator[PickedSample]:
    """Yield the unpicked samples that have the recordings of these segments of one version, even if dropped."""
    version = segments[0].version
    picked_keys = {sample.key for sample in picked if sample.version.path == version.path}
    named_keys: dict[Part, str] = {
        segment.content[field]: segment.named_key for segment in segments for field in segment.segment_fields
    }
    sizes = {recording.size for recording in named_keys}

    def may_have_one(entry: Entry) -> bool:
        return entry.key not in picked_keys and any(file.size in sizes for file in entry.files)

    with version.open() as archive:
        label_field = archive.index.label_field
        for _, sample in stored_samples(archive, may_have_one):
            content = content_of(sample, label_field)
            named_key = next((named_keys[part] for part in content.values() if part in named_keys), None)
            if named_key is not None:
                yield PickedSample(sample.key, version, content, sample.fields.get(label_field or ""), named_key)
