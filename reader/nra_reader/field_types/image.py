"""An image file. Readers get its bytes, or with `decode=True` its pixels, upright."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from nra_reader.field_types.base import CheckedFile, CheckOptions, DecodeOptions, Feature, FieldType, Preview
from nra_reader.media.picture_shape import Size


class ImageType(FieldType):
    extensions = (
        "jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "gif", "bmp", "tif", "tiff", "avif", "jp2", "pbm",
        "pgm", "ppm", "pnm", "qoi",
    )  # fmt: skip
    is_media = True
    facts: ClassVar = {"format": str, "width": int, "height": int, "mode": str, "frames": int}
    datasets_file_feature = "Image"

    def check_file(self, content: bytes | Path, options: CheckOptions) -> CheckedFile:
        if options.depth == "none":
            return CheckedFile()
        from nra_reader.media.image_check import check_image

        facts, notice = check_image(content, options.depth == "decode", options.fingerprint)
        return CheckedFile(facts, notice)

    def decode(self, value: bytes, options: DecodeOptions) -> Any:
        from nra_reader.media.decode import decode_image

        return decode_image(value)

    def renumbered(self, value: Any, new_numbers: Sequence[int]) -> Any:
        """Renumber the pixels, since an image whose field has class names is a mask."""
        from nra_reader.field_types import mask

        return mask.TYPE.renumbered(value, new_numbers)

    def for_torchvision(self, value: Any, picture_size: Size) -> Any:
        """Return an image that no mode of Pillow's can hold as a tensor, since v2 transforms pass over arrays."""
        import numpy as np
        from torchvision import tv_tensors

        return tv_tensors.Image(np.moveaxis(np.array(value), -1, 0)) if isinstance(value, np.ndarray) else value

    def preview(self, value: bytes, feature: Feature) -> Preview:
        from nra_reader.media.viewing import as_jpeg, thumbnail

        return Preview(image=as_jpeg(thumbnail(value)))


TYPE = ImageType()
