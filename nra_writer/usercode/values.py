"""From a dict of Python values to a Sample, and back."""

import dataclasses
import enum
import io
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from nra_reader.errors import UsageError
from nra_reader.field_types import type_named
from nra_reader.format import values
from nra_reader.format.records import KEY_FIELD
from nra_reader.limits import MAX_NESTING
from nra_writer.formats import (
    BY_EXTENSION,
    in_key,
    is_media_cell,
    kind_by_content,
    media_extension,
    split_extension,
)
from nra_writer.sample import MEDIA_KINDS, OWN_FILE_BYTES, Blob, Kind, Sample

if TYPE_CHECKING:
    from PIL import Image

PLAIN_TYPES = frozenset({str, int, float, bool, type(None)})
# How an instance of each of these types, or of a subclass, becomes the plain type.
_SUBCLASSES: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys((bytes, bytearray, memoryview), bytes),
    str: str.__str__,
    int: int,
    float: float,
}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_IN_MEMORY_BYTES = 8 << 20


@dataclasses.dataclass(frozen=True)
class FileValue:
    """A file that is a field's value."""

    kind: Kind
    extension: str
    content: bytes | Path


def as_dict(sample: Sample) -> dict[str, Any]:
    """Return a sample as a dict of its key and values, as a reader without `decode` would give it."""
    return {KEY_FIELD: sample.key} | {name: value_of(field) for name, field in sample.fields.items()}


def value_of(field: Any) -> Any:
    """Return a field's value as a reader gives it: a file of text, JSON or an array parsed, and others as bytes."""
    if type(field) is not Blob:
        return field
    if field.segment:
        from nra_reader.media.segment_files import cut_out

        return cut_out(field.content, field.kind, field.segment)
    return type_named(field.kind).parse(field.read())


def fields_of(value: Any, key: str) -> dict[Any, Any]:
    """Return a new dict of the fields of a sample that the user gave as a mapping, a named tuple or a dataclass.

    Raise UsageError for anything else. `key` names the sample in that message.
    """
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    example = '{"image": pair[0], "label": pair[1]}'
    hint = f", such as transform=lambda pair: {example}" if isinstance(value, tuple) else ""
    raise UsageError(f"The sample {key!r} is a {type(value).__name__}, and not a dict. Give its values names{hint}.")


def key_of(fields: Mapping[Any, Any], default: str) -> str:
    """Return the sample's `__key__` field as text, or `default` if it has none. It may be text, a path or an int."""
    key = fields.get(KEY_FIELD)
    if key is None:
        return default
    if isinstance(key, str | PurePath):
        return str(key)
    if hasattr(key, "__index__") and not isinstance(key, bool):
        return str(int(key))
    raise UsageError(f"The sample {default!r} has a {type(key).__name__} as its {KEY_FIELD}. Give it a string.")


def make_sample(key: str, split: str | None, fields: Mapping[Any, Any]) -> Sample:
    """Return a Sample of the user's fields, with each value converted to a form that can be stored.

    Images, clips, files and large bytes become Blobs, and a Blob among the fields is taken as it is. Raise UsageError
    for a value that cannot be stored, or if there is no field.
    """
    stored_fields: dict[str, Any] = {}
    file_ids = {value.id for value in fields.values() if type(value) is Blob}
    for name, value in fields.items():
        if name == KEY_FIELD:
            continue
        try:
            if not isinstance(name, str):
                raise ValueError(f"its name is of type {type(name).__name__}, and not a string")
            stored = value if type(value) is Blob or is_stored_as_it_is(value) else _stored(value)
        except (ValueError, OSError) as error:
            cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
            raise UsageError(
                f"The field {name!r} of the sample {key!r} cannot be stored: {cause}. Give bytes, text, numbers, "
                "lists, dicts, arrays, tensors, PIL images or the paths of files, or leave the field out."
            ) from None
        if type(stored) is FileValue:
            # Only a sample's first file goes without its field's name in its id.
            file_id = f"{key}.{in_key(name)}.{stored.extension}" if file_ids else f"{key}.{stored.extension}"
            file_ids.add(file_id)
            stored = Blob(stored.kind, file_id, stored.content)
        stored_fields[str(name)] = stored
    if not stored_fields:
        raise UsageError(f"The sample {key!r} has no fields. Give it one, or leave it out.")
    return Sample(key, split, stored_fields)


def is_stored_as_it_is(value: Any) -> bool:
    """Return whether a value needs no conversion: it is text, a number, a bool, None or a NumPy array of numbers."""
    kind = type(value)
    if kind in PLAIN_TYPES:
        return True
    np = sys.modules.get("numpy")
    return np is not None and kind is np.ndarray and value.dtype.kind in "biufc"


def file_at(path: "os.PathLike[str]") -> FileValue:
    """Return the file at a path as a field's value, with its kind by its extension or else by its content.

    A small file is read into memory, and a large one stays a path.
    """
    content: bytes | Path = Path(path).absolute()
    with open(path, "rb") as file:
        start = file.read(_IN_MEMORY_BYTES + 1)
    if len(start) <= _IN_MEMORY_BYTES:
        content = start
    extension = split_extension(os.fspath(path))[1]
    kind = (BY_EXTENSION.get(extension) or kind_by_content(start))[0]
    if kind == "weights":
        kind = "binary"
    return FileValue(kind, extension or media_extension(start) or "bin", content)


def opened_image(content: bytes, *, upright: bool = False) -> Any:
    """Open an image that remembers these bytes, so that it is stored as them unless its pixels are changed.

    With `upright` it is decoded as a reader's `decode` does it, and otherwise just opened by Pillow.
    """
    from PIL import Image

    from nra_reader.media.decode import decode_image

    image: Any = decode_image(content) if upright else Image.open(io.BytesIO(content))
    if is_image(image):
        image.nra_source = content, upright
    return image


def encoded_source(image: Any) -> bytes | None:
    """Return the bytes of the file that a PIL image was opened from, or None if they are unknown or it has changed."""
    content, upright = getattr(image, "nra_source", (None, False))
    with suppress(OSError, ValueError):
        if content is None:
            content = _file_of(image)
        if content is None:
            return None
        original = opened_image(content, upright=upright)
        if image.mode != original.mode or image.size != original.size or image.tell() != 0:
            return None
        # An image that still has its tiles has not been loaded, and so cannot have been drawn on.
        if getattr(image, "tile", None) or _pixels(original) == _pixels(image):
            return bytes(content)
    return None


def _file_of(image: Any) -> bytes | None:
    """Return the bytes of the buffer or the file that Pillow opened an image from, or None if it knows of neither."""
    file = getattr(image, "fp", None)
    if isinstance(file, io.BytesIO):
        return file.getvalue()
    if getattr(image, "filename", None):
        return Path(os.fsdecode(image.filename)).read_bytes()
    return None


def is_image(value: Any) -> bool:
    """Return whether a value is a PIL image, without importing Pillow."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def _stored(value: Any) -> Any:
    """Convert a field's value for storing: to a FileValue if it gets a file of its own, and otherwise to a plain value.

    Raise ValueError if it cannot be stored.
    """
    if type(value) is FileValue:
        return value
    if is_media_cell(value):
        # `datasets` gives an image or a clip that it has not decoded as a dict of its bytes and its path.
        if value["bytes"] is not None:
            return _stored(value["bytes"])
        if value["path"]:
            return file_at(Path(value["path"]))
        # A cell with neither is empty, and its path is None or "".
        return value["path"]
    if isinstance(value, os.PathLike):
        return file_at(value)
    if is_image(value):
        content = _encoded(value)
        return FileValue("image", media_extension(content) or "img", content)
    if type(value).__name__ == "Audio" and getattr(value, "sampling_rate", None):
        return FileValue("audio", "wav", _as_wav(value))
    value = plain_value(value)
    if type(value) is bytes:
        extension = media_extension(value) or "bin"
        kind = BY_EXTENSION[extension][0]
        return FileValue(kind, extension, value) if kind in MEDIA_KINDS or len(value) >= OWN_FILE_BYTES else value
    if not values.is_array(value):
        # A trial encoding raises here, where the message can name the field.
        values.encode_values({"": value})
    return value


def plain_value(value: Any, depth: int = 0) -> Any:
    """Return a value with everything in it converted to built-in types and NumPy arrays. `depth` is its nesting so far.

    A list or a dict cannot hold a file of its own, so an image or a path in one becomes its bytes. A value of an
    unknown type is returned as it is.
    """
    if type(value) in PLAIN_TYPES:
        return value
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    if isinstance(value, list | tuple):
        items = [plain_value(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {plain_value(name, depth + 1): plain_value(item, depth + 1) for name, item in value.items()}
    if isinstance(value, enum.Enum):
        return plain_value(value.value, depth + 1)
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NaT or value is pandas.NA):
        return None
    if pandas and isinstance(value, pandas.Timestamp | pandas.Timedelta):
        return _plain_time(value)
    for kind, plain in _SUBCLASSES.items():
        if isinstance(value, kind):
            return plain(value)
    if isinstance(value, os.PathLike | FileValue):
        content = value.content if isinstance(value, FileValue) else Path(value)
        return content if isinstance(content, bytes) else content.read_bytes()
    if is_image(value):
        return _encoded(value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return from_torch(value, torch)
    np = sys.modules.get("numpy")
    if np and isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject or isinstance(value, np.ma.MaskedArray):
            raise ValueError(f"a value of type {type(value).__name__} with dtype {value.dtype} is not only numbers")
        is_number = isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8
        return value.item() if is_number else np.asarray(value)
    return value


def _plain_time(value: Any) -> Any:
    """Return a time of pandas as one of Python's, or as text if it has nanoseconds, as a Parquet source's is."""
    if hasattr(value, "to_pytimedelta"):
        return f"{value.value} ns" if value.nanoseconds else value.to_pytimedelta()
    return value.isoformat(sep=" ") if value.nanosecond else value.to_pydatetime()


def from_torch(tensor: Any, torch: Any) -> Any:
    """Return a dense PyTorch tensor as a NumPy array.

    A dtype that NumPy lacks, such as bfloat16, comes from ml_dtypes.
    """
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise ValueError("a value of type Tensor that is sparse or quantized must be made dense first")
    tensor = tensor.detach().cpu().resolve_conj()
    with suppress(TypeError):
        return tensor.numpy()
    import ml_dtypes

    dtype = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    if dtype is None:
        raise ValueError(f"a value of type Tensor with dtype {tensor.dtype} has no form in NumPy")
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tuple(tensor.shape))


def _encoded(image: "Image.Image") -> bytes:
    """Return a PIL image as a file's bytes: its original file if it is unchanged, or else a lossless PNG or TIFF."""
    content = encoded_source(image)
    if content is not None:
        return content
    file = io.BytesIO()
    if image.mode in _PNG_MODES:
        image.save(file, "PNG", compress_level=1)
    elif image.mode in ("CMYK", "F", "I", "LAB", "I;16B", "PA"):
        image.save(file, "TIFF", compression="tiff_adobe_deflate")
    else:
        raise ValueError(f"a value of type Image in the mode {image.mode} has no lossless format; convert it to RGB")
    return file.getvalue()


def _pixels(image: "Image.Image") -> tuple[object, ...]:
    """Return an image's pixels and palette, in a form that can be compared with another's."""
    return image.tobytes(), image.getpalette()


def _as_wav(audio: Any) -> bytes:
    """Return a decoded clip as a WAV file of floats, without the timestamp that would make its bytes vary."""
    import soundfile

    from nra_reader.media.clips.wav import without_time

    file = io.BytesIO()
    soundfile.write(file, audio, audio.sampling_rate, "FLOAT", format="WAV")
    return without_time(file.getvalue())
