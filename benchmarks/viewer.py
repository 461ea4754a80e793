"""How long `nra-pipeline view` takes to show its first page, over a simulated link of 100 Mbit/s and 30 ms.

python -m benchmarks.viewer ARCHIVE [--make SAMPLES]

`--make` first writes that many short rows to ARCHIVE, unless it exists. It needs Playwright and Chromium.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from playwright.sync_api import Browser, sync_playwright

import nra_writer
from benchmarks.link import Link

_COMMAND = [sys.executable, "-c", "from nra_flows.cli import main; main()"]
_RUNS = 5
_ROWS_A_FILE = 1_000_000
_SCREEN_IS_FULL = """() => {
    const nodes = [...document.querySelectorAll(".sample")];
    const shown = nodes.filter(node => node.getBoundingClientRect().top < innerHeight);
    return shown.length > 0 && !shown.some(node => node.classList.contains("waiting"));
}"""


def make_rows(archive: Path, samples: int) -> None:
    """Write an encrypted archive of short, grouped rows with ten labels. Parquet is the quickest way in."""
    with TemporaryDirectory() as folder:
        for start in range(0, samples, _ROWS_A_FILE):
            numbers = np.arange(start, min(start + _ROWS_A_FILE, samples))
            table = pa.table({"text": pa.array(numbers**2).cast(pa.string()), "label": numbers % 10})
            pq.write_table(table, Path(folder, f"train-{start // _ROWS_A_FILE:05}.parquet"), row_group_size=100_000)
        nra_writer.pack(folder, archive, rows="grouped", volume_size="64MB")


def first_page(archive: Path, browser: Browser) -> dict[str, float]:
    """Time a new process and an open browser, until every sample on the screen shows."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    with Link(archive.parent) as link:
        started = time.perf_counter()
        command = [*_COMMAND, "view", f"{link.url}/{archive.name}", "--no-browser"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
            try:
                url = process.stdout.readline().strip()
                listening = time.perf_counter()
                page.goto(url)
                # The page's policy forbids the `eval` that Playwright's own polling uses.
                while not page.evaluate(_SCREEN_IS_FULL):
                    time.sleep(0.01)
                shown = time.perf_counter()
            finally:
                process.terminate()
        counts = link.counts()
    page.close()
    seconds = {"seconds": shown - started, "seconds_from_address": shown - listening}
    return seconds | {"requests": counts.requests, "bytes": counts.bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--make", type=int, metavar="SAMPLES")
    arguments = parser.parse_args()
    archive = arguments.archive.absolute()
    if arguments.make and not archive.exists():
        make_rows(archive, arguments.make)
    with nra_writer.open(archive) as data, sync_playwright() as driver:
        program = shutil.which("chromium") or shutil.which("google-chrome")
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = driver.chromium.launch(executable_path=program, args=[offline])
        runs = [first_page(archive, browser) for _ in range(_RUNS)]
        medians = {name: round(statistics.median(run[name] for run in runs), 2) for name in runs[0]}
        print(json.dumps({"samples": len(data)} | medians))


if __name__ == "__main__":
    main()
