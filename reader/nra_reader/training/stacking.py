"""The first half of collating: a list of samples becomes one tensor or list for each field, on the CPU."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
import torch

from nra_reader.errors import UsageError
from nra_reader.field_types.maps import map_type_named
from nra_reader.field_types.objects import are_objects
from nra_reader.field_types.pictures import has_untyped_objects, unmovable_objects
from nra_reader.media.moves import Move
from nra_reader.media.picture_shape import Size
from nra_reader.training import detection, pixels
from nra_reader.training.field_types import FieldType, FieldTypes
from nra_reader.training.finishing import StackedMasks, StackedPixels, StackedSingly
from nra_reader.training.tensors import (
    EXACT_UNITS,
    are_alike_arrays,
    are_numbers,
    converted,
    is_array,
    padded,
    tensor_of_array,
    tensor_of_numbers,
)

# A field's name, or an index into a sample that is a tuple.
Field = str | int
# What messages call the field when the sample itself is the value.
_WHOLE_SAMPLE = "the sample"
# A value of one of these types is no image, and has no members to stack.
_SIMPLE_TYPES = frozenset({np.ndarray, int, float, bool, str, type(None)})


@dataclasses.dataclass
class BatchInProgress:
    """The samples that are being stacked, and the fields that have been met in them so far, at any depth."""

    samples: Sequence[Any]
    fields_met: set[Field]
    # The fields that hold objects. If there is one, the batch is for a detector.
    object_fields: Collection[Field] = ()


@dataclasses.dataclass(eq=False)
class Stacker:
    """Stacks each field's values across a batch. The settings are `Collate`'s arguments."""

    channels: int
    size: pixels.Size | None = None
    image_fields: tuple[Field, ...] = ()
    mask_fields: tuple[Field, ...] = ()
    pads_all: bool = False
    padded_fields: tuple[Field, ...] = ()
    pad_value: float | Mapping[Field, float] = 0
    dtypes: dict[Field, FieldType] = dataclasses.field(default_factory=dict)
    _types: FieldTypes = dataclasses.field(default_factory=FieldTypes, init=False)

    @property
    def moves_pictures(self) -> bool:
        return self.size is not None

    def stack(self, samples: Sequence[Any]) -> Any:
        """Return the samples stacked, in the form of one sample. Raise if a setting finds nothing to act on."""
        if self.size and self.image_fields:
            samples = [self._with_images(sample) for sample in samples]
        batch = BatchInProgress(samples, set(), self._object_fields(samples))
        stacked = self.stack_field(samples, _WHOLE_SAMPLE, "", batch)
        if self.moves_pictures and any(has_untyped_objects(fields_of(sample)) for sample in samples):
            raise unmovable_objects("The collate function")
        fields_with_a_fill = self.pad_value if isinstance(self.pad_value, Mapping) else ()
        for field in (*self.mask_fields, *self.padded_fields, *fields_with_a_fill, *self.dtypes):
            if field not in batch.fields_met:
                raise UsageError(f"Collate was told of the field {field!r}, and no sample of this batch has it.")
        if self.size and not _contains(stacked, StackedPixels | StackedMasks) and _contains(stacked, bytes):
            raise UsageError("Collate has a size, and gets bytes but no images. Open the archive with decode=True.")
        return stacked

    def stack_field(self, values: Sequence[Any], field: Field, path: str, batch: BatchInProgress) -> Any:
        """Stack one field's value from each sample: as masks, as images, member by member, or as numbers and arrays.

        `path` tells this field from one of the same name in another part of the sample.
        """
        batch.fields_met.add(field)
        types = set(map(type, values))
        if not batch.object_fields and field not in self.image_fields:
            # The types alone settle the usual cases, so that a batch of tokens takes no look at each sample.
            if types == {dict} and field not in self.mask_fields:
                return self._stack_mappings(values, path, batch)
            if types <= _SIMPLE_TYPES and not self.size:
                return self._stack_as_in_earlier_batches(values, field, path)
        if field in batch.object_fields and any(isinstance(value, Mapping) for value in values):
            return [self.target_of(value, sample, batch) for value, sample in zip(values, batch.samples, strict=True)]
        # A detector takes images of any size, in a list.
        stacks_singly = bool(batch.object_fields) and not self.size
        has_images = any(map(pixels.is_image, values))
        if self._are_masks(values, field):
            if has_images:
                masks = [self._mask_ids(value, field) for value in values]
                if stacks_singly:
                    return StackedSingly([StackedMasks(_stack_images([mask], field, slice(0))) for mask in masks])
                return StackedMasks(_stack_images(masks, field, sides=slice(-2, None)))
            values = [
                self._resized_if_mask(value, field, sample) for value, sample in zip(values, batch.samples, strict=True)
            ]
        is_for_detector = bool(batch.object_fields)
        has_byte_tensors = is_for_detector and all(_is_image_of_bytes(field, value) for value in values)
        if field in self.image_fields or has_images or has_byte_tensors:
            arrays = [self._pixels(value, field) for value in values]
            if any(array.dtype != np.uint8 for array in arrays):
                arrays = [pixels.unit_scale(array) for array in arrays]
            if stacks_singly:
                return StackedSingly([StackedPixels(_stack_images([array], field, slice(0)), True) for array in arrays])
            return StackedPixels(_stack_images(arrays, field, sides=slice(2)), is_for_detector)
        if stacks_singly and all(is_array(value) and value.ndim > 1 for value in values):
            return _as_list(values)
        if all(isinstance(value, Mapping) for value in values):
            return self._stack_mappings(values, path, batch)
        if all(isinstance(value, tuple) and len(value) == len(values[0]) for value in values):
            members = []
            for index, column in enumerate(zip(*values, strict=True)):
                # Only the members of a sample that is itself a tuple are fields in their own right.
                name = index if field == _WHOLE_SAMPLE else field
                members.append(self.stack_field(column, name, f"{path}/{index}", batch))
            return tuple(members)
        return self._stack_as_in_earlier_batches(values, field, path)

    def target_of(self, objects: Any, sample: Any, batch: BatchInProgress) -> Any:
        """Return a sample's objects as a detector's target, moved as its picture is."""
        picture = detection.picture_in(fields_of(sample))
        if picture is None:
            return detection.target_of(objects, None, None)
        picture_size = detection.size_of_picture(picture)
        if not self.size or not pixels.is_image(picture):
            return detection.target_of(objects, None, picture_size)
        move = self._covering(picture_size)
        return detection.target_of(objects, move, move.target)

    def _with_images(self, sample: Any) -> Any:
        """Return the sample with the arrays in its image fields as images, which its masks and objects then follow."""
        values = {
            field: pixels.as_image(value, self.channels) if field in self.image_fields else value
            for field, value in fields_of(sample).items()
        }
        if isinstance(sample, tuple):
            return tuple(values.values())
        return values or sample

    def _object_fields(self, samples: Sequence[Any]) -> set[Field]:
        """Return the fields in which any sample has objects, unless the settings ask to stack their boxes."""
        if self.pads_all or "boxes" in self.padded_fields or "boxes" in self.dtypes:
            return set()
        if set(map(type, samples)) == {dict}:
            values = chain.from_iterable(map(dict.values, samples))
            if _SIMPLE_TYPES.issuperset(map(type, values)):
                return set()
        return {field for sample in samples for field, value in fields_of(sample).items() if are_objects(field, value)}

    def _covering(self, size: Size) -> Move:
        """Return the move that scales a picture of this size to cover the `size` setting, and crops its centre."""
        assert self.size
        height, width = self.size
        return Move.covering(size, Size(width, height))

    def _stack_as_in_earlier_batches(self, values: Sequence[Any], field: Field, path: str) -> Any:
        """Stack plain values to the type that this field had in its first batch. Raise if they cannot take it."""
        dtype = self.dtypes.get(field)
        if dtype is list:
            return _as_list(values)
        assert dtype is None or isinstance(dtype, torch.dtype)
        stacked = self._stack_values(values, field, dtype)
        is_padded = isinstance(stacked, tuple)
        tensor = stacked[0] if is_padded else stacked
        # Rows that are all empty do not show their type, so they must not settle it.
        if (self.pads_all or field in self.padded_fields) and all(_is_empty_row(value) for value in values):
            return stacked
        this_type: FieldType = list if isinstance(tensor, list) else tensor.dtype
        settled_type = self._types.settle(path, this_type)
        if settled_type == this_type:
            return stacked
        if settled_type is list and not is_padded:
            return _as_list(values)
        if settled_type == torch.float32 and this_type == torch.int64 and tensor.abs().max() <= EXACT_UNITS:
            return self._stack_values(values, field, torch.float32)
        raise _type_changed(field, settled_type, this_type)

    def _stack_values(self, values: Sequence[Any], field: Field, dtype: torch.dtype | None) -> Any:
        """Return plain values as one tensor, as a padded tensor with its lengths, or else as a list."""
        if self._should_pad(values, field):
            fill = self.pad_value.get(field, 0) if isinstance(self.pad_value, Mapping) else self.pad_value
            return padded(values, field, fill, dtype)
        if are_numbers(values):
            return tensor_of_numbers(values, field, dtype)
        if are_alike_arrays(values) and len(set(map(attrgetter("shape"), values))) == 1:
            return converted(torch.from_numpy(np.array(values)), field, dtype)
        if all(map(is_array, values)):
            tensors = [converted(tensor_of_array(value), field, dtype) for value in values]
            return torch.stack(tensors) if all(tensor.shape == tensors[0].shape for tensor in tensors) else tensors
        return list(values)

    def _are_masks(self, values: Sequence[Any], field: Field) -> bool:
        """Return whether a field holds masks or maps: as the settings say, or by its name, unless it holds a photo."""
        if field in self.image_fields:
            return False
        if field in self.mask_fields:
            return True
        return isinstance(field, str) and map_type_named(field) is not None and not any(map(pixels.is_photo, values))

    def _stack_mappings(self, values: Sequence[Any], path: str, batch: BatchInProgress) -> dict[Any, Any]:
        """Stack dicts name by name, with None where one lacks a name. A padded field also gives `NAME_lengths`."""
        stacked = {}
        names = dict.fromkeys(chain.from_iterable(values))
        for name in names:
            column = list(map(methodcaller("get", name), values))
            stacked[name] = self.stack_field(column, name, f"{path}/{name!r}", batch)
            was_padded = isinstance(stacked[name], tuple) and not isinstance(column[0], tuple)
            if was_padded:
                lengths_name = f"{name}_lengths"
                if lengths_name in names:
                    raise UsageError(
                        f"Collate would put the lengths of {name!r} over the field {lengths_name!r}. Rename it."
                    )
                stacked[name], stacked[lengths_name] = stacked[name]
        return stacked

    def _should_pad(self, values: Sequence[Any], field: Field) -> bool:
        """Return whether to pad a field: padding is asked for, and its values are arrays or lists of numbers.

        Raise if any of them is not, in a field that was named for padding or that holds arrays.
        """
        is_named = field in self.padded_fields
        if not self.pads_all and not is_named:
            return False
        if are_alike_arrays(values):
            return True
        if not is_named and set(map(type, values)) <= {str, int, float}:
            return False
        can_be_padded = []
        for value in values:
            if is_array(value):
                can_be_padded.append(value.ndim > 0)
            else:
                can_be_padded.append(isinstance(value, list) and are_numbers(value))
        if all(can_be_padded):
            # A list that is empty in every sample may be one of text.
            return is_named or any(is_array(value) or value for value in values)
        if is_named or any(map(is_array, compress(values, can_be_padded))):
            odd_value = values[can_be_padded.index(False)]
            decoding = "open the archive with decode=True, " if isinstance(odd_value, bytes) else ""
            raise UsageError(
                f"A sample's {field!r} is {described(odd_value)}, and not an array or a list of numbers to pad. You "
                f"can {decoding}filter such samples out, or name the right fields in pad."
            )
        return False

    def _pixels(self, value: Any, field: Field) -> np.ndarray:
        """Return an image, or a uint8 array or tensor, as an array of (height, width, channel), at any `size`.

        Raise for any other value.
        """
        channels = self.channels
        if self.size and field in self.image_fields:
            value = pixels.as_image(value, channels)
        if pixels.is_image(value):
            array = pixels.image_pixels(value, channels, self.size)
            if array.shape[2] != channels:
                raise UsageError(
                    f"An image in {field!r} has {array.shape[2]} bands, and Collate's mean and std have {channels}. "
                    "Give them a value for each band, or pick the bands in the transform."
                )
            return array
        if (bands := pixels.eight_bit_bands(value, channels)) is not None:
            return bands
        raise UsageError(
            f"A sample's {field!r} is {described(value)}, and not an image "
            f"of {channels} channel(s). Open the archive with decode=True, and have any transform give a PIL image, "
            "a uint8 array of (height, width, channel) or a uint8 tensor of (channel, height, width)."
        )

    def _mask_ids(self, value: Any, field: Field) -> np.ndarray:
        """Return a mask's class ids, resized as its image is. Raise if the value is no image."""
        if not pixels.is_image(value):
            raise UsageError(f"A sample's {field!r} is {described(value)}, and not a mask. Filter such samples out.")
        kind = map_type_named(str(field))
        if self.size and kind and kind.changed_values_topic:
            height, width = pixels.size_of(value)
            return pixels.mask_ids(kind.moved(value, self._covering(Size(width, height)), {}), None)
        return pixels.mask_ids(value, self.size)

    def _resized_if_mask(self, value: Any, field: Field, sample: Any) -> Any:
        """Resize an array in a mask's field if its first or last two axes have the size of an image in its sample.

        An `attention_mask` has not, and is left alone. In a field named in `masks`, the last two are resized anyway.
        """
        if not self.size or not is_array(value) or value.ndim < 2:
            return value
        image_sizes = [pixels.size_of(member) for member in fields_of(sample).values() if pixels.is_image(member)]
        shape = tuple(value.shape)
        first_axes_match = shape[:2] in image_sizes
        kind = map_type_named(str(field))
        if kind and kind.changed_values_topic and (first_axes_match or shape[-2:] in image_sizes):
            height, width = shape[:2] if first_axes_match else shape[-2:]
            return kind.moved(np.asarray(value), self._covering(Size(width, height)), {})
        if field in self.mask_fields and not image_sizes and shape[-2:] != self.size:
            self._require_no_picture_left_behind(field, shape[-2:], sample)
        if shape[-2:] in image_sizes or (field in self.mask_fields and not first_axes_match):
            return value[(..., *pixels.nearest(shape[-2:], self.size))]
        if first_axes_match:
            return value[pixels.nearest(shape[:2], self.size)]
        return value

    def _require_no_picture_left_behind(self, mask_field: Field, sides: tuple[int, ...], sample: Any) -> None:
        """Raise if the sample has another array with a mask's sides, which would keep them when the mask is resized."""
        for field, value in fields_of(sample).items():
            if field in self.mask_fields or not is_array(value):
                continue
            if sides in (tuple(value.shape[:2]), tuple(value.shape[-2:])):
                raise UsageError(
                    f"Collate would resize the mask {mask_field!r}, and not the array {field!r}, which has its size. "
                    "Name that field in images or masks, or resize both in the transform."
                )


def as_fields(names: Field | Sequence[Field]) -> tuple[Field, ...]:
    """Return one field, or several, as a tuple."""
    return (names,) if isinstance(names, str | int) else tuple(names)


def fields_of(sample: Any) -> Mapping[Field, Any]:
    """Return a sample's values by field: by name for a dict, and by index for a tuple. Anything else has no fields."""
    if isinstance(sample, Mapping):
        return sample
    if isinstance(sample, tuple):
        return dict(enumerate(sample))
    return {}


def described(value: Any) -> str:
    """Return what an error message calls a value of the wrong kind: "missing" for None, or else "a TYPE"."""
    return "missing" if value is None else f"a {type(value).__name__}"


def _stack_images(arrays: list[np.ndarray], field: Field, sides: slice) -> torch.Tensor:
    """Stack images or masks into one tensor. Raise if their shapes differ. `sides` picks a shape's height and width."""
    shape = arrays[0].shape
    for array in arrays:
        if array.shape == shape:
            continue
        if array.shape[sides] == shape[sides]:
            raise UsageError(f"Some masks in {field!r} are in colour. Turn those into ids in the transform.")
        raise UsageError(
            f"The images in {field!r} differ in size: {shape[sides]} and {array.shape[sides]}. "
            "Give Collate a size, or resize them in the transform."
        )
    stacked = np.stack(arrays)
    # PyTorch takes only the machine's own byte order.
    return torch.from_numpy(stacked.astype(stacked.dtype.newbyteorder("="), copy=False))


def _is_image_of_bytes(field: Field, value: Any) -> bool:
    return detection.is_image_tensor(field, value) and value.dtype == torch.uint8


def _is_empty_row(value: Any) -> bool:
    """Return whether a value is a list or an array of length 0."""
    has_length = isinstance(value, list) or (is_array(value) and value.ndim > 0)
    return has_length and not len(value)


def _as_list(values: Sequence[Any]) -> list[Any]:
    """Return the values unstacked, as a list. If all are arrays, each becomes a tensor."""
    return [tensor_of_array(value) for value in values] if all(map(is_array, values)) else list(values)


def _type_changed(field: Field, settled_type: FieldType, this_type: FieldType) -> UsageError:
    """Return the error for a field whose values in this batch cannot take the type that it had in an earlier one."""
    if list in (settled_type, this_type):
        advice = f"Give Collate dtypes={{{field!r}: list}}, or pad it if every sample has it and only its shape varies."
    else:
        are_floats = any(kind.is_floating_point for kind in (settled_type, this_type) if isinstance(kind, torch.dtype))
        advice = f"Choose one for Collate, as in dtypes={{{field!r}: {torch.float64 if are_floats else torch.int64}}}."
    earlier = "a list" if settled_type is list else str(settled_type)
    current = "a list" if this_type is list else str(this_type)
    return UsageError(f"{field!r} was {earlier} in an earlier batch, and would be {current} in this one. {advice}")


def _contains(value: Any, kind: Any) -> bool:
    """Return whether a value is of this kind, or has one that is in its dicts, lists and tuples, at any depth."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(_contains(item, kind) for item in value)
    return isinstance(value, kind)
