"""Appended samples join the archive's classes, splits and keys, or are refused."""

import pytest

import nra_writer
from nra_reader.errors import UsageError
from nra_writer import compact, edit
from tests.support import drawings
from tests.support.archives import write_files, write_tar
from tests.support.edits import by_key, info_of, read, stored_files, write_photos
from tests.support.made_data import picture


def classes_by_key(root):
    with nra_writer.open(root) as archive:
        names = archive.features["label"]["names"]
        return {sample["__key__"]: None if sample["label"] is None else names[sample["label"]] for sample in archive}


@pytest.mark.parametrize("classes", [["dog"], ["ant", "dog"], ["ant", "fox"]])
def test_classes_keep_their_numbers(photos, tmp_path, classes):
    before = read(photos)
    summary = edit(photos, append=write_photos(tmp_path / "day", [7, 8], [""], classes), split="train")
    assert summary.appended == 2 * len(classes)
    assert summary.splits == {"train": 6 + summary.appended, "test": 6}
    for _ in range(2):
        assert read(photos)[:12] == before
        assert all(name == key.split("/")[-2] for key, name in classes_by_key(photos).items())
        compact(photos)


def test_one_unknown_folder_is_a_class_only_if_the_user_says_so(photos, tmp_path):
    day = write_photos(tmp_path / "day", [7, 8], ["train"], ["fox"])
    with pytest.raises(UsageError, match="'fox' may be a new class"):
        edit(photos, append=day)
    edit(photos, append=day, label="label")
    assert classes_by_key(photos)["train/fox/7"] == "fox"


def test_photos_may_come_without_labels_and_get_them_later(photos, tmp_path):
    summary = edit(
        photos, append=write_files(tmp_path / "day", {"a.jpg": picture(1), "b.jpg": picture(2)}), split="test"
    )
    assert summary.missing == {"label": 2}
    key = read(photos)[-1]["__key__"]
    assert edit(photos, update={key: {"label": "dog"}}).missing == {"label": 1}
    compact(photos)
    assert classes_by_key(photos)[key] == "dog"


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([{"image": picture(1), "label": "cat"}], {}, "Name one with `split`"),
        ([{"image": picture(1), "label": "fox"}], {"split": "train"}, "'fox' is none of the 2 classes"),
        ([{"photo": picture(1), "label": 0}], {"split": "train"}, "the source has the fields photo"),
        ([{"image": "1.jpg", "label": 0}], {"split": "train"}, "'image' is of the type text"),
        (
            [{"__key__": "test/cat/0", "image": picture(1), "label": 0}],
            {"split": "test"},
            "1 key of the source already",
        ),
    ],
)
def test_samples_that_do_not_fit_change_nothing(photos, samples, options, message):
    before = stored_files(photos)
    with pytest.raises(UsageError, match=message):
        edit(photos, append=samples, **options)
    assert stored_files(photos) == before


def test_a_sample_is_replaced_by_dropping_it_in_the_same_edit(photos):
    new = {"__key__": "test/cat/0", "image": picture(1), "label": "dog"}
    edit(photos, drop="test/cat/0", append={"train": [new]})
    assert by_key(photos, split="train")["test/cat/0"] == new | {"label": 1}
    assert info_of(photos).splits == {"train": 7, "test": 5}


@pytest.mark.parametrize("rows", ["files", "grouped"])
@pytest.mark.parametrize("kind", ["table", "list", "generator"])
def test_made_up_keys_never_meet(tmp_path, rows, kind):
    def given(day):
        samples = [{"text": f"day {day} row {number}"} for number in range(3)]
        if kind == "table":
            lines = "".join(f'{{"text": "{sample["text"]}"}}\n' for sample in samples)
            return write_files(tmp_path / str(day), {"train.jsonl": lines.encode()})
        return samples if kind == "list" else iter(samples)

    (nra_writer.pack if kind == "table" else nra_writer.write)(given(0), root := tmp_path / "a.nra", rows=rows)
    for day in (1, 2, 3):
        edit(root, append=given(day))
        if day == 2:
            compact(root)
    samples = by_key(root)
    assert [sample["text"] for sample in samples.values()] == [f"day {d} row {n}" for d in range(4) for n in range(3)]
    with nra_writer.open(root) as archive:
        assert all(archive[key] == sample for key, sample in samples.items())


@pytest.mark.parametrize("given_as", ["samples", "archive"])
def test_the_classes_of_objects_are_renumbered(tmp_path, given_as):
    nra_writer.pack(drawings.dataset(tmp_path / "kites", "coco", name="kite"), root := tmp_path / "a.nra")
    source = drawings.dataset(tmp_path / "birds", "coco", name="bird")
    nra_writer.pack(
        source, birds := tmp_path / "b.nra", transform=lambda sample: sample | {"__key__": f"bird/{sample['__key__']}"}
    )
    edit(root, append=nra_writer.open(birds) if given_as == "samples" else birds)
    with nra_writer.open(root) as archive:
        assert [drawings.names_in(archive, sample) for sample in archive] == [["kite"], [], ["bird"], []]


def test_bad_samples_are_set_aside_as_in_any_build(photos, tmp_path, capsys):
    day = write_files(write_photos(tmp_path / "day", [7], ["train"]), {"train/cat/8.jpg": picture(1)[:200]})
    summary = edit(photos, append=day)
    assert (summary.appended, summary.rejected) == (2, 1)
    assert [key for key, _, _ in nra_writer.open(photos).rejects()] == ["train/cat/8"]
    assert "remarks.jsonl" in capsys.readouterr().out


def test_a_tar_of_one_class_folder_joins_that_class(photos, tmp_path):
    members = {f"train/dog/new{number}.jpg": picture(f"new{number}") for number in range(2)}
    edit(photos, append=write_tar(tmp_path / "new.tar", members))
    added = by_key(photos)["train/dog/new1"]
    assert (added["label"], added["image"]) == (1, members["train/dog/new1.jpg"])
