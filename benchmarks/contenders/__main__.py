"""This program runs one contender's jobs. It reads each request as a line of JSON, and answers with another.

Each job gets a fork of this process, so it finds its imports done and nothing open or cached.
"""

import json
import os
import resource
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from importlib import import_module
from typing import IO, Any, NoReturn

from benchmarks.contenders import Cannot


def answer(contender: str, job: str, limit: int, arguments: dict[str, Any]) -> dict[str, Any]:
    """Run a job in a fork for at most `limit` seconds, and return its figures or the reason why it has none."""
    module, _, name = job.partition(".")
    function = getattr(import_module(f"benchmarks.contenders.{module}"), name)
    tool = import_module(f"benchmarks.contenders.{contender}")
    if module != "writing":
        for reader in getattr(tool, "READERS", ()):
            import_module(reader)
    if module == "tokens" and contender == "ours":
        import_module("nra_reader.training.collate")
    if module == "decoding" and contender != "ours":
        # Without this import, every worker would import torchvision by itself.
        import_module("torchvision.transforms.v2")
    with tempfile.TemporaryFile("w+") as reply:
        child = os.fork()
        if not child:
            _work(reply, limit, lambda: function(tool, **arguments))
        try:
            _, status, usage = os.wait4(child, 0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            if hasattr(tool, "clean_up"):
                tool.clean_up()
        code = os.waitstatus_to_exitcode(status)
        if code == -signal.SIGALRM:
            return {"failed": f"not done in {limit} s"}
        if code:
            return {"failed": f"ended with status {code}"}
        reply.seek(0)
        result = json.load(reply)
    # A fork's own count leaves out the libraries' pages that it never touches.
    memory = max(usage.ru_maxrss, _own_memory_kib()) * 1024
    return result | {"cpu_seconds": usage.ru_utime + usage.ru_stime, "memory_bytes": memory}


def _own_memory_kib() -> int:
    """Return the resident memory of this process in KiB, which is the unit of `ru_maxrss`."""
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() // 1024


def _work(reply: IO[str], limit: int, job: Any) -> NoReturn:
    """Run the job in the forked process, write its result to `reply`, and exit."""
    try:
        # The job gets a process group of its own, so that whatever it starts ends with it.
        os.setpgid(0, 0)
        signal.alarm(limit)
        try:
            result = job()
        except Cannot as reason:
            result = {"cannot": str(reason)}
        except Exception as error:
            result = _failure(error)
        json.dump(result, reply)
        reply.flush()
        os._exit(0)
    finally:
        os._exit(1)


def _failure(error: Exception) -> dict[str, str]:
    """Print the traceback to the log, and return a reply that describes the error in one line."""
    traceback.print_exc()
    message = " ".join(str(error).split())[:200]
    return {"failed": f"{type(error).__name__}: {message}"}


def main() -> None:
    # What the tools print goes to the log, and they cannot read the requests.
    requests = os.fdopen(os.dup(0))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for line in requests:
        try:
            result = answer(sys.argv[1], **json.loads(line))
        except Exception as error:
            result = _failure(error)
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    main()
