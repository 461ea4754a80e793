"""What a run of the tests does about skips and warnings. Each case is a real run of pytest, with our settings."""

import os
import subprocess
import sys

import pytest

import nra_writer
from tests.support.archives import write_files
from tests.support.docs import PROJECT

pytestmark = pytest.mark.slow

SKIPPING = {
    "test_some.py": b"""
import pytest

@pytest.mark.parametrize("number", range(2))
def test_stock(number): pytest.skip("the stock client is not installed")
def test_database(): pytest.skip("PostgreSQL is not installed")
def test_other(): pytest.skip("the moon is full")
def test_passes(): pass
""",
    "test_whole_file.py": b"import pytest; pytest.importorskip('absent_library')",
}
WARNING = b"""
import threading, warnings, nra_reader

def open_with_a_needless_key(): nra_reader.open("plain.nra", key="ab" * 32)
def run_in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()

def test_ours(): open_with_a_needless_key()
def test_ours_in_a_thread(): run_in_a_thread(open_with_a_needless_key)
def test_an_unclosed_file(): warnings.warn("unclosed file", ResourceWarning)
def test_a_librarys_thread_that_dies(): run_in_a_thread(lambda: 1 / 0)
"""


def run_pytest(folder, *options, ci=""):
    """Return the exit status and the lines that a run of the tests in `folder` prints."""
    settings = ["-c", PROJECT / "pyproject.toml", "--rootdir", folder, "-o", f"pythonpath={PROJECT}"]
    plugins = ["--disable-plugin-autoload", "-p", "timeout", "-p", "xdist", "-p", "tests.support.skips"]
    command = [sys.executable, "-m", "pytest", "--quiet", *settings, *plugins, *options, folder]
    done = subprocess.run(command, cwd=folder, env=os.environ | {"CI": ci}, capture_output=True, text=True)
    return done.returncode, done.stdout.splitlines()


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_run_ends_by_saying_what_was_skipped_and_how_to_install_it(tmp_path, workers):
    status, lines = run_pytest(write_files(tmp_path, SKIPPING), "-n", workers)
    heading, *summary, totals = lines[-10:]
    assert (status, totals.partition(" in ")[0]) == (0, "1 passed, 5 skipped")
    assert "what was skipped" in heading
    assert dict(zip(summary[::2], summary[1::2], strict=True)) == {
        "2 skipped: the stock client is not installed": "    make stock-client",
        "1 skipped: PostgreSQL is not installed": "    sudo apt-get install postgresql",
        "1 skipped: could not import 'absent_library': No module named 'absent_library'": "    make .venv/.dev",
        "1 skipped: the moon is full": "    .ci/run installs every optional part",
    }


def test_in_ci_a_skipped_test_and_a_skipped_file_fail(tmp_path):
    status, lines = run_pytest(write_files(tmp_path, SKIPPING), "--continue-on-collection-errors", ci="true")
    assert (status, lines[-1].partition(" in ")[0]) == (1, "4 failed, 1 passed, 1 error")
    complaint = lines.index("Nothing may be skipped in CI: the stock client is not installed")
    assert lines[complaint + 1] == "    make stock-client"


def test_our_own_warnings_fail_a_test_and_a_librarys_noise_does_not(tmp_path):
    write_files(tmp_path, {"in/a.bin": b"a", "test_warning.py": WARNING})
    nra_writer.pack(tmp_path / "in", tmp_path / "plain.nra", encrypt=False)
    status, lines = run_pytest(tmp_path)
    failed = [line.split()[1] for line in lines if line.startswith("FAILED")]
    assert (status, failed) == (1, ["test_warning.py::test_ours", "test_warning.py::test_ours_in_a_thread"])
    assert any("UserWarning" in line and "is not encrypted" in line for line in lines)
    assert not any("what was skipped" in line for line in lines)
