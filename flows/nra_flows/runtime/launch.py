"""Running one flow for a command."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from typing import Any

import httpx

from nra_flows.runtime.listener import LISTENER, Listener, Result
from nra_flows.runtime.loading import quick_loading
from nra_flows.runtime.server import any_server
from nra_reader.errors import NraError
from nra_reader.progress import OnProgress

_SECONDS_TO_EXIT = 5


def launch(name: str, parameters: dict[str, Any], on_progress: OnProgress, note: Callable[[str], None]) -> Result:
    """Run the flow `name` of the module `nra_flows.<name>`, and return its result or raise its error."""
    if "PREFECT_LOGGING_LEVEL" not in os.environ:
        # The command speaks for itself. The server still gets the run's whole log.
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
        os.environ.setdefault("PREFECT_INTERNAL_LOGGING_LEVEL", "CRITICAL")
    # Prefect makes several calls before it gives a server up, and by default spends a minute on each.
    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "3")
    listener = Listener(on_progress, note)
    token = LISTENER.set(listener)
    try:
        with ExitStack() as stack:
            with quick_loading():
                wait_for_server = stack.enter_context(any_server(note))
                flow = getattr(import_module(f"nra_flows.{name}"), name)
            wait_for_server()
            state = flow(**parameters, return_state=True)
            if listener.outcome is None:
                # The flow reported no outcome, so Prefect's state holds any unexpected error. This call raises it.
                state.result()
    except httpx.HTTPError as error:
        _exit_soon(listener.outcome)
        server_failure = f"The Prefect server failed ({type(error).__name__})"
        if listener.outcome is None:
            raise NraError(f"{server_failure}. See its log, then run this again.") from error
        note(f"{server_failure}, so it may not show how this run ended.")
    finally:
        LISTENER.reset(token)
    if isinstance(listener.outcome, Result):
        return replace(listener.outcome, text="\n".join([listener.outcome.text, *listener.outcome.private_lines]))
    raise listener.outcome or NraError("The Prefect server ended the run before it began. Run this again.")


def _exit_soon(outcome: Result | Exception | None) -> None:
    """End the process in a few seconds, with the outcome's exit status, unless it has ended by then.

    At a normal exit, Prefect would offer each of its queued events to the lost server, for seconds apiece.
    """
    status = 1
    if isinstance(outcome, Result):
        status = 0 if outcome.ok else 1
    elif isinstance(outcome, NraError):
        status = outcome.exit_status

    def leave() -> None:
        sys.stdout.flush()
        os._exit(status)

    timer = threading.Timer(_SECONDS_TO_EXIT, leave)
    timer.daemon = True
    timer.start()
