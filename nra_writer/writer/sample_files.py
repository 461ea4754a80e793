"""Which files a sample becomes."""

from typing import Any

from msgspec.structs import replace

from nra_reader.format import values
from nra_reader.format.records import KEY_FIELD, VALUES, Label, Naming
from nra_reader.limits import MAX_FIELDS, MAX_NAME_BYTES
from nra_writer.sample import Blob, Sample

# Each field's name and type.
Shape = tuple[tuple[str, str], ...]


def files_of(sample: Sample, naming: Naming) -> tuple[Label, list[tuple[str, Blob]], Shape]:
    """Return a sample's label for the index, the files that store it, each with its field, and its shape.

    A file stays a file, an array becomes a .npy file, and all other values share one text or JSON file. Raise
    ValueError if the sample cannot be stored.
    """
    key = sample.key
    label_field = naming.label_field
    label: Label = None
    files: list[tuple[str, Blob]] = []
    plain: dict[str, Any] = {}
    arrays = []
    shape: list[tuple[str, str]] = []
    require_storable_names(sample)
    for name, value in sample.fields.items():
        if type(value) is Blob:
            if name == VALUES:
                raise ValueError(f"its file {value.id} has no field name")
            _require_storable(value.id, "file name")
            files.append((name, value))
            shape.append((name, value.kind))
            continue
        kind = "text" if type(value) is str else values.type_name(value)
        shape.append((name, kind))
        if name == label_field and (value is None or values.fits_the_index(value)):
            label = value
            if naming.label_in_ids:
                continue
        if kind == "tensor" and name != VALUES and "/" not in name:
            arrays.append((name, value))
        else:
            plain[name] = value
    stem = sample.stem or key
    if sample.split and not naming.split_in_ids:
        folder = f"{sample.split}/"
        stem = folder + stem.removeprefix(folder)
        files = [(name, replace(blob, id=folder + blob.id.removeprefix(folder))) for name, blob in files]
    for name, array in arrays:
        files.append((name, Blob("tensor", _free_id(stem, f".{name}.npy", files), values.encode_array(array))))
    if not files and not plain and label_field in sample.fields:
        # The stock client sees a sample only through its files.
        plain[label_field] = label
    if plain:
        files.append(_file_of_values(stem, plain, files))
    if len(files) > 1 and len({blob.id for _, blob in files}) < len(files):
        raise ValueError("two of its files have the same name")
    return label, files, tuple(shape)


def require_storable_names(sample: Sample) -> None:
    """Raise ValueError if the format cannot hold a sample's key, its field names or its number of fields."""
    key = sample.key
    fields = sample.fields
    if not (key.isascii() and 0 < len(key) <= MAX_NAME_BYTES):
        _require_storable(key, "key")
    if len(fields) > MAX_FIELDS:
        raise ValueError(f"it has more than {MAX_FIELDS:,} fields")
    if KEY_FIELD in fields and fields[KEY_FIELD] != key:
        raise ValueError(f"the field name {KEY_FIELD} is kept for the key; rename the field in the manifest")
    for name in fields:
        if not name.isascii():
            _require_storable(name, "field name")


def _require_storable(name: str, what: str) -> None:
    """Raise ValueError unless `name` is valid UTF-8 of a length that the format holds.

    `what` names it in the message.
    """
    try:
        length = len(name.encode())
    except UnicodeEncodeError:
        raise ValueError(f"its {what} {name!a} is not valid UTF-8, which the format needs; rename it") from None
    if not 0 < length <= MAX_NAME_BYTES:
        raise ValueError(f"its {what} has {length:,} bytes, and the format holds 1 to {MAX_NAME_BYTES:,}; rename it")


def _file_of_values(key: str, plain: dict[str, Any], others: list[tuple[str, Blob]]) -> tuple[str, Blob]:
    """Return the field and the file that hold a sample's plain values: .txt for a lone text, and otherwise JSON."""
    if len(plain) == 1:
        ((name, text),) = plain.items()
        content = values.as_text_file(name, text)
        if content is not None:
            return name, Blob("text", _free_id(key, ".txt", others), content)
    return VALUES, Blob("json", _free_id(key, ".json", others), values.encode_values(plain))


def _free_id(key: str, extension: str, others: list[tuple[str, Blob]]) -> str:
    """Return the key plus the extension as a file id. `.fields` goes between them until no other file has that id."""
    while others and any(blob.id == key + extension for _, blob in others):
        extension = ".fields" + extension
    return key + extension
