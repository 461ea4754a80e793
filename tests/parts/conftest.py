import pytest

from tests.support.servers import serve_folder


@pytest.fixture
def server(tmp_path):
    """A loopback server of the test's own folder."""
    with serve_folder(tmp_path) as server:
        yield server
