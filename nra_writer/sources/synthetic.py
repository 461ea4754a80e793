"""Mixed files generated from a seed: images, audio, text, JSON and tensors, a stated share of them duplicates.

Everything is drawn from BLAKE3's output and worked out in whole numbers, so a seed gives the same content anywhere.
"""

import io
import json
import wave
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray
from PIL import Image

from nra_reader.format.values import encode_array
from nra_writer.manifest.source import SourceSettings, SyntheticSettings
from nra_writer.sample import MEDIA_KINDS, Blob, Kind, Record, Sample
from nra_writer.sources.base import Listing, Shard, version_of
from nra_writer.sources.files import SourceFiles

# Increase this number whenever a change here makes the same seed give other files.
_RECIPE = 1
_FILES_A_SHARD = 5000
_MEAN_FILE_BYTES = 4300
_SYLLABLES = [first + second for first in "bdfghklmnprstvwz" for second in ("a", "e", "i", "o")]
_WORDS = [
    "".join(_SYLLABLES[(word * 37 + place * 11 * (word // 64 + 1)) % 64] for place in range(1 + word % 3))
    for word in range(256)
]
Noise = NDArray[np.int64]


def list_shards(found: SourceFiles, settings: SourceSettings) -> Listing:
    """List the requested number of synthetic files as shards, each a range of their numbers. `found` is unused."""
    synthetic = settings.synthetic or SyntheticSettings()
    shards = []
    for first in range(0, synthetic.files, _FILES_A_SHARD):
        end = min(synthetic.files, first + _FILES_A_SHARD)
        version = version_of(_RECIPE, synthetic.seed, synthetic.duplicates, first, end)
        size = (end - first) * _MEAN_FILE_BYTES
        shards.append(
            Shard(f"files {first:,} to {end - 1:,}", "synthetic", settings.split, size, version, [first, end])
        )
    return Listing(shards, f"synthetic, seed {synthetic.seed}")


def read(shard: Shard, settings: SourceSettings, local: Mapping[str, Path]) -> Iterator[Record]:
    """Generate a shard's samples, each one file. Its content depends only on the seed and on which original it is."""
    synthetic = settings.synthetic or SyntheticSettings()
    duplicates_a_million = round(synthetic.duplicates * 1_000_000)
    first, end = shard.spec
    for number in range(first, end):
        # The duplicates are spread evenly, so that any first N files hold their share.
        duplicates_before = number * duplicates_a_million // 1_000_000
        original = number - duplicates_before
        is_duplicate = (number + 1) * duplicates_a_million // 1_000_000 > duplicates_before
        if is_duplicate:
            draw = int.from_bytes(_draw(synthetic.seed, f"copy {number}", 8), "little")
            first_original_of_shard = first - first * duplicates_a_million // 1_000_000
            original = _one_to_copy(draw, first_original_of_shard, original)
        kind, extension, make = _MAKERS[original % len(_MAKERS)]
        noise = np.frombuffer(_draw(synthetic.seed, f"file {original}", 8192), np.uint8).astype(np.int64)
        key = f"{kind}/{number:06d}"
        yield Sample(key, shard.split, {kind: Blob(kind, f"{key}.{extension}", make(noise))})


def _one_to_copy(draw: int, first_of_shard: int, original_count: int) -> int:
    """Return the number of the original that a duplicate copies, picked by the random `draw` among those so far.

    Media may come from any shard. An archive finds copies of other small files only within a shard, so those come from
    the originals of the same kind from `first_of_shard` on. If there is none yet, an image is copied.
    """
    original = draw % original_count
    if _MAKERS[original % len(_MAKERS)][0] in MEDIA_KINDS:
        return original
    same_kind_in_shard = range(
        first_of_shard + (original - first_of_shard) % len(_MAKERS), original_count, len(_MAKERS)
    )
    return (
        same_kind_in_shard[draw // original_count % len(same_kind_in_shard)]
        if same_kind_in_shard
        else original - original % len(_MAKERS)
    )


def _draw(seed: int, purpose: str, size: int) -> bytes:
    """Return `size` pseudo-random bytes that depend only on the seed and the purpose."""
    return blake3(f"{seed} {purpose}".encode()).digest(size)


def _image(noise: Noise) -> bytes:
    """Return a PNG of blocks of colour under a little grain. `noise` is an array of random bytes' values."""
    width = 4 + noise[0] % 4
    height = 4 + noise[1] % 4
    blocks = noise[2 : 2 + width * height * 3].reshape(height, width, 3).repeat(7, axis=0).repeat(7, axis=1)
    pixels = blocks ^ noise[-blocks.size :].reshape(blocks.shape) & 7
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _audio(noise: Noise) -> bytes:
    """Return a WAV of a triangle wave under hiss."""
    frames = 2000 + noise[0] * 12
    step = 500 + noise[1] * 20
    samples = (np.abs(np.arange(frames) * step % 65536 - 32768) - 16384) // 2 + noise[-frames:] - 128
    file = io.BytesIO()
    with wave.open(file, "wb") as clip:
        clip.setparams((1, 2, 8000, 0, "NONE", ""))
        clip.writeframes(samples.astype(np.int16).tobytes())
    return file.getvalue()


def _words(noise: Noise) -> str:
    """Return a made-up word for each two values of the noise, joined by spaces."""
    # The product of two draws favours the first words, as speech does.
    return " ".join([_WORDS[word] for word in (noise[0::2] * noise[1::2] >> 8).tolist()])


def _text(noise: Noise) -> bytes:
    """Return 10 to 73 lines, each a sentence of made-up words."""
    lines = noise[32:].reshape(-1, 32)[: 10 + noise[0] % 64]
    return "".join(f"{_words(line).capitalize()}.\n" for line in lines).encode()


def _json(noise: Noise) -> bytes:
    record = {
        "id": bytes(noise[:16].tolist()).hex(),
        "title": _words(noise[16:28]),
        "tags": _words(noise[28:40]).split(),
    }
    return json.dumps({**record, "readings": noise[64 : 96 + noise[40]].tolist()}).encode()


def _tensor(noise: Noise) -> bytes:
    """Return an `.npy` file of float32 values between -1 and 1, in 16 to 47 rows of 48."""
    size = (16 + noise[0] % 32) * 48
    values = (noise[1 : 1 + size] << 8 | noise[-size:]) - 32768
    return encode_array((values / 32768).astype("<f4").reshape(-1, 48))


_MAKERS: tuple[tuple[Kind, str, Callable[[Noise], bytes]], ...] = (
    ("image", "png", _image),
    ("audio", "wav", _audio),
    ("text", "txt", _text),
    ("json", "json", _json),
    ("tensor", "npy", _tensor),
)
