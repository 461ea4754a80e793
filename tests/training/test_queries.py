"""Archives as Arrow streams in DuckDB, Polars and pandas, and the results of their queries in `select`."""

import json
import random
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import nra_writer
from nra_reader import DamagedArchiveError, UsageError
from nra_reader.training import mix
from tests.support.servers import serve_folder

duckdb = pytest.importorskip("duckdb")
pl = pytest.importorskip("polars")

ROWS = 300


def made_rows():
    chance = random.Random(5)
    for number in range(ROWS):
        yield {
            "__key__": f"row {number}'é",
            "text": chance.choice(["a", "b", "猫", None]),
            "score": chance.random(),
            # Only the last row shows that this field needs 64 unsigned bits, and that `tags` holds text.
            "hash": 2**63 + 1 if number == ROWS - 1 else number,
            "tags": ["late"] if number == ROWS - 1 else [],
            "extra": chance.choice([{"a": 1}, "plain", [1, "x"]]),
            "embedding": np.float32([number, chance.random()]),
        }


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("queries") / "rows.nra"
    nra_writer.write(made_rows(), path)
    with nra_writer.open(path) as data:
        yield data


@pytest.fixture
def sql():
    """Runs a query on the tables that are given by name. DuckDB may fetch no extension."""
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:

        def run(query, **tables):
            for name, table in tables.items():
                connection.register(name, table)
            return connection.sql(query)

        yield run


def test_duckdb_finds_an_archive_by_its_variables_name_and_fetches_no_media(url, server, packed):
    with nra_writer.open(url) as data:
        found = duckdb.sql('select __split__, label, count(*), sum("image.bytes") from data group by all').fetchall()
        labels = dict(zip(data.column("__key__"), data.column("label"), strict=True))
        media_bytes = data.info.block_bytes
    counts, sizes = Counter(), Counter()
    for key, content in packed[1].items():
        counts[key.split("/")[0], labels[key]] += 1
        sizes[key.split("/")[0], labels[key]] += len(content)
    assert sorted(found) == sorted((*group, counts[group], sizes[group]) for group in counts)
    assert server.bytes_sent < media_bytes / 4


def test_three_libraries_read_the_values_that_were_written(rows, sql, monkeypatch):
    monkeypatch.setattr("nra_reader.reading.arrow_stream._BATCH_ROWS", 64)
    names = ["__key__", "text", "score", "hash", "tags"]
    expected = [tuple(row[name] for name in names) for row in made_rows()]
    assert sql(f"select {', '.join(names)} from data", data=rows).fetchall() == expected
    assert pl.DataFrame(rows).select(names).rows() == expected
    frame = pd.DataFrame.from_arrow(rows)
    assert frame["hash"].tolist() == [row[3] for row in expected]
    assert list(map(json.loads, frame["extra"])) == [row["extra"] for row in made_rows()]
    assert frame["__split__"].isna().all()
    assert "embedding" not in frame


def test_a_table_can_be_read_twice_in_one_query_and_a_view_has_only_its_rows(rows, sql):
    assert sql("select count(*) from data a join data b using (__key__)", data=rows).fetchall() == [(ROWS,)]
    view = rows.select([7, 3, 7])
    assert sql("select hash from data", data=view).fetchall() == [(7,), (3,), (7,)]
    assert pa.table(rows.select([])).num_rows == 0


def test_arrays_come_on_request_and_media_never(rows, train, sql):
    stream = rows.arrow_stream(["embedding", "score"])
    assert pa.table(stream).column_names == ["__key__", "__split__", "embedding", "score"]
    assert sql("select __key__ from data where embedding[1] = 41", data=stream).fetchall() == [("row 41'é",)]
    assert pa.table(train.arrow_stream("width")).schema.field("width").type == pa.int64()
    with pytest.raises(UsageError, match=r"fetches no media.*image\.bytes"):
        train.arrow_stream("image")
    with pytest.raises(UsageError, match="has no column 'colour'"):
        train.arrow_stream("colour")


def test_the_facts_have_the_values_of_to_arrow_and_a_mixture_has_its_sources(train):
    table = train.to_arrow()
    assert pa.table(train).select(table.column_names).equals(table)
    mixed = pa.table(mix([train, train.select(range(5))]))
    assert Counter(mixed["__source__"].to_pylist()) == {0: len(train), 1: 5}


def test_a_stream_is_read_a_bounded_batch_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("nra_reader.reading.arrow_stream._BATCH_BYTES", 50_000)
    monkeypatch.setattr("nra_reader.reading.archive_access.BATCH_BYTES", 50_000)
    chance = random.Random(0)
    nra_writer.write(({"text": chance.randbytes(5000).hex()} for _ in range(400)), tmp_path / "texts.nra")
    with serve_folder(tmp_path) as server, nra_writer.open(f"{server.url}/texts.nra") as data:
        reader = pa.RecordBatchReader.from_stream(data)
        assert reader.read_next_batch().num_rows == 5
        assert server.bytes_sent < data.info.block_bytes / 4
        assert sum(batch.num_rows for batch in reader) == 395


def test_half_a_surrogate_pair_is_escaped(tmp_path):
    nra_writer.write([{"text": "a\ud800"}, {"text": None}, {"text": "é"}], tmp_path / "odd.nra")
    with nra_writer.open(tmp_path / "odd.nra") as data:
        assert pa.table(data)["text"].to_pylist() == ["a\\ud800", None, "é"]


def test_a_failed_read_fails_the_query(rows, sql, monkeypatch):
    def damaged(*arguments):
        raise DamagedArchiveError("A block is damaged.")

    stream = rows.arrow_stream("text")
    monkeypatch.setattr(rows.access, "fetch_entries", damaged)
    with pytest.raises(duckdb.Error, match="A block is damaged"):
        sql("select count(text) from data", data=stream).fetchall()


def test_select_takes_a_querys_result_in_every_form(rows, sql):
    def result(columns="score, __key__"):
        return sql(f"select {columns} from data where score > 0.8 order by score", data=rows)

    expected = [row["__key__"] for row in sorted(made_rows(), key=lambda row: row["score"]) if row["score"] > 0.8]
    table = pa.table(result())
    frame = pl.DataFrame(table)
    forms = [
        lambda: result(),
        lambda: result("__key__ as name"),
        lambda: result().fetchall(),
        lambda: result("__key__").fetchall(),
        lambda: result().fetchnumpy(),
        lambda: result().arrow(),
        lambda: result().df(),
        lambda: result().df()["__key__"],
        lambda: table,
        lambda: table.to_batches()[0],
        lambda: table["__key__"],
        lambda: table.to_pylist(),
        lambda: frame,
        lambda: frame.lazy(),
        lambda: frame["__key__"],
        lambda: frame.iter_rows(),
    ]
    assert [rows.select(form()).column("__key__") for form in forms] == [expected] * len(forms)
    nothing = sql("select __key__ from data where false", data=rows)
    assert [len(rows.select(form)) for form in (nothing, nothing.df(), nothing.fetchall())] == [0, 0, 0]
    assert rows.select(pa.array([4, 2])).column("hash") == [4, 2]
    assert rows.select(pl.DataFrame(rows)["hash"] == 9).column("hash") == [9]


def test_a_column_that_would_select_other_samples_than_it_means_is_refused(rows):
    for numbered_keys in (pd.Series([3, 2], name="__key__"), pl.Series("__key__", [3, 2])):
        with pytest.raises(UsageError, match="which is no key"):
            rows.select(numbered_keys)
    frame = pd.DataFrame({"score": rows.column("score")})
    assert min(rows.select(frame.score > 0.8).column("score")) > 0.8
    with pytest.raises(UsageError, match="a data frame that was sorted"):
        rows.select(frame.sort_values("score").score > 0.8)
    with pytest.raises(UsageError, match="has a missing value"):
        rows.select(pl.Series([True, None, *[False] * (len(rows) - 2)]))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select hash from data", "which is no key"),
        ("select score, text from data", "with the columns score, text"),
        ("select null::text as __key__", "None, which is no key"),
    ],
)
def test_a_result_without_keys_is_refused(rows, sql, query, message):
    with pytest.raises(UsageError, match=message):
        rows.select(sql(query, data=rows))
    with pytest.raises(UsageError, match="cannot tell which value is the key"):
        rows.select([("a", "row 1'é")])
