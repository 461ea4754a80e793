"""What the report takes from an image's or a clip's bytes: facts that the archive lacks, and a preview."""

import io
from typing import Any

from nra_reader.media.orientation import orientation
from nra_writer.quality.decoding import decoding, opened
from nra_writer.quality.duplicates.fingerprint import DRAFT_SIZE, fingerprint
from nra_writer.quality.pixels import shrunk

_THUMBNAIL_SIDE = 224
EXCERPT_SECONDS = 10
_EXCERPT_RATE = 22_050


def image_facts(content: bytes) -> dict[str, Any]:
    """Decode an image, and return its format, its width and height when upright, and its fingerprint."""
    with opened(content) as image:
        # The size is read first, because `draft` makes a JPEG decode at a smaller one.
        width, height = image.size
        image.draft(None, DRAFT_SIZE)
        image.load()
        lies_on_its_side = orientation(image) > 4
        if lies_on_its_side:
            width, height = height, width
        return {"format": image.format, "width": width, "height": height, "fingerprint": fingerprint(image)}


def audio_facts(content: bytes) -> dict[str, Any]:
    """Return a clip's format, its sample rate and its duration in seconds."""
    import soundfile

    with decoding(), soundfile.SoundFile(io.BytesIO(content)) as clip:
        return {"format": clip.format, "rate": clip.samplerate, "duration": clip.frames / clip.samplerate}


def thumbnail(content: bytes) -> bytes:
    """Return a small JPEG of an image, for the report's page.

    The image is always encoded anew: browsers show neither TIFF nor every mode, and the original's metadata must stay
    out of the page.
    """
    with opened(content) as image:
        image.draft(None, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.load()
        scale = min(1, _THUMBNAIL_SIDE / max(image.size))
        small = shrunk(image, (max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    small.info.clear()
    quality = 80 if scale < 1 else 92
    encoded = io.BytesIO()
    small.save(encoded, "JPEG", quality=quality, subsampling=0)
    return encoded.getvalue()


def excerpt(content: bytes) -> bytes:
    """Return the start of a clip as a mono MP3.

    Every browser plays MP3, and few play mu-law, RF64 or big-endian WAV.
    """
    import numpy as np
    import soundfile
    import soxr

    with decoding(), soundfile.SoundFile(io.BytesIO(content)) as clip:
        frames = clip.read(min(clip.frames, EXCERPT_SECONDS * clip.samplerate), "float32", always_2d=True)
        sound = soxr.resample(np.nan_to_num(frames).mean(axis=1).clip(-1, 1), clip.samplerate, _EXCERPT_RATE)
    # An MP3 of only a frame or two does not open, so the sound is padded to a tenth of a second.
    sound = np.pad(sound, (0, max(0, _EXCERPT_RATE // 10 - len(sound))))
    encoded = io.BytesIO()
    soundfile.write(encoded, sound, _EXCERPT_RATE, format="MP3")
    return encoded.getvalue()
