"""`depends_on` and `force`: which finished work of the user's code a later run takes."""

import os
import random
import signal
import subprocess
from pathlib import Path

import pytest

import nra_writer
from nra_reader.errors import PublishError, SourceError, UsageError, UserCodeError
from nra_writer.pipeline import run
from nra_writer.pipeline.cleaning import force_rebuild
from tests.support.commands import NRA_PIPELINE
from tests.support.publishing import FolderPlace, Project
from tests.support.sources import write

STEPS = """
import os
from pathlib import Path

def mark(sample):
    return sample | {"mark": Path("marks/now.txt").read_text()}

def logged(sample):
    with open("calls", "a") as calls:
        print(sample["__key__"], file=calls)
    if sample["__key__"].startswith("test") and Path("kill").exists():
        os.remove("kill")
        os.killpg(0, 9)
    return mark(sample)
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {f"in/{n}.bin": random.Random(n).randbytes(4000) for n in range(30)}
    write(tmp_path, files | {"marking.py": STEPS, "marks/now.txt": "one"})


def set_mark(text):
    Path("marks/now.txt").write_text(text)


def marks(address):
    with nra_writer.open(address) as archive:
        return set(archive.column("mark"))


def pack(**options):
    summary = nra_writer.pack("in", "a.nra", transform="marking:mark", volume_size="40kB", workers=1, **options)
    assert summary.volumes > 2
    return summary.kept_volumes == summary.volumes, marks("a.nra")


def test_without_depends_on_pack_keeps_no_volume():
    pack()
    set_mark("two")
    assert pack() == (False, {"two"})


def test_pack_keeps_volumes_until_a_dependency_changes_or_it_is_forced():
    pack(depends_on="marks")
    assert pack(depends_on="marks") == (True, {"one"})
    set_mark("two")
    assert pack(depends_on="marks") == (False, {"two"})
    pack(depends_on=[])
    set_mark("three")
    assert pack(depends_on=[]) == (True, {"two"})
    assert pack(depends_on=[], force=True) == (False, {"three"})
    assert pack(depends_on=[]) == (True, {"three"})


def test_a_dependency_must_exist_and_must_not_change_during_the_build():
    with pytest.raises(UsageError, match=r"marks/\*\.csv"):
        pack(depends_on="marks/*.csv")
    with pytest.raises(SourceError, match="changed during the build"):
        nra_writer.pack("in", "a.nra", transform=lambda one: set_mark("two") or one, depends_on="marks/*", workers=1)
    assert not os.path.exists("a.nra")


def test_after_the_code_has_raised_the_mended_file_holds_for_every_sample(monkeypatch):
    monkeypatch.setattr(run, "_SMALL_BYTES", 0)
    rows = {"train": [{"n": 1}], "test": [{"n": 2}]}

    def look_up(sample):
        return {"mark": Path("marks/now.txt").read_text().split()[sample["n"] - 1]}

    with pytest.raises(UserCodeError):
        nra_writer.write(rows, "a.nra", transform=look_up, workers=1)
    set_mark("first second")
    nra_writer.write(rows, "a.nra", transform=look_up, workers=1)
    assert marks("a.nra") == {"first", "second"}


@pytest.mark.slow
@pytest.mark.parametrize(("options", "repeats"), [([], False), (["--force"], True)])
def test_a_killed_pack_resumes_unless_it_is_forced(tmp_path, options, repeats):
    write(tmp_path, {"rows/test.jsonl": '{"n": 1}\n', "rows/train.jsonl": '{"n": 2}\n', "kill": ""})
    command = [NRA_PIPELINE, "pack", "rows", "-o", "a.nra", "--transform", "marking:logged", "--workers", "1"]
    # The transform kills its own process group, which is this command's alone.
    assert subprocess.run(command, start_new_session=True).returncode == -signal.SIGKILL
    first = Path("calls").read_text().split()[0]
    subprocess.run([*command, *options], check=True)
    assert len(nra_writer.open("a.nra")) == 2
    assert Path("calls").read_text().split().count(first) == 1 + repeats


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def place(tmp_path):
    return FolderPlace(tmp_path / "published")


def marked(project, **keys):
    return project.manifest(
        "a", source={"path": "in"}, transform="marking:mark", archive={"volume_size": "40kB"}, **keys
    )


def test_without_depends_on_a_build_runs_the_code_and_publishes_only_a_change(project, place):
    project.publish(marked(project), place)
    assert not project.publish(marked(project), place).changed
    set_mark("two")
    assert project.publish(marked(project), place).changed
    assert marks(place.at("a.enc.nra")) == {"two"}


def test_a_published_archive_is_up_to_date_until_a_dependency_changes(project, place):
    for text in ("one", "one", "two"):
        set_mark(text)
        project.publish(marked(project, depends_on=["marks/now.txt"]), place)
    assert (len(project.built), marks(place.at("a.enc.nra"))) == (2, {"two"})


def test_what_a_forced_build_replaced_does_not_come_back_from_another_work_folder(project, place, tmp_path):
    manifest = marked(project, depends_on=[])
    project.publish(manifest, place)
    set_mark("two")
    elsewhere = Project(tmp_path / "elsewhere")
    force_rebuild(elsewhere.work / manifest.file_name)
    elsewhere.publish(manifest, place)
    assert marks(place.at("a.enc.nra")) == {"two"}
    write(tmp_path, {"in/more.bin": b"more"})
    project.publish(manifest, place)
    assert marks(place.at("a.enc.nra")) == {"two"}


def test_without_depends_on_a_release_is_new_only_if_the_code_gives_other_bytes(project, place):
    marked(project)
    release = project.release_file("a")
    first = project.release(release, "{date}", place).record.tag
    for tag in ("{date}", first):
        again = project.release(release, tag, place)
        assert (again.changed, again.record.tag, place.tags()) == (False, first, [first])
    set_mark("two")
    with pytest.raises(PublishError, match="a tag never moves"):
        project.release(release, first, place)
    set_mark("three")
    second = project.release(release, "{date}", place).record.tag
    assert [marks(place.at("a.enc.nra", tag)) for tag in (first, second)] == [{"one"}, {"three"}]
