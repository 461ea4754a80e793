"""A rerun redoes only what is unfinished or changed, and ends with a fresh build's bytes."""

import threading
from concurrent.futures import CancelledError

import pytest

import nra_writer
from nra_reader.errors import AlreadyRunningError
from nra_reader.format import blocks
from nra_writer.pipeline.cleaning import clean_up
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.places import locked
from tests.support.archives import flip, photo, samples_of, write_files, write_shards, write_tar
from tests.support.builds import Killed, Recorder, Store, build, plan
from tests.support.hub import HubStandIn

# Two shards a volume, filled in turn as those of a stream are. test_changes.py has volumes that are cut by names.
SMALL = {"archive": {"volume_size": 30_000}, "cut_by_name": False}


@pytest.fixture
def source(tmp_path):
    write_shards(tmp_path / "in", range(7))
    return tmp_path / "in"


def rerun(source, tmp_path, **sections):
    steps = Recorder()
    sections = SMALL | sections
    assert build(source, tmp_path / "out", steps, **sections) == build(source, tmp_path / "fresh", **sections)
    return steps


def finish(source, tmp_path):
    build(source, tmp_path / "out", **SMALL)
    clean_up(plan(source, tmp_path / "out", **SMALL))


def test_after_a_kill_at_any_step_no_shard_is_converted_twice(source, tmp_path):
    whole = Recorder()
    expected = build(source, tmp_path / "fresh", whole, **SMALL)
    assert len(expected) == 5
    for number in range(1, len(whole.labels) + 1):
        first, second = Recorder(kill_at=number), Recorder()
        with pytest.raises(Killed):
            build(source, tmp_path / str(number), first, **SMALL)
        assert build(source, tmp_path / str(number), second, **SMALL) == expected
        assert sorted(first.did("convert") + second.did("convert")) == sorted(whole.did("convert"))


def test_an_unchanged_source_redoes_only_the_root(source, tmp_path):
    finish(source, tmp_path)
    assert not list((tmp_path / "out/work").rglob("*.nra"))
    assert rerun(source, tmp_path).did("assemble") == ["the root"]


def test_shards_added_at_the_end_redo_the_last_volume_and_the_root(source, tmp_path):
    finish(source, tmp_path)
    write_shards(source, [7, 8])
    steps = rerun(source, tmp_path)
    assert steps.did("convert") == ["s006.tar", "s007.tar", "s008.tar"]
    assert steps.did("assemble") == ["volume 3", "volume 4", "the root"]


def test_an_edited_shard_redoes_from_its_volume(source, tmp_path):
    finish(source, tmp_path)
    write_shards(source, [4], size=2001)
    assert rerun(source, tmp_path).did("convert") == ["s004.tar", "s005.tar", "s006.tar"]


def test_a_source_that_shrinks_to_one_volume_becomes_one_file(source, tmp_path):
    finish(source, tmp_path)
    for path in sorted(source.iterdir())[2:]:
        path.unlink()
    assert rerun(source, tmp_path).did("assemble") == ["volume 0"]


@pytest.mark.parametrize("setting", [{"opaque_names": False}, {"drop_duplicates": "media"}, {"encrypt": False}])
def test_a_changed_setting_is_noticed(source, tmp_path, setting):
    finish(source, tmp_path)
    assert "volume 0" in rerun(source, tmp_path, archive=SMALL["archive"] | setting).did("assemble")


def test_a_file_edited_between_a_kill_and_the_rerun_is_read_again(tmp_path):
    source = write_files(tmp_path / "in", {"train/a.jpg": photo(1), "test/b.jpg": photo(2)})
    with pytest.raises(Killed):
        build(source, tmp_path / "out", Recorder(kill_at=2), **SMALL)
    write_files(source, {"test/b.jpg": photo(3)})
    assert len(rerun(source, tmp_path).did("convert")) == 1
    assert samples_of(tmp_path / "out/a.nra")["test/b"]["image"] == photo(3)


def test_a_volume_that_the_target_lost_is_the_only_one_redone(source, tmp_path):
    finish(source, tmp_path)
    (tmp_path / "out/a.volumes" / nra_writer.open(tmp_path / "out/a.nra").info.volumes[1].name).unlink()
    steps = rerun(source, tmp_path)
    assert (steps.did("convert"), steps.did("upload")) == (["s002.tar", "s003.tar"], ["volume 1"])


def test_volumes_after_one_that_comes_out_differently_are_not_kept(source, tmp_path, monkeypatch):
    finish(source, tmp_path)
    (tmp_path / "out/a.volumes" / nra_writer.open(tmp_path / "out/a.nra").info.volumes[0].name).unlink()
    # As another version of the compressor would, this moves the blocks that later volumes point to.
    compress = blocks.compress
    monkeypatch.setattr(blocks, "compress", lambda content, level: compress(content, level) + b"\0" * (level < 0))
    assert len(rerun(source, tmp_path).did("convert")) == 7


@pytest.mark.parametrize(
    "pattern", ["parts/*.blocks", "parts/*.receipt", "volumes/00000.*", "volumes/*.ledger", "volumes/*.nra"]
)
def test_damaged_work_is_done_again(source, tmp_path, pattern):
    with pytest.raises(Killed):
        build(source, tmp_path / "out", Recorder(kill_at="upload volume 1"), **SMALL)
    damaged = [path for path in (tmp_path / "out/work").glob(pattern) if path.stat().st_size]
    assert damaged
    for path in damaged:
        flip(path, path.stat().st_size // 2)
    rerun(source, tmp_path)


def test_a_receipt_of_a_newer_version_is_refused_by_name(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(receipts, "RECEIPT_VERSION", 2)
        finish(source, tmp_path)
    with pytest.raises(nra_writer.BuildError, match=r"00000\.receipt has receipt version 2"):
        build(source, tmp_path / "out", **SMALL)


def test_a_rerun_keeps_the_first_runs_commit_and_the_next_build_follows_the_branch(source, tmp_path, monkeypatch):
    with HubStandIn(tmp_path / "hub") as hub:
        hub.patch(monkeypatch)
        hub.add_repo("me/shards", {path.name: path for path in source.iterdir()})
        address = "hf://datasets/me/shards"
        with pytest.raises(Killed):
            build(address, tmp_path / "out", Recorder(kill_at="assemble volume 1"), **SMALL)
        hub.commit("me/shards", {"s100.tar": write_tar(tmp_path / "new.tar", {"x.jpg": photo(0)})})
        build(address, tmp_path / "out", **SMALL)
        assert len(nra_writer.open(tmp_path / "out/a.nra")) == 84
        clean_up(plan(address, tmp_path / "out", **SMALL))
        build(address, tmp_path / "out", **SMALL)
        assert len(nra_writer.open(tmp_path / "out/a.nra")) == 85


def test_the_recipe_follows_what_decides_the_bytes(source, tmp_path):
    def recipe(**sections):
        return plan(source, tmp_path, **sections).recipe

    before = recipe()
    assert before == recipe(run={"workers": 1}, description="new words", schedule={"cron": "0 0 * * *"})
    assert (
        len({before, recipe(**SMALL), recipe(normalize={}), recipe(archive={"encrypt": False}), recipe(limit=5)}) == 5
    )
    write_shards(source, [7])
    assert recipe() != before


def test_stopping_keeps_the_receipts(source, tmp_path):
    stop = threading.Event()
    (tmp_path / "out").mkdir()
    steps = Recorder(after_each=stop.set)
    with pytest.raises(CancelledError):
        run_build(plan(source, tmp_path / "out", **SMALL), steps, Store(tmp_path / "out/a.volumes"), stop=stop)
    assert 0 < len(rerun(source, tmp_path).did("convert")) == 7 - len(steps.did("convert"))


def test_a_work_folder_has_one_build_at_a_time(tmp_path):
    with (
        locked(tmp_path / "work"),
        pytest.raises(AlreadyRunningError, match="Another build"),
        locked(tmp_path / "work"),
    ):
        pass
    with locked(tmp_path / "work"):
        assert (tmp_path / "work").is_dir()
