"""What the frozen files in tests/fixtures hold, and how they were made.

`python -m tests.promises.frozen` adds the files that the newest format version lacks. It never replaces any: once
released, they stand for what users have stored.
"""

import io
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save

import nra_writer
from nra_reader.format.head import FORMAT_VERSION
from tests.conftest import TEST_KEY
from tests.support.archives import pack, write_tar
from tests.support.builds import build
from tests.support.hub import HubStandIn

FIXTURES = Path(__file__).parents[1] / "fixtures"
ARCHIVES = {
    "plain": {"encrypt": False},
    "encrypted": {},
    "plain-volumes": {"encrypt": False, "volume_size": 1000},
    "encrypted-volumes": {"volume_size": 1000, "opaque_names": True},
}
GROUPED = {
    "grouped-plain": ({}, {"encrypt": False}),
    "grouped-encrypted": ({}, {}),
    "grouped-keys": ({"key": "id"}, {}),
    "grouped-volumes": ({}, {"volume_size": 1000}),
}
CLASSES = ["a/b", "dog"]


def rows(split):
    """Enough for two groups. The third has a label that is no class, so it leaves a gap among the numbers."""
    labels = [0, 1, 7, None, *[1] * 96]
    return [{"id": f"{split[1]}{n}", "text": f"é {n} " * 30, "label": label} for n, label in enumerate(labels)]


def picture(number):
    """A BMP, whose bytes no library version changes."""
    pixels = np.arange(12 * 12 * 3).reshape(12, 12, 3) * (number + 3) ** 2 % 251
    Image.fromarray(pixels.astype("uint8")).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def members(shard):
    """Two of the second shard's pictures repeat the first's, and each shard has one that is cut short."""
    files = {}
    for row in range(3):
        files[f"{row:03}.bmp"] = picture(row * (shard + 1) + 10 * bool(row))
        files[f"{row:03}.txt"] = f"caption é {shard} {row}".encode()
    return files | {"003.json": b'{"n": %d}' % shard, "004.bmp": picture(0)[:100]}


def weights():
    return save({"w": np.arange(6, dtype="float32").reshape(2, 3)})


def write_source(folder):
    for shard in range(2):
        write_tar(folder / f"s{shard:03}.tar", members(shard))
    return folder


def build_from_the_hub(folder, executor=None):
    """A file there is known by its content, so receipts for it hold on any machine."""
    with HubStandIn(folder / "hub") as hub, pytest.MonkeyPatch.context() as monkeypatch:
        hub.patch(monkeypatch)
        hub.add_repo("me/frozen", {path.name: path for path in write_source(folder / "source").iterdir()})
        build("hf://datasets/me/frozen", folder, executor, normalize={}, archive=ARCHIVES["encrypted-volumes"])


def squares(samples):
    return [np.array([len(sample["txt"] or "") ** 2], "int16") for sample in samples]


def write_edited(folder, scratch):
    """Write an archive of each kind with every kind of layer, and with an earlier root."""
    source = write_source(scratch)
    for name in ("plain", "encrypted-volumes"):
        if not (path := folder / f"edited-{name}.nra").exists():
            pack(source, path, normalize={}, archive=ARCHIVES[name])
            update = {"s000/000": {"txt": "new"}, "s000/003": {"json": {"n": 9}}}
            nra_writer.edit(path, update=update, drop=["s001/001"], append=[{"__key__": "more", "txt": "added"}])
            nra_writer.edit(path, columns={"square": nra_writer.Column(squares, fields=["txt"])})
            shutil.rmtree(folder / f".edited-{name}.nra.work", ignore_errors=True)


def main():
    os.environ["NRA_ENCRYPTION_KEY"] = TEST_KEY
    folder = FIXTURES / f"format-{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    (folder / "test.key").write_text(TEST_KEY + "\n")
    with tempfile.TemporaryDirectory() as name:
        write_edited(folder, Path(name, "in"))


if __name__ == "__main__":
    main()
