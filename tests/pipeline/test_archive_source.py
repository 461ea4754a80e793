"""An archive as the source of a build: how it is cut into shards, and how large the copy's volumes come out."""

import random

import pytest

import nra_reader
import nra_writer
from tests.support.archives import files_of, pack, photo, samples_of, write_files
from tests.support.builds import Killed, Recorder, build, plan
from tests.support.commands import run


def photos(folder, sizes, **archive):
    """Pack photos of these sizes, and return the archive's path."""
    files = {f"{number:04}.jpg": photo(number, size - 4) for number, size in enumerate(sizes)}
    pack(write_files(folder / "photos", files), folder / "old.nra", archive=archive)
    return folder / "old.nra"


def volume_sizes(path):
    with nra_reader.open(path) as archive:
        return [volume.size for volume in archive.info.volumes]


def test_an_archive_of_one_volume_is_several_shards_whatever_the_workers(tmp_path):
    old = photos(tmp_path, [1_000_000] * 10)
    alone, shared = (plan(old, tmp_path, run={"workers": workers}).listing.shards for workers in (1, 7))
    assert [shard.size for shard in alone] == [4_000_000, 4_000_000, 2_000_000]
    assert shared == alone


def test_shards_are_cut_by_the_real_sizes_of_samples(tmp_path):
    old = photos(tmp_path, [100] * 150 + [9000] * 4 + [30_000, 100])
    shards = plan(old, tmp_path, archive={"volume_size": 80_000}).listing.shards
    assert [shard.size for shard in shards] == [10_000, 5000, 9000, 9000, 9000, 9000, 30_000, 100]


@pytest.mark.parametrize("rows", ["files", "grouped"])
def test_a_copy_keeps_to_the_volume_size(tmp_path, rows):
    generator = random.Random(0)
    texts = [{"text": generator.randbytes(size).hex()} for size in [10] * 100 + [1000] * 200]
    nra_writer.write(texts, tmp_path / "old.nra", rows=rows)
    pack(tmp_path / "old.nra", tmp_path / "new.nra", archive={"volume_size": 60_000, "rows": rows})
    assert samples_of(tmp_path / "new.nra") == samples_of(tmp_path / "old.nra")
    with nra_reader.open(tmp_path / "new.nra") as archive:
        # The volume size is held against a volume's blocks, which end where its index starts.
        *full, last = (archive.index.of_volume(member).head.index_offset for member in archive.index.members)
    assert len(full) == 3
    assert all(60_000 < size <= 67_500 for size in full)
    assert last < 60_000


def test_a_killed_copy_resumes_with_the_same_shards(tmp_path):
    old = photos(tmp_path, [2000] * 40)
    settings = {"archive": {"volume_size": 20_000}}
    with pytest.raises(Killed):
        build(old, tmp_path / "resumed", Recorder(kill_at="assemble volume 2"), **settings)
    steps = Recorder()
    assert build(old, tmp_path / "resumed", steps, **settings) == build(old, tmp_path / "whole", **settings)
    assert "volume 0" not in steps.did("assemble")


def test_rekey_keeps_volumes_at_about_their_size_unless_it_is_given_one(tmp_path):
    pack(photos(tmp_path, [2000] * 100), tmp_path / "cut.nra", archive={"volume_size": 50_000})
    run("rekey", tmp_path / "cut.nra", "-o", tmp_path / "new.nra")
    before, after = volume_sizes(tmp_path / "cut.nra"), volume_sizes(tmp_path / "new.nra")
    assert len(after) == len(before) == 4
    assert max(after) == pytest.approx(max(before), rel=0.15)
    run("rekey", tmp_path / "cut.nra", "-o", tmp_path / "one.nra", "--volume-size", "1MB")
    assert list(files_of(tmp_path / "one.nra")) == [""]
