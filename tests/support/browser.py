"""A pytest plugin with a real browser, and the `view` command as a user starts it."""

import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        # No name resolves, so the browser's own services reach nothing either.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield driver.chromium.launch(
            executable_path=program, args=[rules, "--autoplay-policy=no-user-gesture-required"]
        )


@contextmanager
def viewing(command, **options):
    """Run a `view` command, and give its process with the address that it printed as `url`."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            process.url = process.stdout.readline().strip()
            assert process.url, process.stderr.read()
            yield process
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=120) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def save_from(page, name, folder):
    """Click the viewer's link to one of its files, and put the download in `folder`."""
    with page.expect_download() as download:
        page.click(f"a[download='{name}']")
    download.value.save_as(folder / download.value.suggested_filename)
    return folder / name
