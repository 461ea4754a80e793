"""Serves the deployments until it is stopped."""

import asyncio
import shlex
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import cast
from uuid import UUID

import httpx
from prefect import get_client
from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner
from prefect.settings import get_current_settings

from nra_flows.runtime.login import password_file
from nra_flows.runtime.notify import notify
from nra_flows.runtime.server import LocalServer, check_server
from nra_flows.serving.banner import banner
from nra_flows.serving.deployments import register
from nra_flows.serving.recovery import Recovery, logger
from nra_reader.errors import NraError
from nra_reader.storage.addresses import public_address
from nra_writer.manifest.schedule import Schedule
from nra_writer.pipeline.executors.retry import retry_delays

_POLL_SECONDS = 3
SWEEP_SECONDS = 10


class _ResumingRunner(Runner):
    """Prefect's runner, which cancels its runs as it stops.

    This one first tags them, so the next start resumes them.
    """

    recovery: Recovery
    ended = threading.Event()

    async def astop(self) -> None:
        self.ended.set()
        with suppress(httpx.HTTPError):
            await asyncio.to_thread(self.recovery.mark_interrupted)
        await super().astop()


def serve(
    server: LocalServer | None, *, max_runs: int, requeues: int, audit: Schedule | None, show: Callable[[str], None]
) -> None:
    """Register the deployments and run them until stopped. Notify and raise if the Prefect server is lost.

    `server` is the server that the command started, or None if it uses the configured one.
    """
    try:
        _serve(server, max_runs, requeues, audit, show)
    except (ExceptionGroup, RuntimeError, httpx.HTTPError):
        # Prefect has several ways to say that its server has gone. Any other cause keeps its traceback.
        try:
            check_server(get_current_settings().api.url or "")
        except NraError as error:
            message = f"{error} Then start `serve` again: it resumes its runs."
            notify("not-served", "serve", message, None, warn=logger.warning)
            raise NraError(message) from None
        raise


def _serve(
    server: LocalServer | None, max_runs: int, requeues: int, audit: Schedule | None, show: Callable[[str], None]
) -> None:
    """Register the deployments, print the banner, start the recovery thread, and run Prefect's runner."""
    # A wrong NRA_RETRY_DELAYS is reported here, and not by every run.
    retry_delays()
    started = datetime.now(UTC)
    settings = get_current_settings()
    address = public_address(settings.ui_url or settings.api.url or "")
    # None leaves in force the frequency that the user has set in Prefect.
    poll_seconds = None if "poll_frequency" in settings.runner.model_fields_set else _POLL_SECONDS
    runner = _ResumingRunner("nra-pipeline", poll_seconds, prefetch_seconds=1, limit=max_runs, pause_on_shutdown=False)
    with get_client(sync_client=True) as client:
        add = cast(Callable[[RunnerDeployment], UUID], runner.add_deployment)
        registered = register(client, audit, add, pool=None, warn=logger.warning)
        show(banner(address, registered, login=_how_to_log_in(server)))
        show("Ready. Start a run with `prefect deployment run NAME`. Ctrl-C stops this.")
        runner.recovery = Recovery(client, registered.flow_names, requeues, started if server else None)
        threading.Thread(target=_recover_runs, args=(runner,), daemon=True).start()
        if server:
            threading.Thread(target=_keep_running, args=(server, runner.ended), daemon=True).start()
        signal.signal(signal.SIGINT, runner.handle_sigterm)
        try:
            asyncio.run(runner.start())
        finally:
            runner.ended.set()


def _how_to_log_in(server: LocalServer | None) -> str:
    """Return the banner's advice on logging in, or an empty string unless `serve` made the password itself."""
    if not (server and server.has_own_password):
        return ""
    path = password_file(get_current_settings().home)
    return f"On its page, paste the line that `cat {shlex.quote(str(path))}` prints."


def _keep_running(server: LocalServer, ended: threading.Event) -> None:
    """Until `ended` is set, restart our own server whenever it has died.

    This needs a thread that makes no other request. The port stays open, so a request waits for the next server.
    """
    while not ended.wait(_POLL_SECONDS):
        try:
            if server.revive():
                logger.warning("Prefect's server died, and was started again.")
                server.wait_until_ready()
        except (httpx.HTTPError, NraError, OSError) as error:
            logger.warning("Could not start Prefect's server this time: %s", error)


def _recover_runs(runner: _ResumingRunner) -> None:
    """Until the runner ends, recover dead runs every few seconds."""
    while not runner.ended.is_set():
        try:
            runner.recovery.sweep()
        except (httpx.HTTPError, NraError, OSError) as error:
            logger.warning("Could not look for dead runs this time: %s", error)
        except Exception:
            logger.exception("Could not look for dead runs this time.")
        runner.ended.wait(SWEEP_SECONDS)
