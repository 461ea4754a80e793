"""Running the command line as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

NRA_PIPELINE = str(Path(sys.executable).with_name("nra-pipeline"))
_PYTHON_PATH = [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))]
# These variables make each process that a test starts cheaper, and change none of its results.
QUICK_START = {
    # Python finds startup/sitecustomize.py here.
    "PYTHONPATH": os.pathsep.join(filter(None, _PYTHON_PATH)),
    # The idle threads of NumPy and PyTorch would spin on cores that other tests need.
    "OPENBLAS_THREAD_TIMEOUT": "4",
    "OMP_WAIT_POLICY": "PASSIVE",
    # pydantic would search every installed package for plugins.
    "PYDANTIC_DISABLE_PLUGINS": "1",
}


def run(*arguments, status=0, env=None, **options):
    """`env` is laid over this process's environment; a value of None removes the variable."""
    merged = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    done = subprocess.run([NRA_PIPELINE, *map(str, arguments)], capture_output=True, text=True, env=merged, **options)
    assert done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)
