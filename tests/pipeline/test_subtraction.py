"""`without_samples`: which volumes it keeps, and that nothing of the samples stays."""

import json
import random
import shutil
from pathlib import Path

import pytest

import nra_reader
from nra_reader.errors import UsageError
from nra_reader.verification.verifier import verify
from nra_writer.pipeline.local_store import LocalVolumeStore
from nra_writer.pipeline.subtraction import without_samples
from tests.support.archives import files_of, photo, samples_of, stock_archive_of, write_files, write_tar
from tests.support.builds import Killed, Store, build
from tests.support.edits import read

FIXTURES = Path(__file__).parent.parent / "fixtures"
FROZEN = sorted(path for path in FIXTURES.glob("format-*/*.nra") if path.name != "weights.nra")
CUTS = pytest.mark.parametrize("cut_by_name", [True, False], ids=["cut by name", "filled in turn"])


def info_of(root):
    with nra_reader.open(root) as archive:
        return archive.info


def names_of(root):
    return [volume.name for volume in info_of(root).volumes]


def described(root):
    with nra_reader.open(root) as archive:
        return list(archive.describe())


def rejects_of(root):
    with nra_reader.open(root) as archive:
        return sorted((key, reason) for key, _, reason in archive.rejects())


def subtract(root, keys, store=None):
    """Replace the archive by one without these samples, check what must always hold, and return its summary."""
    before, samples, descriptions = info_of(root), samples_of(root), described(root)
    store = store or Store(root.with_suffix(".volumes"))
    _, built = without_samples(str(root), keys, store, root.parent / "subtracting")
    shutil.copyfile(built.root, root)
    shutil.rmtree(root.parent / "subtracting")
    for name in store.held().keys() - set(names_of(root)):
        (store.folder / name).unlink()

    after = info_of(root)
    assert verify(root, "full").problems == []
    remaining = [sample for key, sample in samples.items() if key not in keys]
    assert repr(list(samples_of(root).values())) == repr(remaining)
    assert described(root) == [sample for sample in descriptions if sample.key not in keys]
    assert after.dropped + after.rejected == before.dropped + before.rejected + len(keys)
    for setting in ("format_version", "key_fingerprint", "opaque_names", "rows", "label_field"):
        assert getattr(after, setting) == getattr(before, setting)
    assert built.summary.kept_volumes == len({volume.name for volume in before.volumes} & set(names_of(root)))
    return built.summary


def volumes_of_photos(folder, seeds_by_volume, cut_by_name, **archive):
    """Build a volume from each list of seeds. A sample's key is `sVOLUME/ROW`, and equal seeds give equal photos."""
    for number, seeds in enumerate(seeds_by_volume):
        members = {f"{row}.jpg": photo(seed) for row, seed in enumerate(seeds)}
        write_tar(folder / f"source/s{number}.tar", members)
    build(folder / "source", folder, cut_by_name=cut_by_name, archive={"volume_size": 100, **archive})
    assert len(names_of(folder / "a.nra")) == len(seeds_by_volume)
    return folder / "a.nra"


def kept_positions(root, keys):
    """Take samples out, and return the earlier positions of the volumes that keep their names and bytes."""
    names, files = names_of(root), files_of(root)
    subtract(root, keys)
    return [position for position, name in enumerate(names) if files_of(root).get(name) == files[name]]


@pytest.mark.parametrize(
    ("keys", "kept_by_name", "kept_in_turn"),
    [
        pytest.param(["s1/0"], [0, 2, 3, 4], [0, 2, 3, 4], id="a sample that shares nothing"),
        pytest.param(["s2/1"], [0, 1, 3, 4], [0, 1, 3, 4], id="a borrower"),
        pytest.param(["s0/0"], [1, 2, 3, 4], [1, 4], id="the borrowed file moves"),
        pytest.param(["s0/1"], [1, 3, 4], [1, 4], id="the owner goes"),
        pytest.param(["s1/0", "s1/1"], [0, 2, 3, 4], [0], id="a volume goes"),
        pytest.param(["s4/0", "s4/1"], [0, 1, 2, 3], [0, 1, 2, 3], id="the last volume goes"),
    ],
)
@CUTS
def test_only_the_volumes_that_must_change_are_written(tmp_path, cut_by_name, keys, kept_by_name, kept_in_turn):
    root = volumes_of_photos(tmp_path, ["aX", "bc", "dX", "eX", "fg"], cut_by_name)
    assert kept_positions(root, keys) == (kept_by_name if cut_by_name else kept_in_turn)
    assert len(names_of(root)) == (5 if len(keys) == 1 else 4)


@CUTS
def test_a_last_remaining_volume_stays_under_its_root(tmp_path, cut_by_name):
    root = volumes_of_photos(tmp_path, ["abc", "d"], cut_by_name)
    assert kept_positions(root, ["s1/0"]) == [0]
    assert kept_positions(root, ["s0/1"]) == []
    assert len(names_of(root)) == 1


@CUTS
def test_no_block_of_a_kept_volume_is_read(tmp_path, cut_by_name):
    root = volumes_of_photos(tmp_path, ["ab", "cd", "eb"], cut_by_name, encrypt=False)
    first, _, last = names_of(root)
    for name, seed in ((first, "b"), (last, "e")):
        path = tmp_path / "a.volumes" / name
        assert photo(seed) in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(photo(seed), bytes(len(photo(seed)))))
    store = Store(tmp_path / "a.volumes")
    _, built = without_samples(str(root), ["s1/0"], store, tmp_path / "subtracting", checksums={first: "1" * 64})
    assert [(volume.name, volume.sha256) for volume in built.volumes[::2]] == [(first, "1" * 64), (last, "")]


@CUTS
def test_worker_processes_give_the_same_bytes(tmp_path, cut_by_name):
    root = volumes_of_photos(tmp_path, ["aX", "bc", "dX", "eX"], cut_by_name)
    roots = []
    for workers in (None, 2):
        store = LocalVolumeStore(root, tmp_path / "new-volumes")
        _, built = without_samples(str(root), ["s0/1"], store, tmp_path / f"work-{workers}", workers=workers)
        assert built.summary.kept_volumes == (2 if cut_by_name else 1)
        roots.append(built.root.read_bytes())
    assert roots[0] == roots[1]


def test_a_store_that_lacks_the_volumes_gets_them_all(tmp_path):
    root = volumes_of_photos(tmp_path, ["ab", "cb"], cut_by_name=True)
    _, built = without_samples(str(root), ["s1/0"], Store(tmp_path / "b.volumes"), tmp_path / "subtracting")
    shutil.copyfile(built.root, tmp_path / "b.nra")
    assert verify(tmp_path / "b.nra").problems == []
    assert list(samples_of(tmp_path / "b.nra")) == ["s0/0", "s0/1", "s1/1"]


@CUTS
def test_a_killed_run_resumes_to_the_same_bytes(tmp_path, cut_by_name):
    class DyingStore(Store):
        def commit(self, volumes):
            super().commit(volumes)
            raise Killed

    seeds = ["aX", "bc", "dX", "eX"]
    whole, resumed = (volumes_of_photos(tmp_path / name, seeds, cut_by_name) for name in ("whole", "resumed"))
    subtract(whole, ["s0/1"])
    dying = DyingStore(resumed.with_suffix(".volumes"))
    with pytest.raises(Killed):
        without_samples(str(resumed), ["s0/1"], dying, resumed.parent / "subtracting")
    _, built = without_samples(str(resumed), ["s0/1"], Store(dying.folder), resumed.parent / "subtracting")
    assert built.root.read_bytes() == whole.read_bytes()


@CUTS
def test_rejects_and_dropped_samples_are_counted_once_and_show_no_purged_key(tmp_path, cut_by_name):
    for number in range(3):
        rows = [{"id": f"key-{number}-{row}", "text": f"text {number} {min(row, 1)}"} for row in range(3)]
        lines = [*map(json.dumps, rows), json.dumps(rows[0] | {"text": "again"}), "{broken"]
        write_files(tmp_path / "source", {f"{number}.jsonl": "\n".join(lines).encode()})
    archive = {"volume_size": 10, "drop_duplicates": "samples"}
    source_keys = {"key": "id", "fields": ["text"]}
    build(tmp_path / "source", tmp_path, cut_by_name=cut_by_name, archive=archive, source_keys=source_keys)
    root = tmp_path / "a.nra"
    rejects = rejects_of(root)
    assert (len(rejects), info_of(root).dropped) == (6, 3)
    purged = ["key-1-0", "key-2-0", "key-2-1"]
    assert kept_positions(root, purged) == [0]
    assert rejects_of(root) == [(key, reason) for key, reason in rejects if key not in purged]
    assert (info_of(root).rejected, info_of(root).dropped) == (4, 8)


def test_an_unknown_key_and_an_empty_result_are_refused(tmp_path):
    root = volumes_of_photos(tmp_path, ["a", "b"], cut_by_name=True)
    with pytest.raises(UsageError, match="has the key 's2/0'"):
        subtract(root, ["s0/0", "s2/0"])
    with pytest.raises(UsageError, match="left with no samples"):
        subtract(root, ["s0/0", "s1/0"])


def test_a_stock_archive_is_written_whole(tmp_path):
    (tmp_path / "a.nra").write_bytes(stock_archive_of([("a.txt", b"one"), ("b.txt", b"two")]))
    _, built = without_samples(str(tmp_path / "a.nra"), ["a.txt"], Store(tmp_path / "a.volumes"), tmp_path / "work")
    assert list(samples_of(built.root)) == ["b.txt"]


FROZEN_WITH_LAYERS = [path for path in FROZEN if path.name.startswith("edited-")]


@pytest.mark.parametrize("frozen", FROZEN_WITH_LAYERS, ids=lambda path: path.name)
def test_a_frozen_archive_with_layers_loses_a_sample_and_comes_out_compact(tmp_path, monkeypatch, frozen):
    monkeypatch.setenv("NRA_ENCRYPTION_KEY", (frozen.parent / "test.key").read_text())
    first, *others = read(frozen)
    _, built = without_samples(str(frozen), [first["__key__"]], Store(tmp_path / "a.volumes"), tmp_path / "work")
    root = shutil.copyfile(built.root, tmp_path / "a.nra")
    assert verify(root, "full").problems == []
    assert (read(root), info_of(root).layers) == (others, 0)


@pytest.mark.parametrize(
    "frozen",
    [path for path in FROZEN if path not in FROZEN_WITH_LAYERS],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_a_frozen_archive_loses_its_last_sample_and_then_its_first(tmp_path, monkeypatch, frozen):
    monkeypatch.setenv("NRA_ENCRYPTION_KEY", (frozen.parent / "test.key").read_text())
    root = shutil.copytree(frozen.parent, tmp_path / "frozen") / frozen.name
    first, *_, last = samples_of(root)
    volume_count = len(names_of(root))
    assert kept_positions(root, [last]) == list(range(volume_count - 1))
    subtract(root, [first])


def random_source(folder, generator, rows):
    """Write shards of two splits whose contents repeat across shards. Return the settings that read them."""
    for number in range(generator.randint(2, 6)):
        split = "train" if number % 2 else "test"
        seeds = [generator.randrange(10) for _ in range(generator.randint(1, 4))]
        if rows == "files":
            members = {}
            for row, seed in enumerate(seeds):
                members[f"name{number}x{row}.jpg"] = photo(seed)
                members[f"name{number}x{row}.txt"] = f"caption{number}x{row}".encode()
            write_tar(folder / f"{split}/s{number}.tar", members)
        else:
            lines = [
                json.dumps({"id": f"name{number}x{row}", "text": f"text {seed}"}) for row, seed in enumerate(seeds)
            ]
            write_files(folder, {f"{split}/s{number}.jsonl": "\n".join(lines).encode()})
    return {"files": {}, "stored keys": {"key": "id", "fields": ["text"]}, "computed keys": {"fields": ["text"]}}[rows]


@pytest.mark.parametrize("rows", ["files", "stored keys", "computed keys"])
@CUTS
@pytest.mark.parametrize("seed", range(5))
def test_random_purges_agree_with_a_list(tmp_path, seed, cut_by_name, rows):
    generator = random.Random(f"{seed} {rows}")
    source_keys = random_source(tmp_path / "source", generator, rows)
    archive = {"volume_size": 10, "encrypt": bool(seed % 2), "rows": "files" if rows == "files" else "grouped"}
    build(tmp_path / "source", tmp_path, cut_by_name=cut_by_name, archive=archive, source_keys=source_keys)
    root = tmp_path / "a.nra"
    content_of = {key: sample.get("jpg") or sample["text"] for key, sample in samples_of(root).items()}
    split_of = {sample.key: sample.split for sample in described(root)}
    while len(content_of) > 1:
        with nra_reader.open(root) as opened:
            members = opened.index.members_at(range(len(content_of)))
        volume_of = {key: member.file for key, member in zip(content_of, members, strict=True)}
        keys = generator.sample(list(content_of), generator.randint(1, min(3, len(content_of) - 1)))
        first_changed = min(map(list(content_of).index, keys))
        purged = {key: content_of.pop(key) for key in keys}
        summary = subtract(root, keys)

        keys_by_content = {}
        for key, content in content_of.items():
            keys_by_content.setdefault(content, []).append(key)
        groups = [group for group in keys_by_content.values() if len(group) > 1]
        leaks = [group for group in groups if len({split_of[key] for key in group}) > 1]
        assert summary.samples == len(content_of)
        assert (summary.quality["exact_groups"], summary.quality["leaks"]) == (len(groups), len(leaks))
        if rows == "files":
            assert summary.duplicates == len(content_of) - len(keys_by_content)

        names = set(names_of(root))
        affected = {volume_of[key] for key in keys}
        assert len(names) == len({volume_of[key] for key in content_of})
        assert names.isdisjoint(affected)
        assert names >= {member.file for member in members[:first_changed]} - affected
        if cut_by_name:
            heirs = {
                volume_of[keys_by_content[content][0]] for content in purged.values() if content in keys_by_content
            }
            assert names >= {volume_of[key] for key in content_of} - affected - heirs
        if rows == "files":
            stored = b"".join(files_of(root).values())
            for key, content in purged.items():
                assert key.encode() not in stored
                assert content in keys_by_content or content not in stored
