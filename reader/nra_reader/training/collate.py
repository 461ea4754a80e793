"""Samples to one batch of tensors, in two halves: `stacking.py` on the CPU, and then `finishing.py` on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nra_reader.errors import UsageError
from nra_reader.training.field_types import FieldType
from nra_reader.training.finishing import Finisher
from nra_reader.training.stacking import Field, Stacker, as_fields

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Collate:
    """A `collate_fn` for Loader or DataLoader.

    Images become one float32 tensor of (batch, channel, height, width), as `(pixel / 255 - mean) / std`.
    So do the uint8 arrays or tensors of the fields named in `images`. Masks become int64 class ids. Numbers and arrays
    of one shape are stacked, and anything else stays a list. Every tensor ends on `device`.
    A field has the same type in every batch, and a batch that cannot give it that type raises.

    Samples with `objects` give what torchvision's detectors take: a list of targets, and images from 0 to 1 unless
    `mean` or `std` is given. Without a `size`, those images are a list.
    """

    def __init__(
        self,
        device: str | torch.device = "cpu",
        *,
        size: int | tuple[int, int] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        images: Field | Sequence[Field] = (),
        masks: Field | Sequence[Field] = (),
        pad: bool | Field | Sequence[Field] = False,
        pad_value: float | Mapping[Field, float] = 0,
        dtypes: Mapping[Field, FieldType] | None = None,
    ) -> None:
        """`size`, a side or (height, width), scales images, masks and objects to cover it and crops the centre.
        `mean` and `std` are ImageNet's by default.
        `masks` adds to the fields whose names say that they are masks.
        `pad` fills up the arrays and lists of numbers in all fields, or in those named, and adds `FIELD_lengths`."""
        is_stated = mean is not None or std is not None
        mean = IMAGENET_MEAN if mean is None else mean
        std = IMAGENET_STD if std is None else std
        if not len(mean) or len(std) != len(mean) or min(std) <= 0:
            raise UsageError("mean and std each take a value for every channel, and std must be above 0.")
        self.finisher = Finisher(device, mean, std, normalizes_for_detectors=is_stated)
        # Our DataLoader reads this, and does not pin a batch that is on a GPU already.
        self.leaves_the_cpu = self.finisher.leaves_the_cpu
        sides = (size, size) if isinstance(size, int) else size
        if sides is not None and (len(sides) != 2 or min(sides) < 1):
            raise UsageError(f"size is {size!r}. It must be a side, or (height, width), of at least 1 pixel.")
        padded_fields = () if isinstance(pad, bool) else as_fields(pad)
        self.stacker = Stacker(
            channels=len(mean),
            size=sides,
            image_fields=as_fields(images),
            mask_fields=as_fields(masks),
            pads_all=pad is True,
            padded_fields=padded_fields,
            pad_value=pad_value,
            dtypes=dict(dtypes or {}),
        )

    def __call__(self, samples: Sequence[Any]) -> Any:
        """Return the samples as one batch on the device."""
        return self.finisher.finish(self.stacker.stack(samples))
