from contextlib import ExitStack

import pytest

import nra_writer
from nra_writer.viewer.server import Viewer
from tests.support.surveys import encode, scene


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """110 encrypted photos. `validation/copy` is `train/3` as a JPEG, and `train/twin` has its very bytes."""

    def samples():
        for number in range(108):
            image = encode(scene(number, (64 + number % 3 * 16, 48)))
            yield {"__key__": f"train/{number}", "__split__": "train", "image": image, "label": number % 4 // 3}
        yield {"__key__": "train/twin", "__split__": "train", "image": encode(scene(3, (64, 48))), "label": 1}
        copy = encode(scene(3, (64, 48)), "JPEG", quality=95)
        yield {"__key__": "validation/copy", "__split__": "validation", "image": copy, "label": 0}

    path = tmp_path_factory.mktemp("viewer") / "photos.nra"
    nra_writer.write(samples(), path, label_names=["cat", "dog"])
    return path


@pytest.fixture
def view():
    """Starts a viewer of an address, which runs until the test ends."""
    with ExitStack() as stack:

        def view(address, name="set.nra", **options):
            archive = stack.enter_context(nra_writer.open(address))
            return stack.enter_context(Viewer(archive, name, **options))

        yield view
