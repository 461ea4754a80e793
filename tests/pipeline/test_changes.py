"""A source that changes: each edit costs its own volume, labels keep their numbers, and `diff` names the edits."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nra_writer
from nra_reader.reading.difference import difference
from nra_writer import publish
from nra_writer.pipeline import history
from nra_writer.pipeline.cleaning import clean_up
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.sources.cuts import Room, volume_starts
from tests.promises.frozen import ARCHIVES, FIXTURES, picture, write_source
from tests.support.archives import files_of, pack, photo, samples_of, write_files, write_shards, write_tar
from tests.support.builds import Killed, Recorder, build, plan
from tests.support.commands import run
from tests.support.docs import snippets
from tests.support.hub import HubStandIn
from tests.support.publishing import OTHER_KEY, FolderPlace, Project
from tests.support.servers import serve_folder


class Photos:
    """Each kind of source says what samples one of its files gives, and writes that file."""

    volume_size, files, source = 12_000, 90, {}

    def name(self, chance):
        return f"{chance.choice('abcdefghijkl')}/{chance.randrange(10**6)}.jpg"

    def write(self, path, chance):
        write_files(path.parent, {path.name: (content := photo(chance.random(), chance.randrange(300, 700)))})
        return {f"{path.parent.name}/{path.stem}": content}

    def read(self, sample):
        return sample["image"]


class Shards:
    volume_size, files, source = 100_000, 30, {}

    def name(self, chance):
        return f"s{chance.randrange(10**6)}.tar"

    def write(self, path, chance):
        rows = {str(row): photo(chance.random(), 300) for row in range(chance.randint(1, 3))}
        write_tar(path, {f"{row}.jpg": content for row, content in rows.items()})
        return {f"{path.stem}/{row}": content for row, content in rows.items()}

    def read(self, sample):
        return sample["jpg"]


class Tables:
    volume_size, files, source = 1500, 30, {"split": "train"}

    def name(self, chance):
        return f"part-{chance.randrange(10**5):05}.jsonl"

    def write(self, path, chance):
        rows = [chance.randbytes(30).hex() for _ in range(chance.randint(1, 3))]
        write_files(path.parent, {path.name: "".join(f'{{"text": "{row}"}}\n' for row in rows).encode()})
        return {f"train/{path.stem[5:]}-{number:06}": row for number, row in enumerate(rows)}

    def read(self, sample):
        return sample["text"]


class Machine(Project):
    """Every build starts with an empty work folder."""

    def build(self, plan, store):
        shutil.rmtree(plan.work, ignore_errors=True)
        self.steps, self.planned = Recorder(), plan
        self.result = run_build(plan, self.steps, store)
        return self.result


def published(folder, source=None, **archive):
    project, place = Machine(folder), FolderPlace(folder / "target")
    source = {"path": "in", **(source or {})}
    manifest = project.manifest("a", source=source, archive=archive, normalize={"check": "none"})
    return project, place, manifest, folder / "target" / manifest.file_name


def compared(old, new, read_limit=0):
    with nra_writer.open(old) as before, nra_writer.open(new) as after:
        return difference(before, after, read_limit)


@pytest.mark.parametrize("encrypt", [False, True], ids=["plain", "encrypted"])
@pytest.mark.parametrize("kind", [Photos(), Shards(), Tables()], ids=lambda kind: type(kind).__name__)
def test_random_edits(kind, encrypt, tmp_path):
    chance, source = random.Random(f"{type(kind).__name__} {encrypt}"), tmp_path / "in"
    files = {name: kind.write(source / name, chance) for name in sorted({kind.name(chance) for _ in range(kind.files)})}
    settings = {"encrypt": encrypt, "volume_size": kind.volume_size}
    project, place, manifest, root = published(tmp_path, kind.source, **settings)
    project.publish(manifest, place)
    for edit in chance.sample(["add", "remove", "edit"] * 2, 6):
        old = shutil.copytree(place.folder, tmp_path / "old", dirs_exist_ok=True) / root.name
        volumes, labels = set(files_of(root)), project.planned.label_names
        name = kind.name(chance) if edit == "add" else chance.choice(sorted(files))
        before = files.pop(name, {})
        if edit == "remove":
            (source / name).unlink()
        else:
            files[name] = kind.write(source / name, chance)
        after = files.get(name, {})
        project.publish(manifest, place)

        expected = {key: content for samples in files.values() for key, content in samples.items()}
        assert {key: kind.read(sample) for key, sample in samples_of(root).items()} == expected
        names = project.planned.label_names
        assert names[: len(labels)] == labels
        stated = kind.source | ({"label_names": names} if names else {})
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        fresh = build(source, tmp_path / "fresh", archive=settings, source_keys=stated)
        assert sorted(fresh) == sorted(files_of(root).values())
        found = compared(old, root)
        assert (found.added, found.removed) == (sorted(after.keys() - before), sorted(before.keys() - after))
        assert found.changed == sorted(before.keys() & after)
        new = set(files_of(root)) - volumes
        assert len(new) <= 2 < found.shared_volumes
        assert len(project.steps.did("assemble")) == len(new) + 1
        if not isinstance(kind, Photos):
            assert project.steps.did("convert") == [name] * (edit != "remove")
        assert project.result.summary.kept_volumes == found.shared_volumes


@pytest.mark.parametrize("a_volume", [2, 5, 30])
def test_how_seldom_a_change_makes_more_than_two_volumes(a_volume):
    chance, counts = random.Random(a_volume), []

    def volumes(items):
        sizes = [size for _, size in items]
        starts = sorted(volume_starts([rank for rank, _ in items], sizes, [1] * len(items), Room(a_volume * 100)))
        runs = [tuple(items[first:end]) for first, end in zip([0, *starts], [*starts, None], strict=True)]
        assert max(sum(size for _, size in run) for run in runs) <= a_volume * 100
        return set(runs)

    for _ in range(600):
        items = [(chance.getrandbits(64), chance.randint(50, 150)) for _ in range(5 * a_volume)]
        at, edited = chance.randrange(len(items)), list(items)
        new = chance.choice([[], [(items[at][0], chance.randint(50, 150))], [(chance.getrandbits(64), 100), items[at]]])
        edited[at : at + 1] = new
        counts.append(len(volumes(edited) - volumes(items)))
    assert sum(count > 2 for count in counts) <= 12


SMALL = {"archive": {"volume_size": 90_000}}


def test_after_a_kill_at_any_step_the_bytes_are_the_same(tmp_path):
    write_shards(source := tmp_path / "in", range(4), samples=4, size=6000)
    expected = build(source, tmp_path / "fresh", whole := Recorder(), **SMALL)
    assert len(expected) > 2
    for number in range(1, len(whole.labels) + 1):
        first, second = Recorder(kill_at=number), Recorder()
        with pytest.raises(Killed):
            build(source, tmp_path / str(number), first, **SMALL)
        assert build(source, tmp_path / str(number), second, **SMALL) == expected
        assert sorted(first.did("convert") + second.did("convert")) == sorted(whole.did("convert"))


@pytest.mark.parametrize("encrypt", [False, True])
def test_a_volume_that_shares_a_photo_changes_only_when_its_owner_does(tmp_path, encrypt):
    def shard(name, **photos):
        write_tar(tmp_path / f"in/{name}.tar", {f"{key}.jpg": photo(seed) for key, seed in photos.items()})

    def converted():
        project.publish(manifest, place, replace=True)
        assert samples_of(root)["c/copy"]["jpg"] == photo(0)
        assert nra_writer.verify(root).ok
        return project.steps.did("convert"), project.steps.did("copy")

    project, place, manifest, root = published(tmp_path, volume_size=1000, encrypt=encrypt)
    shard("b", first=0)
    shard("c", copy=0)
    shard("d", other=1)
    converted()
    shard("b", before=2, first=0)
    assert converted() == (["b.tar"], [])
    shard("b", before=2)
    assert converted() == (["b.tar"], ["c.tar"])
    shard("a", earlier=0)
    assert converted() == (["a.tar"], ["c.tar"])


def test_a_volume_that_overflows_by_its_rows_is_cut_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("nra_writer.pipeline.coordinator.assign.FILES_A_VOLUME", 5)
    write_shards(source := tmp_path / "in", range(16), samples=3, size=100)
    build(source, tmp_path / "out", **SMALL)
    clean_up(plan(source, tmp_path / "out", **SMALL))
    (source / "s005.tar").unlink()
    assert build(source, tmp_path / "out", steps := Recorder(), **SMALL) == build(source, tmp_path / "new", **SMALL)
    assert len(steps.did("convert")) <= 1


def test_a_volume_that_the_target_lost_is_the_only_one_built(tmp_path):
    write_shards(tmp_path / "in", range(3), samples=3)
    project, place, manifest, root = published(tmp_path, volume_size=1000)
    project.publish(manifest, place)
    next(iter(place.folder.glob("*.volumes/*"))).unlink()
    project.publish(manifest, place)
    assert (len(project.steps.did("convert")), nra_writer.verify(root).ok) == (1, True)


def test_only_the_changed_shard_is_downloaded_and_decoded(tmp_path):
    def shard(number, seed):
        members = {"a.bmp": picture(seed), "b.bmp": picture(0), "b.txt": b"words", "cut.bmp": picture(seed)[:100]}
        write_tar(tmp_path / f"in/{number:02}.tar", members)

    for number in range(12):
        shard(number, number)
    project, place = Machine(tmp_path), FolderPlace(tmp_path / "target")
    with HubStandIn(tmp_path / "hub") as hub, pytest.MonkeyPatch.context() as monkeypatch:
        hub.patch(monkeypatch)
        hub.add_repo("me/shards", {path.name: path for path in (tmp_path / "in").iterdir()})
        settings = {"archive": {"volume_size": 100_000}, "max_rejected": 12}
        manifest = project.manifest("a", source={"path": "hf://datasets/me/shards"}, **settings)
        project.publish(manifest, place)
        shard(5, 30)
        hub.commit("me/shards", {"05.tar": tmp_path / "in/05.tar"})
        project.publish(manifest, place)
        fresh = build("hf://datasets/me/shards", tmp_path / "fresh", normalize={}, **settings)
    assert project.steps.did("fetch") == project.steps.did("convert") == ["05.tar"]
    assert project.steps.did("copy")
    assert project.steps.did("keep")
    assert project.result.remarks.read_text().count("rejected") == project.result.summary.rejected == 12
    assert sorted(fresh) == sorted(files_of(place.folder / "a.enc.nra").values())


def test_pack_keeps_volumes_and_mends_a_damaged_one(tmp_path):
    write_shards(source := tmp_path / "in", [1, 5, 7], samples=2)
    options = {"verify": False, "archive": {"volume_size": 1000}}
    pack(source, tmp_path / "a.nra", **options)
    write_tar(source / "s003.tar", {"new.jpg": photo("new")})
    assert "in 4 volumes (3 kept)" in str(pack(source, tmp_path / "a.nra", **options))
    volume = next((tmp_path / "a.volumes").iterdir())
    volume.write_bytes(volume.read_bytes()[:200] + bytes(10) + volume.read_bytes()[210:])
    assert pack(source, tmp_path / "a.nra", **options).kept_volumes == 3
    assert nra_writer.verify(tmp_path / "a.nra").ok


@pytest.mark.parametrize("encrypt", [False, True])
def test_labels_keep_their_numbers_and_a_tag_rebuilds(tmp_path, encrypt):
    source = write_files(tmp_path / "in", {"cat/1.jpg": photo(1), "dog/2.jpg": photo(2), "emu/3.jpg": photo(3)})
    project, place, manifest, root = published(tmp_path, encrypt=encrypt)
    project.publish(manifest, place)
    shutil.rmtree(source / "cat")
    write_files(source, {"aardvark/4.jpg": photo(4)})
    release = project.release_file("a", plain=["a"])
    project.release(release, "v1", place)
    for file in {root, root.with_name("a.nra")}:
        assert nra_writer.open(file).features["label"]["names"] == ["cat", "dog", "emu", "aardvark"]
        assert [sample["label"] for sample in nra_writer.open(file)] == [3, 1, 2]
    assert "The list of labels grew by 1: aardvark is 3" in str(project.result.summary)
    recorded = place.catalogue().archives[root.name].build.label_names
    assert ("aardvark" in recorded) != encrypt
    assert publish.rebuild_release(release, "v1", place.target, tmp_path / "again", project.build).ok

    stated = published(tmp_path, {"label_names": ["aardvark", "dog", "emu"]}, encrypt=encrypt)[2]
    assert "aardvark was 3 and is 0" in history.warnings(project.plan(stated, place.target), "a")[0]


def test_pack_keeps_labels_unless_no_class_is_in_common(tmp_path):
    def names(*classes):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        pack(write_files(tmp_path / "in", {f"{one}/1.jpg": photo(one) for one in classes}), tmp_path / "a.nra")
        return "".join(nra_writer.open(tmp_path / "a.nra").features["label"]["names"])

    assert [names(*"bc"), names(*"abc"), names(*"xy")] == ["bc", "bca", "xy"]


def test_volumes_filled_in_turn_stay_until_the_source_changes(tmp_path, monkeypatch):
    source = write_files(tmp_path / "in", {f"{'ab'[n % 2]}/{n}.jpg": photo(n) for n in range(12)})
    monkeypatch.setattr("nra_writer.sources.folder.source.SHARD_SAMPLES", 3)
    project, place, manifest, root = published(tmp_path, volume_size=5000)
    with monkeypatch.context() as patch:
        patch.setattr("nra_writer.pipeline.planning.Room", lambda size, **more: None)
        project.release(release := project.release_file("a"), "v1", place)
    assert nra_writer.open(root).info.format_version == 1
    assert not project.publish(manifest, place).changed
    assert publish.rebuild_release(release, "v1", place.target, tmp_path / "again", project.build).ok
    for number, warned in ((20, 1), (21, 0)):
        write_files(source, {f"a/{number}.jpg": photo(number)})
        said = history.warnings(project.plan(manifest, place.target), "a")
        assert sum("written again, this once" in line for line in said) == warned
        project.publish(manifest, place)


def test_volumes_filled_in_turn_have_the_first_releases_bytes(tmp_path):
    source, archive = write_source(tmp_path / "in"), ARCHIVES["encrypted-volumes"]
    built = build(source, tmp_path / "out", cut_by_name=False, normalize={}, archive=archive)
    assert sorted(built) == sorted(files_of(FIXTURES / "format-1/encrypted-volumes.nra").values())


def test_tables_are_cut_by_their_rows_and_keyed_by_their_names(tmp_path):
    def numbers():
        shards = plan(tmp_path / "in", tmp_path).listing.shards
        assert any(shard.starts_volume for shard in shards[1:])
        return {shard.name: shard.spec["number"] for shard in shards}

    rows = b"n\n" + b"1\n" * 90_000
    write_files(tmp_path / "in", {"b.csv": rows, "c-7.csv": rows, "d-7.csv": rows})
    before = numbers()
    write_files(tmp_path / "in", {"a.csv": rows})
    assert before.items() < numbers().items()
    assert (before["c-7.csv"], len(set(before.values()))) == (7, 3)


def test_the_pages_example(tmp_path):
    write_files(tmp_path / "photos", {f"{'ab'[n % 2]}/{n}.jpg": picture(n) + bytes(20_000) for n in range(20)})
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    script = snippets("changes.md", "sh")[0]
    said = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True)
    assert " kept)" in said
    assert said.endswith("in common)\n- a/0\n")


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    photos = {f"train/{'bc'[n % 2]}/{n}.jpg": photo(n, 5000) for n in range(40)}
    for tag, more in (("v1", {}), ("v2", {"train/b/0.jpg": photo("other", 5000), "val/a/x.jpg": photo("x")})):
        (folder / tag).mkdir()
        source = write_files(folder / "in", photos | more)
        pack(source, folder / tag / "a.nra", archive={"volume_size": 60_000}, source_keys={"label_names": [*"bca"]})
    return folder


def test_a_cache_keeps_the_volumes_that_stay(versions, tmp_path):
    old, new = (files_of(versions / tag / "a.nra") for tag in ("v1", "v2"))
    with serve_folder(versions) as server:
        samples_of(f"{server.url}/v1/a.nra", cache_dir=tmp_path, cache_size="600kB")
        server.requests.clear()
        read = samples_of(f"{server.url}/v2/a.nra", cache_dir=tmp_path, cache_size="600kB")
        asked = {name for name in new if name and name in str(server.requests)}
    assert read == samples_of(versions / "v2/a.nra")
    assert asked == new.keys() - old != new.keys() - {""}


def test_diff_reads_neither_samples_nor_shared_volumes(versions, tmp_path):
    shutil.copytree(versions, tmp_path / "copy")
    roots = [tmp_path / "copy" / tag / "a.nra" for tag in ("v1", "v2")]
    shared = files_of(roots[0]).keys() & files_of(roots[1])
    for path in tmp_path.glob("copy/*/a.volumes/*"):
        content = path.read_bytes()
        end = len(content) if path.name in shared else int.from_bytes(content[48:56], "little")
        path.write_bytes(content[:156] + bytes(end - 156) + content[end:])
    found = json.loads(run("diff", *roots, "--json").stdout)
    assert (found["added"], found["removed"], found["changed"]) == (["val/a/x"], [], ["train/b/0"])
    assert (found["splits"], found["shared_volumes"]) == ({"validation": [0, 1]}, len(shared) - 1)


def test_diff_between_keys(versions, tmp_path):
    write_files(shutil.copytree(versions / "in", tmp_path / "in"), {"train/b/0.txt": b"a caption"})
    write_files(tmp_path / "in", {"train/c/1.jpg": photo("same size", 5000)})
    (key := tmp_path / "other.key").write_text(OTHER_KEY)
    pack(tmp_path / "in", tmp_path / "a.nra", archive={"key": str(key)})
    with nra_writer.open(versions / "v2/a.nra") as old, nra_writer.open(tmp_path / "a.nra", key=key) as new:
        found = difference(old, new, 10**6)
    assert (found.changed, found.uncompared) == (["train/b/0", "train/c/1"], 0)
    assert found.labels.renumbered == {"a": (2, 0), "b": (0, 1), "c": (1, 2)}
    arguments = tmp_path / "a.nra", versions / "v2/a.nra", "--old-key", key, "--read-limit", "0"
    text = run("diff", *arguments).stdout
    assert "0 added, 0 removed, 1 changed\n~ train/b/0 (text)\n" in text
    assert "Field text: was text, and is absent" in text
    assert "Not compared: the bytes of 40 samples" in text
