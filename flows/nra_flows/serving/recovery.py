"""Finds runs whose process has died, marks them Crashed, and queues them again.

All of its state is in the runs' tags, so `serve` may be killed at any point and pick up where it was.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.events.filters import EventFilter
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Crashed
from prefect.utilities.urls import url_for

from nra_flows.runtime.lock_files import read_lock_file, run_lock_files
from nra_flows.runtime.notify import notify
from nra_flows.runtime.run import describe_run
from nra_flows.serving.pages import all_pages

INTERRUPTED = "interrupted"
REQUEUED = "requeued"
GIVEN_UP = "given-up"
_CRASH_COUNT_PREFIX = "crashes-before:"

_UNDER_WAY = (StateType.PENDING, StateType.RUNNING, StateType.CANCELLING)
# A run with no lock file on this machine counts as dead after this long without a heartbeat. Prefect's heartbeats come
# every three minutes.
_SILENCE = timedelta(minutes=10)

logger = logging.getLogger("prefect.nra")


class Recovery:
    """Watches the runs of the served deployments, and queues a crashed one again up to `requeues` times."""

    def __init__(
        self, client: SyncPrefectClient, flow_names: Mapping[UUID, str], requeues: int, alone_since: datetime | None
    ) -> None:
        """`flow_names` gives each deployment's flow, by id.

        `alone_since` is when `serve` started its own server, if it did.
        """
        self._client = client
        self._flow_names = flow_names
        self._requeues = requeues
        self._alone_since = alone_since
        self._lock_files = run_lock_files(get_current_settings().home)

    def sweep(self) -> None:
        """Record the death of each run whose process is gone, and queue the crashed and interrupted runs again."""
        for run_id, lock_file in self._runs_with_lock_files():
            if read_lock_file(lock_file) is None:
                with suppress(ObjectNotFound):
                    self._record_death(self._client.read_flow_run(run_id))
                lock_file.unlink(missing_ok=True)
        for run in self._runs(*_UNDER_WAY):
            if not (self._lock_files / str(run.id)).exists() and self._is_silent(run):
                self._record_death(run)
        for run in [*self._runs(StateType.CRASHED), *self._runs(StateType.CANCELLED, tags={"all_": [INTERRUPTED]})]:
            if not {REQUEUED, GIVEN_UP} & set(run.tags):
                self._requeue(run)

    def mark_interrupted(self) -> None:
        """Tag the runs that `serve` is about to stop, so that its next start resumes them and counts no crash."""
        local_run_ids = {run_id for run_id, _ in self._runs_with_lock_files()}
        # A service manager may signal the runs too, so some may have reported a crash already.
        for run in self._runs(StateType.PENDING, StateType.RUNNING, StateType.CRASHED):
            if run.id in local_run_ids or run.state_type == StateType.PENDING:
                self._tag(run, INTERRUPTED)

    def _runs_with_lock_files(self) -> Iterator[tuple[UUID, Path]]:
        """Yield the id and the lock file of each run that has one on this machine, locked or not."""
        for lock_file in self._lock_files.glob("*"):
            with suppress(ValueError):
                yield UUID(lock_file.name), lock_file

    def _runs(self, *types: StateType, **more: Any) -> list[FlowRun]:
        """Return the served deployments' runs that are in one of these states. `more` adds to Prefect's filter."""
        run_filter = FlowRunFilter.model_validate(
            {"deployment_id": {"any_": list(self._flow_names)}, "state": {"type": {"any_": types}}, **more}
        )
        return all_pages(self._client.read_flow_runs, flow_run_filter=run_filter, sort=FlowRunSort.ID_DESC)

    def _is_silent(self, run: FlowRun) -> bool:
        """Return whether a run with no lock file is dead: it predates our own server, or has no recent heartbeat."""
        assert run.state
        if self._alone_since and run.state.timestamp < self._alone_since:
            return True
        now = datetime.now(UTC)
        if run.state.timestamp > now - _SILENCE:
            return False
        heartbeats = {
            "occurred": {"since": now - _SILENCE, "until": now + _SILENCE},
            "event": {"name": ["prefect.flow-run.heartbeat"]},
            "resource": {"id": [f"prefect.flow-run.{run.id}"]},
        }
        return not self._client.read_events(EventFilter.model_validate(heartbeats), limit=1).events

    def _record_death(self, run: FlowRun) -> None:
        """Mark a run whose process is gone as Crashed, or as Cancelled if it was being cancelled."""
        if run.state_type == StateType.CANCELLING:
            self._client.set_flow_run_state(run.id, Cancelled(message="Its process has ended."))
        elif run.state_type in _UNDER_WAY:
            self._client.set_flow_run_state(run.id, Crashed(message="Its process died without a word."))

    def _requeue(self, run: FlowRun) -> None:
        """Queue a crashed or interrupted run again, unless it has crashed too often, and tag it as dealt with.

        The new run carries the number of crashes so far in a tag. An interruption does not add to that number.
        """
        assert run.deployment_id
        assert run.state
        name = describe_run(run, self._flow_names[run.deployment_id])
        crashed = INTERRUPTED not in run.tags
        prefix = _CRASH_COUNT_PREFIX
        count_tags = [tag for tag in run.tags if tag.startswith(prefix) and tag.removeprefix(prefix).isdecimal()]
        crashes = sum(int(tag.removeprefix(prefix)) for tag in count_tags)
        if crashed:
            crashes += 1
        may_run_again = crashes <= self._requeues
        if may_run_again:
            tags = [tag for tag in run.tags if tag not in (*count_tags, INTERRUPTED, "auto-scheduled")]
            if crashes:
                tags.append(f"{prefix}{crashes}")
            self._client.create_flow_run_from_deployment(
                run.deployment_id, parameters=run.parameters, tags=tags, idempotency_key=f"after-{run.id}"
            )
            outlook = f"It is queued again ({crashes} of {self._requeues} times)." if crashed else "It is queued again."
        else:
            outlook = "It is not queued again. Find the cause, then run it: finished work is kept."
        logger.warning("%s %s. %s", name, "crashed" if crashed else "was interrupted", outlook)
        if crashed:
            notify("crashed", name, f"{run.state.message or ''} {outlook}".strip(), url_for(run), warn=logger.warning)
        self._tag(run, REQUEUED if may_run_again else GIVEN_UP)

    def _tag(self, run: FlowRun, tag: str) -> None:
        self._client.update_flow_run(run.id, tags=sorted({*run.tags, tag}))
