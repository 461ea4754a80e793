"""Releases, their rebuilding and the audit, on a folder and on the Hub."""

import json
import re
import shutil
from datetime import datetime
from types import SimpleNamespace

import pytest

from nra_reader.errors import BuildError, EncryptionKeyError, PublishError, UsageError
from nra_writer import publish
from nra_writer.publish.releases.plan import manifests_of
from tests.support.publishing import OTHER_KEY, REPO, FolderPlace, read_texts, texts


def rebuild(project, release, tag, place):
    return publish.rebuild_release(release, tag, place.target, project.work / "rebuild", project.build)


def test_a_release_lands_whole_under_its_tag_with_plain_copies_only_where_listed(project, place):
    released = project.release(project.release_file("a", "b", plain=["a"]), "v1", place)
    metadata = {"catalogue.json", "croissant.json", "README.md"}
    assert place.files("v1").keys() == {"a.enc.nra", "a.nra", "b.enc.nra", *metadata}
    for file in released.record.archives:
        assert read_texts(f"{released.address}/{file}") == read_texts(place.at(file)) == texts(file[0])
    archive = place.catalogue("v1").release("v1").archives["a.nra"]
    assert archive.size == len(place.files()["a.nra"])
    assert archive.source_bytes == (project.folder / "sources/a/train-000.jsonl").stat().st_size
    reading = archive.reading
    assert (reading.place, reading.unit, reading.batch_size, reading.measured) == ("disk", "samples", 20, 20)
    assert min(reading.first_batch_seconds, reading.per_second, reading.bytes_per_second) > 0
    assert f"{reading.per_second:,.0f} samples/s" in place.card("v1")
    if place.hub:
        assert (len(place.repo.history()), place.repo.tags) == (2, {"v1": released.commit})


def test_builds_and_releases_do_not_redo_each_others_work(project, place):
    project.publish(project.manifest("a"), place)
    released = project.release(project.release_file("a", "b"), "v1", place)
    assert released.built == ["b.enc.nra"]
    assert released.record.archives["a.enc.nra"].reading.place == ("disk" if isinstance(place, FolderPlace) else "hub")
    before = place.state()
    for name in ("a", "b"):
        assert not project.publish(project.manifest(name), place).changed
    assert (project.built, place.state()) == (["a.enc.nra", "b.enc.nra"], before)


def test_a_release_says_what_changed_and_leaves_the_last_as_it_was(project, place):
    project.release(project.release_file("same", "grown", "gone"), "v1", place)
    first = place.files("v1")
    project.source("grown", 30)
    release = project.release_file("same", "grown", "added")
    before = place.state()
    preview = publish.preview_release(release, "v2", place.target)
    assert [(archive.file, archive.build, archive.change) for archive in preview.archives] == [
        ("same.enc.nra", False, "unchanged"),
        ("grown.enc.nra", True, "known once it is built"),
        ("added.enc.nra", True, "new"),
    ]
    assert "gone.enc.nra: no longer in the release" in str(preview)
    assert (place.state(), len(project.built)) == (before, 3)

    record = project.release(release, "v2", place).record
    assert record.changes.pop("grown.enc.nra").startswith("20 samples became 30; ")
    assert record.changes == {"same.enc.nra": "unchanged", "added.enc.nra": "new", "gone.enc.nra": "removed"}
    assert "### Changes since `v1`" in place.card("v2")
    assert place.files("v1") == first
    assert publish.audit(place.target).ok


def test_a_dry_run_writes_nothing_not_even_a_key(project, in_folder, monkeypatch, tmp_path):
    monkeypatch.delenv("NRA_ENCRYPTION_KEY")
    monkeypatch.setenv("NRA_KEY_DIR", str(tmp_path / "keys"))
    release = project.release_file("a")
    assert "a.enc.nra: build from" in str(publish.preview_release(release, "v1", in_folder.target, may_create_key=True))
    with pytest.raises(EncryptionKeyError):
        publish.preview_release(release, "v1", in_folder.target)
    assert [path.name for path in tmp_path.iterdir()] == ["project"]
    assert not project.work.exists()


def test_a_tag_never_moves(project, place):
    release = project.release_file("a")
    project.release(release, "v1", place)
    before = place.state()
    assert not project.release(release, "v1", place).changed
    assert publish.preview_release(release, "v1", place.target).already_released
    project.source("a", edition=1)
    with pytest.raises(PublishError, match="a tag never moves"):
        project.release(release, "v1", place, replace=True)
    assert (place.state(), len(project.built)) == (before, 1)


def test_a_tag_taken_during_the_build_stops_the_commit(project, place):
    release = project.release_file("a")

    def build(plan, store):
        project.release(project.release_file("rival"), "v1", place)
        return project.build(plan, store)

    with pytest.raises(PublishError, match="a tag never moves"):
        publish.make_release(release, "v1", place.target, project.work / "slow", build)
    assert list(place.catalogue().release("v1").archives) == list(place.catalogue().archives) == ["rival.enc.nra"]


def test_a_tag_that_the_hub_has_elsewhere_is_not_taken_for_ours(project, on_hub):
    on_hub.hub.fail("tag", lambda request: on_hub.repo.tags.update(v1=on_hub.repo.history()[-1].id))
    with pytest.raises(PublishError, match="a tag never moves"):
        project.release(project.release_file("a"), "v1", on_hub)


@pytest.mark.parametrize(
    "tag", ["", "main", "previous", "../v1", "a/b", "v 1", "v1.", "a..b", "x.nra", "README.md", "a" * 40]
)
def test_an_unfit_tag_is_refused(project, in_folder, tag):
    with pytest.raises(UsageError, match="cannot be a tag"):
        project.release(project.release_file("a"), tag, in_folder)


def test_one_failed_build_publishes_nothing(project, place):
    project.manifest("b", expect={"samples": 21})
    with pytest.raises(BuildError):
        project.release(project.release_file("a", "b"), "v1", place)
    assert (place.files(), place.tags()) == ({}, [])


def test_one_manifest_that_is_not_public_stops_a_release_before_any_build(project, on_hub):
    on_hub.hub.add_repo(REPO)
    project.manifest("a", publish={"public": True})
    with pytest.raises(PublishError, match=r"b\.enc\.nra is not marked"):
        project.release(project.release_file("a", "b"), "v1", on_hub)
    assert project.built == []


def test_a_refusal_names_every_archive_in_the_way_and_the_open_benchmarks_have_none(project, on_hub):
    on_hub.hub.add_repo(REPO)
    with pytest.raises(PublishError, match="are not marked") as refusal:
        project.release(publish.load_release("benchmarks"), "v1", on_hub)
    named = re.findall(r"[\w.-]+\.nra", str(refusal.value))
    assert named == ["food-101.enc.nra", "food-101.nra", "pokemon.enc.nra", "pokemon.nra"]
    everything, free = (manifests_of(publish.load_release(name)) for name in ("benchmarks", "open-benchmarks"))
    assert free == [manifest for manifest in everything if manifest.file_name not in named]


def test_a_corrected_licence_makes_a_dated_release_without_a_build(project, in_folder):
    for terms in ("MIT", "ODbL"):
        project.manifest("a", license=terms)
        assert project.release(project.release_file("a"), "{date}", in_folder).changed
    assert (len(project.built), "| ODbL |" in in_folder.card()) == (1, True)


def test_a_dated_tag_is_made_only_when_something_has_changed(project, place, monkeypatch):
    def release_on(day):
        now = SimpleNamespace(now=lambda zone: datetime(2031, 5, day, tzinfo=zone))
        monkeypatch.setattr("nra_writer.publish.releases.plan.datetime", now)
        released = project.release(project.release_file("a"), "v{date}", place)
        assert released.address.endswith(released.record.tag)
        return released.record.tag, released.changed

    assert [release_on(1), release_on(8)] == [("v2031-05-01", True), ("v2031-05-01", False)]
    # A build that got there first does not stand for a release.
    project.source("a", edition=1)
    project.publish(project.manifest("a"), place)
    assert release_on(15) == ("v2031-05-15", True)
    project.source("a", edition=2)
    assert release_on(15) == ("v2031-05-15.2", True)
    assert [read_texts(place.at("a.enc.nra", tag)) for tag in place.tags()] == [texts("a", edition=n) for n in range(3)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("name: r\narchives: []", "archives"),
        ("name: r\narchives:\n- {manifest: a.yaml, plain_cpy: true}", "plain_cpy.*plain_copy"),
        ("name: r\narchives:\n- {manifest: a.yaml}\n- {manifest: ./a.yaml}", r"a\.enc\.nra twice"),
    ],
)
def test_a_wrong_release_file_is_explained(project, text, complaint):
    project.manifest("a")
    (project.folder / "r.yaml").write_text(text)
    with pytest.raises(UsageError, match=complaint):
        manifests_of(publish.load_release(project.folder / "r.yaml"))


def test_the_benchmark_release_has_six_archives_and_a_plain_copy_of_each():
    release = publish.load_release("benchmarks")
    manifests = manifests_of(release)
    stems = ["food-101", "wikitext", "pokemon", "minds14", "gpt2-weights", "synthetic"]
    assert [manifest.file_name for manifest in manifests] == [
        stem + end for stem in stems for end in (".enc.nra", ".nra")
    ]
    assert release.publish.to is None
    assert not any(manifest.publish.public for manifest in manifests if manifest.name in ("food101", "pokemon"))
    assert all(manifest.license and manifest.credit for manifest in manifests)


def test_a_release_of_a_hub_source_is_rebuilt_from_its_catalogue_alone(project, on_hub):
    hub, rows = on_hub.hub, project.source("a") / "train-000.jsonl"
    commit = hub.add_repo("me/source", {"train.jsonl": rows})
    project.manifest("a", source={"path": "hf://datasets/me/source@main/train.jsonl", "rename": {"text": "line"}})
    # The source's branch moves between the listing of the archive and that of its plain copy.
    hub.fail("tree", lambda request: hub.commit("me/source", {"train.jsonl": b'{"text": "later"}\n'}), path="me/source")
    record = project.release(project.release_file("a", plain=["a"]), "v1", on_hub).record
    assert [archive.commit for archive in record.archives.values()] == [commit, commit]
    (project.folder / "a.yaml").unlink()
    before = on_hub.state()
    rebuilt = rebuild(project, None, "v1", on_hub)
    assert (rebuilt.ok, len(rebuilt.archives), len(project.built), on_hub.state()) == (True, 2, 4, before)


def test_a_rebuild_says_whether_the_bytes_match_and_why_not(project, place, monkeypatch):
    project.source("a", shards=2)
    project.manifest(
        "a",
        archive={"volume_size": 1000, "opaque_names": True},
        source={"path": "sources/a", "rename": {"text": "line"}},
    )
    project.release(release := project.release_file("a", plain=["a"]), "v1", place)
    assert "every byte matches" in str(rebuild(project, release, "v1", place))
    with pytest.raises(PublishError, match=r"not published \(source.path\)"):
        rebuild(project, None, "v1", place)
    with pytest.raises(PublishError, match=r"has no release v2\. Its tags: v1"):
        rebuild(project, release, "v2", place)
    project.source("a", shards=2, edition=1)
    monkeypatch.setattr("nra_writer.publish.releases.rebuild.library_versions", lambda: {"zstandard": "99"})
    rebuilt = rebuild(project, release, "v1", place)
    assert not rebuilt.ok
    assert "differs (the source's files have changed; " in str(rebuilt)
    assert "and is 99" in str(rebuilt)


def test_a_catalogue_cannot_send_a_rebuild_to_local_files(project, in_folder):
    project.release(project.release_file("a"), "v1", in_folder)
    catalogue = json.loads(in_folder.files("v1")["catalogue.json"])
    build = catalogue["archives"]["a.enc.nra"]["build"]
    build["withheld"], build["settings"]["source"]["path"] = [], "sources/a"
    in_folder.write({"v1/catalogue.json": json.dumps(catalogue).encode()})
    with pytest.raises(PublishError, match="names a local file"):
        rebuild(project, None, "v1", in_folder)


@pytest.mark.parametrize("setting", ["transform", "kind"])
def test_a_catalogue_cannot_choose_what_code_runs(project, on_hub, monkeypatch, setting):
    (project.folder / "planted.py").write_text("open(__file__ + '.ran', 'w').close()\ndef run(sample): return sample")
    monkeypatch.syspath_prepend(project.folder)
    on_hub.hub.add_repo("me/source", {"train.jsonl": project.source("a") / "train-000.jsonl"})
    project.manifest("a", source={"path": "hf://datasets/me/source/train.jsonl"})
    project.release(release := project.release_file("a"), "v1", on_hub)
    catalogue = json.loads(on_hub.files()["catalogue.json"])
    build = catalogue["archives"]["a.enc.nra"]["build"]
    (build if setting == "transform" else build["settings"]["source"])[setting] = "planted:run"
    on_hub.write({"catalogue.json": json.dumps(catalogue).encode()})
    on_hub.repo.tags["v1"] = on_hub.hub.head(REPO)
    for own in (release, None):
        with pytest.raises(PublishError, match=r"planted:run.*never chooses what code runs"):
            rebuild(project, own, "v1", on_hub)
    assert publish.audit(on_hub.target).archives
    assert not list(project.folder.glob("*.ran"))


@pytest.mark.parametrize("opaque", [False, True])
def test_a_release_with_a_transform_is_rebuilt_with_the_users_own_code(project, in_folder, opaque):
    module = f"doubling_{opaque}"
    (project.folder / f"{module}.py").write_text("def run(row): return [row, {'text': row['text'][::-1]}]")
    manifest = project.manifest("a", transform=f"{module}:run", archive={"opaque_names": opaque})
    project.release(release := project.release_file("a"), "v1", in_folder)
    assert (module.encode() in in_folder.all_bytes()) != opaque
    assert project.publish(manifest, in_folder).summary.added == 20
    assert rebuild(project, release, "v1", in_folder).ok


def test_a_model_is_measured_by_its_tensors(project, in_folder):
    import numpy as np
    from safetensors.numpy import save_file

    (project.folder / "model").mkdir()
    save_file({name: np.arange(1000.0) for name in "abc"}, project.folder / "model/model.safetensors")
    project.manifest("model", source={"path": "model"})
    reading = project.release(project.release_file("model"), "v1", in_folder).record.archives["model.enc.nra"].reading
    assert (reading.unit, reading.batch_size, reading.measured) == ("tensors", 1, 2)
    assert reading.bytes_per_second / reading.per_second == pytest.approx(8000, rel=0.1)


def test_the_audit_names_each_kind_of_damage(project, place):
    empty = publish.audit(place.target)
    assert empty.ok
    assert str(empty).startswith("Nothing is published")
    project.source("many", shards=2)
    project.manifest("many", archive={"volume_size": 1000})
    project.release(project.release_file("flipped", "cut", "many", "fine"), "v1", place)
    assert len(publish.audit(place.target, "full").archives) == 8
    files, volume = place.files(), f"many.enc.volumes/{min(place.volumes('many.enc.volumes'))}"
    place.write({"flipped.enc.nra": files["flipped.enc.nra"][::-1], "cut.enc.nra": b"NRA\0", volume: None})
    found = publish.audit(place.target)
    assert [problem.split()[:3] for problem in found.problems] == [
        ["cut.enc.nra", "has", "4"],
        ["flipped.enc.nra", "has", "the"],
        [volume, "is", "missing"],
    ]
    with pytest.raises(PublishError, match="3 problems"):
        found.require()
    for name in ("flipped", "cut", "many"):
        project.publish(project.manifest(name, archive={"volume_size": 1000} if name == "many" else {}), place)
    assert publish.audit(place.target).ok
    place.write({"catalogue.json": None})
    assert "catalogue.json is missing" in publish.audit(place.target).problems[0]


def test_the_audit_finds_a_tag_that_moved_or_went(project, place):
    for edition, tag in enumerate(("v1", "v2", "v3")):
        project.source("a", edition=edition)
        project.release(project.release_file("a"), tag, place)
    if isinstance(place, FolderPlace):
        shutil.rmtree(place.folder / "v1")
        (place.folder / "v2").rename(place.folder / "v1")
    elif not place.hub:
        moved = place.files("v2")
        place.write({f"v1/{path}": content for path, content in moved.items()} | {f"v2/{path}": None for path in moved})
    else:
        place.repo.tags["v1"] = place.repo.tags.pop("v2")
    moved, gone = publish.audit(place.target).problems
    assert moved.startswith("v1/a.enc.nra is not what was released")
    assert gone.startswith("The release v2 has no tag")
    project.release(project.release_file("a"), "v4", place)
    assert [release.tag for release in place.catalogue().releases] == ["v1", "v3", "v4"]


def test_the_audit_verifies_what_the_hub_serves_and_says_what_it_could_not(project, on_hub, monkeypatch):
    project.publish(project.manifest("a"), on_hub)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("NRA_ENCRYPTION_KEY", OTHER_KEY)
        keyless = publish.audit(on_hub.target)
    assert (keyless.ok, bool(keyless.unchecked)) == (True, True)
    on_hub.hub.fail("download", "corrupt", times=None)
    assert not publish.audit(on_hub.target).ok


def test_a_release_that_is_killed_while_it_measures_can_be_run_again(project, in_folder, monkeypatch):
    project.source("a", shards=2)
    project.manifest("a", archive={"volume_size": 1000})
    release = project.release_file("a")
    with monkeypatch.context() as patch:
        patch.setattr("nra_writer.publish.releases.read_benchmark._measure", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            project.release(release, "v1", in_folder)
    # No folder among the volumes may stop it, whoever left it there.
    (project.work / "release/a.enc/volumes/tmp-measuring/a.enc.volumes").mkdir(parents=True)
    assert project.release(release, "v1", in_folder).record.archives["a.enc.nra"].reading
