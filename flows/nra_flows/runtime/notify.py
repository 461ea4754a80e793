"""Calls NRA_NOTIFY_URL when something needs a person."""

import os
import time
from collections.abc import Callable
from typing import Literal

import httpx

Event = Literal["failed", "crashed", "audit-failed", "not-served"]

_PAUSES = (0, 1, 4)
# Chat services refuse longer messages.
_MAX_TEXT = 1900


def notify_url() -> str:
    """Return the address that notices are posted to, or an empty string if none is set."""
    return os.environ.get("NRA_NOTIFY_URL", "").strip()


def notify(event: Event, name: str, message: str, run_url: str | None, *, warn: Callable[[str], object]) -> None:
    """Post a notice to NRA_NOTIFY_URL, if that is set, and retry after a transient failure.

    A failure goes to `warn` and is never raised. No message shows the URL, which is usually a secret.
    """
    url = notify_url()
    if not url:
        return
    text = f"nra-pipeline: {name}: {event.replace('-', ' ')}. {message}"[:_MAX_TEXT]
    # Slack and Mattermost show `text`; Discord shows `content`.
    body = {"event": event, "name": name, "message": message, "url": run_url, "text": text, "content": text}
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            reply = httpx.post(url, json=body, timeout=10)
        except (httpx.UnsupportedProtocol, httpx.InvalidURL):
            cause = "it is not an http:// or https:// address"
            break
        except httpx.HTTPError as error:
            cause = type(error).__name__
            continue
        if reply.is_success:
            return
        cause = f"status {reply.status_code}"
        if not reply.is_server_error and reply.status_code != 429:
            break
    warn(f"NRA_NOTIFY_URL could not be told about {name} ({cause}). Check that address.")
