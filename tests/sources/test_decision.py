"""Which files are a table, which names are splits, and how the decision is shown."""

import gzip
import json
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nra_writer import NraError, SourceError
from tests.support import commands
from tests.support.sources import listed, picture, read, write

ROWS = [{"text": "caf\xe9", "n": 1}, {"text": 'a "b"\n', "n": 2}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = "text\nx\n"


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": json.dumps(ROWS)},
        {"A.JSON": json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n ", "\r\n ").encode("utf-16")},
        {"a.json": LINES},
        {"a.txt": LINES},
        {"a.ndjson.gz": gzip.compress(LINES.encode())},
        {"a.json.gz": gzip.compress(json.dumps({"version": 2, "data": ROWS}).encode())},
        {"a.json": json.dumps({"result": {"items": ROWS}})},
        {"a.jsonl": LINES, "schema.json": "{}", "categories.json": '["x"]', "load.py": "", "README.md": ""},
    ],
    ids=" ".join,
)
def test_json_tables(tmp_path, files):
    assert read(write(tmp_path, files)).rows == ROWS


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ({"a.json": json.dumps({"old": ROWS * 2, "new": ROWS})}, {"records": "new"}),
        ({"a.jsonl": LINES, "b.csv": "who,where\nx,y\n"}, {"include": ["a.jsonl"]}),
        ({"a.jsonl": LINES, **{f"code/{n}.py": "" for n in range(40)}}, {"kind": "table"}),
    ],
)
def test_a_table_in_doubt_is_never_stored_as_bytes(tmp_path, files, remedy):
    with pytest.raises(SourceError) as refusal:
        read(write(tmp_path, files))
    assert ROWS in [read(**reading).rows for reading in refusal.value.readings]
    assert read(tmp_path, **remedy).rows == ROWS
    assert len(read(tmp_path, unit="file").samples) == len(files)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.csv": f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"}, "Git LFS"),
        ({"a.jsonl": LINES, "_delta_log/0.json": "{}"}, "Delta"),
        ({"a.xlsx": b"PK"}, "not read"),
        ({"a.json": json.dumps(ROWS)[:-1]}, "a.json"),
        ({"a.json": f"// exported\n{json.dumps(ROWS)}"}, "a.json is damaged"),
        ({"a.csv": "text,split\nx,train\ny,not sure\n"}, "cannot give splits"),
        ({"images/1.jpg": picture(), "labels/1.txt": "0 1 1 1 1", "data.yaml": "names:\n\t0: cat"}, "data.yaml"),
        ({"a.json": "[" * 100_000}, "a.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, files, words):
    with pytest.raises(NraError, match=words):
        read(write(tmp_path, files))


@pytest.mark.parametrize(
    "expected",
    [
        {"web_dev.csv": None, "cooking.csv": None},
        {"lang=dev/0.csv": None, "lang=eng/0.csv": None},
        {"latest.csv": None, "contest.csv": None},
        {"split=train/0.csv": "train", "split=val/0.csv": "validation"},
        {"train.csv": "train", "test_a.csv": "test_a", "test_b.csv": "test_b"},
        {"dev.csv": "dev", "val.csv": "validation"},
        {"eval.csv": "eval", "test.csv": "test"},
        {"news.train.csv": "train", "news.Dev.csv": "validation"},
        {"train-00000-of-00002.csv": "train", "train-00001-of-00002.csv": "train"},
    ],
    ids=" ".join,
)
def test_a_split_comes_from_a_whole_name(tmp_path, expected):
    assert {one.name: one.split for one in listed(write(tmp_path, dict.fromkeys(expected, CSV))).shards} == expected


def test_a_column_makes_splits(tmp_path):
    write(tmp_path, {"a.csv": "text,Split,fold\na,test,x\nb,Train,y\nc,test,y\n"})

    def splits(**settings):
        return {one.fields["text"]: one.split for one in read(tmp_path, **settings).samples.values()}

    assert splits() == {"a": "test", "b": "train", "c": "test"}
    assert splits(split_column="fold") == {"a": "x", "b": "y", "c": "y"}
    assert set(splits(split_column=False).values()) == {None}


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('a\tb\n"x\ty\nz\tw\n', [{"a": '"x', "b": "y"}, {"a": "z", "b": "w"}]),
        ("a,b\nx,y\na,b\n", [{"a": "x", "b": "y"}, {"a": "a", "b": "b"}]),
        ("name,age\nx,1\nname,age\ny,2\n", [{"name": "x", "age": "1"}, {"name": "y", "age": "2"}]),
    ],
)
def test_a_csv_loses_no_row(tmp_path, content, rows):
    assert read(write(tmp_path, {"a.csv": content})).rows == rows


def test_a_parquet_footer_that_disagrees_with_its_row_groups_is_an_error(tmp_path):
    pq.write_table(pa.table({"n": [1] * 51}), tmp_path / "a.parquet")
    content = (tmp_path / "a.parquet").read_bytes()
    # Each place where the footer says 51 rows, as a zigzag number.
    places = [at for at in range(len(content)) if content[at : at + 2] == b"\x16\x66"]
    assert len(places) == 3
    for at in places:
        with pytest.raises(SourceError, match=r"a\.parquet is damaged"):
            read(write(tmp_path, {"a.parquet": content[: at + 1] + b"\x10" + content[at + 2 :]}))


def test_a_cut_arrow_stream_is_an_error(tmp_path):
    with pa.ipc.new_stream(tmp_path / "a.arrow", pa.schema({"n": pa.int64()})) as writer:
        writer.write_table(pa.table({"n": range(100)}), max_chunksize=50)
    content = (tmp_path / "a.arrow").read_bytes()
    for end in (content.rindex(b"\xff" * 4, 0, -8), -20):
        with pytest.raises(SourceError, match=r"a\.arrow is damaged"):
            read(write(tmp_path, {"a.arrow": content[:end]}))


def test_a_dry_run_says_the_decision_and_writes_nothing(tmp_path):
    write(tmp_path, {"in/train/cat/1.jpg": picture(1), "in/val/dog/2.jpg": picture(2), "in/README.md": "x"})
    printed = commands.run("pack", tmp_path / "in", "--dry-run").stdout
    for words in ("Splits: train, validation. Labels: 2 from folders.", "Left out: README.md.", "train/cat/1", "kind:"):
        assert words in printed
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_text_of_one_long_line_is_detected_at_once(tmp_path):
    write(tmp_path, {"a.txt": "x" * 300_000})
    started = time.process_time()
    assert listed(tmp_path).shards
    assert time.process_time() - started < 10
