"""The engine with its work folder in a real S3 server. Each run is on a new machine, with an empty disk."""

import pickle
import tempfile
from itertools import count

import pytest

from nra_reader.errors import AlreadyRunningError, BuildError
from nra_reader.files import write_whole
from nra_reader.format.keys import writing_key
from nra_writer.pipeline.cleaning import clean_up
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.executors import scratch
from nra_writer.pipeline.executors.choice import runner_for
from nra_writer.pipeline.executors.runner import Step
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.state import lease
from nra_writer.pipeline.state.mirror import work_path
from nra_writer.pipeline.state.places import locked
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.sources.base import Download
from tests.support.archives import manifest_for, photo, write_files, write_shards
from tests.support.builds import Killed, Recorder, Store, build

pytestmark = pytest.mark.slow

VOLUMES = {"archive": {"volume_size": 30_000}}


@pytest.fixture
def new_machine(bucket, tmp_path, monkeypatch):
    machines = count()

    def work_folder():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"machine-{next(machines)}"))
        return work_path(bucket.at("work"))

    return work_folder


@pytest.fixture
def source(tmp_path):
    write_shards(tmp_path / "source", range(5))
    return tmp_path / "source"


def run(source, work, store, executor, limit=None, **sections):
    plan = plan_build(manifest_for(source, **sections), work, writing_key(None, may_create=False), limit=limit)
    built = run_build(plan, executor, store)
    assert not [path for path in work.rglob("*") if path.suffix in (".blocks", ".nra")]
    plan.context.work.local_copies([built.root])
    return plan, [built.root.read_bytes(), *((store.folder / one.name).read_bytes() for one in built.volumes)]


@pytest.mark.parametrize("options", [{}, VOLUMES, {"limit": 15}, VOLUMES | {"quality": {"leaks": "drop"}}])
def test_the_bytes_are_those_of_a_local_build_and_no_sample_stays(bucket, new_machine, source, tmp_path, options):
    plan, found = run(source, new_machine(), Store(tmp_path / "store"), Recorder(), **options)
    assert found == build(source, tmp_path / "local", **options)
    clean_up(plan)
    assert not [path for path in bucket.listing() if path.endswith((".blocks", ".nra", ".plan")) or "/parts/" in path]


@pytest.mark.parametrize("step", [1, 3, 6, 8, 9])
def test_a_killed_coordinator_resumes_from_the_bucket_alone(new_machine, source, tmp_path, step):
    store, first, second = Store(tmp_path / "store"), Recorder(kill_at=step), Recorder()
    with pytest.raises(Killed):
        run(source, new_machine(), store, first, **VOLUMES)
    assert run(source, new_machine(), store, second, **VOLUMES)[1] == build(source, tmp_path / "local", **VOLUMES)
    assert sorted(first.did("convert") + second.did("convert")) == sorted(path.name for path in source.iterdir())


def test_damaged_work_is_done_again_and_samples_are_never_in_clear(bucket, new_machine, source, tmp_path):
    store, second = Store(tmp_path / "store"), Recorder()
    with pytest.raises(Killed):
        run(source, new_machine(), store, Recorder(kill_at=3))
    files, tar = bucket.files(), min(source.iterdir()).read_bytes()
    assert tar[1000:1032] != bytes(32)
    assert tar[1000:1032] not in b"".join(files.values())
    path = min(path for path in files if path.endswith(".blocks"))
    bucket.write({path: files[path][::-1]})
    assert run(source, new_machine(), store, second)[1] == build(source, tmp_path / "local")
    assert len(second.did("convert")) == 3


def test_a_second_coordinator_is_kept_out_until_the_first_is_silent(bucket, new_machine, source, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    with locked(new_machine()):
        with pytest.raises(AlreadyRunningError, match="s3://"), locked(new_machine()):
            pass
        held = bucket.read("work/.nra-pipeline/lease")
    bucket.write({"work/.nra-pipeline/lease": held})
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1)
    with locked(work := new_machine()):
        plan = plan_build(manifest_for(source), work, writing_key(None, may_create=False))
        bucket.write({"work/.nra-pipeline/lease": b"another"})
        with pytest.raises(BuildError, match="Another build took over"):
            clean_up(plan)


def test_a_worker_neither_writes_nor_deletes_once_its_build_has_lost_the_lease(bucket, new_machine, source):
    with locked(work := new_machine()):
        plan = plan_build(manifest_for(source), work, writing_key(None, may_create=False))
        # As a step carries it to another process.
        context = pickle.loads(pickle.dumps(plan.context))
        theirs, runner = context.work, runner_for(context, Recorder())
        part = theirs.part_file("first", "receipt")

        def write_in_time(context):
            write_whole(context.work.part_file("first", "receipt"), b"in time")

        def outlast_the_lease(context):
            bucket.write({"work/.nra-pipeline/lease": b"another"})
            write_whole(context.work.part_file("first", "receipt"), b"too late")

        runner.run(Step("write", write_in_time, outputs=[part]))
        before = bucket.read("work/parts/first.receipt")
        for late in (
            lambda: runner.run(Step("write", outlast_the_lease, outputs=[part])),
            lambda: runner.run(Step("begin", lambda context: pytest.fail("A step began."))),
            lambda: theirs.remove([part]),
            lambda: theirs.clear(theirs.parts),
        ):
            with pytest.raises(BuildError, match="Another build took over"):
                late()
    assert bucket.read("work/parts/first.receipt") == before


def test_a_step_sees_a_plain_folder_with_its_declared_inputs_alone(new_machine, source):
    plan = plan_build(manifest_for(source), new_machine(), writing_key(None, may_create=False))
    work, runner = plan.context.work, runner_for(plan.context, Recorder())
    declared, other = work.part_file("declared", "receipt"), work.part_file("other", "receipt")
    for path in (declared, other):
        with work.writing(path):
            write_whole(path, b"content")

    def look(context):
        return type(context.work), {path.name: path.read_bytes() for path in context.work.parts.iterdir()}

    assert runner.run(Step("look", look, inputs=[declared])) == (WorkFolder, {"declared.receipt": b"content"})


def test_an_encrypted_build_seals_its_work_and_removes_what_a_plain_one_left(bucket, new_machine, tmp_path):
    source = write_files(tmp_path / "photos", {f"hushed-{n % 2}/hushed-{n}.jpg": photo(n, 20_000) for n in range(6)})
    run(source, new_machine(), Store(tmp_path / "plain"), Recorder(), archive={"volume_size": 30_000, "encrypt": False})
    assert b"hushed" in b"".join(bucket.files().values())

    def look():
        for path, content in bucket.files().items():
            assert "hushed" not in path
            assert b"hushed" not in content
            if "/.nra-pipeline/" not in path:
                assert content.startswith(b"NRASEAL1")
                kinds.add(path.rpartition(".")[2])

    kinds, watched = set(), Recorder(after_each=look)
    run(source, new_machine(), Store(tmp_path / "store"), watched, quality={"leaks": "drop"}, **VOLUMES)
    assert kinds >= {"blocks", "receipt", "plan", "ledger", "survey", "names", "nra"}


def test_a_worker_keeps_a_download_that_other_shards_need_and_removes_a_dead_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "nra-worker-dead").mkdir()
    own, _beside, (shared, single) = scratch.Scratch(), scratch.Scratch(), (Download("a", 1), Download("b", 1))
    assert len(list(tmp_path.iterdir())) == 2
    with own.holding([shared, single], keep=[shared]) as paths:
        for path in paths.values():
            path.touch()
    assert (paths[shared].exists(), paths[single].exists()) == (True, False)
    with own.holding([single], keep=[]):
        assert not paths[shared].exists()
