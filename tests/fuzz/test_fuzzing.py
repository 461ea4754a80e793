"""A short run of each fuzz target, so that they keep working. `make fuzz` is the long one."""

import os
import re
import subprocess
import sys

import pytest

from tests.fuzz.targets import TARGETS
from tests.support.docs import PROJECT


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    """One run of every target. A failing input is left in its temporary folder."""
    pytest.importorskip("atheris")
    command = [sys.executable, "-m", "tests.fuzz.run", "--runs", "150"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(PROJECT), os.environ["PYTHONPATH"]])}
    folder = tmp_path_factory.mktemp("fuzz")
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, errors="replace")


@pytest.mark.parametrize("name", TARGETS)
def test_a_short_run_finds_nothing(short_run, name):
    # This line is printed only for a target whose process ended with status 0.
    success = re.search(rf"^{name}: Done (\d+) runs", short_run.stdout, re.MULTILINE)
    assert success, short_run.stdout + short_run.stderr[-3000:]
    assert int(success[1]) >= 150
