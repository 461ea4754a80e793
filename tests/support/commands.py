"""Running the command line as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

NRA_PIPELINE = str(Path(sys.executable).with_name("nra-pipeline"))


def run(*arguments, status=0, env=None, **options):
    """`env` is laid over this process's environment; a value of None removes the variable."""
    merged = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    done = subprocess.run([NRA_PIPELINE, *map(str, arguments)], capture_output=True, text=True, env=merged, **options)
    assert done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)
