"""Small sources to edit, columns that log their calls, and samples in a form that can be compared."""

import os
import zlib

import numpy as np

import nra_writer
from tests.support.archives import write_files
from tests.support.made_data import picture


def write_photos(folder, numbers=range(3), splits=("train", "test"), classes=("cat", "dog")):
    paths = [f"{split}/{name}/{number}.jpg".lstrip("/") for split in splits for name in classes for number in numbers]
    return write_files(folder, {path: picture(path) for path in paths})


def comparable(sample):
    """Return a sample without the fields that it lacks, and with each array as its type and its numbers."""
    return {
        name: (value.dtype.name, value.tolist()) if isinstance(value, np.ndarray) else value
        for name, value in sample.items()
        if value is not None
    }


def read(address, **options):
    with nra_writer.open(address, **options) as archive:
        return [comparable(sample) for sample in archive]


def by_key(address, **options):
    return {sample["__key__"]: sample for sample in read(address, **options)}


def info_of(address):
    with nra_writer.open(address) as archive:
        return archive.info


def stored_files(root):
    """Return the content of an archive's root file and of each file in its folder of volumes, by name."""
    return {path.name: path.read_bytes() for path in [root, *root.with_suffix(".volumes").glob("*")]}


def vector_of(content):
    return np.random.default_rng(zlib.crc32(content)).random(4, dtype="float32")


def log(line):
    if "NRA_TEST_CALLS" in os.environ:
        with open(os.environ["NRA_TEST_CALLS"], "a") as file:
            file.write(f"{line}\n")


def embed(samples):
    log(len(samples))
    return np.stack([vector_of(sample["image"]) for sample in samples])


class Calls:
    def __init__(self, path):
        self._path = path

    def lines(self):
        """Return what was logged since the last call."""
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        self._path.unlink(missing_ok=True)
        return lines

    def samples(self):
        return sum(int(line) for line in self.lines() if line.isdigit())
