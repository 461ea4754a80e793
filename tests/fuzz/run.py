"""Fuzz the parsers: `make fuzz ARGS='--seconds 600 index'`. A failing input is left in the current folder."""

import argparse
import os
import sys
import tempfile
from pathlib import Path


def instrumented_targets():
    """Import the module of targets with coverage counters in our code, which takes several seconds."""
    import atheris

    with atheris.instrument_imports(include=["nra_reader", "nra_writer"]):
        from tests.fuzz import targets

    return targets


def fuzz(target, seeds, options):
    """Fuzz one target. This never returns, since libFuzzer ends the process."""
    import atheris

    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        limits = ["-timeout=20", "-rss_limit_mb=1500", f"-artifact_prefix={target.__name__}-", "-seed=1"]
        atheris.Setup([sys.argv[0], corpus, *limits, *options], target)
        atheris.Fuzz()


def fuzz_in_a_fork(target, seeds, options):
    """Return the exit status and the output. Each target needs a process, and a fork finds the code instrumented."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = os.fork()
        if not child:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
            fuzz(target, seeds, options)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        return status, log.read()


def main():
    targets = instrumented_targets()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(targets.TARGETS), help=", ".join(targets.TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--runs", type=int, help="try this many inputs on each target, however long that takes")
    options = parser.parse_args()
    limit = f"-runs={options.runs}" if options.runs else f"-max_total_time={options.seconds}"
    failed = []
    for name in options.targets:
        target = targets.TARGETS[name]
        status, output = fuzz_in_a_fork(target, targets.SEEDS[target], [limit])
        lines = [line for line in output.splitlines() if not line.startswith(("INFO", "#", '"'))]
        if status:
            failed.append(name)
            print(name, *lines[-30:], sep="\n  ", flush=True)
        else:
            print(f"{name}: {lines[-1]}", flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
