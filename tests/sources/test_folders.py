import os
import shutil
import tempfile
from pathlib import Path

import pytest

from nra_reader.errors import SourceError, UsageError
from nra_writer.sources import list_source
from nra_writer.sources.folder import source as folder
from tests.support.sources import build, listed, manifest_for, picture, read, write


def photos(root, *names):
    return write(root, {name: picture(number) for number, name in enumerate(names)})


def places(result):
    names = result.listing.features.get("label", {}).get("names")
    return {
        key: (sample.split, None if (label := sample.fields.get("label")) is None else names[label])
        for key, sample in result.samples.items()
    }


@pytest.mark.parametrize(
    "expected",
    [
        {"1": (None, None), "2": (None, None)},
        {"cat/1": (None, "cat"), "dog/1": (None, "dog")},
        {"cat/1": (None, None)},
        {"train/1": ("train", None), "test/1": ("test", None)},
        {"Train/cat/1": ("train", "cat"), "val/dog/1": ("validation", "dog")},
        {"valid/cat/1": ("validation", "cat"), "TEST/dog/1": ("test", "dog")},
        {"dev/cat/1": ("validation", "cat"), "train2017/dog/1": ("train", "dog")},
        {"cat/train/1": ("train", "cat"), "cat/val/1": ("validation", "cat"), "dog/train/1": ("train", "dog")},
        {"food/images/cat/1": (None, "cat"), "food/images/dog/1": (None, "dog")},
        {"test_photos/train/cat/1": ("train", "cat"), "test_photos/val/dog/1": ("validation", "dog")},
        {"train/cat/images/1": ("train", "cat"), "train/dog/images/1": ("train", "dog")},
        {"bus/1": (None, "bus"), "train/1": (None, "train"), "car/1": (None, "car")},
        {"train/train/1": ("train", "train"), "train/bus/1": ("train", "bus")},
        {f"{name}/1": (None, name) for name in ("bullet_train", "test_tube", "ant", "bee", "cow")},
        {f"{split}/{name}/1": (split, name) for split in ("train", "holdout") for name in ("cat", "dog")},
        {"bullet_train/1": (None, "bullet_train"), "freight_train/1": (None, "freight_train")},
        {f"{name}/1": (None, name) for name in ("train station", "test tube", "dog")},
        {"train_a/1": ("train_a", None), "train_b/1": ("train_b", None), "test_a/1": ("test", None)},
        {"training_set/1": ("train", None), "test_data/1": ("test", None), "extra/1": ("extra", None)},
        {"train/train/1": ("train", None), "test/test/1": ("test", None)},
        {"train/train/1": ("train", "train"), "test/train/1": ("test", "train"), "test/bus/1": ("test", "bus")},
        {
            "seg_train/seg_train/sea/1": ("train", "sea"),
            "seg_test/seg_test/street/1": ("test", "street"),
            "seg_pred/seg_pred/1": ("seg_pred", None),
        },
        {"images/1": (None, None), "images/2": (None, None)},
        {"images/train/1": ("train", None), "images/val/1": ("validation", None)},
        {"train/n1/images/1": ("train", "n1"), "train/n2/1": ("train", "n2"), "val/images/1": ("validation", None)},
        {"train/images/cat/1": ("train", "cat"), "val/dog/1": ("validation", "dog")},
        {"mask/1": (None, "mask"), "no_mask/2": (None, "no_mask")},
    ],
    ids=lambda expected: " ".join(expected),
)
def test_splits_and_classes_are_found(tmp_path, expected):
    assert places(read(photos(tmp_path, *(f"{key}.jpg" for key in expected)))) == expected


def test_label_numbers_are_the_same_in_every_split_and_any_choice_of_splits(tmp_path):
    photos(tmp_path, "train/cat/1.jpg", "train/dog/1.jpg", "val/dog/2.jpg", "val/emu/1.jpg")
    assert [row["label"] for row in read(tmp_path).rows] == [0, 1, 1, 2]
    assert [row["label"] for row in read(tmp_path, splits=["validation"]).rows] == [1, 2]
    assert [row["label"] for row in read(tmp_path, label_names=["emu", "dog", "cat"]).rows] == [2, 1, 1, 0]
    assert all(list(row) == ["image"] for row in read(tmp_path, label=False).rows)
    assert {sample.split for sample in read(tmp_path, split="extra").samples.values()} == {"extra"}
    with pytest.raises(UsageError, match=r'no split "test" \(it has: train, validation\)'):
        listed(tmp_path, splits=["test"])
    with pytest.raises(UsageError, match=r'"emu" is not in source\.label_names'):
        listed(tmp_path, label_names=["cat", "dog"])


def test_notes_beside_media_make_no_class_and_no_split(tmp_path):
    photos(tmp_path, "train/cat/1.jpg", "val/dog/1.jpg")
    write(tmp_path, {"README.md": "Hello", "annotations/all.json": "{}", "test/e.bin": "x"})
    found = places(result := read(tmp_path))
    assert sorted(key for key, _ in result.skipped) == ["README.md", "annotations/all.json", "test/e.bin"]
    assert found == {"train/cat/1": ("train", "cat"), "val/dog/1": ("validation", "dog")}


def test_text_files_in_class_folders_have_labels_and_stay_whole(tmp_path):
    result = read(write(tmp_path, {"train/pos/1.txt": "Good.\r\nVery.", "train/neg/1.txt": "Bad."}))
    assert result.values["train/pos/1"] == {"text": b"Good.\r\nVery.", "label": 1}


def test_captions_join_their_image_and_odd_ones_are_reported(tmp_path):
    photos(tmp_path, "1.jpg", "2.jpg", "3.jpg")
    write(tmp_path, {"1.txt": "one", "1.json": '{"a": 1}', "2.jpg.txt": "two", "4.txt": "alone"})
    archive, summary = build(tmp_path / "out.nra", tmp_path)
    assert archive["1"] == {"__key__": "1", "image": picture(0), "text": "one", "json": {"a": 1}}
    assert (archive["2"]["text"], archive["3"]["text"], summary.skipped) == ("two", None, 1)
    assert sorted(archive.file_ids()) == ["1.jpg", "1.json", "1.txt", "2.jpg", "2.jpg.txt", "3.jpg"]
    assert summary.notices == {
        "a file with no text": 1,
        "a file with no json": 2,
        "a caption or other file whose sample is not there": 1,
    }


def test_media_of_one_stem_keep_their_extensions_and_share_a_caption(tmp_path):
    write(photos(tmp_path, "a.jpg", "a.png", "a.jpg.webp", "b.jpg"), {"a.txt": "both", "c.txt": "", "c.json": "1"})
    result = read(tmp_path)
    assert set(result.samples) == {"a.jpg", "a.png", "a.jpg.webp", "b"}
    assert sorted(key for key, _ in result.skipped) == ["c.json", "c.txt"]
    assert [result.samples[key].fields["text"].id for key in ("a.jpg", "a.png")] == ["a.txt", "a.png.txt"]


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "file_name,text,code\ncat/1.jpg,one,007\n./cat/é.jpg,two,1\ncat/gone.jpg,three,2\n"),
        (
            "Metadata.CSV",
            "\ufeff File_Name ;Text;code\r\ncat\\1.jpg;one;007\r\ncat/e\u0301.jpg;two;1\r\ncat/gone.jpg;x;2",
        ),
        (
            "metadata.jsonl",
            '{"file_name": "cat/1.jpg", "text": "one", "code": "007"}\n'
            '{"file_name": "cat/é.jpg", "text": "two", "code": "1"}\n{"file_name": "cat/gone.jpg"}\n',
        ),
    ],
)
def test_metadata_is_joined_and_what_does_not_match_is_reported(tmp_path, name, table):
    write(photos(tmp_path, "train/cat/1.jpg", "train/cat/é.jpg", "train/cat/bare.jpg"), {f"train/{name}": table})
    result = read(tmp_path)
    assert result.values["train/cat/1"] == {"image": picture(0), "text": "one", "code": "007"}
    assert result.values["train/cat/é"]["text"] == "two"
    assert list(result.rejected) == ["train/cat/gone.jpg"]
    assert result.noticed == {"train/cat/bare": "a file with no row of metadata"}
    assert len(result.samples) == 3


def test_a_label_in_metadata_reaches_the_stock_client(tmp_path, stock):
    table = "file_name,kind,stars\n1.jpg,dog,4\n2.jpg,cat,many\n1.jpg,cat,1\n"
    source = write(photos(tmp_path / "in", "1.jpg", "2.jpg"), {"metadata.csv": table})
    options = {"label": "kind", "label_names": ["cat", "dog"], "types": {"stars": "int"}}
    archive, _ = build(tmp_path / "out.nra", source, {"archive": {"opaque_names": False}}, **options)
    assert list(archive) == [
        {"__key__": "1", "image": picture(0), "kind": 1, "stars": 4},
        {"__key__": "1-row2", "image": picture(0), "kind": 0, "stars": 1},
    ]
    assert bytes(stock.BetaArchive(str(tmp_path / "out.nra")).read_file("1.json")) == b'{"kind":1,"stars":4}'
    reasons = " ".join(reason for *_, reason in archive.rejects())
    assert "'many' is not a whole number" in reasons


def test_litter_is_skipped_and_counted(tmp_path):
    litter = ["cat/._1.jpg", ".DS_Store", "__MACOSX/cat/1.jpg", "cat/Thumbs.db", ".git/HEAD"]
    source = write(photos(tmp_path / "in", "cat/1.jpg"), dict.fromkeys(litter, b"\0\5"))
    archive, summary = build(tmp_path / "out.nra", source)
    assert (archive.file_ids(), summary.skipped, summary.rejected) == (["cat/1.jpg"], 5, 0)


def test_names_are_kept_and_one_that_is_not_utf8_is_rejected_by_name(tmp_path):
    names = ["A B.JPG", "café.jpg", "cafe\u0301.jpg", "猫.Jpeg", "قطة.jpg", "a\nb.jpg", "[x]{1,2}.jpg"]
    source = photos(tmp_path / "in [1]", *names, os.fsdecode(b"caf\xe9.jpg"))
    archive, _ = build(tmp_path / "out.nra", source)
    assert {name: archive.read_file(name) for name in archive.file_ids()} == {
        name: picture(number) for number, name in enumerate(names)
    }
    assert [key for key, *_ in archive.rejects()] == ["caf\\xe9.jpg"]


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    source = photos(tmp_path / "in", "cat/1.jpg")
    (source / "cat" / "up").symlink_to(source)
    (source / "self").symlink_to("self")
    (source / "cat" / "gone.jpg").symlink_to("nothing")
    (source / "dog").symlink_to(photos(tmp_path / "elsewhere", "1.jpg"))
    os.mkfifo(source / "pipe.jpg")
    result = read(source)
    assert list(result.samples) == ["cat/1", "dog/1"]
    assert [key for key, _ in result.skipped] == ["cat/up", "pipe.jpg", "self"]
    assert list(result.rejected) == ["cat/gone.jpg"]


@pytest.fixture
def without_privilege():
    """A folder, and a way to read it as someone whom permissions bind."""
    root, before = Path(tempfile.mkdtemp()), os.geteuid()
    root.chmod(0o755)

    def as_a_user(**options):
        os.seteuid(before or 65534)
        try:
            return read(root, **options)
        finally:
            os.seteuid(before)

    yield root, as_a_user
    for path in root.iterdir():
        path.chmod(0o755)
    shutil.rmtree(root)


def test_an_unreadable_file_is_named_and_an_unreadable_folder_stops_the_build(without_privilege):
    root, as_a_user = without_privilege
    photos(root, "1.jpg", "2.jpg", "closed/3.jpg")
    assert len(read(root, exclude=["{a,b}"]).samples) == 3
    (root / "2.jpg").chmod(0)
    (root / "closed").chmod(0)
    with pytest.raises(SourceError, match="closed cannot be read: Permission denied"):
        as_a_user()
    result = as_a_user(exclude=["closed"])
    assert (list(result.samples), result.rejected) == (["1"], {"2": "2.jpg cannot be read: Permission denied"})
    assert [key for key, _ in result.skipped] == ["closed"]


def test_a_file_without_a_known_extension_is_known_by_content(tmp_path):
    files = {"a": picture(), "b.raw": "café", "c.raw": b"\xff\0", "d.bin": picture(), "e.raw": b"caf\xe9"}
    kinds = {key: list(row) for key, row in read(write(tmp_path, files)).values.items()}
    assert kinds == {"a": ["image"], "b": ["text"], "c": ["file"], "d": ["file"], "e": ["file"]}


def test_patterns_and_filters(tmp_path):
    photos(tmp_path, "cat/1.jpg", "cat/2.png", "cat/deep/3.jpg", "dog/4.jpg")
    assert list(read(tmp_path / "*/*.jpg").samples) == ["cat/1", "dog/4"]
    assert list(read(tmp_path / "**/*.jpg").samples) == ["cat/1", "cat/deep/3", "dog/4"]
    assert list(read(tmp_path / "cat/*.{png,gif}").samples) == ["2"]
    assert list(read(tmp_path / "{dog,cat/deep}").samples) == ["dog/4", "cat/deep/3"]
    result = read(tmp_path, include=["*.jpg"], exclude=["deep"])
    assert (list(result.samples), len(result.skipped)) == (["cat/1", "dog/4"], 2)
    for path, message in (
        ("*.gif", "No file matches"),
        ("cow", "cow does not exist"),
        ("cat/{1..2}.jpg", "2.jpg does not exist"),
        ("{1..99999999999}.jpg", "names over 1,000,000 files"),
        ("{1.jpg", "unbalanced braces"),
    ):
        with pytest.raises(UsageError, match=message):
            listed(tmp_path / path)


def test_several_folders_keep_their_names_only_where_they_must(tmp_path):
    photos(tmp_path, "a/cat/1.jpg", "b/cat/2.jpg", "x/a/cat/1.png", "x/a/dog/1.jpg", "train/cat/5.jpg", "val/dog/6.jpg")
    assert list(read([tmp_path / "a", tmp_path / "b", tmp_path / "a"]).samples) == ["cat/1", "cat/2"]
    assert places(read([tmp_path / "a", tmp_path / "x/a"])) == {
        "a/cat/1": (None, "cat"),
        "a-2/cat/1": (None, "cat"),
        "a-2/dog/1": (None, "dog"),
    }
    assert places(read([tmp_path / "train", tmp_path / "val"])) == {
        "train/cat/5": ("train", "cat"),
        "val/dog/6": ("validation", "dog"),
    }


def test_the_builds_own_files_are_passed_over_and_an_empty_source_is_an_error(tmp_path):
    write(tmp_path, {"out.nra": "x", "work/part": "x", ".DS_Store": "x"})
    with pytest.raises(SourceError, match=r"is empty.*\.DS_Store"):
        list_source(manifest_for(tmp_path).source, exclude=[tmp_path / "out.nra", tmp_path / "work"])


def test_only_the_shards_that_change_get_a_new_version(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "SHARD_SAMPLES", 2)

    def versions():
        return [shard.version for shard in listed(tmp_path).shards]

    write(tmp_path, {f"dog/{number}.txt": "text" for number in range(5)})
    first = versions()
    write(tmp_path, {"dog/5.txt": "text", "dog/6.txt": "text"})
    grown = versions()
    assert (grown[:2], len(grown)) == (first[:2], 4)
    assert grown[2] != first[2]

    # An edit that keeps both the size and the time of modification.
    edited, before = tmp_path / "dog/2.txt", (tmp_path / "dog/2.txt").stat()
    while edited.stat().st_ctime_ns == before.st_ctime_ns:
        edited.write_text("TEXT")
        os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [new == old for new, old in zip(versions(), grown, strict=True)] == [True, False, True, True]

    # A new class before `dog` changes its number, and so every shard.
    before = versions()
    write(tmp_path, {"cat/1.txt": "text", "cat/2.txt": "text"})
    assert not set(versions()) & set(before)


def test_a_source_gives_the_same_archive_wherever_it_lies(tmp_path):
    for place in ("one", "two/deeper"):
        write(photos(tmp_path / place / "in", "cat/1.jpg", "dog/1.jpg"), {"dog/2.jpg": "no image"})
        build(tmp_path / place / "out.nra", tmp_path / place / "in")
    assert (tmp_path / "one/out.nra").read_bytes() == (tmp_path / "two/deeper/out.nra").read_bytes()


def test_a_setting_that_would_do_nothing_is_refused(tmp_path):
    for setting in ({"key": "id"}, {"first_rows": 3}, {"revision": "main"}, {"label": "kind"}):
        with pytest.raises(UsageError, match=f"source.{next(iter(setting))}"):
            listed(photos(tmp_path, "1.jpg"), **setting)
