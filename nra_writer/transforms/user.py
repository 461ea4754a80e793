"""Runs the user's transform, and makes samples of what their program gave."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from nra_reader.errors import NraError
from nra_writer.sample import Added, Blob, Drop, RawSample, Record, Reject, Sample
from nra_writer.usercode.code import raised_by_user
from nra_writer.usercode.values import as_dict, fields_of, key_of, make_sample, value_of

Transform = Callable[[Any], Any]


def transformed(records: Iterable[Record], transform: Transform | None) -> Iterator[Record]:
    """Yield the records with each sample passed through the user's transform, if there is one.

    A RawSample always becomes Samples, and other records pass through.
    """
    for record in records:
        if type(record) is RawSample:
            yield from _results(record, record.value, transform, {})
        elif type(record) is Sample and transform:
            yield from _results(record, as_dict(record), transform, record.fields)
        else:
            yield record


def _results(
    record: Sample | RawSample, value: Any, transform: Transform | None, original_fields: dict[str, Any]
) -> Iterator[Record]:
    """Yield the samples that the transform makes of one record, or a Drop if it makes none.

    `value` is what the transform is given, and without a transform it is the one result. `original_fields` are the
    record's fields, so that a file that comes back unchanged keeps its bytes. Each sample after the first comes with an
    Added, so that the counts of records add up.
    """
    # The dict is copied because the transform may change it in place.
    given_values = dict(value) if original_fields else {}
    if transform:
        is_several, results = _call(transform, value, record.key)
    else:
        is_several = False
        results = iter([value])
    count = 0
    # Each result is stored before the next is asked for, since a generator may change it and yield it again.
    for result in results:
        fields = fields_of(result, record.key)
        key = key_of(fields, record.key)
        if is_several and key == record.key:
            key = f"{key}-{count}"
        for name, field in original_fields.items():
            if type(field) is Blob and name in fields and _is_unchanged(field, given_values[name], fields[name]):
                fields[name] = _under_key(field, name, record.key, key)
        if count > 0:
            yield Added(record.key, 1)
        yield make_sample(key, record.split, fields)
        count += 1
    if count == 0:
        yield Drop(record.key, "the transform dropped it")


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


def _under_key(file: Blob, field: str, old_key: str, new_key: str) -> Blob:
    """Return a copy of a field's file whose id starts with `new_key`, since a transform may change a sample's key."""
    if new_key == old_key:
        return replace(file)
    if file.id.startswith(f"{old_key}."):
        return replace(file, id=new_key + file.id.removeprefix(old_key))
    file_name = file.id.rpartition("/")[2]
    return replace(file, id=f"{new_key}.{field}.{file_name}")


def with_numbered_labels(records: Iterable[Record], field: str, names: list[str]) -> Iterator[Record]:
    """Yield the records with each label in `field` as a class number, since the user's code may give a class's name.

    A sample becomes a Reject if its label is not one of `names`, an index into them, or -1 for no label.
    """
    numbers = {name: number for number, name in enumerate(names)}
    for record in records:
        if type(record) is Sample and record.fields.get(field) is not None:
            label = record.fields[field]
            number = numbers.get(label) if type(label) is str else label
            record.fields[field] = number
            if type(number) is not int or not -1 <= number < len(names):
                record = Reject(record.key, f"its label, {label!r:.60}, is none of the {len(names)} classes")
        yield record
