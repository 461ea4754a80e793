import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.running import PREFECT, Api, Project, free_port, write_shards
from tests.support.servers import serve_folder


@pytest.fixture(scope="session")
def _stock_server(tmp_path_factory):
    home, port = Project(tmp_path_factory.mktemp("server")), free_port()
    with home.start("server", "start", "--no-ui", "--port", port, program=PREFECT) as server:
        api = Api(f"http://127.0.0.1:{port}/api")
        server.until(api.is_up, "the server")
        with closing(sqlite3.connect(home.folder / "prefect" / "prefect.db")) as database:
            database.execute("VACUUM INTO ?", [str(home.folder / "blank.db")])
        yield api, home.folder


@pytest.fixture(scope="session")
def server(_stock_server):
    """One `prefect server start` for all the tests that only need some server to be up."""
    return _stock_server[0]


@pytest.fixture(scope="session")
def migrated(_stock_server):
    """Gives a project a blank Prefect database, which saves its `serve` the seconds of making one."""

    def give(project):
        (project.folder / "prefect").mkdir(exist_ok=True)
        shutil.copy(_stock_server[1] / "blank.db", project.folder / "prefect" / "prefect.db")
        project.env |= {"PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false", "PREFECT_SERVER_UI_ENABLED": "false"}
        return project

    return give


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
