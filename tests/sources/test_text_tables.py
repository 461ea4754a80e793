"""Text, CSV and JSON Lines."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re

import numpy as np
import pytest
import zstandard

from nra_reader.errors import DamagedShardError, SourceError, UsageError
from nra_writer.sources import list_source, read_shard
from nra_writer.sources.table import csv_rows, json_document
from nra_writer.sources.text import lines
from tests.support.sources import build, manifest_for, read, write

CLEAN = 'id,text,label\n007,"Hello, wörld",cat\n1e3,"He said ""no""",dog\nNA,"two\nlines",cat\n'
ROWS = {
    "cat/00000-000000": {"id": "007", "text": "Hello, wörld", "label": "cat"},
    "dog/00000-000001": {"id": "1e3", "text": 'He said "no"', "label": "dog"},
    "cat/00000-000002": {"id": "NA", "text": "two\nlines", "label": "cat"},
}


def saved(**options):
    file = io.StringIO()
    csv.writer(file, **options).writerows(csv.reader(io.StringIO(CLEAN)))
    return file.getvalue()


SAVED_CSV = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "CRLF": saved(),
    "CR": saved(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "UTF-16 and tabs": saved(delimiter="\t").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "semicolons": saved(delimiter=";"),
    "bars": saved(delimiter="|"),
    "Excel's hint": "sep=;\r\n" + saved(delimiter=";"),
    "blank rows": "\n" + CLEAN.replace("cat\n", "cat\n\n,,\n") + "\n",
    "a gap under the header": CLEAN.replace("label\n", "label\n\n"),
    "a title": "My animals\n" + CLEAN,
    "a padded title": "My animals,,\nExported 2024-01-01,,\n,,\n" + CLEAN,
    "header case and spaces": CLEAN.replace("id,text,label", "ID, Text ,LABEL\u00a0"),
    "spaces after commas": re.sub(r",(?! )", ", ", CLEAN),
    "spaces but before quotes": re.sub(r',(?![ "])', ", ", CLEAN),
    "a last delimiter": saved(lineterminator=",\n"),
    "the header again": CLEAN.replace("dog\n", "dog\nid,text,label\n"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("how", SAVED_CSV)
def test_a_csv_as_people_save_it_gives_the_clean_rows(tmp_path, how):
    result = read(write(tmp_path, {"a.csv": SAVED_CSV[how]}))
    assert (result.values, result.rejected) == (ROWS, {})


@pytest.mark.parametrize(
    ("content", "message", "remedy", "rows"),
    [
        (CLEAN.encode("cp1252"), r"not UTF-8 \(see line 2\)", {"encoding": "cp1252"}, list(ROWS.values())),
        (CLEAN.encode("utf-16-le"), "utf-16-le", {"encoding": "utf-16-le"}, list(ROWS.values())),
        ("a,b;c\n1,2;3\n", "source.delimiter", {"delimiter": ";"}, [{"a,b": "1,2", "c": "3"}]),
        ("1,2\n3,4\n", "no header", {"columns": ["a", "b"]}, [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]),
        ("a,a\nx,y\n", 'two columns named "a"', {"columns": ["a", "b"], "header_line": 1}, [{"a": "x", "b": "y"}]),
        ("Made:,today\n\na,b\nx,y\n", "line 1 could be", {"header_line": 3}, [{"a": "x", "b": "y"}]),
        ("a,,c\nx,y,z\nx,y,z\n", "line 1 could be", {"header_line": 1}, [{"a": "x", "column_2": "y", "c": "z"}] * 2),
        ("tags\na;b\nc;d\n", "line 1 could be", {"delimiter": ","}, [{"tags": "a;b"}, {"tags": "c;d"}]),
        ('a,b\n"x,y\nz,w\n', "never closed", {"quoted": False}, [{"a": '"x', "b": "y"}, {"a": "z", "b": "w"}]),
    ],
)
def test_a_doubtful_csv_stops_with_a_remedy_that_works(tmp_path, content, message, remedy, rows):
    write(tmp_path, {"a.csv": content})
    with pytest.raises(SourceError, match=rf"(?s)a\.csv.*{message}"):
        read(tmp_path)
    assert read(tmp_path, **remedy).rows == rows


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("text\nplain\none; two\nthree\nfour\n", [{"text": text} for text in ("plain", "one; two", "three", "four")]),
        ("price;n\n1,5;2\n2,5;3\n", [{"price": "1,5", "n": "2"}, {"price": "2,5", "n": "3"}]),
        (",a\n0,x\n1,y\n", [{"column_1": "0", "a": "x"}, {"column_1": "1", "a": "y"}]),
        ("a,b\nx,\ny,\n", [{"a": "x", "b": ""}, {"a": "y", "b": ""}]),
        ("a,b\n x , y\nz,w\n", [{"a": " x ", "b": " y"}, {"a": "z", "b": "w"}]),
        ("a,b\n" + "x" * 300_000 + ",y\n", [{"a": "x" * 300_000, "b": "y"}]),
    ],
    ids=["one column", "decimal commas", "an index", "an empty column", "spaces in cells", "a long cell"],
)
def test_plain_tables_are_not_misread(tmp_path, content, rows):
    assert read(write(tmp_path, {"a.csv": content})).rows == rows


def test_bad_rows_are_set_aside_and_the_others_keep_their_numbers(tmp_path):
    content = b'a,b\n1,2\n1,2,3\n"x"y,2\n\xff,2\n' + "é,é\né\n".encode()
    result = read(write(tmp_path, {"a.csv": content}))
    assert result.values == {
        "00000-000000": {"a": "1", "b": "2"},
        "00000-000004": {"a": "é", "b": "é"},
        "00000-000005": {"a": "é", "b": ""},
    }
    assert [reason[:22] for reason in result.rejected.values()] == [
        "line 3 has 3 cells, an",
        "line 4 has a stray quo",
        "it is not valid utf-8:",
    ]
    assert list(result.noticed) == ["00000-000005"]


def test_types_are_given_only_when_asked_and_never_rounded(tmp_path):
    table = 'ID,n,x,ok,v\na,007,1.5,TRUE,"[[1,2]]"\nb,,,,\nc,1.5,1,no,[1]\nd,1,"1,5",no,[1]\ne,1,1,no,[300]\n'
    types = {"n": "int", "x": "float", "ok": "bool", "v": "uint8"}
    result = read(write(tmp_path, {"a.csv": table}), types=types, key="ID", rename={"x": "y"})
    first = result.values["a"]
    assert (first.pop("v") == np.array([[1, 2]], np.uint8)).all()
    assert first == {"ID": "a", "n": 7, "y": 1.5, "ok": True}
    assert result.values["b"] == {"ID": "b", "n": None, "y": None, "ok": None, "v": None}
    assert [reason[:10] for reason in result.rejected.values()] == ['column "n"', 'column "x"', 'column "v"']
    with pytest.raises(
        UsageError, match=r'(?s)a\.csv has no column "label" \(it has: id, n, x, ok, v\).*source\.label'
    ):
        read(tmp_path, label="label")


def test_a_label_cannot_reshape_a_key(tmp_path):
    write(tmp_path, {"train.csv": "text,label\nx,../a/b\ny,..\nz,\n"})
    archive, _ = build(tmp_path / "out.nra", tmp_path / "train.csv")
    assert {sample["__key__"]: sample["label"] for sample in archive} == {
        "train/..%2Fa%2Fb/00000-000000": "../a/b",
        "train/%2E%2E/00000-000001": "..",
        "train/00000-000002": "",
    }


OBJECTS = [{"id": "007", "big": 2**70, "list": [[1], [2.5, None]], "text": "é\u2028x"}, {"id": None, "more": {"$a": 1}}]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSON_LINES),
        ("a.jsonl", ("\ufeff\n" + JSON_LINES.replace("\n", "\n\n")).replace("\n", "\r\n").rstrip()),
        ("a.ndjson", JSON_LINES.encode("utf-16")),
        ("a.jsonl", json.dumps(OBJECTS, indent=2)),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())),
        ("a.jsonl.bz2", bz2.compress(JSON_LINES.encode())),
        ("a.jsonl.xz", lzma.compress(JSON_LINES.encode())),
        ("a.jsonl.zst", b"".join(zstandard.compress(line) for line in JSON_LINES.encode().splitlines(keepends=True))),
    ],
    ids=range(8),
)
def test_json_lines_come_back_as_they_were(tmp_path, name, content):
    archive, _ = build(tmp_path / "out.nra", write(tmp_path, {name: content}) / name)
    blank = dict.fromkeys(["id", "big", "list", "text", "more"])
    assert list(archive) == [{"__key__": f"00000-00000{n}", **blank, **row} for n, row in enumerate(OBJECTS)]


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_compressed_lines_that_are_cut_short_are_damaged(tmp_path, pack):
    with pytest.raises(DamagedShardError, match=r"a\.jsonl\.gz is damaged"):
        read(write(tmp_path, {"a.jsonl.gz": pack(JSON_LINES.encode() * 50)[:-6]}))


def test_an_object_with_a_path_is_no_media_and_a_misspelt_label_is_named(tmp_path):
    assert read(write(tmp_path, {"a.jsonl": '{"from": {"path": "a.jpg"}}'})).rows == [{"from": {"path": "a.jpg"}}]
    with pytest.raises(UsageError, match=r'no column "form" \(it has: from\)'):
        read(tmp_path, label="form")


def test_bad_json_lines_are_set_aside(tmp_path):
    deep = ['{"a": ' + "[" * depth + "]" * depth + "}" for depth in (100, 100_000)]
    content = "\n".join(['{"a": 1}', '{"a": ', "[1]", *deep, '{"a": NaN}'])
    archive, _ = build(tmp_path / "out.nra", write(tmp_path, {"a.jsonl": content}) / "a.jsonl")
    assert [sample["__key__"] for sample in archive] == ["00000-000000", "00000-000005"]
    reasons = [reason for *_, reason in archive.rejects()]
    assert ["not JSON" in reasons[0], "not a JSON object" in reasons[1]] == [True, True]
    assert all("nested more than 64 deep" in reason for reason in reasons[2:])
    assert len(reasons) == 4


TEXT = "\n = One = \n\n naïve 007 \n = a row of a table = \n more\n = = Part = = \n\n = Two = \n\n end"


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\ufeff" + TEXT,
        TEXT.encode("utf-16"),
        TEXT.encode("utf-32"),
    ],
    ids=range(6),
)
def test_text_is_kept_whole_or_splits_alike_however_saved(tmp_path, content):
    write(tmp_path, {"wiki.valid.txt": content})
    assert read(tmp_path, unit="file").rows == [{"text": (tmp_path / "wiki.valid.txt").read_bytes()}]
    assert read(tmp_path, unit="line").values == {
        f"validation/00000-{number:06d}": {"text": line} for number, line in enumerate(TEXT.split("\n"))
    }
    first, second = (row["text"] for row in read(tmp_path, unit="article").rows)
    assert (first + second, second) == (TEXT, " = Two = \n\n end")
    assert len(read(tmp_path, unit="article", article_start="^ (more|end)$").rows) == 3


def test_invalid_text_is_never_garbled(tmp_path):
    source = write(tmp_path / "in", {"a.txt": "café\n".encode("cp1252") + b"plain\n"})
    archive, summary = build(tmp_path / "out.nra", source)
    assert (archive["a"]["text"], len(summary.notices)) == (b"caf\xe9\nplain\n", 1)
    assert read(source, encoding="cp1252").rows == [{"text": "café\nplain\n".encode()}]
    assert "not valid ascii at byte 3" in read(source, encoding="ascii").rejected["a"]
    with pytest.raises(SourceError, match=r"source\.encoding"):
        read(source, unit="line")
    result = read(source, unit="line", encoding="utf-8")
    assert (result.rows, list(result.rejected)) == ([{"text": "plain"}], ["00000-000000"])


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(lines, "MiB", 64)
    monkeypatch.setattr(lines, "SHARD_BYTES", 64)
    monkeypatch.setattr(csv_rows, "SHARD_BYTES", 64)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", "".join(f"{'é' * (n % 90)}\r\n" for n in range(200)), {"unit": "line"}),
        ("a.txt", f"{TEXT}\n" * 30, {"unit": "article"}),
        ("a.txt", (f"{TEXT}\n" * 30).encode("utf-16"), {"unit": "line"}),
        ("a.jsonl", JSON_LINES * 30, {}),
        ("a.jsonl", json.dumps(OBJECTS * 30, indent=1), {}),
        ("a.csv", "\ufeffA title\n" + CLEAN + CLEAN.partition("\n")[2] * 100, {}),
    ],
    ids=["lines", "articles", "UTF-16", "JSON Lines", "a JSON array", "CSV"],
)
def test_pieces_of_a_large_file_give_every_row_once(tmp_path, request, name, content, options):
    whole = read(write(tmp_path, {name: content}), **options)
    request.getfixturevalue("small_pieces")
    pieces = read(tmp_path, **options)
    assert len(whole.listing.shards) == 1 < len(pieces.listing.shards)
    assert (pieces.rows, pieces.rejected) == (whole.rows, {})


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 1000)
    monkeypatch.setattr(json_document, "MAX_LINE_BYTES", 1000)
    for content in ("x" * 5000, '[\n{"a": [\n' + "1,\n" * 1_000_000 + "1]}]"):
        with pytest.raises(DamagedShardError, match="over the limit of 1,000"):
            read(write(tmp_path, {"a.jsonl.gz": gzip.compress(content.encode())}))


def test_first_rows_counts_the_rest_as_skipped(tmp_path):
    result = read(write(tmp_path, {"a.txt": "1\n2\n3\n", "b.txt": "4\n"}), unit="line", first_rows=2)
    assert ([row["text"] for row in result.rows], len(result.skipped)) == (["1", "2", "4"], 1)


def test_a_file_edited_after_the_listing_is_not_read_by_stale_offsets(tmp_path):
    source = manifest_for(write(tmp_path, {"a.jsonl": JSON_LINES})).source
    shard = list_source(source).shards[0]
    write(tmp_path, {"a.jsonl": JSON_LINES * 2})
    with pytest.raises(SourceError, match="changed during the build"):
        list(read_shard(shard, source, {}))
    assert list_source(source).shards[0].version != shard.version
