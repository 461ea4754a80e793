"""The Croissant metadata of a target, as `mlcroissant` reads it."""

import hashlib
import json

import pytest

import nra_writer
from nra_writer import publish
from nra_writer.publish.upkeep.removal import remove_archive
from tests.support.videos import video

mlcroissant = pytest.importorskip("mlcroissant")

ODD = 'a "b"/../c#d: 猫'


def published(place, folder, name, *, encrypt=False, count=6):
    samples = ({"__split__": "train" if n else "test", ODD: f"{name} {n}", "label": n % 2} for n in range(count))
    nra_writer.write(samples, folder / f"{name}.nra", label_names=[f"{name} cat", ODD], encrypt=encrypt)
    publish.publish_packed(folder / f"{name}.nra", place.target, name=name)


def accepted(files, folder):
    """Return the metadata as mlcroissant loads it, which raises for any error. Each file must be as it is listed."""
    (folder / "croissant.json").write_bytes(files["croissant.json"])
    dataset = mlcroissant.Dataset(folder / "croissant.json")
    assert "@context" not in dataset.metadata.ctx.issues.report()
    for file in dataset.metadata.distribution:
        content = files[file.content_url]
        assert (file.sha256, file.content_size) == (hashlib.sha256(content).hexdigest(), f"{len(content)} B")
    return dataset


def listed(dataset, records, key, value):
    return {row[f"{records}/{key}"]: row[f"{records}/{value}"] for row in dataset.records(records)}


def test_it_follows_the_plain_archives_and_says_nothing_of_an_encrypted_one(place, tmp_path):
    published(place, tmp_path, "secret", encrypt=True)
    assert "croissant.json" not in place.files()

    published(place, tmp_path, "pets")
    assert b"secret" not in place.files()["croissant.json"]
    dataset = accepted(place.files(), tmp_path)
    (samples,) = (found for found in dataset.metadata.record_sets if found.name == "pets")
    types = {field.name: field.data_type for field in samples.fields}
    assert types == {"__key__": bytes, "__split__": bytes, ODD: bytes, "label": int}
    assert listed(dataset, "pets.nra/classes/label", "number", "name") == {0: "pets cat", 1: ODD}
    assert listed(dataset, "pets.nra/splits", "name", "samples") == {"test": 1, "train": 5}

    published(place, tmp_path, "more")
    assert {file.name for file in accepted(place.files(), tmp_path).metadata.distribution} == {"more.nra", "pets.nra"}
    remove_archive("pets.nra", place.target)
    assert [file.name for file in accepted(place.files(), tmp_path).metadata.distribution] == ["more.nra"]
    remove_archive("more.nra", place.target)
    assert "croissant.json" not in place.files()


def test_a_release_has_its_own_with_the_licence(project, place, tmp_path):
    project.manifest("a", license="cc-by-4.0", description="Some notes.")
    project.manifest("b", description="A hidden thing.")
    project.release(project.release_file("a", "b", plain=["a"]), "v1", place)
    metadata = accepted(place.files("v1"), tmp_path).metadata
    assert ([file.name for file in metadata.distribution], metadata.license) == (["a.nra"], ["cc-by-4.0"])
    assert "Some notes." in metadata.description
    assert b"hidden" not in place.files("v1")["croissant.json"]


def test_a_field_of_several_labels_has_its_classes(in_folder, tmp_path):
    rows = [{"video": video(frames=5), "tags": ["joy", "sad"]}]
    nra_writer.write(rows, tmp_path / "a.nra", class_names={"tags": ["joy", "sad"]}, encrypt=False, workers=1)
    publish.publish_packed(tmp_path / "a.nra", in_folder.target, name="a")
    dataset = accepted(in_folder.files(), tmp_path)
    (tags,) = (field for records in dataset.metadata.record_sets for field in records.fields if field.name == "tags")
    assert (tags.data_type, tags.repeated) == (int, True)
    assert listed(dataset, "a.nra/classes/tags", "number", "name") == {0: "joy", 1: "sad"}


def test_the_owners_own_file_is_left_alone(in_folder, tmp_path):
    mine = json.dumps({"name": "mine"}).encode()
    in_folder.write({"croissant.json": mine})
    published(in_folder, tmp_path, "pets")
    remove_archive("pets.nra", in_folder.target)
    assert in_folder.files()["croissant.json"] == mine
