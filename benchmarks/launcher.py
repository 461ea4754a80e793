"""This program runs a command, and writes its time and its largest process's memory to a file.

A process's peak memory starts at its parent's, so the parent is this small program and not the benchmark.
"""

import os
import sys
import time

if __name__ == "__main__":
    report, *command = sys.argv[1:]
    started = time.perf_counter()
    child = os.posix_spawnp(command[0], command, os.environ)
    _, status, usage = os.wait4(child, 0)
    seconds = time.perf_counter() - started
    with open(report, "w") as file:
        print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, file=file)
    sys.exit(os.waitstatus_to_exitcode(status))
