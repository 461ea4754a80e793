"""Lock files: small files that count only while the process that wrote them is alive and holds their lock.

The server's lock file gives the address of the server that `serve` started. A run's lock file shows that the run is
alive.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nra_reader.files import make_private_folder


@contextmanager
def holding_lock_file(path: Path, text: str) -> Iterator[None]:
    """Write `text` to a private file at `path`, and hold its lock until the block ends or the process dies."""
    make_private_folder(path.parent)
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    temporary.touch(0o600)
    with temporary.open("w") as file:
        # The file is locked before it is renamed, so that nobody sees it unlocked while its owner is alive.
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(text)
        file.flush()
        temporary.replace(path)
        yield


def read_lock_file(path: Path) -> str | None:
    """Return the text of the lock file at `path`, or None if the file is missing or no process holds its lock."""
    try:
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read()
    except FileNotFoundError:
        pass
    return None


def own_folder(prefect_home: Path) -> Path:
    """Return our folder in Prefect's home, which holds the lock files and the server's password."""
    return prefect_home / "nra-pipeline"


def make_own_folder(prefect_home: Path) -> None:
    """Create our folder in Prefect's home, for its owner alone. A new home is made private too."""
    if not prefect_home.exists():
        make_private_folder(prefect_home)
    make_private_folder(own_folder(prefect_home))


def server_lock_file(prefect_home: Path) -> Path:
    """Return the path of the lock file that holds the login of a running `serve`."""
    return own_folder(prefect_home) / "server"


def run_lock_files(prefect_home: Path) -> Path:
    """Return the folder that holds a lock file for each flow run, named by the run's id."""
    return own_folder(prefect_home) / "runs"
