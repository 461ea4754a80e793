from hashlib import sha256

import numpy as np
import pytest
from PIL import Image, ImageOps

from nra_writer.quality.duplicates.fingerprint import fingerprint
from nra_writer.quality.duplicates.identity import FINGERPRINT_SIZE
from nra_writer.quality.duplicates.similarity import distinctive, similarity
from nra_writer.quality.media import image_facts
from tests.support.surveys import encode, scene


def rows(*fingerprints):
    return np.frombuffer(b"".join(fingerprints), np.uint8).reshape(-1, FINGERPRINT_SIZE)


def alike(one, other):
    return float(similarity(rows(one), rows(other))[0])


def stored(content):
    return image_facts(content)["fingerprint"]


def test_the_stored_format_does_not_change():
    pixels = bytes(
        (x * x * 3 + y * (x + 5 * y) + 90 * band) // 7 % 256 for y in range(32) for x in range(32) for band in range(3)
    )
    taken = fingerprint(Image.frombytes("RGB", (32, 32), pixels))
    assert (len(taken), taken[0]) == (138, 1)
    assert sha256(taken).hexdigest()[:32] == "f242b487bcd58aa4370ff088e390c1c1"


def test_the_head_holds_contrast_and_tint():
    assert list(fingerprint(Image.new("RGB", (9, 9), (200, 100, 50)))) == [1, 0] + [76, 256 - 74] * 4 + [0x77] * 128
    cornered = Image.new("RGB", (32, 32), (124, 124, 124))
    cornered.paste((200, 100, 50), (16, 0, 32, 16))
    assert list(fingerprint(cornered)[2:10]) == [0, 0, 76, 256 - 74, 0, 0, 0, 0]


@pytest.mark.parametrize("orientation", range(9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_it_is_taken_upright(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    lying = scene(1)
    content = encode(lying, format, exif=exif)
    lying.info["exif"] = exif.tobytes()
    assert alike(stored(content), fingerprint(Image.fromarray(np.asarray(ImageOps.exif_transpose(lying))))) > 0.97
    assert (alike(stored(content), fingerprint(scene(1))) > 0.9) == (orientation < 2)


@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01", b"Exif\0\0"])
def test_malformed_exif_is_ignored(exif):
    image = scene(1)
    image.info["exif"] = exif
    assert fingerprint(image) == fingerprint(scene(1))


@pytest.mark.parametrize("mode", ["L", "P", "PA", "LA", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV", "LAB", "I", "F", "1"])
def test_every_mode_matches_its_rgb_original(mode):
    photo = scene(2, (640, 480))
    assert alike(fingerprint(photo.convert(mode)), fingerprint(photo)) > 0.95


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [("<u2", 257, 0), (">u2", 257, 0), ("<u2", 16, 0), ("i4", 8, -1024), ("f4", 1 / 255, 0), ("f4", 1e36, 0)],
)
def test_deep_images_are_scaled_not_clipped(dtype, scale, offset):
    grey = scene(3).convert("L")
    deep = fingerprint(Image.fromarray((np.asarray(grey, float) * scale + offset).astype(dtype)))
    assert alike(deep, fingerprint(grey)) > 0.98
    assert distinctive(rows(deep))[0]


@pytest.mark.parametrize("mode", Image.MODES)
def test_a_blank_image_of_any_mode_has_one_that_is_never_searched(mode):
    assert not distinctive(rows(fingerprint(Image.new(mode, (1, 3)))))[0]


def test_what_lies_under_transparency_does_not_count():
    drawn = Image.new("RGBA", (160, 120), "black")
    drawn.putalpha(scene(4).convert("L"))
    assert alike(fingerprint(drawn), fingerprint(ImageOps.invert(scene(4)))) > 0.98

    hidden = scene(5).convert("RGBA")
    hidden.putalpha(0)
    assert fingerprint(hidden) == fingerprint(Image.new("RGB", (8, 8), "white"))


def test_a_palettes_transparent_colour_is_white():
    image = scene(6).quantize(4)
    keyed = stored(encode(image, transparency=0))
    image.putpalette([255, 255, 255, *image.getpalette()[3:]])
    assert keyed == fingerprint(image)


def test_real_photos_in_each_orientation_match(data):
    first, *others = (stored(path.read_bytes()) for path in sorted(data.glob("odd-images/exif-orientation/L*")))
    assert len(others) >= 7
    assert min(alike(first, other) for other in others) > 0.9


def test_every_odd_image_has_one(data):
    paths = [*data.glob("odd-images/pngsuite/*.png"), *data.glob("odd-images/mixed/*")]
    assert len(paths) > 30
    assert {len(stored(path.read_bytes())) for path in paths} == {FINGERPRINT_SIZE}
