"""Optional dependencies, and what to install when one is missing."""

import sys
from importlib.util import find_spec

from nra_reader.errors import UsageError

# For each importable module: the name by which users know it, and the extra that installs it.
_EXTRAS = {
    "PIL": ("Pillow", "images"),
    "tifffile": ("tifffile", "images"),
    "soundfile": ("soundfile", "audio"),
    "av": ("av", "av"),
    "soxr": ("soxr", "resample"),
    "torch": ("PyTorch", "torch"),
    "pyarrow": ("PyArrow", "arrow"),
    "datasets": ("the datasets library", "datasets"),
    "botocore": ("botocore", "s3"),
    "huggingface_hub": ("huggingface_hub", "hub"),
}


def require(module: str, feature: str) -> None:
    """Raise a UsageError that says what to install if `module`, which `feature` needs, is missing."""
    if sys.modules.get(module) is None and find_spec(module) is None:
        name, extra = _EXTRAS[module]
        raise UsageError(f"{feature} needs {name}. Install it, or install this package with its {extra} extra.")
