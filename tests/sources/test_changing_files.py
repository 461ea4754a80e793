"""A file that is not as it was listed stops the build."""

import os

import numpy as np
import pytest
from safetensors.numpy import save

import nra_writer
from nra_reader.errors import SourceError
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.tasks.convert import convert
from nra_writer.pipeline.tasks.fingerprint import fingerprint_shard
from nra_writer.sources.detection import propose
from tests.sources.test_private_files import tarred
from tests.support.sources import listed, manifest_for, picture, write, zipped

PHOTOS = {"1.jpg": picture(1), "2.jpg": picture(2)}
LABELS = {"labels.csv": "file_name,stars\n1.jpg,1\n2.jpg,2\n"}
# The files, the path of the source, its settings, and the file that changes.
SOURCES = {
    "folder": (PHOTOS, "", {}, "2.jpg"),
    "large file": ({"a.bin": bytes(9 << 20)}, "", {}, "a.bin"),
    "zip": ({"a.zip": zipped(PHOTOS)}, "", {}, "a.zip"),
    "shard": ({"a.tar": tarred(PHOTOS)}, "", {"salvage": True}, "a.tar"),
    "table": ({"a.jsonl": '{"n": 1}\n{"n": 2}\n'}, "", {}, "a.jsonl"),
    "paths in a table": (PHOTOS | LABELS, "labels.csv", {}, "2.jpg"),
    "lines": ({"a.txt": "one\ntwo\n"}, "", {"unit": "line"}, "a.txt"),
    "model": ({"a.safetensors": save({"w": np.ones(2)})}, "", {}, "a.safetensors"),
}


def overwrite(path):
    """As `rsync --inplace -t` does, this keeps the file's size and its time of modification."""
    status, content = path.stat(), path.read_bytes()
    # The clock of a file system ticks in milliseconds.
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(content[:-2] + b"3\n")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def planned(tmp_path, name, transform=None, **sections):
    files, path, settings, _ = SOURCES[name]
    source = write(tmp_path / "in", files) / path
    manifest = manifest_for(source, {"archive": {"encrypt": False}, **sections}, **settings)
    plan = plan_build(manifest, tmp_path / "work", None, transform=transform)
    plan.context.work.parts.mkdir(parents=True)
    return plan


@pytest.mark.parametrize("change", [overwrite, os.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("name", SOURCES)
def test_a_change_after_the_listing_leaves_no_finished_work(tmp_path, name, change):
    plan, changing = planned(tmp_path, name), SOURCES[name][3]
    change(tmp_path / "in" / changing)
    for step in (convert, fingerprint_shard):
        with pytest.raises(SourceError, match=f"{changing} (changed|was removed) during the build"):
            step(plan.context, plan.tasks[0])
    assert not list(plan.work.rglob("*.receipt"))


@pytest.mark.parametrize("name", SOURCES)
def test_a_change_while_a_shard_is_read_stops_the_build(tmp_path, name):
    files, path, settings, changing = SOURCES[name]
    changed = str(write(tmp_path / "in", files) / changing)
    size = os.path.getsize(changed)

    def append(sample):
        # A file that grew with every sample would never end.
        if os.path.getsize(changed) == size:
            with open(changed, "ab") as file:
                file.write(b"\0")
        return sample

    with pytest.raises(SourceError, match=f"{changing} changed during the build"):
        nra_writer.pack(tmp_path / "in" / path, tmp_path / "a.nra", transform=append, workers=1, **settings)
    assert not (tmp_path / "a.nra").exists()


@pytest.mark.parametrize("left", ["", "file_name,stars\n1.jpg,1\n"])
def test_a_table_of_labels_that_is_cut_while_the_listing_reads_it_stops_the_build(tmp_path, monkeypatch, left):
    locate = propose.locate

    def locate_then_cut(*arguments):
        found = locate(*arguments)
        write(tmp_path, {"labels.csv": left})
        return found

    monkeypatch.setattr(propose, "locate", locate_then_cut)
    with pytest.raises(SourceError, match=r"labels\.csv changed during the build"):
        listed(write(tmp_path, PHOTOS | LABELS))
