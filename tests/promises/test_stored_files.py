"""What users stored with any release opens, whole, with this one. The catalogue's turn is in tests/publish."""

import shutil

import numpy as np
import pytest

import nra_writer
from nra_reader.format.head import FORMAT_VERSION
from tests.promises.frozen import ARCHIVES, FIXTURES, GROUPED, build_from_the_hub, members, rows
from tests.support.builds import Recorder

VERSIONS = sorted(FIXTURES.glob("format-*"))


def each_frozen(*names):
    """A version's folder has only the files that need that version."""
    paths = [version / name for version in VERSIONS for name in names if (version / name).exists()]
    assert {path.name for path in paths} == set(names)
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(FIXTURES)))


def opened(path, **options):
    """Open a frozen archive, with its key only if it is encrypted: a key for a plain archive gives a warning."""
    key = None if "plain" in path.name else path.with_name("test.key")
    return nra_writer.open(path, key=key, **options)


def test_the_current_format_has_its_frozen_files():
    assert FIXTURES / f"format-{FORMAT_VERSION}" in VERSIONS


@each_frozen(*(f"{name}.nra" for name in GROUPED))
def test_frozen_grouped_rows(path):
    key = path.with_name("test.key")
    nra_writer.verify(path, key=key).require()
    for split in ("train", "test"):
        expected = [row for row in rows(split) if row["label"] != 7]
        stem = {"train": "159097102837", "test": "839171034579"}[split] if "volumes" in path.name else "00000"
        made_up = [f"{split}/a%2Fb/{stem}-000000", f"{split}/dog/{stem}-000001", f"{split}/{stem}-000003"]
        made_up += [f"{split}/dog/{stem}-{number:06}" for number in range(4, 100)]
        keys = [row["id"] for row in expected] if "keys" in path.name else made_up
        archive = opened(path, split=split)
        samples = [row | {"__key__": name} for row, name in zip(expected, keys, strict=True)]
        assert list(archive) == [archive[name] for name in keys] == samples
        assert len(archive.file_ids()) == 2


@each_frozen(*(f"{name}.nra" for name in ARCHIVES))
def test_a_frozen_archive(path):
    name, key = path.name, path.with_name("test.key")
    nra_writer.verify(path, key=key).require()
    archive = opened(path)
    expected = {f"s{shard:03}/{member}": content for shard in range(2) for member, content in members(shard).items()}
    expected = {name: content for name, content in expected.items() if "004" not in name}
    assert {name: archive.read_file(name) for name in archive.file_ids()} == expected
    assert archive[5] == archive["s001/001"] == {
        "__key__": "s001/001", "bmp": expected["s001/001.bmp"], "txt": "caption é 1 1", "json": None,
    }  # fmt: skip
    assert archive["s001/003"]["json"] == {"n": 1}
    assert [reject[0] for reject in archive.rejects()] == ["s000/004", "s001/004"]
    assert next(archive.describe()).files[0].facts["width"] == 12
    assert (archive.info.duplicates, len(archive.info.volumes)) == (2, 2 if "volumes" in name else 0)


@each_frozen("edited-plain.nra", "edited-encrypted-volumes.nra")
def test_a_frozen_edited_archive(path, tmp_path):
    nra_writer.verify(path, "full", key=path.with_name("test.key")).require()
    archive = opened(path)
    texts = {f"s{shard:03}/{row:03}": f"caption é {shard} {row}" for shard in range(2) for row in range(3)}
    texts |= {"s000/000": "new", "s000/003": None, "s001/003": None, "more": "added"}
    del texts["s001/001"]
    assert {sample["__key__"]: sample["txt"] for sample in archive} == texts
    assert [sample["square"].tolist() for sample in archive] == [[len(sample["txt"] or "") ** 2] for sample in archive]
    assert (archive["s000/003"]["json"], archive["s001/002"]["bmp"]) == ({"n": 9}, members(1)["002.bmp"])

    # It can be edited further, and compacted.
    copy = shutil.copy(path, tmp_path)
    shutil.copytree(path.with_suffix(".volumes"), tmp_path / f"{path.stem}.volumes")
    assert nra_writer.edit(copy, update={"more": {"txt": "changed"}}).cleared == {"square": 1}
    assert nra_writer.compact(copy).samples == len(texts)


@each_frozen("weights.nra")
def test_frozen_weights(path):
    tensors = nra_writer.open(path, key=path.with_name("test.key")).tensors
    np.testing.assert_array_equal(tensors["w"], np.arange(6, dtype="float32").reshape(2, 3), strict=True)


@each_frozen("receipts")
def test_a_build_carries_on_from_frozen_receipts(path, tmp_path):
    shutil.copytree(path, tmp_path / "work/volumes")
    shutil.copytree(path.with_suffix(".volumes"), tmp_path / "a.volumes")
    steps = Recorder()
    build_from_the_hub(tmp_path, steps)
    assert (steps.did("convert"), steps.did("assemble")) == ([], ["the root"])
    assert nra_writer.open(tmp_path / "a.nra")["s001/002"]["bmp"] == members(1)["002.bmp"]
    assert nra_writer.verify(tmp_path / "a.nra").ok
