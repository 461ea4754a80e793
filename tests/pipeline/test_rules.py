"""The disk budget, trials, estimates, and the conditions that fail a build."""

import json

import pytest

import nra_writer
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.estimate import estimate
from tests.support.archives import pack, photo, write_files, write_shards, write_tar
from tests.support.builds import Recorder, Store, build, plan
from tests.support.servers import serve_folder


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    write_shards(folder, range(30), size=20_000)
    with serve_folder(folder) as server:
        yield f"{server.url}/s{{000..029}}.tar"


def test_the_work_folder_stays_within_a_budget_far_below_the_dataset(shards, tmp_path):
    sizes = []
    steps = Recorder(after_each=lambda: sizes.append(size_of(tmp_path / "work")))
    files = build(shards, tmp_path, steps, archive={"volume_size": "300kB"}, run={"disk_budget": "1.5MB"})
    assert max(sizes) <= 1_500_000 < sum(map(len, files)) / 3
    assert len(steps.did("fetch")) == 30
    assert not list((tmp_path / "work/downloads").iterdir())
    assert steps.labels.index("commit volumes") < steps.labels.index("fetch s010.tar")


def test_a_budget_that_cannot_hold_a_volume_says_what_it_takes(shards, tmp_path):
    with pytest.raises(nra_writer.BuildError, match=r"budget of 1\.5 MB is too small: going on takes at least"):
        build(shards, tmp_path, run={"disk_budget": "1.5MB"})


def test_commits_keep_their_distance(shards, tmp_path):
    store, steps = Store(tmp_path / "a.volumes"), Recorder()
    store.commit_interval = 1000
    assert len(build(shards, tmp_path, steps, store, archive={"volume_size": "300kB"})) == 31
    assert steps.did("commit") == ["volumes"] * 2


def test_a_trial_fetches_little_skips_expectations_and_has_another_name(shards, tmp_path):
    steps = Recorder()
    build(shards, tmp_path, steps, limit=15, expect={"samples": 360})
    assert len(nra_writer.open(tmp_path / "a.nra")) == 15
    assert steps.did("fetch") == steps.did("convert") == ["s000.tar", "s001.tar"]
    assert plan(shards, tmp_path, limit=15).file_name == "test-first15.enc.nra"


def test_an_estimate_from_one_shard_is_close_to_the_build(shards, tmp_path):
    settings = {"archive": {"volume_size": "300kB"}}
    found = estimate(plan(shards, tmp_path, **settings))
    assert not list((tmp_path / "work").iterdir())
    files = build(shards, tmp_path, **settings)
    assert (found.samples, found.volumes, found.warnings) == (360, len(files) - 1, [])
    assert 1 <= found.archive_bytes / sum(map(len, files)) < 1.15
    assert "samples       about 360" in str(found)
    assert "too small" in estimate(plan(shards, tmp_path, run={"disk_budget": "1MB"})).warnings[0]


def test_an_estimate_sets_the_bytes_against_the_hubs_storage(shards, tmp_path):
    real = plan(shards, tmp_path)
    real.tasks[:] = real.tasks * 20_000
    assert "past a free Hub account's private storage" in estimate(real).warnings[0]


def test_progress_has_shards_a_rate_and_the_time_left(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("nra_writer.pipeline.coordinator.tracker._SECONDS_BETWEEN_REPORTS", 0)
    said = []
    run_build(plan(shards, tmp_path), Recorder(), Store(tmp_path / "v"), on_progress=said.append)
    midway = next(str(progress) for progress in said if progress.stage == "converting" and progress.fraction > 0.3)
    assert all(part in midway for part in ("of 30 shards", "B/s", "left"))


@pytest.mark.parametrize(
    ("expect", "said"),
    [
        ({"samples": 3}, "2 samples, and expect.samples is 3"),
        ({"min_samples": 3}, "expect.min_samples is 3"),
        ({"splits": {"train": 1}}, "the splits {'train': 2}"),
        ({"fields": ["image", "text"]}, "expect.fields also has text"),
        ({"labels": 101}, "2 labels, and expect.labels is 101"),
        ({"tensors": 1}, "0 tensors"),
    ],
)
def test_a_build_that_differs_from_its_expectations_fails(tmp_path, expect, said):
    source = write_files(tmp_path / "in", {"train/cat/1.jpg": photo(1), "train/dog/2.jpg": photo(2)})
    with pytest.raises(nra_writer.BuildError) as error:
        pack(source, tmp_path / "a.nra", expect=expect)
    assert said in str(error.value)
    assert not (tmp_path / "a.nra").exists()
    pack(source, tmp_path / "a.nra", expect={"samples": 2, "splits": {"train": 2}, "fields": ["image"], "labels": 2})


def with_bad_images(folder, good, bad):
    return write_files(
        folder, {f"{n}.bin": b"%d" % n for n in range(good)} | {f"x{n}.jpg": photo(n) for n in range(bad)}
    )


@pytest.mark.parametrize(
    ("good", "bad", "limit", "passes"),
    [
        (5, 10, None, True),
        (5, 11, None, False),
        (1188, 12, None, True),
        (9, 1, 0, False),
        (9, 1, "10%", True),
        (8, 1, "10%", False),
    ],
)
def test_the_limit_on_rejects(tmp_path, good, bad, limit, passes):
    source = with_bad_images(tmp_path / "in", good, bad)
    if passes:
        assert pack(source, tmp_path / "a.nra", normalize={}, max_rejected=limit).rejected == bad
    else:
        with pytest.raises(nra_writer.BuildError, match=r"(?s)past the limit.*x0: .*remarks\.jsonl.*--max-rejected"):
            pack(source, tmp_path / "a.nra", normalize={}, max_rejected=limit)
    listed = [json.loads(line) for line in (tmp_path / ".a.nra.work/remarks.jsonl").read_text().splitlines()]
    assert len([line for line in listed if line["what"] == "rejected" and line["shard"] and line["reason"]]) == bad
    assert (tmp_path / "a.nra").exists() == passes


def test_rejects_are_checked_as_the_build_runs(shards, tmp_path):
    steps = Recorder()
    with pytest.raises(nra_writer.BuildError, match="past the limit"):
        build(shards, tmp_path, steps, normalize={})
    assert len(steps.did("convert")) <= 5


@pytest.mark.parametrize("budget", ["1GB", "200kB", "170kB", "150kB"])
def test_damaged_shards_fail_the_build_once_the_others_are_done(tmp_path, budget):
    write_shards(tmp_path / "in", range(12))
    for name in ("s001.tar", "s009.tar"):
        (tmp_path / "in" / name).write_bytes((tmp_path / "in" / name).read_bytes()[:9000])
    steps, settings = Recorder(), {"archive": {"volume_size": 10_000}, "run": {"disk_budget": budget}}
    with pytest.raises(nra_writer.SourceError, match=r"(?s)2 of 12 shards.*s001\.tar.*s009\.tar"):
        build(tmp_path / "in", tmp_path / "out", steps, **settings)
    assert len(steps.did("convert")) == 12
    write_shards(tmp_path / "in", [1, 9])
    build(tmp_path / "in", tmp_path / "out", steps := Recorder(), **settings)
    assert len(nra_writer.open(tmp_path / "out/a.nra")) == 144
    assert budget != "1GB" or steps.did("convert") == ["s001.tar", "s009.tar"]


def test_a_source_whose_records_are_all_left_out_is_an_error(tmp_path):
    write_tar(tmp_path / "in/0.tar", {"a.jpg": photo(1)})
    with pytest.raises(nra_writer.SourceError, match="gave no samples"):
        pack(tmp_path / "in", tmp_path / "a.nra", normalize={})
