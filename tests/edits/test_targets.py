"""Edits of a published archive, on every kind of target, and what builds, releases and purges make of them."""

import pytest

import nra_writer
from nra_reader.errors import AlreadyRunningError, UsageError
from nra_writer import compact, edit, publish
from nra_writer.publish.guards import ReplacementRefusedError
from tests.support.archives import write_files
from tests.support.edits import by_key, embed, info_of, read, vector_of, write_photos
from tests.support.made_data import picture


def published(project, place, **keys):
    write_photos(project.folder / "sources/set")
    manifest = project.manifest("set", **keys)
    project.publish(manifest, place)
    return manifest, place.at(manifest.file_name)


def assert_sound(place):
    found = publish.audit(place.target, "full")
    assert (found.problems, found.unchecked) == ([], [])


def purge(project, place, *keys):
    return publish.purge_samples("set", keys, place.target, project.work / "purge", dry_run=False)


@pytest.mark.parametrize("volume_size", ["8GB", 10_000])
def test_an_edit_stores_no_photo_again(project, place, tmp_path, volume_size):
    manifest, address = published(project, place, archive={"volume_size": volume_size})
    before = place.files()
    edit(address, update={"train/cat/0": {"label": "dog"}}, drop="test/cat/0", columns={"embedding": embed})
    edit(address, append=write_photos(tmp_path / "day", [7], ["train"]), columns={"embedding": embed})
    samples = by_key(address)
    assert (len(samples), samples["train/cat/0"]["label"]) == (13, 1)
    assert all(sample["embedding"][1] == vector_of(sample["image"]).tolist() for sample in samples.values())
    assert {content for name, content in before.items() if name.endswith(".nra")} < set(place.files().values())
    assert place.catalogue().kept == {}
    assert place.catalogue().archives["set.enc.nra"].counts.samples == 13
    assert "nra-pipeline compact" in place.card()
    assert_sound(place)

    # A build whose source is as it was leaves the edits alone.
    assert not project.publish(manifest, place).changed
    compact(address)
    assert by_key(address) == samples
    assert place.volumes("set.enc.volumes") == {volume.name for volume in info_of(address).volumes}
    assert_sound(place)


def test_of_two_edits_at_once_one_is_refused(project, place, tmp_path, monkeypatch):
    _, address = published(project, place)

    def rival(progress):
        """Edit the archive as another machine would, with a cache of its own."""
        if len(read(address)) == 12:
            with monkeypatch.context() as patch:
                patch.setenv("XDG_CACHE_HOME", str(tmp_path / "other-machine"))
                edit(address, drop="test/dog/0")

    with pytest.raises(AlreadyRunningError, match="changed by another run"):
        edit(address, update={"train/cat/0": {"label": "dog"}}, on_progress=rival)
    assert (len(read(address)), by_key(address)["train/cat/0"]["label"]) == (11, 0)
    edit(address, update={"train/cat/0": {"label": "dog"}})
    assert_sound(place)


@pytest.mark.parametrize("volume_size", ["8GB", 10_000])
def test_a_packed_archive_in_a_bucket(bucket, tmp_path, monkeypatch, volume_size):
    address = bucket.at("a.nra")
    nra_writer.pack(write_photos(tmp_path / "in"), address, volume_size=volume_size)

    def rival(progress):
        if len(read(address)) == 12:
            with monkeypatch.context() as patch:
                patch.setenv("XDG_CACHE_HOME", str(tmp_path / "other-machine"))
                edit(address, drop="test/dog/0")

    with pytest.raises(AlreadyRunningError):
        edit(address, columns={"embedding": embed}, on_progress=rival)
    edit(address, columns={"embedding": embed})
    samples = read(address)
    assert (len(samples), info_of(address).missing) == (11, {})
    compact(address)
    assert read(address) == samples
    assert len(bucket.listing()) == 1 + len(info_of(address).volumes)
    nra_writer.verify(address, "full").require()


def test_nothing_discards_edits_unless_it_is_told_to(project, in_folder, tmp_path):
    manifest, address = published(project, in_folder)
    edit(address, drop="train/cat/0")
    with pytest.raises(ReplacementRefusedError, match="edited by hand"):
        project.release(project.release_file("set", plain=["set"]), "v1", in_folder)
    with pytest.raises(ReplacementRefusedError, match=r"set\.enc\.nra was edited by hand"):
        project.publish(project.manifest("set", archive={"encrypt": False}), in_folder)
    nra_writer.pack(project.folder / "sources/set", tmp_path / "set.nra")
    with pytest.raises(ReplacementRefusedError, match="edited by hand"):
        publish.publish_packed(tmp_path / "set.nra", in_folder.target)
    write_photos(project.folder / "sources/set", [7])
    compact(address)
    with pytest.raises(ReplacementRefusedError, match="edited by hand"):
        project.publish(manifest, in_folder)
    assert "train/cat/0" not in by_key(address)
    project.publish(manifest, in_folder, replace=True)
    assert len(read(address)) == 16


def test_an_edited_archive_is_published_with_its_layers(photos, place):
    for key in ("train/cat/0", "train/cat/1"):
        edit(photos, drop=key, columns={"embedding": embed})
        publish.publish_packed(photos, place.target)
        assert read(place.at("photos.enc.nra")) == read(photos)
    assert_sound(place)


def test_a_release_never_changes(project, place):
    published(project, place)
    project.release(project.release_file("set"), "v1", place)
    with pytest.raises(UsageError, match="never changes"):
        edit(place.at("set.enc.nra", "v1"), drop="train/cat/0")


def test_samples_are_not_appended_unconverted(project, in_folder, tmp_path):
    _, address = published(project, in_folder, normalize={"images": {"max_side": 32}})
    with pytest.raises(UsageError, match="converts the samples"):
        edit(address, append=write_photos(tmp_path / "day", [7]))


def test_a_purge_reaches_into_every_layer(project, place, tmp_path):
    _, address = published(project, place, archive={"encrypt": False, "volume_size": 10_000})
    quiet = {"announce": lambda text: None}
    edit(address, append=write_photos(tmp_path / "day", [7], ["train"]), columns={"embedding": embed}, **quiet)
    old = by_key(address)
    edit(address, update={"train/cat/0": {"image": picture("new")}}, drop="train/cat/1", columns={"embedding": embed})
    expected = by_key(address)
    erased = [old[key]["image"] for key in ("train/cat/0", "train/cat/1", "train/dog/7")] + [picture("new")]
    volumes = place.volumes("set.volumes")

    purge(project, place, "train/cat/0", "train/cat/1", "train/dog/7")
    del expected["train/cat/0"], expected["train/dog/7"]
    assert by_key(address) == expected
    assert volumes & place.volumes("set.volumes")
    for name, content in place.files().items():
        if name.startswith("set.volumes/") and not info_of(place.at(name)).volumes:
            with nra_writer.open(place.at(name)) as volume:
                stored = b"".join(map(volume.read_file, volume.file_ids()))
            assert not any(photo in stored or vector_of(photo).tobytes() in stored for photo in erased)
            assert b"train/cat/1" not in content
    assert_sound(place)

    # A purged sample does not come back by an append.
    again = write_files(tmp_path / "again", {"test/cat/a.jpg": erased[1], "test/dog/b.jpg": picture("other")})
    assert edit(address, append=again).appended == 1
