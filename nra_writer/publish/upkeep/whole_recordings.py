"""Purging segments. A recording is stored whole, so a segment's sound is gone only when all its segments are."""

from collections.abc import Sequence

from msgspec.structs import replace

from nra_reader.errors import UsageError
from nra_writer.publish.upkeep.picking import PickedSample, samples_at
from nra_writer.publish.upkeep.purge_result import some_of


def with_whole_recordings(picked: Sequence[PickedSample], *, may_add: bool, exact: bool) -> list[PickedSample]:
    """Return the picked samples, and with `may_add` every other sample of a recording that one is a segment of.

    Raise UsageError if a recording would stay: without `may_add`, or with `exact`, which spares other versions' cuts.
    """
    result = list(picked)
    for path in dict.fromkeys(sample.version.path for sample in picked):
        samples = {sample.key: sample for sample in picked if sample.version.path == path}
        version = next(iter(samples.values())).version
        with version.open() as archive:
            # A recording is known by its first and last chunks, and its size.
            owners = {
                (file.extents[0], file.extents[-1], file.size): samples[entry.key]
                for entry in archive.select(list(samples)).entries()
                for file in entry.files
                if file.segment
            }
            if not owners:
                continue
            others = {}
            for entry in archive.entries():
                for file in entry.files:
                    owner = owners.get((file.extents[0], file.extents[-1], file.size)) if file.extents else None
                    if owner and entry.key not in samples:
                        others[entry.key] = owner
        if exact or (others and not may_add):
            owner = next(iter((others or owners).values()))
            sharing = [key for key in others if others[key] is owner]
            rest = f" These samples of {path} use it too: {some_of(sharing)}." if sharing else ""
            raise UsageError(
                f"Nothing was changed: {owner.named_key!r} is a segment of a recording that is stored whole, so it "
                f"cannot be erased alone.{rest} To erase the whole recording, with all its segments, give --similar."
            )
        result += [replace(other, named_key=others[other.key].named_key) for other in samples_at(version, list(others))]
    return result
