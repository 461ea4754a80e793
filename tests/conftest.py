import gc
import os
import signal
from pathlib import Path

import pytest

from nra_writer.net import telemetry
from tests.support.commands import QUICK_START

telemetry.turn_off()
# A script's background job ignores Ctrl-C, and so would each program that a test starts and then interrupts.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ.update(QUICK_START)

pytest_plugins = ["tests.support.s3", "tests.support.skips"]

SHARED_DATA = Path(os.environ.get("NRA_SAMPLE_DATA") or Path(__file__).parents[2] / "shared" / "data")
TEST_KEY = bytes(range(32)).hex()
# Folders and files in which nearly every test is slow.
_SLOW = (
    *("edits/test_builds", "edits/test_commands", "edits/test_model", "edits/test_targets"),
    *("benchmarks/", "docs/", "faults/", "flows/", "fuzz/", "publish/"),
    *("archive/test_photos", "archive/test_tensors", "pipeline/test_resume", "quality/test_benchmark"),
    *("pipeline/test_changes", "quality/test_docs", "quality/test_thorough", "training/test_docs"),
    *("sources/test_docs", "sources/test_sample_data", "sources/test_shipped", "storage/test_archives"),
    *("training/test_benchmark", "training/test_examples", "training/test_pytorch", "transforms/test_tensors"),
)


# The folders with the longest files run first, so that no worker is left alone with one of them at the end.
_FIRST = ("benchmarks", "flows", "training", "docs", "publish")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="Run many more rounds of the seeded fault tests.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the libraries that collecting imports, then and for the whole run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _turn_of(item):
    folder = item.path.parent.name
    return _FIRST.index(folder) if folder in _FIRST else len(_FIRST)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=_turn_of)
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(_SLOW) or "s3_server" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    # Unlike a skip, this is asked for, so CI allows it.
    if SHARED_DATA.name == "none":
        config.hook.pytest_deselected(items=[item for item in items if "data" in item.fixturenames])
        items[:] = [item for item in items if "data" not in item.fixturenames]


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    """Tests see neither the user's keys nor their targets. Each test has the test key unless it removes it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("NRA_", "AWS_"))]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
        # The Hub's files stay where they are, so that they are fetched once.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(cache / "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("NRA_KEY_DIR", str(tmp_path_factory.mktemp("keys")))
        patch.setenv("NRA_ENCRYPTION_KEY", TEST_KEY)
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of real sample data."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the sample data is missing")
    return SHARED_DATA


@pytest.fixture(scope="session")
def made_data(tmp_path_factory):
    """A generated folder of the same layout."""
    from tests.support.made_data import write_data

    return write_data(tmp_path_factory.mktemp("made-data"))


@pytest.fixture(scope="session")
def stock():
    """The stock client."""
    return pytest.importorskip("nra", reason="the stock client is not installed")
