"""What all our flows do alike: show that they live, end in a plain message, and call for help."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec

from prefect import Flow, flow, get_run_logger
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.runtime import flow_run as this_run
from prefect.settings import get_current_settings
from prefect.states import Completed, Failed
from prefect.utilities.urls import url_for

from nra_flows.runtime.artifacts import printable, show_summary
from nra_flows.runtime.events import emit
from nra_flows.runtime.listener import LISTENER, Result, current_listener
from nra_flows.runtime.lock_files import holding_lock_file, make_own_folder, run_lock_files
from nra_flows.runtime.notify import notify
from nra_flows.runtime.redaction import HIDES_NAMES, SEE_THE_OUTPUT, redacted_error, redacted_result
from nra_reader.errors import AlreadyRunningError, NraError, explain_os_error
from nra_writer.net import telemetry

P = ParamSpec("P")

AUDIT_FAILED = "AuditFailed"

_until_exit = ExitStack()


def nra_flow(body: Callable[P, Result]) -> Flow[P, State[Any]]:
    """Make a flow of `body`, under its name. The final state holds its Result, or its error."""

    @wraps(body)
    def run(*arguments: P.args, **options: P.kwargs) -> State[Any]:
        """Run the flow's body, and turn its result or its expected error into the flow run's final state."""
        token = HIDES_NAMES.set(False)
        try:
            with telemetry.off, _holding_run_lock():
                result = body(*arguments, **options)
        except AlreadyRunningError as error:
            # This message names only the work folder.
            HIDES_NAMES.set(False)
            skipped = {"status": "skipped", "reason": str(error)}
            return _end_with_result(Result(f"Skipped: {error}", skipped, "Skipped"))
        except OSError as error:
            return _end_with_error(explain_os_error(error))
        except NraError as error:
            return _end_with_error(error)
        except Exception as error:
            if HIDES_NAMES.get():
                return _end_with_error(error)
            # An unexpected error's text may hold anything, so the event gives only its type.
            emit("failed", _subject(), f"An unexpected {type(error).__name__}. See the run's log.", {})
            raise
        else:
            return _end_with_result(result)
        finally:
            HIDES_NAMES.reset(token)

    # With `log_prints`, which a calling flow hands down, Prefect would store what the user's code prints.
    return flow(name=body.__name__, persist_result=False, log_prints=False, on_failure=[_notify_of_failure])(run)


def is_served() -> bool:
    """Return whether this run, or the user's flow that called it, came from a deployment, so that nobody watches it."""
    # Prefect sets this in each process that it starts for a deployment's run.
    return bool(os.environ.get("PREFECT__FLOW_RUN_ID") or _this_run().deployment_id)


def say(text: str, *, harmless: bool = False, level: int = logging.INFO) -> None:
    """Show a message to whoever typed the command, and write it to the run's log in Prefect.

    If the run hides names, Prefect gets only a placeholder, unless the caller marks the text as `harmless`.
    """
    current_listener().note(text)
    if HIDES_NAMES.get() and not harmless:
        _print_unless_command(text)
        kind = "warning" if level >= logging.WARNING else "note"
        text = f"The run has a {kind}. {SEE_THE_OUTPUT}"
    get_run_logger().log(level, "%s", printable(text))


def describe_run(run: FlowRun, flow_name: str) -> str:
    """Return the flow's name and the name of what the run works on, such as `build food101`."""
    subject = next((run.parameters[name] for name in ("manifest", "name", "archive") if name in run.parameters), "")
    return f"{flow_name} {Path(str(subject)).name}".strip()


def _print_unless_command(text: str) -> None:
    """Put a message that Prefect must not have in this process's output. A command shows its messages itself."""
    if LISTENER.get() is None:
        # A closed terminal must not hide how the run ended. A calling flow may have Prefect store what `print` gets.
        with suppress(OSError):
            sys.stderr.write(f"{_subject()}: {printable(text)}\n")


def _end_with_result(result: Result) -> State[Any]:
    """Pass the result to the command, emit its event, and return the final state. Prefect may get a redacted copy."""
    current_listener().outcome = shown = result
    if HIDES_NAMES.get():
        _print_unless_command(result.text)
        shown = redacted_result(result)
    if result.event:
        outcome = result.event
    elif result.ok:
        outcome = result.value.get("status", "checked")
    else:
        outcome = "failed"
    emit(outcome, _subject(), shown.text, shown.value)
    if result.ok:
        return _final_state(Completed, result.state, shown.text, result)
    return _final_state(Failed, result.state, shown.text, NraError(shown.text))


def _end_with_error(error: Exception) -> State[Any]:
    """Pass the error to the command, emit the `failed` event, and return a Failed state.

    If the run hides names, the state holds a redacted error. A calling flow gets that one too, since Prefect stores
    what that flow lets through.
    """
    current_listener().outcome = shown = error
    if HIDES_NAMES.get():
        _print_unless_command(str(error) if isinstance(error, NraError) else traceback.format_exc())
        shown = redacted_error(error)
    emit("failed", _subject(), str(shown), {})
    return _final_state(Failed, "Failed", str(shown), shown)


def _final_state(kind: Callable[..., State[Any]], name: str, text: str, data: object) -> State[Any]:
    """Log `text`, show it on the run's page, and return a state with it. `kind` is Completed or Failed."""
    text = printable(text)
    level = logging.INFO if kind is Completed else logging.ERROR
    get_run_logger().log(level, "%s", text)
    show_summary(_subject(), text)
    return kind(name=name, message=text, data=data)


def _this_run() -> FlowRun:
    """Return the Prefect flow run that the caller is inside."""
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    return context.flow_run


def _subject() -> str:
    """Return the current run's description, such as `build food101`."""
    return describe_run(_this_run(), str(this_run.flow_name))


@contextmanager
def _holding_run_lock() -> Iterator[None]:
    """Hold this run's lock file, by which `serve` tells a live run from one whose process has died."""
    home = get_current_settings().home
    make_own_folder(home)
    path = run_lock_files(home) / str(this_run.id)
    is_started_by_serve = _this_run().deployment_id and not _this_run().work_pool_name
    if is_started_by_serve:
        # The lock is held until the process ends, after Prefect has the final state. `serve` removes the file.
        _until_exit.enter_context(holding_lock_file(path, ""))
        # Ctrl-C in its terminal is for `serve`, which then stops its runs in good order.
        with suppress(ValueError):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        yield
        return
    with holding_lock_file(path, ""):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _notify_of_failure(flow: Flow[Any, Any], flow_run: FlowRun, state: State[Any]) -> None:
    """Post a notice of a failed run to NRA_NOTIFY_URL. Prefect calls this as the flow's `on_failure` hook."""
    notify(
        "audit-failed" if state.name == AUDIT_FAILED else "failed",
        describe_run(flow_run, flow.name),
        state.message or "",
        url_for(flow_run),
        warn=partial(say, harmless=True),
    )


def _is_not_repeated_error(record: logging.LogRecord) -> bool:
    """Return False for Prefect's traceback of an expected failure, whose message has been logged already."""
    return not (record.exc_info and isinstance(record.exc_info[1], NraError))


for _name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(_name).addFilter(_is_not_repeated_error)
