"""Runs the user's transform, and makes samples of what their program gave."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from nra_reader.errors import BadValue, NraError, UsageError
from nra_reader.field_types.objects import Objects
from nra_reader.format.values import encode_values
from nra_reader.reading.columns import SPLIT
from nra_writer.manifest.source import SplitName
from nra_writer.pictures import picture_of
from nra_writer.sample import Added, Blob, Drop, RawSample, Record, Reject, Sample
from nra_writer.transforms.base import SampleRules
from nra_writer.usercode.code import raised_by_user
from nra_writer.usercode.values import as_dict, fields_of, key_of, make_sample, value_of

Transform = Callable[[Any], Any]


def transformed(records: Iterable[Record], transform: Transform | None, rules: SampleRules) -> Iterator[Record]:
    """Yield the records with each sample passed through the user's transform, if there is one.

    A RawSample always becomes Samples, and other records pass through.
    """
    for record in records:
        if type(record) is RawSample:
            yield from _results(record, record.value, transform, rules)
        elif type(record) is Sample and transform:
            yield from _results(record, as_dict(record), transform, rules)
        else:
            yield record


def _results(
    record: Sample | RawSample, value: Any, transform: Transform | None, rules: SampleRules
) -> Iterator[Record]:
    """Yield the samples and the rejects that the transform makes of one record, or a Drop if it makes none.

    `value` is what the transform is given, and without a transform it is the one result. Each result after the first
    comes with an Added, so that the counts of records add up.
    """
    original_fields = record.fields if type(record) is Sample else {}
    # The values are recorded first, because the transform may change them in place.
    given_values = dict(value) if original_fields else {}
    drawings = _drawings_of(original_fields, rules)
    if transform and type(value) is not Reject:
        is_several, results = _call(transform, value, record.key)
    else:
        is_several = False
        results = iter([value])
    count = 0
    # Each result is stored before the next is asked for, since a generator may change it and yield it again.
    for count, result in enumerate(results, 1):
        if count > 1:
            yield Added(record.key, 1)
        if type(result) is Reject:
            yield _as_rejected(result, record.key)
            continue
        fields = fields_of(result, record.key)
        key = key_of(fields, record.key)
        if is_several and key == record.key:
            key = f"{key}-{count - 1}"
        split = _checked_split(fields.pop(SPLIT, None), key) or record.split
        for name, field in original_fields.items():
            if type(field) is Blob and name in fields and _is_unchanged(field, given_values[name], fields[name]):
                fields[name] = under_key(field, name, record.key, key)
        sample = make_sample(key, split, fields)
        if drawings and type(record) is Sample:
            _drop_or_refuse_stale_drawings(record, sample, drawings)
        yield sample
    if count == 0:
        yield Drop(record.key, "the transform dropped it")


def _as_rejected(reject: Reject, sample_key: str) -> Reject:
    """Return the user's Reject with text in both its fields. If it was given only one text, that is the reason."""
    if reject.reason:
        return Reject(str(reject.key), str(reject.reason))
    return Reject(sample_key, str(reject.key))


def _checked_split(split: Any, sample_key: str) -> str | None:
    """Return the split that a sample's `__split__` names, or None if it names none. Raise for a bad name."""
    if split is None:
        return None
    try:
        return msgspec.convert(str(split) if isinstance(split, str) else split, SplitName)
    except msgspec.ValidationError:
        raise UsageError(
            f"The sample {sample_key!r} has {split!r:.60} as its {SPLIT}. "
            "Give a name of letters, digits, `_`, `.` and `-`."
        ) from None


def _drawings_of(fields: dict[str, Any], rules: SampleRules) -> dict[str, bytes]:
    """Return a sample's objects and annotations by field, encoded, so that a change to any of them can be seen."""
    return {
        name: encode_values({"": value_of(value)})
        for name, value in fields.items()
        if isinstance(value, Objects) or rules.features.get(name, {}).get("role") == "annotation"
    }


def _drop_or_refuse_stale_drawings(before: Sample, after: Sample, drawings: dict[str, bytes]) -> None:
    """If a transform has changed a picture's size, drop each annotation that it left alone, and refuse such objects."""
    from nra_reader.media.image_check import shape_of_picture

    old_picture = picture_of(before)
    new_picture = picture_of(after)
    if old_picture is None or new_picture is None or old_picture.content is new_picture.content:
        return
    # The check that follows rejects a picture that is damaged.
    with suppress(BadValue):
        old_size = shape_of_picture(old_picture.content).upright
        new_size = shape_of_picture(new_picture.content).upright
        if old_size == new_size:
            return
        for name, encoded in drawings.items():
            if name not in after.fields or encode_values({"": value_of(after.fields[name])}) != encoded:
                continue
            if not isinstance(before.fields[name], Objects):
                del after.fields[name]
            elif len(before.fields[name]["boxes"]):
                raise UsageError(
                    f"The transform changed the image of {before.key!r} from {old_size} to {new_size} pixels, and left "
                    f'its "{name}" as they were. Move them too, leave them out, or resize with normalize.images.'
                )


def _call(transform: Transform, value: Any, key: str) -> tuple[bool, Iterator[Any]]:
    """Call the transform on the sample `key`.

    Return whether it gave a list or a generator, and the samples that it gave.
    """
    try:
        result = transform(value)
    except (Exception, SystemExit) as error:
        raise _raised_at(key, error) from error
    is_several = isinstance(result, list | Iterator)
    results = result if is_several else [result]
    return is_several, _without_none(results, key)


def _without_none(results: Iterable[Any], key: str) -> Iterator[Any]:
    """Yield a transform's results other than None. If its generator raises, blame the transform at the sample `key`."""
    try:
        yield from (result for result in results if result is not None)
    except (Exception, SystemExit) as error:
        raise _raised_at(key, error) from error


def _raised_at(key: str, error: BaseException) -> NraError:
    return raised_by_user(f"The transform, at the sample {key!r},", error)


def _is_unchanged(file: Blob, given: Any, returned: Any) -> bool:
    """Return whether the transform returned a file's value just as it was given.

    Such a file keeps its bytes, its name and what its check found.
    """
    if returned is not given:
        return False
    # An array or parsed JSON can be changed in place, so it is compared with the file's content.
    if file.kind == "tensor":
        original = value_of(file)
        return bool((original.dtype, original.shape, original.tobytes()) == (given.dtype, given.shape, given.tobytes()))
    return file.kind != "json" or bool(value_of(file) == given)


def under_key(file: Blob, field: str, old_key: str, new_key: str) -> Blob:
    """Return a copy of a field's file whose id starts with `new_key`, since a transform may change a sample's key."""
    if new_key == old_key:
        return replace(file)
    if file.id.startswith(f"{old_key}."):
        return replace(file, id=new_key + file.id.removeprefix(old_key))
    file_name = file.id.rpartition("/")[2]
    return replace(file, id=f"{new_key}.{field}.{file_name}")
