"""Each test names a private or undocumented part of a library that we rely on, and fails if the library changes it."""

import abc
import collections
import io
import linecache
import os
import random
import struct
import zlib

import numpy as np
import pytest
import soundfile
from PIL import Image

from nra_reader.media.clips import pcm
from nra_writer.transforms import image_changes
from nra_writer.usercode import modules
from nra_writer.usercode.values import encoded_source
from nra_writer.usercode.versions import Versioner, global_generators


def version_of(value):
    return Versioner().version_of(value)


def png_of_16_bit_colour():
    """Return a PNG of one pixel, of a kind that Pillow reads and cannot write."""

    def chunk(name, content):
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(7))) + chunk(b"IEND", b"")


def encoded(image, format):
    file = io.BytesIO()
    image.save(file, format)
    return file.getvalue()


def encoded_tone(format):
    file = io.BytesIO()
    soundfile.write(file, 0.5 * np.sin(np.arange(160_000) ** 1.5), 16_000, format=format)
    return file.getvalue()


def test_the_fingerprint_attribute_of_a_dataset_follows_its_content():
    import datasets

    one, same, other = (datasets.Dataset.from_dict({"n": [number]}) for number in (1, 1, 2))
    assert one._fingerprint == same._fingerprint != other._fingerprint
    assert version_of(one) == version_of(same) != version_of(other)


def test_a_dataset_without_the_fingerprint_attribute_has_no_version():
    import datasets

    dataset = datasets.Dataset.from_dict({"n": [1]})
    del dataset._fingerprint
    assert version_of(dataset) is None


@pytest.mark.parametrize("library", [random, np.random], ids=["random", "numpy.random"])
def test_choice_is_a_bound_method_of_the_global_generator(library):
    generator = global_generators()[library.__name__]
    draws = []
    for _ in range(2):
        generator.seed(7)
        draws.append(library.random())
    library.seed()
    assert draws[0] == draws[1]


def test_pythons_private_types_keep_the_names_that_versions_know_them_by():
    class Abstract(abc.ABC):
        @abc.abstractmethod
        def step(self): ...

    point = collections.namedtuple("point", "x")
    assert type(point.x).__name__ == "_tuplegetter"
    assert type(os.environ).__name__ == "_Environ"
    assert "_abc_impl" in vars(Abstract)


def test_an_entry_in_linecache_cache_stands_for_a_file_that_is_not_there(tmp_path):
    path = str(tmp_path / "absent.py")
    importer = modules._SourceImporter()
    importer.sources["absent"] = modules.ModuleSource(path, b"answer = 42\n")
    importer.exec_module(type(os)("absent"))
    linecache.checkcache(path)
    assert linecache.getline(path, 1) == "answer = 42\n"


def test_pillows_tile_args_give_the_raw_mode():
    assert image_changes._raw_mode(Image.open(io.BytesIO(png_of_16_bit_colour()))) == "RGB;16B"
    assert image_changes._raw_mode(Image.open(io.BytesIO(encoded(Image.new("RGB", (1, 1)), "TIFF")))) == "RGB"


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF"])
def test_pillows_fp_is_the_opened_buffer_and_its_tile_is_emptied_by_drawing(format):
    content = encoded(Image.new("RGB", (8, 8)), format)
    image = Image.open(io.BytesIO(content))
    assert image.tile
    assert encoded_source(image) == content
    image.putpixel((0, 0), (255, 0, 0))
    assert not image.tile


@pytest.mark.parametrize("format", ["WAV", "AIFF", "AU", "SVX"])
def test_libsndfiles_log_words_a_short_file_as_we_expect(format):
    with soundfile.SoundFile(io.BytesIO(encoded_tone(format)[:-1000])) as clip:
        promised, present = map(int, pcm._SHORTFALL.search(clip.extra_info).groups())
    assert promised - present == 1000


def test_libsndfiles_log_words_a_short_voc_file_as_we_expect():
    with soundfile.SoundFile(io.BytesIO(encoded_tone("VOC")[:-1000])) as clip:
        assert "truncated" in clip.extra_info
