"""On one machine a block is written once, where its volume wants it, and a killed build still carries on."""

import os
import subprocess
import sys
from concurrent.futures import Future
from threading import Timer

import pytest

from nra_reader.errors import DamagedShardError
from nra_writer.pipeline.coordinator.drafts import Buffer
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.pipeline.tasks import part_blocks
from nra_writer.writer.output import Output
from tests.support.archives import flip, photo, samples_of, write_shards, write_tar
from tests.support.builds import Killed, Recorder, build
from tests.support.commands import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memory that a worker can open")
IN_VOLUMES = {"archive": {"volume_size": 50_000}}


class Local(Recorder):
    is_local = True


class SlowFirstShard(Local):
    """It is heard of only after all the others."""

    def compute(self, label, step, *arguments):
        done = super().compute(label, step, *arguments)
        if label == "convert s000.tar":
            self._first, self._result = Future(), done.result()
            return self._first
        if label == "convert s006.tar":
            Timer(0.01, self._first.set_result, [self._result]).start()
        return done


@pytest.fixture
def source(tmp_path):
    write_shards(tmp_path / "in", range(7))
    return tmp_path / "in"


def parts_in(folder, kind):
    return sorted((folder / "work/parts").glob(f"*.{kind}"))


def test_each_byte_reaches_the_disk_once(tmp_path, monkeypatch):
    write_shards(tmp_path / "in", range(4), samples=40, size=120_000)
    monkeypatch.setattr("nra_writer.writer.output.PIECE_BYTES", 64 * 1024)
    (archive,) = build(tmp_path / "in", tmp_path / "copied")
    rewritten, write = [], Output._write
    monkeypatch.setattr(
        Output, "_write", lambda self, content, at: (rewritten.append(len(content)), write(self, content, at))
    )
    with pytest.raises(Killed):
        build(tmp_path / "in", tmp_path / "killed", Local(kill_at="assemble volume 0"))
    (draft,) = parts_in(tmp_path / "killed", "draft")
    assert draft.samefile(tmp_path / "killed/work/volumes/00000.nra")
    assert draft.read_bytes() == archive
    assert not parts_in(tmp_path / "killed", "blocks")
    assert sum(rewritten) < len(archive) / 100


@pytest.mark.parametrize("sections", [{}, IN_VOLUMES, {"archive": {"drop_duplicates": "media", "encrypt": False}}])
def test_a_kill_at_any_step_ends_in_the_same_bytes(source, tmp_path, sections):
    whole = Local()
    expected = build(source, tmp_path / "fresh", **sections)
    assert build(source, tmp_path / "whole", whole, **sections) == expected
    # How many volumes share a commit depends on the writing thread.
    for number in range(1, len(whole.labels) - len(whole.did("commit")) + 1):
        first, second = Local(kill_at=number), Local()
        with pytest.raises(Killed):
            build(source, tmp_path / str(number), first, **sections)
        assert build(source, tmp_path / str(number), second, **sections) == expected
        # Only what was still in memory is lost.
        assert len(set(first.did("convert")) & set(second.did("convert"))) <= 2 * Local.workers + 1
        assert not list((tmp_path / f"{number}/work/parts").iterdir())


def kill_before_assembling(source, folder):
    with pytest.raises(Killed):
        build(source, folder, Local(kill_at="assemble volume 0"))


def test_a_rerun_takes_from_the_draft_even_the_copies_whose_owner_is_gone(source, tmp_path):
    kill_before_assembling(source, tmp_path / "out")
    assert parts_in(tmp_path / "out", "spare")
    write_tar(source / "s000.tar", {"new.jpg": photo("new", 9000)})
    steps = Local()
    assert build(source, tmp_path / "out", steps) == build(source, tmp_path / "fresh")
    assert steps.did("convert") == ["s000.tar"]
    assert samples_of(tmp_path / "out/a.nra")["s001/010"]["jpg"] == photo("0-1")


@pytest.mark.parametrize("kind", ["draft", "spare", "pieces"])
@pytest.mark.parametrize(
    "harm", [lambda path: flip(path, 200 % path.stat().st_size), lambda path: os.truncate(path, 9), os.unlink]
)
def test_damaged_work_is_done_again(source, tmp_path, kind, harm):
    kill_before_assembling(source, tmp_path / "out")
    harm(parts_in(tmp_path / "out", kind)[0])
    steps = Local()
    assert build(source, tmp_path / "out", steps) == build(source, tmp_path / "fresh")
    assert steps.did("convert")


def test_shards_behind_a_slow_one_go_to_disk_and_keep_the_workers_busy(source, tmp_path):
    with pytest.raises(Killed):
        build(source, tmp_path / "out", SlowFirstShard(kill_at="assemble volume 0"))
    assert (len(parts_in(tmp_path / "out", "pieces")), len(parts_in(tmp_path / "out", "blocks"))) == (5, 2)
    assert build(source, tmp_path / "slow", SlowFirstShard()) == build(source, tmp_path / "fresh")


def test_a_volume_of_several_segments_with_a_hole_has_the_right_digest(tmp_path, monkeypatch):
    write_shards(tmp_path / "in", [0, 1, 3, 4, 5, 6], size=400_000)
    write_shards(tmp_path / "in", [2], size=500_000)
    monkeypatch.setattr(part_blocks, "BUFFER_BYTES", 4_500_000)
    assert build(tmp_path / "in", tmp_path / "out", Local()) == build(tmp_path / "in", tmp_path / "fresh")


def test_shards_past_a_damaged_one_are_kept(source, tmp_path):
    whole = (source / "s001.tar").read_bytes()
    (source / "s001.tar").write_bytes(whole[:7000])
    with pytest.raises(DamagedShardError, match="The others are done"):
        build(source, tmp_path / "out", Local())
    (source / "s001.tar").write_bytes(whole)
    steps = Local()
    assert build(source, tmp_path / "out", steps) == build(source, tmp_path / "fresh")
    assert steps.did("convert") == ["s001.tar"]


def test_a_part_that_outgrows_its_buffer_goes_on_in_a_file(source, tmp_path, monkeypatch):
    write_shards(source, [3], samples=100)
    monkeypatch.setattr(part_blocks, "BUFFER_BYTES", 100_000)
    kill_before_assembling(source, tmp_path / "killed")
    assert len(parts_in(tmp_path / "killed", "blocks")) == 1
    assert build(source, tmp_path / "out", Local()) == build(source, tmp_path / "fresh")


def test_a_late_worker_never_writes_to_a_file_that_took_its_buffers_number(tmp_path):
    buffer, work = Buffer(), WorkFolder(tmp_path)
    with open(tmp_path / "other", "w+b") as other:
        late = buffer.address._replace(path=f"/proc/self/fd/{other.fileno()}")
        buffer.close()
        with part_blocks.BlockFile(work, "part", late) as file:
            file.write([b"block"])
    assert (tmp_path / "other").read_bytes() == b""
    assert list(part_blocks.read_blocks(work, "part", file.start, [5])) == [b"block"]


def test_a_repeated_step_leaves_the_finished_part_in_place(tmp_path):
    work = WorkFolder(tmp_path)
    with part_blocks.BlockFile(work, "part") as file:
        file.write([b"block"])
    with part_blocks.BlockFile(work, "part"):
        assert list(part_blocks.read_blocks(work, "part", file.start, [5])) == [b"block"]


_HELPER_AND_SET_UP = """
import mimetypes, multiprocessing
mimetypes.add_type("text/mine", ".txt")
helpers = []
def step(sample):
    if not helpers:
        helpers.append(multiprocessing.get_context("fork").Pool(1))
    return {"length": helpers[0].apply(len, [sample["txt"]]), "type": mimetypes.guess_type("a.txt")[0]}
"""
_FROM_A_SUBPROCESS = """
import subprocess, nra_writer
sorter = subprocess.Popen(["sort"], stdin=-1, stdout=-1, text=True)
def samples():
    yield from ({"text": line} for line in sorter.communicate("b\\na\\n")[0].split())
nra_writer.write(samples(), "a.nra")
"""


def test_a_transform_may_set_itself_up_and_fork_a_helper(source, tmp_path):
    (tmp_path / "steps.py").write_text(_HELPER_AND_SET_UP)
    options = ["--check", "none", "--workers", "1", "--transform", "steps:step"]
    run("pack", source, "-o", "a.nra", *options, cwd=tmp_path, timeout=120)
    assert [sample["type"] for sample in samples_of(tmp_path / "a.nra").values()] == ["text/mine"] * 84


def test_a_generator_may_read_from_a_subprocess(tmp_path):
    subprocess.run([sys.executable, "-c", _FROM_A_SUBPROCESS], cwd=tmp_path, check=True, timeout=120)
    assert [sample["text"] for sample in samples_of(tmp_path / "a.nra").values()] == ["a", "b"]
