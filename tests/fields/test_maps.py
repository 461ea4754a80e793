"""Masks and maps of depth or flow follow their picture, and keep their bits."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

import nra_writer
from nra_reader.errors import UsageError
from tests.support.drawings import box_in, decoded, mask_of, photo, upright
from tests.support.sources import encoded, write

RANDOM = np.random.default_rng(0)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def tiff(array):
    tifffile.imwrite(file := io.BytesIO(), array, photometric="rgb" if array.ndim == 3 else None)
    return file.getvalue()


def flo(flow):
    return b"PIEH" + np.array(flow.shape[1::-1], "<i4").tobytes() + flow.astype("<f4").tobytes()


def pair(folder, field, extension, content, orientation=1):
    write(folder, {"images/a.jpg": photo(orientation), f"other/a.{extension}": content})
    return {"files": {"image": "images/{id}.jpg", field: f"other/{{id}}.{extension}"}}


MAPS = {
    "depth of 16 bits": ("depth", "png", RANDOM.integers(0, 65_536, (200, 400)).astype("u2")),
    "depth of floats": ("depth", "tif", RANDOM.uniform(0, 80, (200, 400)).astype("f4")),
    "depth of doubles": ("depth", "tif", RANDOM.uniform(0, 80, (200, 400))),
    "three bands of 16 bits": ("depth", "tif", RANDOM.integers(0, 65_536, (200, 400, 3)).astype("u2")),
    "an array": ("depth", "npy", RANDOM.uniform(0, 80, (200, 400)).astype("f2")),
    "an array with no telling name": ("extra", "npy", RANDOM.integers(0, 9, (200, 400, 5))),
    "ids with no telling name": ("target", "png", RANDOM.integers(0, 20, (200, 400)).astype("u1") * 10),
    "16 bits with no telling name": ("sensor", "png", RANDOM.integers(0, 65_536, (200, 400)).astype("u2")),
    "ids in colour": ("mask", "png", RANDOM.integers(0, 4, (200, 400, 3)).astype("u1") * 60),
}


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("case", MAPS)
def test_a_map_keeps_its_bits_whatever_the_photos_become(tmp_path, case, orientation):
    field, extension, values = MAPS[case]
    content = {"png": lambda array: encoded(Image.fromarray(array)), "tif": tiff, "npy": npy}[extension](values)
    settings = pair(tmp_path / "set", field, extension, content, orientation)
    data, _ = decoded(tmp_path / "set", {"max_side": 80, "format": "jpeg", "modes": ["RGB"]}, **settings)
    expected = (values if orientation == 1 else np.rot90(values, -1))[2::5, 2::5]
    found = np.asarray(data[0][field])
    assert (found.dtype, found.shape[1::-1]) == (values.dtype, data[0]["image"].size)
    # A TIFF of doubles, which Pillow cannot hold, decodes with an axis for its one channel.
    assert np.array_equal(np.atleast_3d(found), np.atleast_3d(expected))


@pytest.mark.parametrize("images", [None, {"upright": True}, {"max_side": 100}])
@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
@pytest.mark.parametrize("orientation", [2, 3, 6, 7])
def test_a_mask_fits_a_photo_that_exif_turns(tmp_path, orientation, drawn_on, images):
    mask = encoded(Image.fromarray(mask_of() if drawn_on == "stored" else upright(mask_of(), orientation)))
    settings = pair(tmp_path / "set", "mask", "png", mask, orientation)
    data, _ = decoded(tmp_path / "set", images, **settings, drawn_on=None if orientation > 4 else drawn_on)
    assert data[0]["mask"].size == data[0]["image"].size
    assert box_in(data[0]["mask"]).expected == box_in(data[0]["image"])
    if images is None and orientation > 4:
        assert data.read_file("other/a.png") == mask


def test_a_mask_whose_turn_nothing_tells_is_refused_and_one_with_its_own_exif_is_not(tmp_path):
    settings = pair(tmp_path / "set", "mask", "png", encoded(Image.fromarray(mask_of())), orientation=3)
    with pytest.raises(UsageError, match=r'which way up its "mask" was drawn\. Set source\.drawn_on'):
        decoded(tmp_path / "set", **settings)
    exif = Image.Exif()
    exif[274] = 3
    write(tmp_path / "set", {"other/a.png": encoded(Image.fromarray(mask_of()), exif=exif)})
    sample = decoded(tmp_path / "set", **settings)[0][0]
    assert box_in(sample["mask"]).expected == box_in(sample["image"])


def test_a_map_of_another_resolution_shrinks_by_its_photos_factor(tmp_path):
    settings = pair(tmp_path / "set", "depth", "npy", npy(np.ones((3, 100, 200), "f4")))
    assert decoded(tmp_path / "set", {"max_side": 100}, **settings)[0][0]["depth"].shape == (3, 25, 50)


def test_an_array_that_is_no_map_is_left_alone(tmp_path):
    settings = pair(tmp_path / "set", "labels", "npy", npy(np.ones((9, 77))))
    assert decoded(tmp_path / "set", {"max_side": 100}, **settings)[0][0]["labels"].shape == (9, 77)


@pytest.mark.parametrize("form", ["npy", "channels first", "flo", "kitti"])
def test_flow_is_scaled_and_turned(tmp_path, form):
    """After a quarter turn clockwise, at a quarter of the size, a step of 8 right and 4 down is 1 left and 2 down."""
    flow = np.full((200, 400, 2), [8, 4], "f4")
    kitti = np.dstack([flow * 64 + 32_768, np.ones((200, 400))]).astype("u2")
    extension, content = {
        "npy": ("npy", npy(flow)),
        "channels first": ("npy", npy(np.moveaxis(flow, 2, 0))),
        "flo": ("flo", flo(flow)),
        "kitti": ("tif", tiff(kitti)),
    }[form]
    settings = pair(tmp_path / "set", "flow", extension, content, orientation=6)
    found = decoded(tmp_path / "set", {"max_side": 100}, **settings)[0][0]["flow"]
    expected = np.full((100, 50, 2), [-1, 2], "f4")
    if form == "flo":
        assert found == flo(expected)
    elif form == "kitti":
        assert np.array_equal((found[..., :2] - 32_768.0) / 64, expected)
    else:
        assert np.array_equal(found, expected if form == "npy" else np.moveaxis(expected, 2, 0))


def test_disparity_is_scaled_and_stays_known(tmp_path):
    disparity = np.repeat(np.array([[0, 1, 4000, 4000]], "u2"), 100, axis=1).repeat(200, axis=0)
    settings = pair(tmp_path / "set", "disparity", "png", encoded(Image.fromarray(disparity)))
    data, summary = decoded(tmp_path / "set", {"max_side": 100}, **settings)
    assert (np.unique(data[0]["disparity"]).tolist(), len(summary.notices)) == ([0, 1, 1000], 1)


def test_a_map_that_cannot_be_decoded_is_not_left_behind(tmp_path):
    settings = pair(tmp_path / "set", "depth", "exr", b"v/1\x01" + bytes(99))
    with pytest.raises(UsageError, match='"depth" of images/a seems to be a map of its image, and other/a'):
        decoded(tmp_path / "set", {"max_side": 100}, **settings)


def test_a_picture_of_16_bits_keeps_them_unless_the_settings_ask_for_8(tmp_path):
    source = write(tmp_path / "set", {"a.png": encoded(Image.fromarray(np.full((64, 64), 1234, "u2")))})
    assert np.unique(decoded(source, {"max_side": 32})[0][0]["image"]).tolist() == [1234]
    assert decoded(source, {"max_side": 32, "modes": ["L"]})[0][0]["image"].mode == "L"


def test_rgba_and_grey_leave_a_photo_its_colours(tmp_path):
    source = write(tmp_path / "set", {"a.png": encoded(Image.new("RGB", (8, 8), "red"))})
    assert decoded(source, {"modes": ["RGBA", "L"]})[0][0]["image"].getpixel((0, 0)) == (255, 0, 0, 255)


def test_write_fits_a_mask_too(tmp_path):
    samples = [{"image": photo(3), "mask": mask_of()}]
    with pytest.raises(UsageError, match="drawn_on"):
        nra_writer.write(samples, tmp_path / "a.nra")
    nra_writer.write(samples, tmp_path / "a.nra", drawn_on="stored")
    sample = nra_writer.open(tmp_path / "a.nra", decode=True)[0]
    assert box_in(sample["mask"]).expected == box_in(sample["image"])


@pytest.mark.parametrize(("scale", "dtype"), [(b"-1.0", "<f4"), (b"0.5", ">f4")])
def test_disparity_in_a_pfm_file_is_scaled(tmp_path, scale, dtype):
    disparity = np.arange(200, dtype=dtype)[:, None].repeat(400, axis=1)
    content = b"Pf\n400 200\n%b\n" % scale + disparity[::-1].tobytes()
    data, _ = decoded(tmp_path / "set", {"max_side": 80}, **pair(tmp_path / "set", "disparity", "pfm", content))
    expected = (disparity[2::5, 2::5] * 0.2).astype(dtype)
    assert data[0]["disparity"] == b"Pf\n80 40\n%b\n" % scale + expected[::-1].tobytes()
