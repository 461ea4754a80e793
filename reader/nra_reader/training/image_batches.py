"""A collate step that goes from stored images to one tensor of crops."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from random import Random
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from nra_reader.errors import ArchiveError, UsageError
from nra_reader.field_types.maps import map_type_named, picture_field_among
from nra_reader.format.records import KEY_FIELD
from nra_reader.media.image_check import shape_of_picture
from nra_reader.media.moves import Move
from nra_reader.media.picture_shape import Size
from nra_reader.reading.recordings import StoredVideo
from nra_reader.training import detection, pixels
from nra_reader.training.arguments import whole_number
from nra_reader.training.collate import IMAGENET_MEAN, IMAGENET_STD, Collate
from nra_reader.training.cropping import cropped
from nra_reader.training.crops import Box, CentreCrop, RandomCrop
from nra_reader.training.finishing import Finisher, StackedPixels
from nra_reader.training.shared_memory import filled
from nra_reader.training.stacking import BatchInProgress, Field, Stacker, as_fields, described, fields_of


class CropSeed(NamedTuple):
    """The text that seeds one sample's crop and flip in one epoch, and what messages call that sample."""

    sample_name: str
    text: str


class ImageBatches(Collate):
    """A `collate_fn` that decodes, crops, resizes, flips and normalizes. Open the archive without `decode`.

    The images become one float32 tensor of (batch, channel, height, width), and other fields are as `Collate` has them.
    A crop depends on the seeds, the epoch and the sample's key alone: not on ranks, workers or a resume.
    """

    stacker: "CroppingStacker"

    def __init__(
        self,
        size: int | tuple[int, int],
        *,
        crop: Literal["center", "random"] = "center",
        flip: bool = False,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        crop_fraction: float = 1.0,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        images: Field | Sequence[Field] = (),
        seed: int = 0,
        device: str | torch.device = "cpu",
    ) -> None:
        """`size` is a side or (height, width). A random crop takes a share of the area within `scale`, at a width to
        height within `ratio`. A centre crop takes `crop_fraction` of the largest box that fits.
        `images` names the fields, which is needed only where several hold bytes."""
        super().__init__(device, mean=mean, std=std)
        height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        sides = whole_number("size", height, least=1), whole_number("size", width, least=1)
        if crop not in ("center", "random"):
            raise UsageError(f'crop is {crop!r}. It must be "center" or "random".')
        if not 0 < crop_fraction <= 1:
            raise UsageError(f"crop_fraction is {crop_fraction!r}. It must be above 0, and at most 1.")
        crop_rule: RandomCrop | CentreCrop
        if crop == "random":
            crop_rule = RandomCrop(_checked_bounds("scale", scale, 1), _checked_bounds("ratio", ratio, 1000))
        else:
            crop_rule = CentreCrop(sides[1] / sides[0], crop_fraction)
        seed = whole_number("seed", seed)
        self.stacker = CroppingStacker(self.finisher, sides, crop_rule, bool(flip), as_fields(images), seed)

    def set_epoch(self, epoch: int) -> None:
        """Call this before each loop over PyTorch's own DataLoader. Our loaders tell each batch its epoch."""
        self.stacker.epoch = whole_number("epoch", epoch)


class CroppingStacker(Stacker):
    """A `Stacker` that decodes and crops the fields of images itself. The settings are `ImageBatches`' arguments."""

    collate_name = "ImageBatches"

    def __init__(
        self,
        finisher: Finisher,
        sides: pixels.Size,
        crop_rule: RandomCrop | CentreCrop,
        flip: bool,
        named_fields: tuple[Field, ...],
        seed: int,
    ) -> None:
        super().__init__(channels=len(finisher.mean))
        self.settings = finisher, sides, crop_rule, flip, named_fields, seed
        self.is_random = flip or isinstance(crop_rule, RandomCrop)
        self._finisher = finisher
        self.sides = sides
        self.crop_rule = crop_rule
        self._flip = flip
        self._named_fields = named_fields
        self._seed = seed
        # The epoch from `set_epoch`, for batches that do not carry their own.
        self.epoch: int | None = None

    @property
    def moves_pictures(self) -> bool:
        return True

    def stack_field(self, values: Sequence[Any], field: Field, path: str, batch: BatchInProgress) -> Any:
        """Crop and stack a field of images, and leave any other field to `Stacker`. Raise for a decoded mask."""
        samples = batch.samples
        is_whole_sample = values is samples
        if is_whole_sample and not _is_image_or_bytes(values[0]):
            # This raises now if the samples have no one field to crop, and even if they have no fields at all.
            self._fields_to_crop(samples)
        elif is_whole_sample or field in self._fields_to_crop(samples):
            return self._stack_crops(values, field, self.crop_seeds(samples, values))
        elif isinstance(field, str) and map_type_named(field) and any(map(pixels.is_image, values)):
            raise UsageError(f"ImageBatches does not crop masks, so {field!r} would not match its image. Use Collate.")
        return super().stack_field(values, field, path, batch)

    def target_of(self, objects: Any, sample: Any, batch: BatchInProgress) -> Any:
        """Return a sample's objects as a detector's target, cropped and flipped as its picture is."""
        crop_fields = self._fields_to_crop(batch.samples)
        image = fields_of(sample)[picture_field_among(crop_fields) or crop_fields[0]]
        if objects is None or not _is_image_or_bytes(image):
            return None
        if self._flip and objects.get("keypoints") is not None:
            raise UsageError("ImageBatches cannot flip keypoints, since left and right would swap. Leave `flip` out.")
        size = shape_of_picture(image).upright if isinstance(image, bytes) else detection.size_of_picture(image)
        seed = self._seed_of(sample, image, batch.samples)
        height, width = self.sides
        move = Move(size, Size(width, height), crop=self.box(seed, *size), mirrors=self.flips(seed))
        return detection.target_of(objects, move, move.target)

    def crop_seeds(self, samples: Sequence[Any], images: Sequence[Any]) -> list[CropSeed]:
        """Return what seeds each sample's crop: our seed, the loader's, the epoch and the sample's key.

        Warn if crops or flips are random and the epoch is not known.
        """
        seed_and_epoch = getattr(samples, "seed_and_epoch", None)
        if seed_and_epoch is None and self.epoch is None and self.is_random:
            warnings.warn(
                f"{self.collate_name} does not know the epoch, so every epoch gets the same crops and flips. Give it "
                "the very list that our Loader or DataLoader passes, or call its set_epoch before each loop.",
                stacklevel=2,
            )
        return [self._seed_of(sample, image, samples) for sample, image in zip(samples, images, strict=True)]

    def _seed_of(self, sample: Any, image: Any, samples: Sequence[Any]) -> CropSeed:
        """Return the seed of one sample of the batch `samples`, which carries the loader's seed and epoch."""
        loader_seed, epoch = getattr(samples, "seed_and_epoch", None) or (0, self.epoch or 0)
        name = _name_of(sample, image)
        return CropSeed(name, f"nra crop {self._seed:d} {loader_seed:d} {epoch:d} {name!a}")

    def box(self, seed: CropSeed, width: int, height: int) -> Box:
        """Return the part of an image of this size to take. The same seed always gives the same box."""
        return self.crop_rule.box(width, height, Random(seed.text))

    def flips(self, seed: CropSeed) -> bool:
        """Return whether to mirror this sample's crop: for half of the seeds, if flipping is on."""
        return self._flip and Random(f"{seed.text} flip").random() < 0.5

    def _fields_to_crop(self, samples: Sequence[Any]) -> Sequence[Field]:
        """Return the fields named in `images`, or else the first sample's only field of bytes or an image.

        Raise if a named field is missing, or if none is named and not exactly one fits.
        """
        fields = fields_of(samples[0])
        for name in self._named_fields:
            if name not in fields:
                raise UsageError(f"ImageBatches was told of the field {name!r}, and the samples have {list(fields)}.")
        if self._named_fields:
            return self._named_fields
        candidates = [name for name, value in fields.items() if _is_image_or_bytes(value)]
        if len(candidates) != 1:
            raise UsageError(
                f"ImageBatches finds {len(candidates)} fields of bytes or images among {list(fields)}. Name the right "
                "ones in images=, and filter out samples that have none. For masks, use Collate."
            )
        return candidates

    def _crops(self, images: Sequence[Any], field: Field, seeds: Sequence[CropSeed]) -> Iterator[NDArray[Any]]:
        """Yield each image decoded, cropped, resized and perhaps flipped. Raise, naming the sample, for a bad one."""
        channels = self.channels
        for image, seed in zip(images, seeds, strict=True):
            if not isinstance(image, bytes) and not pixels.is_image(image):
                raise UsageError(
                    f"{field!r} of sample {seed.sample_name!r} is {described(image)}, and not an image or its bytes. "
                    "Filter such samples out, or name the right field in images=."
                )
            try:
                crop = cropped(image, partial(self.box, seed), self.sides, channels)
            except (ImportError, MemoryError, UsageError):
                raise
            except Exception as error:
                raise ArchiveError(
                    f"{field!r} of sample {seed.sample_name!r} is not a valid image: {error}. A build with "
                    "`--check decode` sets such samples aside."
                ) from error
            if crop.shape[2] != channels:
                raise UsageError(
                    f"{field!r} of sample {seed.sample_name!r} has {crop.shape[2]} bands, and mean and std have "
                    f"{channels}. Give them a value for each band."
                )
            yield crop[:, ::-1] if self.flips(seed) else crop

    def _stack_crops(self, images: Sequence[Any], field: Field, seeds: Sequence[CropSeed]) -> Any:
        """Return the images' crops as one tensor: normalized already for the CPU, and still as pixels for a GPU."""
        crops = self._crops(images, field, seeds)
        if self._finisher.leaves_the_cpu:
            # The crops travel as bytes, and become floats on the device. With one deeper image, all are floats.
            arrays = list(crops)
            if any(array.dtype != np.uint8 for array in arrays):
                arrays = [pixels.unit_scale(array) for array in arrays]
            return StackedPixels(torch.from_numpy(np.stack(arrays)))
        mean, std = np.array([self._finisher.mean, self._finisher.std], np.float32)[:, :, None, None]

        def normalize(crop: NDArray[Any], planes: NDArray[np.float32]) -> None:
            """Write a crop into its row of the batch, channels first, as `(pixel / white - mean) / std`."""
            white = 255 if crop.dtype == np.uint8 else 1
            planes[:] = crop.transpose(2, 0, 1)
            planes *= 1 / (std * white)
            planes -= mean / std

        return filled((len(images), self.channels, *self.sides), crops, normalize)


def _is_image_or_bytes(value: Any) -> bool:
    return isinstance(value, bytes) or pixels.is_image(value)


def _name_of(sample: Any, image: Any) -> str:
    """Return a sample's key. Where a transform has dropped that, a checksum of the image stands for it."""
    if isinstance(sample, Mapping) and KEY_FIELD in sample:
        return str(sample[KEY_FIELD])
    if isinstance(image, StoredVideo):
        return repr(image)
    if pixels.is_image(image):
        image = image.tobytes()
    content = image if isinstance(image, bytes) else b""
    return f"with the CRC {crc32(content):08x}"


def _checked_bounds(name: str, bounds: Any, most: float) -> tuple[float, float]:
    """Return an argument as a pair of bounds. Raise, naming it, unless 0 < lower <= upper <= `most`."""
    if not isinstance(bounds, tuple | list) or len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] <= most:
        raise UsageError(f"{name} is {bounds!r}. Give the least and the most, each above 0 and at most {most}.")
    return bounds[0], bounds[1]
