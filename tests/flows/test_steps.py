"""The task scheduler, inside a real flow, in a process of its own."""

import json
import subprocess
import sys

import pytest

from tests.support.running import Project, wait_for

SCRIPT = """
import concurrent.futures, errno, gc, json, sys, threading, time, weakref
from contextlib import closing
from prefect.runtime import flow_run
from nra_flows.runtime import shared_tasks
from nra_flows.runtime.listener import LISTENER, Listener, Result
from nra_flows.runtime.run import nra_flow
from nra_flows.runtime.steps import TaskExecutor, run_step
from nra_reader.errors import SourceError, TransientError

class Threads(concurrent.futures.ThreadPoolExecutor):
    workers = 1
    def compute(self, label, step, *arguments):
        return self.submit(step, *arguments)
    transfer = compute

class Big:
    pass

def failing(errors, times):
    times.append(time.monotonic())
    if errors:
        raise errors.pop(0)
    return "done"

def outcome(start, *errors):
    times = []
    try:
        end = start(list(errors), times)
    except Exception as error:
        end = f"{type(error).__name__}: {error}"
    return {"end": end, "tries": len(times), "waits": [b - a for a, b in zip(times, times[1:])]}

@nra_flow
def trial():
    seen, busy = {}, TransientError("The Hub is busy.")
    with Threads(1) as threads, closing(TaskExecutor(threads)) as scheduler:
        step = lambda errors, times: scheduler.transfer("fetch \\udcff{0}", failing, errors, times).result()
        seen["recovers"] = outcome(step, busy, busy)
        seen["gives up"] = outcome(step, *[busy] * 9)
        seen["nested"] = outcome(lambda errors, times: run_step("release", lambda: step(errors, times)), *[busy] * 99)
        seen["permanent"] = outcome(step, SourceError("No such column."))
        seen["full disk"] = outcome(step, OSError(errno.ENOSPC, "No space left on device", "/work"))
        seen["bug"] = outcome(step, KeyError("x"))

        started, release, ran = threading.Event(), threading.Event(), []
        running = scheduler.compute("convert a", lambda: started.set() or release.wait())
        queued = scheduler.compute("convert b", ran.append, 1)
        started.wait()
        seen["cancelled"] = [running.cancel(), queued.cancel()]
        release.set()
        concurrent.futures.wait([running, queued])
        seen["cancelled"] += [running.result(), ran]

        kept = [weakref.ref(scheduler.compute("convert c", Big).result()) for _ in range(10)]
        gc.collect()
        seen["kept"] = sum(reference() is not None for reference in kept)

        # It waits a day to try again, and must not keep the flow from ending.
        run_notes = len(notes)
        __import__("os").environ["NRA_RETRY_DELAYS"] = "86400,1,1"
        scheduler.transfer("fetch d", failing, [busy], [])
        while len(notes) == run_notes:
            time.sleep(0.01)
    return Result("", seen)

@nra_flow
def many_steps():
    shared_tasks._FIRST_OWN_TASKS = shared_tasks._OWN_TASKS_A_SECOND = 0
    shared_tasks._SHARING_SECONDS = 1
    seen, release = {"run": flow_run.id}, threading.Event()
    with Threads(3) as threads, closing(TaskExecutor(threads)) as scheduler:
        slow = scheduler.compute("convert slow", release.wait)
        quick = [scheduler.compute(f"convert {number}", int, number) for number in range(200)]
        seen["quick"] = [future.result() for future in quick]
        step = lambda label: lambda errors, times: scheduler.compute(label, failing, errors, times).result()
        seen["recovers"] = outcome(step("convert flaky"), TransientError("The Hub is busy."))
        seen["permanent"] = outcome(step("convert bad"), SourceError("No such column."))
        print(json.dumps(seen), flush=True)
        sys.stdin.readline()
        release.set()
        slow.result()
        scheduler.compute("convert last", int).result()
    return Result("", {})

notes = []
LISTENER.set(Listener(note=notes.append))
if sys.argv[1:]:
    many_steps()
else:
    print(json.dumps(trial().value | {"notes": notes}))
"""


@pytest.fixture(scope="module")
def seen(server, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("steps"), PREFECT_API_URL=server.url, NRA_RETRY_DELAYS="0.1,0.3,0")
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=project.environment(), cwd=project.folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"log": done.stderr}


def test_a_transient_failure_is_tried_again_after_a_growing_wait(seen):
    assert (seen["recovers"]["end"], seen["recovers"]["tries"]) == ("done", 3)
    first, second = seen["recovers"]["waits"]
    assert first >= 0.1
    assert second >= 0.3
    assert "The Hub is busy. Trying again in" in seen["notes"][0]


@pytest.mark.parametrize("case", ["gives up", "nested"])
def test_tries_are_bounded(seen, case):
    assert seen[case]["tries"] == 4
    assert "The Hub is busy. Gave up after 4 tries" in seen[case]["end"]


@pytest.mark.parametrize(
    ("case", "end"),
    [("permanent", "SourceError: No such column."), ("full disk", "the disk is full"), ("bug", "KeyError")],
)
def test_any_other_failure_is_final_at_once(seen, case, end):
    assert seen[case]["tries"] == 1
    assert end in seen[case]["end"]


def test_an_expected_failure_logs_no_traceback(seen):
    assert "No such column" in seen["log"]
    assert "raise NraError" not in seen["log"]
    assert "errors.SourceError" not in seen["log"]


def test_only_a_step_that_has_not_started_can_be_cancelled(seen):
    assert seen["cancelled"] == [False, True, True, []]


def test_results_are_not_held_on_to(seen):
    assert seen["kept"] <= 2


def test_quick_steps_share_a_task_and_one_that_is_slow_or_fails_gets_its_own(server, tmp_path):
    project = Project(tmp_path, PREFECT_API_URL=server.url, NRA_RETRY_DELAYS="0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", SCRIPT, "many"]
    with subprocess.Popen(command, env=project.environment(), cwd=project.folder, **pipes) as flow:
        seen = json.loads(flow.stdout.readline())

        def states():
            return {task["name"]: task["state_type"] for task in server.of_run("task_runs", seen["run"])}

        own = {"convert slow": "RUNNING", "convert flaky": "COMPLETED", "convert bad": "FAILED"}
        wait_for(lambda: own.items() <= states().items(), "the steps' own tasks", states)
        flow.communicate("\n")
    assert flow.returncode == 0
    assert seen["quick"] == list(range(200))
    assert (seen["recovers"]["end"], seen["recovers"]["tries"]) == ("done", 2)
    assert (seen["permanent"]["end"], seen["permanent"]["tries"]) == ("SourceError: No such column.", 1)
    wait_for(lambda: set(states().values()) == {"COMPLETED", "FAILED"}, "every task to end", states)
    assert "convert slow, and later steps" in states()
    assert [name for name, state in states().items() if state == "FAILED"] == ["convert bad"]
    assert len(states()) < 50
