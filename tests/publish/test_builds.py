"""Publishing a build. Each test runs on a folder and on the Hub."""

import hashlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nra_reader.errors import PublishError, UsageError
from nra_reader.format.keys import load_key
from nra_writer import publish
from nra_writer.pipeline.planning import plan_build
from tests.conftest import TEST_KEY
from tests.support.publishing import OTHER_KEY, build_one, read_texts, texts

PLAIN = {"encrypt": False}


def test_an_archive_lands_with_its_catalogue_and_card(project, place):
    published = project.publish(project.manifest("notes", license="MIT", credit="A project"), place)
    files = place.files()
    assert files.keys() == {"notes.enc.nra", "catalogue.json", "README.md"}
    assert (published.changed, published.address) == (True, place.at("notes.enc.nra"))
    assert read_texts(published.address) == texts("notes")
    entry = json.loads(files["catalogue.json"])["archives"]["notes.enc.nra"]
    assert entry["sha256"] == hashlib.sha256(files["notes.enc.nra"]).hexdigest()
    assert (entry["size"], entry["counts"]["samples"]) == (len(files["notes.enc.nra"]), 20)
    assert entry["key_fingerprint"] == load_key(TEST_KEY).fingerprint
    assert entry["build"]["settings"]["normalize"]["check"] == "decode"
    assert {"nra-pipeline", "zstandard"} <= entry["build"]["libraries"].keys()
    assert "| MIT | A project |" in place.card()
    assert published.summary.samples == 20


def test_plain_encrypted_and_trial_archives_do_not_replace_each_other(project, place):
    project.publish(project.manifest("notes"), place)
    project.publish(project.manifest("notes", archive=PLAIN), place)
    project.publish(project.manifest("notes"), place, limit=5)
    counts = {file: entry.counts.samples for file, entry in place.catalogue().archives.items()}
    assert counts == {"notes.enc.nra": 20, "notes.nra": 20, "notes-first5.enc.nra": 5}


def test_an_unchanged_recipe_builds_and_commits_nothing(project, place, monkeypatch):
    manifest = project.manifest("notes")
    project.publish(manifest, place)
    before = place.state()
    monkeypatch.setattr("nra_writer.publish.catalogue.provenance.library_versions", lambda: {"zstandard": "99"})
    assert not project.publish(manifest, place).changed
    assert (project.built, place.state()) == (["notes.enc.nra"], before)
    # Nor does a forced build, whose bytes come out the same.
    plan = project.plan(manifest)
    assert not publish.publish_built(
        plan, build_one(plan, publish.volume_store(plan, place.target)), place.target
    ).changed
    assert place.state() == before


def test_a_touched_source_is_built_once_more_and_not_uploaded(project, place):
    manifest = project.manifest("notes")
    project.publish(manifest, place)
    os.utime(project.folder / "sources/notes/train-000.jsonl", (1, 1))
    assert not project.publish(manifest, place).changed
    assert not project.publish(manifest, place).changed
    assert len(project.built) == 2
    assert place.hub is None or len(place.hub.seen("upload")) == 1


def test_new_words_reach_the_card_without_a_build(project, place):
    project.publish(project.manifest("notes", license="MIT"), place)
    project.publish(project.manifest("notes", license="CC BY 4.0"), place)
    assert len(project.built) == 1
    assert "CC BY 4.0" in place.card()
    assert "MIT" not in place.card()


@pytest.mark.parametrize("damage", [lambda content: None, lambda content: content[:-1], lambda content: content[::-1]])
def test_an_archive_that_is_gone_or_damaged_is_published_again(project, place, damage):
    manifest = project.manifest("notes")
    project.publish(manifest, place)
    place.write({"notes.enc.nra": damage(place.files()["notes.enc.nra"])})
    assert project.publish(manifest, place).changed
    assert read_texts(place.at("notes.enc.nra")) == texts("notes")


def test_other_entries_files_and_a_persons_card_are_left_alone(project, place):
    written = "---\r\nlicense: mit\r\n---\r\n# Mine, café\r\n"
    place.write({"README.md": written.encode(), "mine.txt": b"mine", "notes.enc.volumes/mine.nra": b"mine"})
    project.publish(project.manifest("other"), place)
    catalogue = json.loads(place.files()["catalogue.json"])
    catalogue["archives"]["other.enc.nra"]["from_a_later_writer"] = catalogue["also_later"] = [1]
    place.write({"catalogue.json": json.dumps(catalogue).encode(), "README.md": place.card().encode() + b"Below.\r\n"})
    project.publish(project.manifest("notes"), place)

    after, card = json.loads(place.files()["catalogue.json"]), place.card()
    assert after["archives"].pop("notes.enc.nra")
    assert after == catalogue
    assert card.startswith("---\r\nlicense: mit\r\n")
    assert "viewer: false\r\n---\r\n# Mine, café\r\n" in card
    assert card.endswith("-->\r\nBelow.\r\n")
    assert (card.count("## Archives"), card.count("\n")) == (1, card.count("\r\n"))
    assert "notes.enc.nra" in card
    assert place.files()["mine.txt"] == place.files()["notes.enc.volumes/mine.nra"] == b"mine"


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"notes.enc.nra": b"someone's"}, "is not in the catalogue"),
        ({"catalogue.json": b'{"books": []}'}, "is not a catalogue of archives"),
        ({"catalogue.json": b'{"format": "nra-catalogue", "version": 2}'}, "of version 2, .* Upgrade"),
        ({"catalogue.json": b'{"format": "nra-cata'}, "cannot be read as a catalogue"),
        ({"README.md": "café".encode("cp1252")}, "Save it as UTF-8"),
        ({"README.md": b"<!-- nra-pipeline: begin -->\nMine"}, "Put the missing one back"),
    ],
)
def test_what_cannot_be_rewritten_safely_stops_it_before_the_build(project, place, files, complaint):
    place.write(files)
    with pytest.raises(PublishError, match=complaint):
        project.publish(project.manifest("notes"), place)
    assert (place.files(), project.built) == (files, [])


def test_another_key_needs_replace(project, place, monkeypatch):
    manifest = project.manifest("notes")
    project.publish(manifest, place)
    before = place.state()
    monkeypatch.setenv("NRA_ENCRYPTION_KEY", OTHER_KEY)
    with pytest.raises(PublishError, match=f"has the key {load_key(TEST_KEY).fingerprint} .* --replace"):
        project.publish(manifest, place)
    assert (place.state(), len(project.built)) == (before, 1)
    assert project.publish(manifest, place, replace=True).entry.key_fingerprint == load_key(OTHER_KEY).fingerprint


@pytest.mark.parametrize("archive", [{}, PLAIN, {"opaque_names": True}])
def test_another_source_needs_replace(project, place, archive):
    project.publish(project.manifest("notes", archive=archive), place)
    other = {"source": {"path": str(project.source("other"))}, "archive": archive}
    with pytest.raises(PublishError, match="is from another source"):
        project.publish(project.manifest("notes", **other), place)
    assert len(project.built) == 1
    published = project.publish(project.manifest("notes", **other, publish={"replace": True}), place)
    assert read_texts(published.address) == texts("other")


def test_a_wider_pattern_is_the_same_source(project, in_folder):
    folder = project.source("notes", shards=3)
    for last in ("001", "002"):
        published = project.publish(
            project.manifest("notes", source={"path": f"{folder}/train-{{000..{last}}}.jsonl"}), in_folder
        )
    assert published.entry.counts.samples == 60


def test_over_a_tenth_fewer_samples_needs_replace(project, place):
    manifest = project.manifest("notes")
    project.publish(manifest, place)
    project.source("notes", 17)
    with pytest.raises(PublishError, match="has 20 samples and the new archive 17"):
        project.publish(manifest, place)
    assert read_texts(place.at("notes.enc.nra")) == texts("notes")
    project.source("notes", 18)
    assert project.publish(manifest, place).entry.counts.samples == 18
    project.source("notes", 2)
    assert project.publish(manifest, place, replace=True).entry.counts.samples == 2


def test_a_guard_is_checked_again_at_the_commit(project, place, monkeypatch):
    manifest = project.manifest("notes")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("NRA_ENCRYPTION_KEY", OTHER_KEY)
        elsewhere.setattr(project, "work", project.folder / "other-work")
        other = project.plan(manifest)
        theirs = build_one(other, publish.volume_store(other, place.target))
    plan = project.plan(manifest)
    publish.check_target(plan, place.target)
    built = build_one(plan, publish.volume_store(plan, place.target))
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("NRA_ENCRYPTION_KEY", OTHER_KEY)
        publish.publish_built(other, theirs, place.target)
    with pytest.raises(PublishError, match="could be shut out"):
        publish.publish_built(plan, built, place.target)


def test_publishers_at_once_all_land(project, place):
    names = ["a", "b", "c", "d"]
    plans = [project.plan(project.manifest(name)) for name in names]
    builds = [build_one(plan, publish.volume_store(plan, place.target)) for plan in plans]
    together = threading.Barrier(len(names))

    def publish_one(plan, built):
        together.wait()
        publish.check_target(plan, place.target)
        return publish.publish_built(plan, built, place.target)

    with ThreadPoolExecutor(len(names)) as threads:
        assert all(published.changed for published in threads.map(publish_one, plans, builds))
    assert list(place.catalogue().archives) == [f"{name}.enc.nra" for name in names]
    assert all(f"`{name}.enc.nra`" in place.card() for name in names)
    assert publish.audit(place.target).ok


def test_two_publishers_of_one_archive_both_succeed(project, place):
    manifest, together = project.manifest("notes"), threading.Barrier(2)
    place.target.check_access(create=True)

    def publish_from(work):
        plan = plan_build(manifest, project.folder / work, load_key(TEST_KEY))
        built = build_one(plan, publish.volume_store(plan, place.target))
        together.wait(timeout=120)
        return publish.publish_built(plan, built, place.target).entry

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(publish_from, ("here", "there"))) == [place.catalogue().archives["notes.enc.nra"]] * 2
    assert read_texts(place.at("notes.enc.nra")) == texts("notes")
    assert place.hub is None or len(place.repo.history()) == 2


def test_a_key_file_that_only_the_manifest_names_serves_the_read_back(project, place):
    (project.folder / "own.key").write_text(OTHER_KEY)
    published = project.publish(project.manifest("notes", archive={"key": "./own.key"}), place)
    assert published.entry.key_fingerprint == load_key(OTHER_KEY).fingerprint
    assert b"own.key" not in place.all_bytes()


def test_a_report_is_published_only_while_the_manifest_asks(project, place):
    asking = {"archive": PLAIN, "quality": {"report": "publish"}}
    project.publish(project.manifest("notes", **asking), place)
    first = place.files()["notes.report.html"]
    assert "(notes.report.html)" in place.card()
    before = place.state()
    project.publish(project.manifest("notes", **asking), place)
    assert place.state() == before
    project.source("notes", edition=1)
    project.publish(project.manifest("notes", **asking), place)
    assert place.files()["notes.report.html"] != first
    project.publish(project.manifest("notes", archive=PLAIN), place)
    assert "notes.report.html" not in {*place.files(), *place.card().replace(")", " ").replace("(", " ").split()}


def test_the_target_is_the_flag_then_the_manifest_then_the_environment(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    bare, aimed = project.manifest("bare"), project.manifest("aimed", publish={"to": "hf://datasets/me/aimed"})
    monkeypatch.setenv("NRA_PUBLISH_TO", " ")
    assert (publish.chosen_target(bare), publish.default_target(bare)) == (None, str(project.folder / "published"))
    monkeypatch.setenv("NRA_PUBLISH_TO", "hf://datasets/me/usual/")
    assert publish.default_target(bare) == "hf://datasets/me/usual"
    assert publish.default_target(aimed) == "hf://datasets/me/aimed"
    assert publish.default_target(aimed, "my out") == str(project.folder / "my out")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "hf://me/model",
        "hf://datasets/me/a@v1",
        "hf://datasets/me/a/b.nra",
        "hf:/datasets/me/a",
        "gs://bucket/a",
        "https://me:secret@example.org/a",
    ],
)
def test_a_mistyped_target_does_not_become_a_folder(text):
    with pytest.raises(UsageError, match="hf://datasets/ORG/REPO") as refusal:
        publish.open_target(text)
    assert "secret" not in str(refusal.value)
