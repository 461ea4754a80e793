"""A decoded image that Pillow has no mode for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class ImageArray(np.ndarray[Any, np.dtype[Any]]):
    """An image's stored values, as (height, width, bands). The type tells `Collate` that this array is an image."""

    # Whether the last band is transparency, and not a measurement such as infrared.
    has_alpha: bool

    def __array_finalize__(self, origin: Any) -> None:
        """Give a view or a copy the `has_alpha` of the array that it was made from."""
        self.has_alpha = getattr(origin, "has_alpha", False)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Make the result of arithmetic on the image a plain array, or a scalar.

        Whoever computes with the pixels has chosen their scale, and Collate must not scale them again.
        """
        plain = array.view(np.ndarray)
        return plain if plain.ndim else plain[()]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle `has_alpha` too, which NumPy's own pickling would lose."""
        return image_array, (np.asarray(self), self.has_alpha)


def image_array(pixels: NDArray[Any], has_alpha: bool = False) -> ImageArray:
    """Return an array of (height, width, bands) as an ImageArray, without a copy."""
    image = pixels.view(ImageArray)
    image.has_alpha = has_alpha
    return image
