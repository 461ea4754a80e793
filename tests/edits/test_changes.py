"""Corrections and drops: what they change, what they refuse, and what they cost."""

import datetime
import io

import numpy as np
import pandas as pd
import pytest

import nra_writer
from nra_reader.errors import AlreadyRunningError, SourceError, UsageError
from nra_writer import compact, edit
from nra_writer.pipeline.run import work_folder_of
from nra_writer.pipeline.state.places import locked
from tests.support import drawings
from tests.support.archives import write_files, write_tar
from tests.support.edits import by_key, comparable, info_of, read, stored_files, write_photos
from tests.support.made_data import picture


def test_a_sample_keeps_its_key_when_its_label_changes(photos):
    before = by_key(photos)
    summary = edit(photos, update={"train/cat/1": {"label": "dog"}, "test/dog/0": {"label": 0}}, drop=["train/cat/2"])
    before["train/cat/1"]["label"], before["test/dog/0"]["label"] = 1, 0
    del before["train/cat/2"]
    assert read(photos) == list(before.values())
    assert (summary.updated, summary.removed, summary.samples) == (2, 1, 11)
    assert summary.splits == {"train": 5, "test": 6}
    with nra_writer.open(photos, split="train") as train:
        assert train["train/cat/1"]["label"] == 1
        assert "train/cat/2" not in train
        assert len(train) == 5
    nra_writer.verify(photos, "full").require()
    assert not work_folder_of(photos).path.exists()


@pytest.mark.parametrize("volume_size", ["8GB", 8000])
def test_the_archive_s_own_files_stay_as_they_are(tmp_path, volume_size):
    root = tmp_path / "a.nra"
    nra_writer.pack(write_photos(tmp_path / "photos"), root, volume_size=volume_size)
    before = stored_files(root)
    summary = edit(root, update={"train/cat/1": {"label": "dog"}}, drop="test/cat/0")
    new = set(stored_files(root).values()) - set(before.values())
    assert set(before.values()) < set(stored_files(root).values())
    assert summary.new_bytes == sum(map(len, new)) < 3000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"drop": ["train/cat/0", "train/cat/7"]}, "1 key that no sample has: 'train/cat/7'"),
        ({"update": {"train/cat/0.jpg": {"label": 1}}}, "no sample has: 'train/cat/0.jpg'"),
        ({"update": {"train/cat/0": {"label": "dgo"}}}, "label of 'train/cat/0': 'dgo' is none of the 2 classes"),
        ({"update": {"train/cat/0": {"label": 2}}}, "2 is none of the 2 classes"),
        ({"update": {"train/cat/0": {"label": True}}}, "True is none of the 2 classes"),
        ({"update": {"train/cat/0": {"lable": 1}}}, "Did you mean 'label'"),
        ({"update": {"train/cat/0": {"image": "new.jpg"}}}, "type text, and the field has image"),
        ({"update": {"train/cat/0": {"image": picture(1)[:300]}}}, "new value of 'train/cat/0' is not valid"),
        ({"update": {"train/cat/0": {"__split__": "test"}}}, "stays in its split"),
        ({"update": {"train/cat/0": "dog"}}, "not a dict"),
        ({"update": [{"key": "train/cat/0", "label": 1}]}, "row 1 has no __key__"),
        ({"update": [{"__key__": "train/cat/0", "label": n} for n in (0, 1)]}, "two values of 'label'"),
        ({"drop": [f"{s}/{c}/{n}" for s in ("train", "test") for c in ("cat", "dog") for n in range(3)]}, "no samples"),
        ({"columns": {"label": len}}, "no code has computed"),
        ({"columns": {"a/b": len}}, "cannot name a column"),
        ({"columns": {"n": [1, 2]}}, "no function, class or dict"),
        ({"split": "train", "drop": "train/cat/0"}, "no option of an edit"),
        ({}, "asks for nothing"),
    ],
)
def test_a_bad_edit_changes_nothing(photos, changes, message):
    before = stored_files(photos)
    if changes and "update" not in changes:
        changes = changes | {"update": {"train/dog/0": {"label": "cat"}}}
    with pytest.raises(UsageError, match=message):
        edit(photos, **changes)
    assert stored_files(photos) == before
    assert not work_folder_of(photos).path.exists()


def test_an_edit_that_changes_nothing_writes_nothing(photos):
    before = stored_files(photos)
    summary = edit(photos, update={"train/cat/0": {"label": "cat", "__split__": "train"}}, drop=[])
    assert (summary.updated, summary.new_bytes, summary.samples) == (0, 0, 12)
    assert stored_files(photos) == before


def test_a_file_that_is_cleared_has_no_facts(photos):
    edit(photos, update={"train/cat/0": {"image": None}})
    with nra_writer.open(photos) as archive:
        cleared = archive.select(["train/cat/0"])
        assert (cleared.column("image.bytes"), cleared.column("image.width")) == ([None], [None])


def test_a_new_class_is_added_only_when_it_is_named(photos):
    edit(photos, update={"train/cat/0": {"label": "fox"}}, new_classes=["fox"])
    with nra_writer.open(photos) as archive:
        assert archive.features["label"]["names"] == ["cat", "dog", "fox"]
        assert archive["train/cat/0"]["label"] == 2
    nra_writer.verify(photos, "full").require()


def test_a_class_is_added_to_the_field_that_is_named_or_to_the_only_one_with_classes(tmp_path):
    rows = [{"__key__": "a", "moods": [0], "topics": [0]}, {"__key__": "b", "moods": [1], "topics": [0]}]
    nra_writer.write(rows, one := tmp_path / "one.nra", class_names={"moods": ["joy", "fear"]})
    nra_writer.write(rows, two := tmp_path / "two.nra", class_names={"moods": ["joy", "fear"], "topics": ["work"]})
    update = {"a": {"moods": ["love"]}}
    with pytest.raises(UsageError, match="as a dict with the key 'moods'"):
        edit(two, update=update)
    with pytest.raises(UsageError, match="has classes in moods, topics"):
        edit(two, update=update, new_classes=["love"])
    edit(one, update=update, new_classes=["love"])
    edit(two, update=update, new_classes={"moods": "love"})
    for path in (one, two):
        nra_writer.verify(path, "full").require()
        with nra_writer.open(path) as archive:
            assert archive.features["moods"]["names"] == ["joy", "fear", "love"]
            assert list(archive["a"]["moods"]) == [2]


ROW = {"text": "a", "n": 1, "score": 0.5, "ok": True, "tags": ["x"], "day": datetime.date(2026, 1, 2), "label": "neg"}
NEW = {"text": "007", "n": 7, "score": 2.0, "ok": False, "tags": ["y", "z"], "day": datetime.date(2027, 3, 4)}
CELLS = {"__key__": "b", **NEW, "tags": '["y", "z"]', "day": "2027-03-04"}


@pytest.mark.parametrize("rows", ["files", "grouped"])
@pytest.mark.parametrize("form", ["dict", "rows", "frame", "csv", "excel", "jsonl", "parquet"])
def test_a_table_s_cells_get_their_fields_types(tmp_path, rows, form):
    root = tmp_path / "a.nra"
    nra_writer.write([{"__key__": key, **ROW} for key in "abc"], root, rows=rows)
    frame = pd.DataFrame([CELLS, {"__key__": "c", "label": "pos"}])
    update = tmp_path / f"new.{form.replace('excel', 'csv')}"
    match form:
        case "dict":
            update = {"b": NEW | {"score": 2}, "c": {"label": "pos"}}
        case "rows":
            update = [{"__key__": "b", **NEW}, {"__key__": "c", "label": "pos", "text": None}]
        case "frame":
            update = frame
        case "csv":
            frame.to_csv(update, index=False)
        case "excel":
            frame.to_csv(update, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n")
        case "jsonl":
            frame.to_json(update, orient="records", lines=True)
        case "parquet":
            frame.to_parquet(update)
    edit(root, update=update)
    expected = [{"__key__": "a", **ROW}, {"__key__": "b", **ROW, **NEW}, {"__key__": "c", **ROW, "label": "pos"}]
    assert repr(read(root)) == repr(expected)
    compact(root)
    assert repr(read(root)) == repr(expected)


@pytest.mark.parametrize("value", [{"n": "7"}, {"n": 1.5}, {"n": True}, {"text": 7}, {"ok": 1}, {"tags": "x"}])
def test_a_value_of_another_type_is_refused(tmp_path, value):
    nra_writer.write([{"__key__": "a", **ROW}], tmp_path / "a.nra")
    with pytest.raises(UsageError, match="is of the type"):
        edit(tmp_path / "a.nra", update={"a": value})


def test_files_of_every_kind_are_replaced(tmp_path):
    files = {f"{n}.{kind}": content for n in "ab" for kind, content in [("txt", b"old"), ("json", b'{"n": 1}')]}
    np.save(array := io.BytesIO(), np.zeros(3, "float32"))
    files |= {"a.jpg": picture(1), "b.jpg": picture(2), "a.npy": array.getvalue(), "b.npy": array.getvalue()}
    write_tar(tmp_path / "in/s.tar", dict(sorted(files.items())))
    nra_writer.pack(tmp_path / "in", root := tmp_path / "a.nra")
    first, second = read(root)
    features = nra_writer.open(root).features
    new = {"txt": "new", "json": {"n": [2]}, "jpg": picture(3), "npy": [1, 2, 3]}
    edit(root, update={first["__key__"]: new, second["__key__"]: {"txt": None}})
    del second["txt"]
    for _ in range(2):
        assert read(root) == [first | new | {"npy": ("float32", [1, 2, 3])}, second]
        assert nra_writer.open(root).features == features
        assert info_of(root).missing == {"txt": 1}
        compact(root)


def test_boxes_are_checked_and_must_follow_a_new_picture(tmp_path):
    nra_writer.pack(drawings.dataset(tmp_path / "in", "coco"), root := tmp_path / "a.nra")
    key = next(iter(by_key(root)))
    with pytest.raises(UsageError, match="would no longer fit"):
        edit(root, update={key: {"image": picture(1, size=(20, 20))}})
    with pytest.raises(UsageError, match="none of the"):
        edit(root, update={key: {"objects": {"boxes": [[1, 2, 3, 4]], "labels": [9]}}})
    edit(root, update={key: {"objects": {"boxes": [[1, 2, 3, 4]], "labels": [1]}}})
    objects = nra_writer.open(root)[key]["objects"]
    assert comparable(objects) == {"boxes": ("float32", [[1, 2, 3, 4]]), "labels": ("int64", [1])}
    assert "annotations" not in by_key(root)[key]


@pytest.mark.parametrize("name", ["keys.txt", "keys.csv"])
def test_keys_to_drop_come_from_a_file(photos, tmp_path, name):
    text = "__key__\r\n" * name.endswith("csv") + "train/cat/0\r\ntrain/cat/0\r\ntest/dog/2\r\n\r\n"
    write_files(tmp_path, {name: text.encode("utf-16")})
    assert edit(photos, drop=tmp_path / name).removed == 2
    assert not {"train/cat/0", "test/dog/2"} & by_key(photos).keys()


def test_of_two_edits_at_once_one_is_refused(photos, monkeypatch):
    monkeypatch.setattr("nra_writer.pipeline.state.folder_lock._SECONDS_TO_WAIT_FOR_LOCK", 0)
    with locked(work_folder_of(photos).path), pytest.raises(AlreadyRunningError):
        edit(photos, drop="train/cat/0")
    assert len(read(photos)) == 12


def test_packing_again_does_not_discard_edits(photos, tmp_path):
    edit(photos, drop="train/cat/0")
    for _ in range(2):
        with pytest.raises(UsageError, match="would discard those edits"):
            nra_writer.pack(tmp_path / "photos", photos, force=True)
        with pytest.raises(UsageError, match="would discard those edits"):
            nra_writer.write([{"n": 1}], photos)
        compact(photos)
    # A copy of the archive has its edits, so it may take its place.
    assert nra_writer.pack(photos, photos, volume_size=8000).samples == 11


def test_the_counts_are_those_of_a_build_of_the_same_samples(tmp_path):
    source = write_photos(tmp_path / "photos")
    nra_writer.pack(source, root := tmp_path / "a.nra")
    leak = {"test/dog/9.jpg": (source / "train/cat/0.jpg").read_bytes()}
    edited = edit(root, append=write_files(tmp_path / "more", leak), drop="train/dog/1")
    write_files(source, leak).joinpath("train/dog/1.jpg").unlink()
    built = nra_writer.pack(source, tmp_path / "b.nra")
    assert edited.quality["leaks"] == edited.quality["label_conflicts"] == 1
    for count in ("samples", "splits", "files", "duplicates", "file_bytes", "unique_bytes", "quality", "missing"):
        assert getattr(edited, count) == getattr(built, count), count


@pytest.mark.parametrize("source", ["photos", "rows"])
def test_the_stock_client_sees_the_edits_once_they_are_compacted(tmp_path, stock, source, capsys):
    root = tmp_path / "a.nra"
    if source == "photos":
        nra_writer.pack(write_photos(tmp_path / "in", splits=["train"]), root, encrypt=False)
    else:
        rows = "text,n,label\n" + "".join(f"t{n},{n},{'cat' if n < 3 else 'dog'}\n" for n in range(6))
        nra_writer.pack(write_files(tmp_path / "in", {"train.csv": rows.encode()}), root, encrypt=False)
    keys = list(by_key(root))
    edit(root, update={keys[0]: {"label": "dog"}}, drop=keys[1])
    assert "compacted" in capsys.readouterr().out
    for volume in info_of(root).volumes:
        client = stock.BetaArchive(str(root.with_suffix(".volumes") / volume.name))
        assert all(client.read_file(name) for name in client.file_ids())
    before = read(root)
    # The second copy is made from the first, whose files' ids no longer follow their keys.
    for copy in (compact, lambda path: nra_writer.pack(path, path, encrypt=False)):
        copy(root)
        assert read(root) == before
        folders = [name.split("/")[1] for name in stock.BetaArchive(str(root)).file_ids()]
        assert sorted(folders) == ["cat", "dog", "dog", "dog", "dog"]
    assert not root.with_suffix(".volumes").exists()


def test_info_says_when_compacting_would_pay(photos):
    edit(photos, drop="train/cat/0")
    assert (info_of(photos).layers, info_of(photos).reasons_to_compact) == (1, [])
    edit(photos, drop=[f"test/{name}/{number}" for name in ("cat", "dog") for number in range(3)])
    assert "dropped, replaced or stored twice" in info_of(photos).reasons_to_compact[0]
    assert info_of(photos).splits == {"train": 5}
    compact(photos)
    assert (info_of(photos).layers, info_of(photos).reasons_to_compact, info_of(photos).format_version) == (0, [], 1)


def test_a_key_that_is_given_reaches_the_workers(tmp_path):
    key = "ab" * 32
    nra_writer.pack(write_photos(tmp_path / "in"), root := tmp_path / "a.nra", key=key)
    edit(root, update={"train/cat/0": {"label": 1}}, key=key, workers=2)
    compact(root, key=key, workers=2)
    assert by_key(root, key=key)["train/cat/0"]["label"] == 1


@pytest.mark.parametrize("form", ["frame", "parquet", "csv"])
def test_an_archives_own_table_goes_back_as_an_update(tmp_path, form):
    samples = [{"__key__": key, "ids": [1, 2], "tags": ["a"], "meta": {"pages": [3]}, "n": 1} for key in "ab"]
    nra_writer.write(samples, root := tmp_path / "a.nra")
    frame = nra_writer.open(root).to_arrow().to_pandas()
    frame.at[1, "ids"] = np.array([7, 8])
    frame.at[1, "n"] = 5
    update = frame if form == "frame" else tmp_path / f"new.{form}"
    if form == "parquet":
        frame.to_parquet(update, index=True)
    elif form == "csv":
        frame.assign(ids=["[1, 2]", "[7, 8]"])[["__key__", "ids", "n"]].to_csv(update)
    assert edit(root, update=update).updated == 1
    assert read(root) == [samples[0], samples[1] | {"ids": [7, 8], "n": 5}]


def test_an_empty_file_is_no_table(photos, tmp_path):
    (tmp_path / "labels.csv").touch()
    with pytest.raises(SourceError, match="is empty"):
        edit(photos, update=tmp_path / "labels.csv")


def test_a_file_keeps_its_kind_and_its_name_whatever_its_new_bytes(tmp_path):
    from safetensors.numpy import save

    model = {"config.json": b"{}", "model.safetensors": save({"w": np.zeros(3, "float32")})}
    nra_writer.pack(write_files(tmp_path / "model", model), root := tmp_path / "a.nra")
    (new := tmp_path / "new.safetensors").write_bytes(save({"w": np.ones(3, "float32")}))
    with pytest.raises(UsageError, match=r"model\.safetensors"):
        edit(root, update={"model.safetensors": {"file": new.read_bytes()[:-4]}})
    edit(root, update={"model.safetensors": {"file": new}})
    write_tar(tmp_path / "in/s.tar", {"1.seg.bin": bytes(range(256)) * 8, "1.txt": b"text"})
    nra_writer.pack(tmp_path / "in", tars := tmp_path / "b.nra")
    edit(tars, update={"s/1": {"seg.bin": b"\0short"}})
    for _ in range(2):
        assert nra_writer.open(root).tensors["w"].tolist() == [1, 1, 1]
        assert nra_writer.open(tars).read_file("s/1.seg.bin") == b"\0short"
        compact(root)
        compact(tars)


def test_white_space_counts_only_in_a_key_that_has_it(tmp_path):
    nra_writer.write([{"__key__": key, "n": 1} for key in ("cat", "cat ", "dog", "fox")], root := tmp_path / "a.nra")
    (tmp_path / "drop.txt").write_text("cat \n dog \n")
    edit(root, drop=tmp_path / "drop.txt")
    assert list(by_key(root)) == ["cat", "fox"]
