"""This module describes the versions and the hardware that a figure was taken with."""

import json
import platform
import re
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from benchmarks.bench import CORES
from benchmarks.processes import ROOT

_OURS = ("nra-pipeline", "blake3", "cryptography", "pillow", "prefect", "torch", "zstandard", "simplejpeg", "nra")
_PEERS = ("webdataset", "litdata", "pylance", "datasets", "pyarrow", "mosaicml-streaming", "torchvision")
_LIST_VERSIONS = (
    "import importlib.metadata as m, json; print(json.dumps({d.name.lower(): d.version for d in m.distributions()}))"
)


def versions(peers: Path | None, nra_cli: Path | None) -> dict[str, str]:
    """Return the version of each package and program that a run uses. Those that are missing are left out."""
    found = {"Python": platform.python_version()}
    for name in _OURS:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    if peers:
        installed = json.loads(_output(peers, "-c", _LIST_VERSIONS) or "{}")
        found |= {name: installed[name] for name in _PEERS if name in installed}
    if nra_cli:
        found["nra-cli"] = _output(nra_cli, "--version").rpartition(" ")[2]
    tar_banner = _output("tar", "--version").partition("\n")[0]
    found["tar"] = tar_banner.rpartition(" ")[2]
    found["commit"] = _output("git", "-C", ROOT, "describe", "--always", "--dirty")
    return {name: value for name, value in found.items() if value}


def hardware() -> str:
    """Return one line that describes the processor and the memory."""
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = psutil.virtual_memory().total / 2**30
    processor = model[1] if model else platform.machine()
    return f"{CORES} cores of {processor}, {memory:.0f} GiB of memory, Linux"


def _output(*command: object) -> str:
    """Return what a command prints, or an empty string if it cannot be started."""
    with suppress(OSError):
        return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()
    return ""
