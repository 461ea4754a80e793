"""This contender is torchvision's ImageFolder, which reads the photos as they are."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.contenders import BATCH, Cannot, Place


def loader(place: Place, workers: int, collate: Callable[..., Any]) -> Iterable[Any]:
    if place.server:
        raise Cannot("it reads only local files")
    return DataLoader(ImageFolder(place.path), BATCH, shuffle=True, num_workers=workers, collate_fn=collate)
