"""The comparison keeps working. No timing is asserted."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from benchmarks import tables
from benchmarks.bench import IMAGE_FOLDER, OURS, PEERS, TINY, Bench
from benchmarks.processes import Failed
from benchmarks.results import Cell, Column, Row, Section, Table
from benchmarks.seaweedfs import find_weed
from benchmarks.sections import SECTIONS
from benchmarks.sections.loading import expected_classes

ROOT = Path(__file__).parents[2]
# Read on import, since the tests' own fixtures remove every NRA_ variable.
PEERS_PYTHON = Path(os.environ.get("NRA_PEERS_PYTHON") or ROOT / ".venv-peers" / "bin" / "python")
# One fixture runs every section, which takes minutes on a busy machine.
pytestmark = pytest.mark.timeout(1800)


def benchmark(folder, data, *arguments, status=0):
    paths = ["--data", data, "--output", folder / "results", "--cache", folder / "cache", "--scratch", folder]
    command = [sys.executable, "-m", "benchmarks", "--tiny", *paths, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def results_in(folder):
    return json.loads((folder / "results" / "results.json").read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory, data, stock):
    if not PEERS_PYTHON.exists():
        pytest.skip("the peers are neither in .venv-peers nor named by NRA_PEERS_PYTHON")
    if not find_weed():
        pytest.skip("SeaweedFS is not installed: make s3-server")
    folder = tmp_path_factory.mktemp("comparison")
    (folder / "docs").mkdir()
    shutil.copy(ROOT / "docs" / "benchmarks.md", folder / "docs")
    benchmark(folder, data, "--peers", PEERS_PYTHON, "--docs", folder / "docs")
    return folder


@pytest.fixture(scope="module")
def measured(run):
    return {name: table for section in results_in(run).values() for name, table in section["tables"].items()}


def test_every_target_is_judged(run, measured):
    assert list(results_in(run)) == list(SECTIONS)
    targets = [target for table in measured.values() for target in table["targets"]]
    assert len(targets) == 17
    assert [target for target in targets if target["met"] is None] == []


def test_each_of_our_rows_has_its_figures(measured):
    for name, table in measured.items():
        ours = {row: cells["cells"] for row, cells in table["rows"].items() if not row.startswith("Stock")}
        missing = [(row, cell) for row in ours.keys() - {*PEERS, IMAGE_FOLDER} for cell in ours[row].values()]
        assert [(row, cell) for row, cell in missing if not cell.get("runs")] == [], name


@pytest.mark.parametrize("peer", ["litdata", "Mosaic streaming"])
def test_the_peers_write_and_read_tokens(measured, peer):
    cells = measured["tokens"]["rows"][peer]["cells"]
    assert all(cells[column]["runs"][0] > 0 for column in measured["tokens"]["columns"]), cells


@pytest.mark.parametrize("peer", PEERS)
def test_each_peer_gives_figures(run, measured, peer):
    missing = {}
    for name in ("photos", "lines", "streaming", "local", "loader", "sizes"):
        for column in ("photos", "lines") if name == "sizes" else measured[name]["columns"]:
            cell = measured[name]["rows"][peer]["cells"][column]
            if "failed" in cell or not min(cell.get("runs", [0])) > 0:
                missing[name, column] = cell
    if peer == "webdataset":
        for column in ("open_seconds", "samples_per_second"):
            assert "no index" in missing.pop(("local", column))["cannot"]
    assert missing == {}, (run / "results" / "logs" / f"{PEERS[peer]}.log").read_text()


def test_the_stock_client_reads_our_archive(measured):
    for name in ("streaming", "local"):
        cells = measured[name]["rows"]["Stock client, our plain archive"]["cells"]
        assert all(cells[column]["runs"][0] > 0 for column in measured[name]["columns"])


def test_archives_stay_small(measured):
    ours, source = (
        {column: cell["runs"][0] for column, cell in measured["sizes"]["rows"][name]["cells"].items()}
        for name in (OURS, "Source")
    )
    assert ours["photos"] <= 0.99 * source["photos"]
    assert ours["lines"] <= 2.15e6
    assert ours["articles"] <= 1e6
    assert ours["checkpoints"] <= source["checkpoints"] / 6


def test_the_page_gets_every_table_and_plot(run, measured):
    page = (run / "docs" / "benchmarks.md").read_text()
    assert all(f"**{table['title']}**" in page for table in measured.values())
    assert "| Packing photos with the default checks |" in page
    assert page.partition("<!-- end -->")[0].count("**") == 2 * 12
    assert "make bench ARGS=--tiny" in page
    assert "pylance" in page
    assert str(run) not in page
    plots = list((run / "docs" / "images").iterdir())
    assert len(plots) == 4
    for plot in plots:
        assert f"(images/{plot.name})" in page
        Image.open(plot).verify()


def test_a_section_is_measured_again_alone_and_outlasts_broken_peers(run, data, tmp_path):
    shutil.copytree(run / "results", tmp_path / "results")
    broken = tmp_path / "python"
    broken.write_text("#!/bin/sh\nexit 1\n")
    broken.chmod(0o755)
    benchmark(tmp_path, data, "--only", "lines", "--repetitions", "2", "--unhurried", "--peers", broken)
    before, after = results_in(run), results_in(tmp_path)
    rows = after.pop("lines")["tables"]["lines"]["rows"]
    assert len(rows[OURS]["cells"]["per_core"]["runs"]) == 2
    assert all(rows[peer]["cells"]["per_core"] == {"failed": "its process has ended"} for peer in PEERS)
    assert after == {name: section for name, section in before.items() if name != "lines"}


def test_missing_data_is_named(tmp_path):
    assert f"{tmp_path} has no food101" in benchmark(tmp_path, tmp_path, status=2).stderr


def test_slow_and_failed_measurements_are_not_repeated(tmp_path):
    def fail():
        raise Failed("no luck")

    bench = Bench(TINY, 3, False, tmp_path, tmp_path, tmp_path, tmp_path, None, None, None)
    table = bench.table("table", "Title", {"seconds": Column("Seconds")})
    bench.repeat(table, ["seconds"], {"broken": fail, "quick": lambda: {"seconds": 1}}, seconds=1e9)
    bench.repeat(table, ["seconds"], {"slow": lambda: {"seconds": 2}}, seconds=-1)
    assert {name: row.cells["seconds"] for name, row in table.rows.items()} == {
        "broken": Cell(failed="no luck"),
        "quick": Cell([1, 1, 1]),
        "slow": Cell([2]),
    }


def test_tables_give_the_spread_the_reasons_and_near_misses():
    cells = {"a": Cell([3, 1, 2]), "b": Cell([1234.5]), "c": Cell(cannot="no | way"), "d": Cell([1], failed="it broke")}
    table = Table("Title", {"x": Column("X")}, {name: Row({"x": cell}) for name, cell in cells.items()})
    table.at_most("Near", 2.5004, 2.5, "s")
    table.at_least("Enough", 3, 3, "s")
    table.at_least("Absent", table.median("d", "x"), 1, "s")
    blocks = tables.blocks({"photos": Section("command", "date", {}, "hardware", 3, tables={"table": table})}, {})
    assert "| a | 2.00 (1.00 to 3.00) |\n| b | 1,234 (1 run) |\n| c | cannot |\n| d | failed |" in blocks["photos"]
    assert blocks["photos"].endswith("- c: no \\| way.\n- d: it broke.")
    assert blocks["targets"].splitlines()[2:] == [
        "| Near | 2.5004 s | at most 2.5 s | **no** |",
        "| Enough | 3.0000 s | at least 3 s | yes |",
        "| Absent | no figure | at least 1 s | unknown |",
    ]


def test_the_leading_table_shows_the_best_peer_and_who_is_ahead():
    def section(**figures):
        rows = {name: Row({"first": Cell([figure]), "1000": Cell([figure])}) for name, figure in figures.items()}
        table = Table("Title", {"first": Column("Seconds"), "1000": Column("Rate", "more")}, rows)
        return {"reading": Section("command", "date", {}, "hardware", 1, tables={"streaming": table})}

    assert tables.blocks(section(**{OURS: 1}, Lance=2, litdata=3, Bare=9), {})["choice"].splitlines()[2:] == [
        "| The first shuffled batch from a URL, seconds | **1.00** | 2.00, Lance |",
        "| Shuffled photos over 1 Gbit/s, a second | 1.00 | **3.00, litdata** |",
    ]


def test_filling_a_page_keeps_its_prose_and_other_blocks():
    page = "Before\n<!-- results: a -->\nold\n<!-- end -->\nAfter\n<!-- results: b -->\nkept\n<!-- end -->\n"
    assert tables.fill(page, {"a": r"new \1"}) == page.replace("old", r"new \1")


def test_classes_in_a_perfectly_shuffled_batch():
    assert expected_classes([1] * 100) == pytest.approx(32)
    assert expected_classes([63, 1]) == pytest.approx(1.5)
