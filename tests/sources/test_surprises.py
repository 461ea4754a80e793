"""Sources that are packed by the rules, but not as their owner would expect, say so."""

import pytest

from tests.support.hub_datasets import tar
from tests.support.sources import picture, read, write

PHOTO = picture()
ROWS = "text\nhello\n"


@pytest.mark.parametrize(
    ("files", "settings", "key", "words"),
    [
        ({"eval/1.jpg": PHOTO, "test/1.jpg": PHOTO}, {}, "test", "eval and test merged"),
        ({"dev.csv": ROWS, "val.csv": ROWS}, {}, "validation", "dev and val merged"),
        ({"train/Cat/1.jpg": PHOTO, "val/cat/1.jpg": PHOTO}, {}, "cat", "only in case"),
        ({"train/caf\xe9/1.jpg": PHOTO, "val/cafe\u0301/1.jpg": PHOTO}, {}, "caf\xe9", "Unicode form"),
        ({"photos.zip": b"PK\3\4"}, {}, "photos", "unpack it"),
        ({"1.jpg": PHOTO, "labels.csv": "file_name,label\n1.jpg,cat\n"}, {}, "labels", "metadata.csv"),
        ({"all.tar": tar([("train/cat/1.jpg", PHOTO)])}, {}, "all.tar", "not read as splits"),
        ({"a.tar": tar([("1.cls", b"3")])}, {"label": "class"}, "a.tar", 'no field "class"'),
    ],
)
def test_a_surprise_is_noticed(tmp_path, files, settings, key, words):
    noticed = read(write(tmp_path, files), **settings).noticed
    assert list(noticed) == [key]
    assert words in noticed[key]


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({"train_1/1.jpg": PHOTO, "Train_2/1.jpg": PHOTO, "test/1.jpg": PHOTO}, {}),
        ({"eval/1.jpg": PHOTO, "test/1.jpg": PHOTO}, {"split": "all"}),
        ({"test-0.csv": ROWS, "test-1.csv": ROWS}, {}),
        ({"notes.txt": "Hello", "rows.csv": ROWS}, {}),
        ({"train.tar": tar([("train/1.cls", b"3"), ("train/2.txt", b"x")])}, {"label": "cls"}),
    ],
)
def test_an_ordinary_source_is_not(tmp_path, files, settings):
    assert read(write(tmp_path, files), **settings).noticed == {}
