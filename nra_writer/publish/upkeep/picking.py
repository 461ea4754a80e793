"""Finding the samples that a user's keys name. The same key may name different samples in different versions."""

from collections.abc import Sequence

from msgspec import Struct

from nra_reader.errors import UsageError
from nra_reader.format.records import Label
from nra_reader.storage.base import root_name
from nra_writer.pipeline.erased import is_position, key_hash
from nra_writer.pipeline.marks import Content, content_of
from nra_writer.publish.catalogue.erasures import Purge
from nra_writer.publish.catalogue.stored_samples import samples_with_keys
from nra_writer.publish.upkeep.purge_result import some_of
from nra_writer.publish.upkeep.search import Version
from nra_writer.publish.upkeep.versions import CURRENT, files_named
from nra_writer.sample import Blob


class PickedSample(Struct):
    """A sample that is to be purged, as one version holds it."""

    key: str
    version: Version
    content: Content
    label: Label
    # The key that the user gave. It differs from `key` only for a sample that was taken along as similar.
    named_key: str
    # The fields that are segments. `content` has the whole recording of each.
    segment_fields: tuple[str, ...] = ()


def pick(
    name: str, sample_keys: Sequence[str], within: Sequence[str], versions: Sequence[Version], purges: Sequence[Purge]
) -> list[PickedSample]:
    """Return the samples that the keys name in the versions `within`, or else in the current version.

    `name` is the archive as the user gave it. A key that those versions lack is looked for in the other versions,
    unless an earlier purge erased its sample.
    """
    if within:
        chosen_versions = [_version_named(version_name, name, versions) for version_name in within]
    else:
        chosen_versions = _likeliest(name, [version for version in versions if version.location == CURRENT])
    picked = [sample for version in chosen_versions for sample in samples_at(version, sample_keys)]
    found_keys = {sample.key for sample in picked}
    for key in sample_keys:
        was_purged = any(key_hash(key) in purge.hashes for purge in purges)
        if key not in found_keys and not was_purged:
            picked += _in_other_versions(key, chosen_versions, versions, may_pick=not within)
    return picked


def samples_at(version: Version, keys: Sequence[str]) -> list[PickedSample]:
    """Read the samples that a version has under any of these keys. A key that it lacks is passed over."""
    with version.open() as archive:
        label_field = archive.index.label_field
        picked = []
        for sample in samples_with_keys(archive, keys):
            label = sample.fields.get(label_field or "")
            segments = tuple(name for name, value in sample.fields.items() if type(value) is Blob and value.segment)
            content = content_of(sample, label_field)
            picked.append(PickedSample(sample.key, version, content, label, sample.key, segments))
        return picked


def _version_named(version_name: str, archive_name: str, versions: Sequence[Version]) -> Version:
    """Return the version that a value of `--in` names: by its path, or by a tag, `previous` or `current`."""
    for version in versions:
        if version.path == version_name:
            return version
    candidates = [version for version in versions if (version.location.name or "current") == version_name]
    if not candidates:
        places = dict.fromkeys(version.location.name or "current" for version in versions)
        raise UsageError(
            f"{archive_name} has no version {version_name!r}. Give --in one of these: {', '.join(places)}."
        )
    return _likeliest(archive_name, candidates)[0]


def _likeliest(name: str, versions: Sequence[Version]) -> list[Version]:
    """Return a list with the one version that `name` most likely means, or an empty list if there are no versions.

    The versions are those of one location, where a plain copy or a trial may be out of date.
    """

    def precedence(version: Version) -> tuple[bool | str, ...]:
        """Return a sort key that is greatest for the likeliest version.

        It prefers, in turn: the file that was named, a full build, a version under the archive's own name, one that is
        not stale, the latest published, and an encrypted one.
        """
        entry = version.entry
        is_trial = bool(entry and entry.build and entry.build.limit)
        # The bare name of a dataset stands for its encrypted archive and its plain one alike.
        is_named = version.file == name or (is_trial and version.file in files_named(name))
        is_kept = root_name(version.file) != version.file
        is_stale = bool(entry and entry.stale)
        published_at = entry.published if entry else ""
        return is_named, not is_trial, not is_kept, not is_stale, published_at, version.info.encrypted

    return sorted(versions, key=precedence)[-1:]


def _in_other_versions(
    key: str, chosen: Sequence[Version], versions: Sequence[Version], *, may_pick: bool
) -> list[PickedSample]:
    """Return the sample for a key that the `chosen` versions lack, if the others leave no doubt, or else raise.

    A sample that has left the source is still meant by its key, as long as only one sample ever had that key. That is
    never assumed of a row's position, nor without `may_pick`.
    """
    samples = [sample for version in versions for sample in samples_at(version, [key])]
    if not samples:
        raise UsageError(
            f"No version has the key {key!r}, so nothing was changed. A key is a sample's `__key__`: for a file, its "
            "path without the extension."
        )
    if may_pick and not is_position(key) and all(sample.content == samples[0].content for sample in samples):
        return samples[:1]
    holding_paths = [sample.version.path for sample in samples]
    searched_paths = " or ".join(version.path for version in chosen) or "a current version"
    raise UsageError(
        f"The key {key!r} is not in {searched_paths}, so nothing was changed. These versions have it, perhaps for "
        f"different samples: {some_of(holding_paths)}. Name the one that you mean with --in."
    )
