import pytest

from tests.publish.conftest import in_bucket, in_folder, on_hub, place, project, waits  # noqa: F401
from tests.support.edits import Calls, write_photos


@pytest.fixture
def photos(tmp_path):
    """An archive of twelve photos in two splits and two classes, such as `train/cat/0`."""
    import nra_writer

    nra_writer.pack(write_photos(tmp_path / "photos"), tmp_path / "photos.nra")
    return tmp_path / "photos.nra"


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The log of the samples that the columns of `tests.support.edits` are called for, in any process."""
    monkeypatch.setenv("NRA_TEST_CALLS", str(tmp_path / "calls"))
    return Calls(tmp_path / "calls")
