"""A purge leaves the volumes that do not hold its samples as they are, on every kind of target."""

import pytest

import nra_reader
from nra_writer import publish
from nra_writer.publish.volumes import TargetVolumes
from tests.support.archives import photo, samples_of, write_tar
from tests.support.builds import build


@pytest.fixture
def uploaded(monkeypatch):
    """The names of the volumes that builds hand to a target."""
    names = []
    upload = TargetVolumes.upload

    def record(self, name, path):
        names.append(name)
        upload(self, name, path)

    monkeypatch.setattr(TargetVolumes, "upload", record)
    return names


def write_photos(project, seeds_by_volume):
    for number, seeds in enumerate(seeds_by_volume):
        members = {f"{row}.jpg": photo(seed) for row, seed in enumerate(seeds)}
        write_tar(project.folder / f"sources/set/s{number}.tar", members)


def purge(project, place, *keys):
    publish.purge_samples("set", keys, place.target, project.work / "purge", dry_run=False)
    found = publish.audit(place.target, "full")
    assert (found.problems, found.unchecked) == ([], [])


def names_of(address):
    with nra_reader.open(address) as archive:
        return [volume.name for volume in archive.info.volumes]


def test_every_version_keeps_its_other_volumes_and_their_receipts(project, place, uploaded):
    write_photos(project, ["aX", "bc", "dX", "e"])
    manifest = project.manifest("set", archive={"volume_size": 100}, normalize={"check": "none"})
    project.release(project.release_file("set"), "v1", place)
    write_tar(project.folder / "sources/set/s4.tar", {"0.jpg": photo("f")})
    project.publish(manifest, place)
    tags = [None, "v1"] if place.hub else [None, "v1", "previous"]
    before = {tag: names_of(place.at("set.enc.nra", tag)) for tag in tags}
    listed = place.catalogue().archives["set.enc.nra"].volumes
    files = place.files()
    uploaded.clear()

    purge(project, place, "s0/0", "s3/0")
    rewritten, *kept = place.catalogue().archives["set.enc.nra"].volumes
    assert kept == [listed[1], listed[2], listed[4]]
    assert [bool(volume.receipt) for volume in (rewritten, *kept)] == [False, True, True, True]
    assert set(uploaded) == {rewritten.name}
    assert place.volumes("set.enc.volumes") == {volume.name for volume in (rewritten, *kept)}
    for path in (f"set.enc.volumes/{volume.name}" for volume in kept):
        assert place.files()[path] == files[path]
    for tag, names in before.items():
        assert names_of(place.at("set.enc.nra", tag)) == [rewritten.name, *names[1:3], *names[4:]]

    write_tar(project.folder / "sources/set/s5.tar", {"0.jpg": photo("g")})
    later = samples_of(project.publish(manifest, place).address)
    assert list(later) == ["s0/1", "s1/0", "s1/1", "s2/0", "s2/1", "s4/0", "s5/0"]


def test_volumes_that_were_filled_in_turn_are_kept(project, place, uploaded, tmp_path):
    write_photos(project, ["aX", "bc", "dX", "ef"])
    build(project.folder / "sources/set", tmp_path, cut_by_name=False, archive={"volume_size": 100})
    (tmp_path / "a.volumes").rename(tmp_path / "set.enc.volumes")
    publish.publish_packed((tmp_path / "a.nra").rename(tmp_path / "set.enc.nra"), place.target)
    before = names_of(place.at("set.enc.nra"))
    uploaded.clear()
    purge(project, place, "s0/0")
    after = names_of(place.at("set.enc.nra"))
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, True, False, True]
    assert sorted(uploaded) == sorted(after[::2])
    assert place.volumes("set.enc.volumes") == set(after)


def test_grouped_rows_keep_their_other_volumes_down_to_the_last(project, place, uploaded):
    project.source("set", count=2, shards=3)
    project.publish(project.manifest("set", archive={"volume_size": 100, "rows": "grouped"}), place)
    address = place.at("set.enc.nra")
    before = names_of(address)
    keys = list(samples_of(address))
    uploaded.clear()
    purge(project, place, keys[2])
    assert names_of(address) == [before[0], *uploaded, before[2]]
    purge(project, place, keys[0], keys[1], keys[3])
    assert (names_of(address), list(samples_of(address))) == (before[2:], keys[4:])
