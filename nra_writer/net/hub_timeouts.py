"""Time-outs for `huggingface_hub`. It has no setting for one, and some of its calls pass None outright."""

import sys
import threading
from contextlib import suppress

import httpx2
from huggingface_hub import get_session

# How long a connection may be silent. A large commit takes the Hub up to a minute.
SILENCE_SECONDS = 120.0
_installing = threading.Lock()


def limit_silence() -> None:
    """Give time-outs to the requests of huggingface_hub's shared session. Call this before each use of the library.

    A hook is added to the session that is there. `set_client_factory` cannot serve, since it would discard a user's own
    factory, which may set a proxy or certificates, and the library has no public way to read that factory.
    """
    session = get_session()
    with _installing:
        if _set_timeouts in session.event_hooks["request"]:
            return
        session.event_hooks["request"].append(_set_timeouts)
        _limit_the_next_session_too(session)


def _limit_the_next_session_too(session: httpx2.Client) -> None:
    """Wrap the session's `close`, so that the session which replaces it after a failed connection gets time-outs too.

    When huggingface_hub cannot connect, it closes its session and retries with a new one within the same call, and no
    public hook tells of that. If the wrapper stops working, only the rest of that one call is without time-outs, since
    `limit_silence` runs again before the next. test_private_calls.py then fails.
    """
    close = session.close

    def close_and_limit_the_next() -> None:
        close()
        # A session is also closed at exit and after a fork, and no new one must be made then.
        if isinstance(sys.exception(), httpx2.ConnectError):
            limit_silence()

    with suppress(AttributeError):
        session.close = close_and_limit_the_next  # type: ignore[method-assign]


def _set_timeouts(request: httpx2.Request) -> None:
    """Give each stage of a request that has no time-out, such as connecting or reading, one of SILENCE_SECONDS."""
    timeouts = request.extensions.get("timeout") or httpx2.Timeout(None).as_dict()
    request.extensions["timeout"] = {stage: seconds or SILENCE_SECONDS for stage, seconds in timeouts.items()}
