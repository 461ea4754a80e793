"""Running one flow for a command."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import httpx

from flows.runtime.listener import LISTENER, Listener, Result
from flows.runtime.server import any_server
from nra_writer.errors import NraError
from nra_writer.progress import OnProgress


def launch(name: str, parameters: dict[str, Any], on_progress: OnProgress, note: Callable[[str], None]) -> Result:
    """Run the flow `name` of the module `flows.<name>`, and return its result or raise its error."""
    if "PREFECT_LOGGING_LEVEL" not in os.environ:
        # The command speaks for itself. The server still gets the run's whole log.
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    listener = Listener(on_progress, note)
    token = LISTENER.set(listener)
    try:
        with any_server(note) as wait_for_server:
            flow = getattr(import_module(f"flows.{name}"), name)
            wait_for_server()
            state = flow(**parameters, return_state=True)
            if listener.outcome is None:
                state.result()
    except httpx.HTTPError as error:
        lost = f"The Prefect server failed ({type(error).__name__})"
        if listener.outcome is None:
            raise NraError(f"{lost}. See its log, then run this again.") from error
        note(f"{lost}, so it may not show how this run ended.")
    finally:
        LISTENER.reset(token)
    if isinstance(listener.outcome, Result):
        return listener.outcome
    raise listener.outcome or NraError("The Prefect server ended the run before it began. Run this again.")
