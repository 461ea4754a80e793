"""What passes between a flow and the command that started it. It loads no Prefect."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from nra_reader.progress import OnProgress, ignore_progress


@dataclass(frozen=True)
class Result:
    """How a flow ended, unless it raised."""

    text: str
    # What `--json` prints.
    value: dict[str, Any]
    # The name of the run's final state.
    state: str = "Completed"
    ok: bool = True
    # The event that the run emits. If None, the event is named after the `status` in `value`, or after the failure.
    event: str | None = None
    # Lines that only the command prints, after `text`. Prefect never gets them.
    private_lines: tuple[str, ...] = ()


@dataclass
class Listener:
    """The command's end of a flow run: it receives the run's progress, its notes and its outcome."""

    on_progress: OnProgress = ignore_progress
    note: Callable[[str], None] = lambda text: None
    # The outcome is kept here as well as in Prefect, so that losing the server cannot hide how the work went.
    outcome: Result | Exception | None = None


LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


def current_listener() -> Listener:
    """Return the listener of the command that started this run, or one that ignores everything if no command did."""
    return LISTENER.get() or Listener()
