"""Shuffled, resumable batches from an archive. `DataLoader`, the collate steps and workers need PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nra_reader.extras import require as _require
from nra_reader.training.loader import Loader
from nra_reader.training.shuffle import Shuffle

if TYPE_CHECKING:
    from nra_reader.field_types.pictures import for_torchvision
    from nra_reader.training.collate import Collate
    from nra_reader.training.data_loader import DataLoader
    from nra_reader.training.image_batches import ImageBatches
    from nra_reader.training.mixture import mix
    from nra_reader.training.video_clips import VideoClips

__all__ = ["Collate", "DataLoader", "ImageBatches", "Loader", "Shuffle", "VideoClips", "for_torchvision", "mix"]

_MODULES = {
    "Collate": "training.collate",
    "DataLoader": "training.data_loader",
    "ImageBatches": "training.image_batches",
    "VideoClips": "training.video_clips",
    "for_torchvision": "field_types.pictures",
    "mix": "training.mixture",
}


def __getattr__(name: str) -> Any:
    """Import a name's module on first use, so that `Loader` works without PyTorch. Say what to install if need be."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "mix":
        _require("torch", name)
    if name in ("Collate", "ImageBatches", "VideoClips"):
        _require("PIL", name)
    if name == "VideoClips":
        _require("av", name)
    return getattr(import_module(f"nra_reader.{_MODULES[name]}"), name)
