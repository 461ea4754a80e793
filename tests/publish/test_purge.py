"""`purge`, `remove` and `list`, on every kind of target."""

import json
import shutil
from pathlib import Path

import pytest

import nra_writer
from nra_reader.errors import EncryptionKeyError, PublishError, UsageError
from nra_writer import publish
from nra_writer.publish.targets.folder import FolderTarget
from nra_writer.publish.targets.hub import HubTarget
from tests.support.commands import run
from tests.support.publishing import OTHER_KEY, FolderPlace, build_one, texts

FIXTURES = Path(__file__).parent.parent / "fixtures"
KEY, TWIN = "train/notes/ada-lovelace", "train/notes/copy"
SECRET = texts("secret", 1)[0]


def notes(project, *, twin=False, **keys):
    """Two splits, so that even a rewritten archive has two volumes."""
    files = {f"{split}/notes/{n}": text for split in ("train", "test") for n, text in enumerate(texts(split, 6))}
    for key, text in (files | {KEY: SECRET} | ({TWIN: SECRET} if twin else {})).items():
        add(project, key, text)
    return project.manifest("notes", **{"archive": {"volume_size": 100}} | keys)


def add(project, key, text):
    (path := project.folder / "sources/notes" / f"{key}.txt").parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def samples(address):
    with nra_writer.open(address) as archive:
        return list(archive)


def without(rows, key=KEY):
    return [row for row in rows if row["__key__"] != key]


def purge(project, place, *keys, name="notes", dry_run=False):
    return publish.purge_samples(name, keys or [KEY], place.target, project.work / "purge", dry_run=dry_run)


def released(project, place):
    """A release with a plain copy, then a later build. It gives each version's samples."""
    manifest = notes(project)
    release = project.release_file("notes", plain=["notes"])
    project.release(release, "v1", place)
    add(project, "train/notes/later", "later")
    project.publish(manifest, place)
    addresses = [place.at(file, tag) for file in ("notes.nra", "notes.enc.nra") for tag in (None, "v1")]
    addresses += [] if place.hub else [place.at("notes.enc.nra", "previous")]
    return manifest, {address: samples(address) for address in addresses}


def assert_purged(place, before):
    for address, rows in before.items():
        assert samples(address) == without(rows) != rows
    found = publish.audit(place.target, "full")
    assert (found.problems, found.unchecked) == ([], [])
    for tag in (None, "v1"):
        listed = {path for file, entry in place.catalogue(tag).archives.items() for path in entry.files(file)}
        assert place.files(tag).keys() == listed | {"README.md", "catalogue.json", "croissant.json"}
    if place.hub:
        assert (list(place.repo.branches), place.tags()) == (["main"], ["v1"])
    else:
        assert b"ada-lovelace" not in place.all_bytes()
    return found


def test_a_purge_reaches_every_version_and_a_removal_leaves_the_release(project, place):
    manifest, before = released(project, place)
    state = place.state()
    preview = purge(project, place, dry_run=True)
    assert place.state() == state
    # A replaced version lies in `previous/` under two names.
    assert (len(preview.versions), preview.releases) == (len(before) + (not place.hub), ["v1"])
    assert "would alter these releases: v1" in str(preview)
    assert (bool(preview.old_copies), preview.remaining) == (bool(place.hub), [])

    assert purge(project, place).versions == preview.versions
    found = assert_purged(place, before)
    assert found.stale == ["notes.nra"]
    assert "v1/notes.nra was altered by a purge" in str(found)
    assert all("`notes.nra` was altered" in place.card(tag) for tag in (None, "v1"))
    state = place.state()
    assert purge(project, place).versions == []
    assert not project.publish(manifest, place).changed
    assert place.state() == state

    listed = publish.list_target(place.target)
    assert [(one.file, one.samples, one.purged) for one in listed.archives] == [
        ("notes.enc.nra", 13, 1),
        ("notes.nra", 12, 1),
    ]
    shown = [*listed.archives, *listed.previous, *listed.releases[0].archives]
    assert {one.address for one in shown} == before.keys()

    assert publish.remove_archive("notes", place.target, dry_run=True).kept == ["v1"]
    assert place.state() == state
    publish.remove_archive("notes", place.target)
    assert place.files().keys() == {"README.md", "catalogue.json"}
    assert publish.list_target(place.target).previous == []
    assert publish.audit(place.target, "full").archives == ["v1/notes.enc.nra", "v1/notes.nra"]
    assert publish.audit(place.target).ok
    # The source still has the sample, and the record has outlasted the archive.
    assert samples(project.publish(manifest, place).address) == without(before[place.at("notes.enc.nra")])


def test_a_purged_release_is_rebuilt_by_its_samples(project, in_folder):
    notes(project, expect={"samples": 13, "splits": {"train": 7, "test": 6}})
    release = project.release_file("notes")
    project.release(release, "v1", in_folder)
    purge(project, in_folder)
    assert Path(in_folder.at("notes.enc.nra")).samefile(in_folder.at("notes.enc.nra", "v1"))

    def rebuilt(tag):
        return publish.rebuild_release(release, tag, in_folder.target, project.work / "again", build_one)

    assert str(rebuilt("v1")).startswith("Rebuilt v1: every sample matches.")
    add(project, "test/notes/0", "edited")
    assert not rebuilt("v1").ok
    assert project.release(release, "v2", in_folder).record.archives["notes.enc.nra"].samples == 12
    assert str(rebuilt("v2")).startswith("Rebuilt v2: every byte matches.")


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_purge_that_is_killed_after_each_commit_loses_nothing_else(project, in_folder, monkeypatch):
    _, before = released(project, in_folder)
    kills = 0
    while True:
        with monkeypatch.context() as patch:
            # Each run dies in its first commit, which the next command finishes.
            follow = FolderTarget._follow_journal

            def die_with_a_journal(self, follow=follow):
                if self._journal.exists():
                    raise Killed
                follow(self)

            patch.setattr(FolderTarget, "_follow_journal", die_with_a_journal)
            try:
                purge(project, in_folder)
                break
            except Killed:
                kills += 1
        is_finished = all(one.finished for one in publish.list_target(in_folder.target).erasures)
        problems = publish.audit(in_folder.target, "structure").problems
        assert bool(problems) != is_finished
        assert all(problem.endswith("Run that purge again") for problem in problems)
        assert all(samples(address) in (rows, without(rows)) for address, rows in before.items())
    assert Path(in_folder.at("notes.nra")).samefile(in_folder.at("notes.nra", "v1"))
    assert kills > 2 * len(before)
    assert_purged(in_folder, before)
    assert [one.purged.samples for one in in_folder.catalogue().release("v1").archives.values()] == [1, 1]


@pytest.mark.slow
def test_a_tag_on_the_hub_outlasts_a_kill_while_it_moves(project, on_hub, monkeypatch):
    _, before = released(project, on_hub)
    delete = HubTarget._delete_ref

    def delete_and_die(*arguments, **ref):
        delete(*arguments, **ref)
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(HubTarget, "_delete_ref", delete_and_die)
        with pytest.raises(Killed):
            purge(project, on_hub)
    assert on_hub.tags() == []
    purge(project, on_hub)
    assert_purged(on_hub, before)


@pytest.mark.slow
def test_a_tag_on_the_hub_is_purged_of_archives_outside_its_release(project, on_hub):
    project.publish(notes(project, archive={"encrypt": False}, quality={"report": "publish"}), on_hub)
    project.release(project.release_file("other"), "v1", on_hub)
    rows, report = samples(on_hub.at("notes.nra", "v1")), on_hub.files("v1")["notes.report.html"]
    on_hub.repo.private = False
    assert purge(project, on_hub).releases == ["v1"]
    assert samples(on_hub.at("notes.nra", "v1")) == without(rows)
    assert on_hub.files("v1")["notes.report.html"] != report
    assert publish.audit(on_hub.target).ok


def test_reports_trials_and_leftovers_and_exact_copies_are_purged(project, in_folder):
    manifest = notes(project, twin=True, archive={"encrypt": False}, quality={"report": "publish"})
    project.publish(manifest, in_folder)
    project.publish(manifest, in_folder, limit=100)
    leftovers = [f"notes.volumes/{'0' * 32}.nra", f".{'0' * 32}.staged", f"notes.enc.volumes/{'1' * 32}.nra"]
    in_folder.write(dict.fromkeys(leftovers, KEY.encode()) | {"notes.volumes/mine.txt": b"mine"})
    assert b"ada-lovelace" in in_folder.files()["notes.report.html"]
    result = purge(project, in_folder, name="notes.nra")
    assert [one.path for one in result.versions] == ["notes-first100.nra", "notes.nra"]
    assert [one.keys for one in result.versions] == [[KEY, TWIN]] * 2
    assert b"ada-lovelace" not in in_folder.all_bytes()
    assert {"notes.report.html", "notes.volumes/mine.txt"} <= in_folder.files().keys()
    assert SECRET not in [row["text"] for row in samples(in_folder.at("notes.nra"))]


def test_nothing_changes_when_a_purge_is_refused(project, in_folder, monkeypatch):
    project.publish(notes(project), in_folder)
    state, every_key = in_folder.state(), [row["__key__"] for row in samples(in_folder.at("notes.enc.nra"))]
    with pytest.raises(UsageError, match=r"has the key 'train/notes/0\.txt'"):
        purge(project, in_folder, KEY, "train/notes/0.txt")
    with pytest.raises(UsageError, match=r"has no archive other\. It has: notes\.enc\.nra"):
        purge(project, in_folder, name="other")
    with pytest.raises(UsageError, match="no samples"):
        purge(project, in_folder, *every_key)
    with pytest.raises(UsageError, match="not an archive's name"):
        publish.remove_archive("../notes", in_folder.target)
    monkeypatch.setenv("NRA_ENCRYPTION_KEY", OTHER_KEY)
    with pytest.raises(EncryptionKeyError, match="reads every version"):
        purge(project, in_folder)
    assert in_folder.state() == state


def test_a_file_that_is_not_in_the_catalogue_is_listed_and_not_removed(in_folder):
    in_folder.write({"theirs.nra": b"theirs"})
    assert [one.file for one in publish.list_target(in_folder.target).unlisted] == ["theirs.nra"]
    with pytest.raises(PublishError, match="may be someone else's"):
        publish.remove_archive("theirs", in_folder.target)
    assert in_folder.files() == {"theirs.nra": b"theirs"}


def test_no_publisher_brings_a_purged_sample_back(project, in_folder, tmp_path, monkeypatch):
    manifest, target = notes(project), in_folder.target
    project.publish(manifest, in_folder)
    old = in_folder.files()
    add(project, "train/notes/later", "later")
    plan = project.plan(manifest, target)
    purge(project, in_folder)
    assert "plain" not in in_folder.catalogue().erasures[0].hashes
    with pytest.raises(PublishError, match="purged from notes while"):
        publish.publish_built(plan, build_one(plan, publish.volume_store(plan, target)), target)
    nra_writer.pack(project.folder / "sources/notes", tmp_path / "notes.nra")
    with pytest.raises(PublishError, match="holds 1 sample that a purge erased"):
        publish.publish_packed(tmp_path / "notes.nra", target, replace=True)

    # As a writer would that knows no purges, and keeps their record.
    purged = in_folder.files()
    catalogue = json.loads(purged["catalogue.json"]) | {"archives": json.loads(old["catalogue.json"])["archives"]}
    in_folder.write(old | {"catalogue.json": json.dumps(catalogue).encode()})
    assert publish.audit(target).problems == ["notes.enc.nra holds 1 purged sample. Run that purge again"]
    purge(project, in_folder)

    # The record follows a change of key, after which the old key is not needed.
    (tmp_path / "new.key").write_text(OTHER_KEY)
    project.publish(notes(project, archive={"key": str(tmp_path / "new.key")}), in_folder, replace=True)
    monkeypatch.setenv("NRA_ENCRYPTION_KEY", OTHER_KEY)
    plain = project.publish(notes(project, archive={"encrypt": False}), in_folder)
    assert len(rows := samples(plain.address)) == 13
    assert rows == without(rows)


@pytest.mark.parametrize("rows", ["files", "grouped"])
def test_a_row_stays_purged_when_it_moves_and_its_place_is_free_for_another(project, in_folder, rows):
    def built(lines=None, **keys):
        if lines:
            (project.folder / "rows.csv").write_text("text,score\n" + "".join(f"{line},1\n" for line in lines))
        manifest = project.manifest("notes", source={"path": "rows.csv", **keys}, archive={"rows": rows})
        return [row.get("text") or row["body"] for row in samples(project.publish(manifest, in_folder).address)]

    lines = texts("rows")
    built(lines)
    key, rest = samples(address := in_folder.at("notes.enc.nra"))[3]["__key__"], lines[:3] + lines[4:]
    before = samples(address)
    purge(project, in_folder, key)
    assert samples(address) == without(before, key)
    assert built(rename={"text": "body"}) == rest
    assert built(["first", *lines]) == ["first", *rest]
    assert built(rest) == rest
    assert "under a purged sample's key" in next(project.work.rglob("*.jsonl")).read_text()
    assert publish.audit(in_folder.target).ok


def test_the_commands_on_what_the_first_release_published(tmp_path, monkeypatch):
    place = FolderPlace(shutil.copytree(FIXTURES / "hashes-1/target", tmp_path / "published"))
    monkeypatch.setenv("NRA_ENCRYPTION_KEY", (FIXTURES / "format-1/test.key").read_text())
    monkeypatch.chdir(tmp_path)
    first, second, *rest = samples(place.at("test.enc.nra"))
    command = ("purge", "test", "--key", first["__key__"], second["__key__"])
    assert "share its content" in run(*command, status=2).stderr
    command += ("--exact",)
    assert "Add --yes" in run(*command).stdout
    assert len(samples(place.at("test.enc.nra"))) == len(rest) + 2
    assert json.loads(run(*command, "--yes", "--json").stdout)["dry_run"] is False
    assert samples(place.at("test.enc.nra")) == rest
    assert "2 purged" in run("list").stdout
    assert "Removed test.enc.nra" in run("remove", "test").stdout
