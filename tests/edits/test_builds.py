"""A manifest's `columns`, `update` and `drop`, which every build and release of it keeps."""

import pytest

from nra_reader.errors import BrokenRuleError, UsageError
from nra_writer import publish
from nra_writer.pipeline.cleaning import force_rebuild
from tests.edits.test_targets import assert_sound, purge
from tests.support.archives import write_files
from tests.support.edits import by_key, info_of, read, vector_of, write_photos

EDITS = {
    "columns": {"embedding": {"function": "tests.support.edits:embed", "batch_size": 4}},
    "update": {"train/cat/0": {"label": "dog"}},
    "drop": ["train/cat/1"],
}
NOISE = "import os\ndef noise(samples):\n    return [os.urandom(8).hex() for _ in samples]\n"


def assert_edited(address, samples):
    found = by_key(address)
    assert (len(found), found["train/cat/0"]["label"], "train/cat/1" in found) == (samples, 1, False)
    assert all(sample["embedding"][1] == vector_of(sample["image"]).tolist() for sample in found.values())


@pytest.mark.parametrize("archive", [{}, {"volume_size": 10_000}, {"encrypt": False}], ids=str)
def test_a_build_keeps_its_edits_and_computes_only_what_is_new(project, place, calls, archive):
    source = write_photos(project.folder / "sources/set")
    manifest = project.manifest("set", archive=archive, expect={"fields": ["embedding"]}, **EDITS)
    address = place.at(manifest.file_name)
    project.publish(manifest, place)
    assert_edited(address, 11)
    assert calls.samples() == 11
    assert not project.publish(manifest, place).changed

    write_files(write_photos(source, [7], ["test"]), {"train/dog/8.jpg": (source / "train/dog/0.jpg").read_bytes()})
    project.publish(manifest, place)
    assert_edited(address, 14)
    assert calls.samples() == 2
    assert bool(info_of(address).layers) == manifest.archive.encrypt
    assert_sound(place)
    assert not any(path.is_file() and path.suffix in (".nra", ".sent") for path in project.work.rglob("*"))


def test_a_changed_table_is_applied_without_reading_the_source_again(project, in_folder, monkeypatch):
    write_photos(project.folder / "sources/set")
    write_files(project.folder, {"labels.csv": b"__key__,label\ntrain/cat/0,dog\n", "drop.txt": b"train/cat/1\n"})
    manifest = project.manifest("set", archive={"volume_size": 10_000}, update="labels.csv", drop="drop.txt")
    first = project.publish(manifest, in_folder)
    write_files(project.folder, {"labels.csv": b"__key__,label\ntrain/cat/2,dog\n"})
    monkeypatch.setattr("nra_writer.sources.folder.source.read", None)
    project.publish(manifest, in_folder)
    assert [by_key(first.address)[f"train/cat/{number}"]["label"] for number in (0, 2)] == [0, 1]


def test_a_key_that_the_source_lacks_fails_the_build_but_not_a_trial(project, in_folder):
    write_photos(project.folder / "sources/set")
    manifest = project.manifest("set", drop=["train/cat/9"])
    with pytest.raises(UsageError, match="no sample has: 'train/cat/9'"):
        project.publish(manifest, in_folder)
    assert project.publish(manifest, in_folder, limit=3).entry.counts.samples == 3


def test_a_position_does_not_pass_to_another_row_in_silence(project, in_folder):
    project.publish(project.manifest("set"), in_folder)
    key = read(in_folder.at("set.enc.nra"))[3]["__key__"]
    manifest = project.manifest("set", drop=[key])
    project.publish(manifest, in_folder)
    project.source("set", count=25)
    assert project.publish(manifest, in_folder).entry.counts.samples == 24
    project.source("set", count=25, edition=1)
    with pytest.raises(UsageError, match="that row has changed"):
        project.publish(manifest, in_folder)
    force_rebuild(project.work / manifest.file_name)
    assert project.publish(manifest, in_folder).changed


def test_leaks_are_judged_after_the_edits(project, in_folder):
    source = write_photos(project.folder / "sources/set")
    write_files(source, {"test/cat/9.jpg": (source / "train/cat/0.jpg").read_bytes()})
    with pytest.raises(BrokenRuleError, match="splits overlap"):
        project.publish(project.manifest("set", quality={"leaks": "fail"}, drop=["test/cat/0"]), in_folder)
    result = project.publish(project.manifest("set", quality={"leaks": "fail"}, drop=["test/cat/9"]), in_folder)
    assert result.entry.counts.quality["leaks"] == 0


def test_a_release_compacts_its_plain_copy_and_rebuilds_with_its_columns_as_they_were(project, place, stock, tmp_path):
    write_photos(project.folder / "sources/set")
    write_files(project.folder, {"noisy.py": NOISE.encode()})
    project.manifest("set", **EDITS | {"columns": EDITS["columns"] | {"noise": "noisy:noise"}})
    release = project.release_file("set", plain=["set"])
    project.release(release, "v1", place)
    for file in ("set.nra", "set.enc.nra"):
        assert_edited(place.at(file, "v1"), 11)
    (tmp_path / "plain.nra").write_bytes(place.files("v1")["set.nra"])
    photos = [name for name in stock.BetaArchive(str(tmp_path / "plain.nra")).file_ids() if name.endswith(".jpg")]
    assert [name for name in photos if name.startswith("train/cat/")] == ["train/cat/2.jpg"]
    assert b"train/cat/1." not in place.all_bytes()

    rebuilt = publish.rebuild_release(release, "v1", place.target, project.work / "rebuild", project.build)
    assert rebuilt.ok
    assert "taken as they were: embedding, noise" in str(rebuilt)

    purge(project, place, "train/cat/0", "train/cat/1", "test/dog/0")
    assert len(read(place.at("set.enc.nra", "v1"))) == len(read(place.at("set.nra"))) == 9
    assert publish.rebuild_release(release, "v1", place.target, project.work / "rebuild", project.build).ok
    assert_sound(place)
