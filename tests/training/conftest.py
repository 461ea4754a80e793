import traceback
from contextlib import contextmanager

import pytest

import nra_writer
from tests.support.noise_photos import pack_noise
from tests.support.servers import serve_folder


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    return folder / "site", pack_noise(folder, "photos.enc.nra", workers=1)


@pytest.fixture
def photos(packed):
    """The bytes of each training photo, by key."""
    return {key: content for key, content in packed[1].items() if key.startswith("train/")}


@pytest.fixture
def server(packed):
    with serve_folder(packed[0]) as server:
        yield server


@pytest.fixture
def raises_in_a_worker():
    """`pytest.raises` for an error from a worker process, which also lets PyTorch stop its workers at once.

    The error's traceback holds PyTorch's iterator in a reference cycle. Left to the garbage collector, the iterator
    waits five seconds for each worker, in the middle of some later test.
    """

    @contextmanager
    def raises(kind, match):
        with pytest.raises(kind, match=match) as caught:
            yield
        traceback.clear_frames(caught.tb)

    return raises


@pytest.fixture
def url(server):
    return f"{server.url}/photos.enc.nra"


@pytest.fixture
def train(packed):
    with nra_writer.open(packed[0] / "photos.enc.nra", split="train") as data:
        yield data
