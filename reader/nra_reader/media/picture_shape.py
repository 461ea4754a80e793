"""A picture's size, and which way up it is stored."""

from typing import Literal, NamedTuple

# The pixels on which a mask or a box was drawn: the photo as a viewer shows it, or as its file stores it.
DrawnOn = Literal["upright", "stored"]


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width} by {self.height}"


def turned_size(size: Size, orientation: int) -> Size:
    """Return the size after the turn that an EXIF orientation asks for. Over 4, the picture lies on its side."""
    return Size(size.height, size.width) if orientation > 4 else size


class PictureShape(NamedTuple):
    """The size of a picture's stored pixels, and its EXIF orientation."""

    stored: Size
    orientation: int

    @property
    def upright(self) -> Size:
        return turned_size(self.stored, self.orientation)

    def drawn_on(self, size: Size | None) -> DrawnOn | None:
        """Return which way up something of this size was drawn on the picture, or None if its size does not tell.

        Only a quarter turn of a picture that is not square shows in a size.
        """
        if self.orientation == 1:
            return "upright"
        if size is None or self.stored == self.upright or size.width == size.height:
            return None
        lies_like_upright = (size.width > size.height) == (self.upright.width > self.upright.height)
        return "upright" if lies_like_upright else "stored"
