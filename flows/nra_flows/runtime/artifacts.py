"""A run's progress and summary on Prefect's pages. A slow or absent server never holds the work up."""

import contextvars
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast
from uuid import UUID

import httpx
from msgspec.structs import replace
from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact

from nra_flows.runtime.listener import current_listener
from nra_flows.runtime.redaction import HIDES_NAMES
from nra_reader.progress import OnProgress, Progress

_SECONDS_BETWEEN_UPDATES = 5
_SECONDS_BETWEEN_LOG_LINES = 60
_MAX_WAIT_SECONDS = 10


@contextmanager
def shown_progress(subject: str) -> Iterator[OnProgress]:
    """Yield a callback that passes progress to the command at once, and to Prefect's pages from a thread."""
    listener = current_listener()
    logger = get_run_logger()
    hides_names = HIDES_NAMES.get()
    # The percentage and its text are one tuple, so that the thread never reads half of an update.
    latest = (0.0, "starting")
    ended = threading.Event()

    def on_progress(progress: Progress) -> None:
        nonlocal latest
        shown = replace(progress, detail="") if hides_names else progress
        latest = (100 * progress.fraction, printable(str(shown)))
        listener.on_progress(progress)

    def send_updates() -> None:
        """Create Prefect's progress artifact, and keep it and the run's log up to date until the work has ended."""
        artifact = None
        logged_at = time.monotonic()
        last_round = False
        while not last_round:
            pause = _SECONDS_BETWEEN_UPDATES if artifact else 1
            last_round = ended.wait(pause)
            percent, text = latest
            with suppress(httpx.HTTPError):
                if artifact:
                    update_progress_artifact(artifact, percent, _as_code_block(text))
                else:
                    artifact = cast(
                        UUID,
                        create_progress_artifact(percent, _artifact_key(subject, "progress"), _as_code_block(text)),
                    )
            if time.monotonic() - logged_at > _SECONDS_BETWEEN_LOG_LINES:
                logged_at = time.monotonic()
                logger.info("%s: %s", subject, text)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(send_updates,), daemon=True)
    thread.start()
    try:
        yield on_progress
        latest = (100.0, "done")
    finally:
        ended.set()
        thread.join(_MAX_WAIT_SECONDS)


def show_summary(subject: str, text: str) -> None:
    """Put `text` on the run's page in Prefect, unless the server cannot be reached."""
    with suppress(httpx.HTTPError):
        create_markdown_artifact(_as_code_block(text), _artifact_key(subject, "summary"))


def printable(text: str) -> str:
    """Return `text` with what Prefect's server cannot store escaped.

    JSON cannot carry a file name that is not UTF-8, and PostgreSQL cannot store a NUL.
    """
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def _as_code_block(text: str) -> str:
    """Return a Markdown code block that shows `text` as it is. Its fence is longer than any backticks in the text."""
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _artifact_key(subject: str, kind: str) -> str:
    """Return a key for a Prefect artifact, which may hold only lower-case letters, digits and dashes."""
    return re.sub("[^a-z0-9]+", "-", f"{subject[:200].lower()} {kind}")
