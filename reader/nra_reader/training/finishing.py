"""The second half of collating: moving a stacked batch to its device, where pixels become normalized floats.

Images travel as bytes, a quarter of the size of their floats.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import get_worker_info

from nra_reader.training.detection import HAS_TORCHVISION


@dataclass
class StackedPixels:
    """Images that are still to be normalized: uint8 or float32, of (batch, height, width, channel).

    Clips have their frames as one more axis, after the batch.
    """

    values: torch.Tensor
    # Whether the images go with objects. torchvision's detectors normalize their images themselves.
    is_for_detector: bool = False


@dataclass
class StackedMasks:
    """Masks whose class ids are still to be widened to int64."""

    values: torch.Tensor


@dataclass
class StackedSingly:
    """Images or masks that may differ in size, each stacked as a batch of one. They become a list."""

    batches: list[StackedPixels | StackedMasks]


class Finisher:
    """Moves a stacked batch to a device, and gives its images and masks their final type there."""

    def __init__(
        self, device: str | torch.device, mean: Sequence[float], std: Sequence[float], normalizes_for_detectors: bool
    ) -> None:
        self._normalizes_for_detectors = normalizes_for_detectors
        self.device = torch.device(device)
        self.leaves_the_cpu = self.device.type != "cpu"
        self.mean = tuple(mean)
        self.std = tuple(std)

    def finish(self, stacked: Any) -> Any:
        """Return the finished batch. A worker must not touch the GPU, so there it is finished on being unpickled."""
        if self.leaves_the_cpu and get_worker_info() is not None:
            return _FinishedOnArrival(self, stacked)
        return self.finish_here(stacked)

    def finish_here(self, stacked: Any) -> Any:
        """Finish a batch in this process. One that has left the CPU is marked, so that PyTorch does not pin it."""
        batch = self._finished(stacked)
        if self.leaves_the_cpu and isinstance(batch, dict):
            return _MovedDict(batch)
        if self.leaves_the_cpu and isinstance(batch, tuple):
            return _MovedTuple(batch)
        return batch

    def _finished(self, value: Any) -> Any:
        """Return a value with all its tensors on the device, at any depth: images normalized, and masks as int64."""
        if isinstance(value, StackedPixels):
            moved = self._moved(value.values).movedim(-1, -3)
            mean, std = self._moved(torch.tensor([self.mean, self.std], dtype=torch.float32))[:, :, None, None]
            floats = moved.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
            if moved.dtype == torch.uint8:
                floats.div_(255)
            if self._normalizes_for_detectors or not value.is_for_detector:
                floats.sub_(mean).div_(std)
            return _for_v2_transforms(floats, "Image") if value.is_for_detector else floats
        if isinstance(value, StackedSingly):
            classes = {StackedPixels: "Image", StackedMasks: "Mask"}
            return [_for_v2_transforms(self._finished(batch)[0], classes[type(batch)]) for batch in value.batches]
        if isinstance(value, StackedMasks):
            moved = self._moved(value.values).contiguous()
            return moved if moved.is_floating_point() else moved.long()
        if isinstance(value, torch.Tensor):
            return self._moved(value)
        if isinstance(value, dict):
            return {name: self._finished(item) for name, item in value.items()}
        if type(value) in (list, tuple) and set(map(type, value)) != {str}:
            return type(value)(self._finished(item) for item in value)
        return value

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor on the device."""
        if self.device.type == "cuda" and tensor.device.type == "cpu":
            # From pinned memory the copy joins the GPU's queue, and the loop does not wait for the last step's work.
            return _pinned(tensor).to(self.device, non_blocking=True)
        return tensor.to(self.device)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in pinned memory, with its torchvision class if it has one.

    Older torchvision, such as 0.19, drops the class in `pin_memory`. A v2 transform would then not move the boxes.
    """
    pinned = tensor.pin_memory()
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    if tv_tensors and isinstance(tensor, tv_tensors.TVTensor) and type(pinned) is not type(tensor):
        pinned = tv_tensors.wrap(pinned, like=tensor)
    return pinned


def _for_v2_transforms(tensor: torch.Tensor, class_name: str) -> Any:
    """Return the tensor as torchvision's Image or Mask, by which its transforms know it, if torchvision is there."""
    if not HAS_TORCHVISION:
        return tensor
    from torchvision import tv_tensors

    return getattr(tv_tensors, class_name)(tensor)


class _Moved:
    """A batch that is on its device. PyTorch's `pin_memory` would raise for its tensors, and asks the batch first."""

    def pin_memory(self) -> Self:
        return self


class _MovedDict(_Moved, dict[Any, Any]):
    pass


class _MovedTuple(_Moved, tuple[Any, ...]):
    pass


@dataclass
class _FinishedOnArrival:
    """A worker's stacked batch, which turns into the finished batch when the training process unpickles it."""

    finisher: Finisher
    stacked: Any

    def __reduce__(self) -> tuple[Any, ...]:
        """Have unpickling call `finish_here` on the stacked batch, and give its result in place of this object."""
        return self.finisher.finish_here, (self.stacked,)
