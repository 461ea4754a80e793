"""What a field's type can do. The defaults are those of a plain value, such as a number or a list."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from nra_reader.errors import BadValue
from nra_reader.field_types.chats import Turn, turns_of
from nra_reader.format.values import is_array

if TYPE_CHECKING:
    from PIL.Image import Image

    from nra_reader.media.moves import Move
    from nra_reader.media.overlays import Canvas
    from nra_reader.media.picture_shape import Size

# A field's entry in `features`, such as {"type": "label", "names": ["cat", "dog"]}.
Feature = Mapping[str, Any]
# The names under which a row of annotations has its class number.
_CLASS_MEMBERS = ("category_id", "category", "class_id", "class", "cls", "label", "labels")
PREVIEW_CHARACTERS = 240


class CheckOptions(NamedTuple):
    """How far a build reads each file."""

    depth: Literal["none", "header", "decode"]
    # The function that gives a decoded image its perceptual fingerprint, if fingerprints are wanted.
    fingerprint: "Callable[[Image], Any] | None" = None


class CheckedFile(NamedTuple):
    """What the check of one file found."""

    facts: dict[str, Any] | None = None
    # The topic of a notice, if there is something to tell the user.
    notice: str | None = None
    # The type that the file is stored as, if its content does not fit its own.
    stored_as: str | None = None


class DecodeOptions(NamedTuple):
    """What `open` was told about decoding."""

    sampling_rate: int | None = None


class Preview(NamedTuple):
    """A value as a page shows it: some text, and perhaps a JPEG, an MP3 or a chat's messages."""

    text: str = ""
    image: bytes = b""
    audio: bytes = b""
    turns: tuple[Turn, ...] = ()


class FieldType:
    """One type of field. A subclass overrides what differs from a plain value."""

    # The extensions of this type's files.
    extensions: tuple[str, ...] = ()
    # Whether the values are files that a scan of the plain fields does not fetch.
    is_media = False
    # Whether the type has a `load` of its own, which a reader must then call.
    is_loaded = False
    # The facts that `check_file` records, which a reader can ask for as columns such as `image.width`.
    # Each has its type: str, int or float.
    facts: ClassVar[Mapping[str, type]] = {}
    # Whether the values are drawn on the sample's picture, and so must be moved whenever the picture is.
    follows_picture = False
    # Whether a member that a dict value lacks is the same as one that is None, so that all values fit one Arrow struct.
    has_optional_members = False
    # The name of the `datasets` feature for files of this type. Other types' Arrow types are found from their values.
    datasets_file_feature: str | None = None

    def check_file(self, content: bytes | Path, options: CheckOptions) -> CheckedFile:
        """Read a file of this type as far as `options` ask. Raise BadValue if its sample must be rejected."""
        return CheckedFile()

    def check(self, value: Any, feature: Feature) -> Any:
        """Return a value that is no file in the form in which it is stored. Raise BadValue if it does not fit."""
        names = feature.get("names")
        if not names:
            return value
        if _is_class_name(value):
            return _number_of(value, names)
        if isinstance(value, list | tuple) and value and all(map(_is_class_name, value)):
            return [_number_of(name, names) for name in value]
        if type(value) is int or _is_list_of_integers(value):
            for number in [value] if type(value) is int else value:
                require_class(int(number), names)
        return value

    def parse(self, content: bytes) -> Any:
        """Return a file's value as every reader gets it."""
        return content

    def load(self, value: Any) -> Any:
        """Return a value that has no file of its own as every reader gets it, given what its JSON holds."""
        return value

    def decode(self, value: Any, options: DecodeOptions) -> Any:
        """Return a parsed or loaded value as `decode=True` gives it."""
        return value

    def moved(self, value: Any, move: "Move", feature: Feature) -> Any:
        """Return a decoded value after its picture has made this move, or None if the value is then untrue."""
        return value

    def renumbered(self, value: Any, new_numbers: Sequence[int]) -> Any:
        """Return the value with each class number replaced by its new one. Raise BadValue if they cannot be found."""
        return with_new_numbers(value, new_numbers)

    def class_names_by_member(self, feature: Feature) -> dict[str, list[str]]:
        """Return the names of the class numbers in each member of a dict value, for its `datasets` feature."""
        return {feature["class_member"]: feature["names"]} if "class_member" in feature else {}

    def for_torchvision(self, value: Any, picture_size: "Size") -> Any:
        """Return a decoded value as torchvision's v2 transforms need it, in order to move it with its picture."""
        return value

    def preview(self, value: Any, feature: Feature) -> Preview:
        """Return an undecoded value in a form for a page. Raise BadValue if it is damaged."""
        return Preview(short_text(value), turns=turns_of(value, whole_text))

    def draw(self, value: Any, feature: Feature, canvas: "Canvas") -> None:
        """Draw a decoded value over the preview of its picture."""


def with_new_numbers(value: Any, new_numbers: Sequence[int]) -> Any:
    """Renumber a class number, or those in a list, an array or rows. A negative number means no class, and stays."""
    if value is None:
        return None
    if isinstance(value, int):
        if value >= len(new_numbers):
            raise BadValue(f"the class number {value} has no name")
        return value if value < 0 else new_numbers[value]
    if isinstance(value, list | tuple):
        return type(value)(with_new_numbers(item, new_numbers) for item in value)
    if is_array(value) and value.dtype.kind in "iu":
        import numpy as np

        return np.array(with_new_numbers(value.tolist(), new_numbers), np.int64).reshape(value.shape)
    members = [name for name in _CLASS_MEMBERS if name in value] if isinstance(value, dict) else []
    if not members:
        raise BadValue(f"no class number can be found in a value such as {value!r:.60}")
    return value | {members[0]: with_new_numbers(value[members[0]], new_numbers)}


def require_class(number: int, names: Sequence[str]) -> None:
    """Raise BadValue unless the number is that of a class, or is negative, which means no class."""
    if number >= len(names):
        raise BadValue(f"its class number {number} is none of the {len(names)} classes")


def class_name(label: Any, feature: Feature) -> str:
    """Return a label as text: a class number's name if it has one, and several labels with commas between them."""
    if is_array(label):
        label = label.tolist()
    if isinstance(label, list | tuple):
        return ", ".join(class_name(one, feature) for one in label)
    names = feature.get("names") or ()
    return str(names[label] if type(label) is int and 0 <= label < len(names) else label)


def whole_text(value: Any) -> str:
    """Return any value as text in full: bytes decoded, a list or a dict as JSON, and the rest by `str`."""
    from nra_reader.text import decode_text

    if isinstance(value, bytes):
        return decode_text(value, errors="replace")
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, skipkeys=True, default=short_text)
    return str(value)


def short_text(value: Any) -> str:
    """Return a value as short text for a page: an array's type and shape, the size of bytes, or else its start."""
    from nra_reader.units import format_size

    if is_array(value):
        return f"{value.dtype} array of shape {list(value.shape)}"
    if isinstance(value, bytes):
        return format_size(len(value))
    text = whole_text(value)
    if len(text) <= PREVIEW_CHARACTERS:
        return text
    return text[:PREVIEW_CHARACTERS] + "\N{HORIZONTAL ELLIPSIS}"


def _is_class_name(value: Any) -> bool:
    """Return whether a value is one short text. Lines, markup or several numbers are a document."""
    if not isinstance(value, str) or len(value) > PREVIEW_CHARACTERS:
        return False
    return not re.search(r"[\n<]|\A\s*\Z|\A[\d.eE+-]+(\s+[\d.eE+-]+)+\s*\Z", value)


def _number_of(name: str, names: Sequence[str]) -> int:
    if name not in names:
        raise BadValue(f"its class {name!r:.60} is none of the {len(names)} classes")
    return names.index(name)


def _is_list_of_integers(value: Any) -> bool:
    if is_array(value):
        return bool(value.ndim == 1 and value.dtype.kind in "iu")
    return isinstance(value, list | tuple) and all(type(item) is int for item in value)
