"""A collate step that goes from stored videos to one tensor of clips."""

import io
import math
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from nra_reader.errors import ArchiveError, BadValue, UsageError
from nra_reader.media.videos import ROUNDING, even_times, open_video, upright_pixels
from nra_reader.reading.recordings import StoredVideo
from nra_reader.reading.samples import S, with_stored_videos
from nra_reader.threads import map_ahead
from nra_reader.training.arguments import whole_number
from nra_reader.training.collate import IMAGENET_MEAN, IMAGENET_STD
from nra_reader.training.cropping import cropped
from nra_reader.training.finishing import StackedPixels
from nra_reader.training.image_batches import CroppingStacker, CropSeed, ImageBatches
from nra_reader.training.stacking import BatchInProgress, Field, Stacker, described, fields_of

# A batch's videos are read on this many threads, so that their round trips overlap.
_THREADS = 8


class VideoClips(ImageBatches):
    """A `collate_fn` that takes some frames of each video, and crops, resizes, flips and normalizes them alike.

    The videos become one float32 tensor of (batch, frame, channel, height, width). Under our loaders, only the parts
    of a video that hold those frames are fetched. A clip depends on the seeds, the epoch and the sample's key alone.
    """

    def __init__(
        self,
        frames: int = 8,
        size: int | tuple[int, int] = 224,
        *,
        seconds: float | None = None,
        places: Literal["even", "random"] = "even",
        crop: Literal["center", "random"] = "center",
        flip: bool = False,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        crop_fraction: float = 1.0,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        videos: Field | Sequence[Field] = (),
        seed: int = 0,
        device: str | torch.device = "cpu",
    ) -> None:
        """With `seconds`, the frames are spread evenly over a stretch of that length: in the middle, or at random.
        Without it, the whole video is cut into equal parts, and each gives its middle frame, or one at random.
        `videos` names the fields, which is needed only where several could be one. The rest is as in ImageBatches."""
        super().__init__(
            size,
            crop=crop,
            flip=flip,
            scale=scale,
            ratio=ratio,
            crop_fraction=crop_fraction,
            mean=mean,
            std=std,
            images=videos,
            seed=seed,
            device=device,
        )
        if places not in ("even", "random"):
            raise UsageError(f'places is {places!r}. It must be "even" or "random".')
        if seconds is not None and not 0 < seconds < math.inf:
            raise UsageError(f"seconds is {seconds!r}. It must be above 0, or None for the whole video.")
        self.stacker = ClipStacker(self.stacker, whole_number("frames", frames, least=1), seconds, places == "random")

    @staticmethod
    def view_of(data: S) -> S:
        """Return `data` with each video left in the archive, as a `StoredVideo`. Our loaders call this themselves."""
        return with_stored_videos(data)


class ClipStacker(CroppingStacker):
    """A `Stacker` that decodes the fields of videos itself, and crops each clip as `cropping` crops an image."""

    collate_name = "VideoClips"

    def __init__(self, cropping: CroppingStacker, frames: int, seconds: float | None, has_random_places: bool) -> None:
        super().__init__(*cropping.settings)
        self._frames = frames
        self._seconds = seconds
        self._has_random_places = has_random_places
        self.is_random |= has_random_places

    def stack_field(self, values: Sequence[Any], field: Field, path: str, batch: BatchInProgress) -> Any:
        """Decode and stack a field of videos, and leave any other field to `Stacker`."""
        video_fields = self._video_fields(batch.samples)
        is_whole_sample = values is batch.samples
        if _could_be_video(values[0]) if is_whole_sample else field in video_fields:
            seeds = self.crop_seeds(batch.samples, values)
            clips = map_ahead(lambda pair: self._clip(field, *pair), zip(values, seeds, strict=True), _THREADS)
            return StackedPixels(torch.from_numpy(np.stack(list(clips))))
        if any(isinstance(value, StoredVideo) for value in values):
            values = [value.read() if isinstance(value, StoredVideo) else value for value in values]
        return Stacker.stack_field(self, values, field, path, batch)

    def times(self, seed: CropSeed, start: float, end: float) -> list[float]:
        """Return the time of each frame of a sample's clip, within a video or a segment from `start` to `end`."""
        chance = Random(f"{seed.text} times")
        if self._seconds is None and self._has_random_places:
            part = (end - start) / self._frames
            return [start + part * (number + chance.random()) for number in range(self._frames)]
        length = min(self._seconds or math.inf, end - start)
        start += (end - start - length) * (chance.random() if self._has_random_places else 0.5)
        return even_times(start, start + length, self._frames)

    def _video_fields(self, samples: Sequence[Any]) -> Sequence[Field]:
        """Return the fields named in `videos`, or else the first sample's only one that can be a video, or raise."""
        if _could_be_video(samples[0]):
            return ()
        fields = fields_of(samples[0])
        for name in self._named_fields:
            if name not in fields:
                raise UsageError(f"VideoClips was told of the field {name!r}, and the samples have {list(fields)}.")
        candidates = [name for name, value in fields.items() if isinstance(value, StoredVideo)]
        candidates = candidates or [name for name, value in fields.items() if _could_be_video(value)]
        if not self._named_fields and len(candidates) != 1:
            raise UsageError(
                f"VideoClips finds {len(candidates)} fields of videos or bytes among {list(fields)}. Name the right "
                "ones in videos=, and filter out samples that have none."
            )
        return self._named_fields or candidates

    def _clip(self, field: Field, value: Any, seed: CropSeed) -> NDArray[Any]:
        """Return one sample's frames as pixels of (frame, height, width, channel). Raise, naming it, if it is bad."""
        if not _could_be_video(value):
            raise UsageError(
                f"{field!r} of sample {seed.sample_name!r} is {described(value)}, and not a video. "
                "Filter such samples out, or name the right field in videos=."
            )
        is_stored = isinstance(value, StoredVideo)
        start, end = (value.start, value.end) if is_stored else (0.0, None)
        try:
            with value.opened_video() if is_stored else open_video(io.BytesIO(value)) as video:
                end = end or video.duration()
                # A frame that appears at a segment's very end belongs to what follows it.
                last = max(end - 2 * ROUNDING, start)
                times = [min(time, last) for time in self.times(seed, start, end)]
                pictures = (Image.fromarray(upright_pixels(frame)) for frame in video.frames_at(times))
                box = partial(self.box, seed)
                clip = np.stack([cropped(picture, box, self.sides, self.channels) for picture in pictures])
        except BadValue as error:
            raise ArchiveError(
                f"{field!r} of sample {seed.sample_name!r} is not a valid video: {error}. A build with "
                "`--check decode` sets such samples aside."
            ) from error
        return clip[:, :, ::-1] if self.flips(seed) else clip


def _could_be_video(value: Any) -> bool:
    return isinstance(value, StoredVideo | bytes)
