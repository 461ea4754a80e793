import fcntl
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.running import PREFECT, PROMPT_RECORDS, Api, Project, free_port, write_shards
from tests.support.servers import serve_folder

# A server that runs no deployment needs none of these, and each wakes up every few seconds.
_PERIODIC_SERVICES = (
    *("SCHEDULER", "LATE_RUNS", "FOREMAN", "PAUSE_EXPIRATIONS"),
    *("CANCELLATION_CLEANUP", "REPOSSESSOR", "CLEANUP_RECONCILER"),
)


@pytest.fixture(scope="session")
def _blank_database(tmp_path_factory, worker_id):
    """A migrated Prefect database. The first of pytest's workers to need it makes it for all of them."""
    own_folder = tmp_path_factory.getbasetemp()
    shared_folder = own_folder if worker_id == "master" else own_folder.parent
    blank = shared_folder / "blank-prefect.db"
    with blank.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not blank.exists():
            home = Project(tmp_path_factory.mktemp("migration"))
            with home.start("server", "database", "upgrade", "--yes", program=PREFECT) as upgrade:
                assert upgrade.process.wait() == 0, upgrade.output
            with closing(sqlite3.connect(home.folder / "prefect" / "prefect.db")) as database:
                database.execute("VACUUM INTO ?", [str(blank)])
    return blank


@pytest.fixture(scope="session")
def migrated(_blank_database):
    """Gives a project a blank Prefect database, which saves its server the seconds of making one."""

    def give(project):
        (project.folder / "prefect").mkdir(exist_ok=True)
        shutil.copy(_blank_database, project.folder / "prefect" / "prefect.db")
        project.env |= PROMPT_RECORDS | {
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT_SERVER_UI_ENABLED": "false",
        }
        return project

    return give


# Even an idle server uses the processor, so it ends with this folder's tests and not with the session.
@pytest.fixture(scope="package")
def server(tmp_path_factory, migrated):
    """One `prefect server start` for all the tests that only need some server to be up."""
    home, port = migrated(Project(tmp_path_factory.mktemp("server"))), free_port()
    home.env |= {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in _PERIODIC_SERVICES}
    with home.start("server", "start", "--no-ui", "--port", port, program=PREFECT) as process:
        api = Api(f"http://127.0.0.1:{port}/api")
        process.until(api.is_up, "the server")
        yield api


@pytest.fixture
def project(tmp_path, server):
    return Project(tmp_path / "project", PREFECT_API_URL=server.url, NRA_RETRY_DELAYS="0,0")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Twelve tars on a web server. `.source` is a manifest's section for them."""
    folder = tmp_path_factory.mktemp("shards")
    pattern = write_shards(folder, 12)
    with serve_folder(folder) as web:
        web.source = {"path": f"{web.url}/{pattern}"}
        yield web
