"""This module makes random crops as normalized tensors, as torchvision's docs advise."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch

from benchmarks.contenders import SIDE


@cache
def usual_transform() -> Callable[[Any], torch.Tensor]:
    """Return the transform that torchvision advises for speed: v2, on tensors, and in uint8 up to the last steps."""
    from torchvision.transforms import v2

    return v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResizedCrop(SIDE, antialias=True),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )


def collate(pairs: Iterable[tuple[Any, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Crop and stack a peer's (image, label) pairs. PyTorch's collate stacks them straight into shared memory."""
    transform = usual_transform()
    images, labels = torch.utils.data.default_collate([(transform(image), label) for image, label in pairs])
    return images, labels
