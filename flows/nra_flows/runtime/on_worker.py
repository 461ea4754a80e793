"""What a Dask worker runs besides the steps themselves. It loads no Prefect."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nra_reader.errors import NraError, TransientError, UsageError
from nra_reader.format.keys import reading_key
from nra_writer.net import telemetry
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.publish.catalogue.provenance import library_versions

T = TypeVar("T")


class Requirements(NamedTuple):
    """What a worker must have to take part in one run."""

    work: WorkFolder
    # A file that the coordinator has put in the work folder.
    probe: Path
    # The local paths of the source and the target, each with the words that describe it in a message.
    paths: dict[Path, str]
    # The fingerprint of the encryption key, or None for a plain archive.
    fingerprint: str | None
    # The coordinator's version of each library that shapes an archive's bytes.
    libraries: dict[str, str]


# The probe file of each run whose requirements this worker has met, so that it is checked once a run.
_passed_probes: set[Path] = set()


def checked(requirements: Requirements, call: Callable[[], T]) -> T:
    """Run a step on this worker, after checking the worker if it joined too late for the run's first check."""
    if requirements.probe not in _passed_probes:
        reason = complaint(requirements)
        if reason:
            from distributed import get_worker

            raise UsageError(f"The Dask worker {get_worker().address} {reason}")
    return call()


def complaint(requirements: Requirements) -> str | None:
    """Return why this worker cannot take part in the build, as the end of a sentence, or None if it can."""
    telemetry.turn_off()
    work, probe, paths, fingerprint, expected = requirements
    try:
        sees_probe = probe in work.sizes(probe.parent)
    except TransientError:
        raise
    except NraError as error:
        return f"cannot use the work bucket. Its AWS_* variables are its own, and are never sent to it. {error}"
    if not sees_probe:
        return work.why_unseen()
    for path, description in paths.items():
        if not path.exists():
            return f"does not see {description}. Mount it there on every worker, or use one in a bucket."
    # Two versions of a library can give different bytes for the same shard.
    installed = library_versions()
    mismatches = [
        f"{name} {installed.get(name)}, not {wanted}"
        for name, wanted in expected.items()
        if installed.get(name) != wanted
    ]
    if mismatches:
        return f"has {'; '.join(mismatches)}. Install the same versions on every worker."
    try:
        if fingerprint:
            reading_key(fingerprint, address="It")
    except NraError as error:
        return f"lacks the key, which is never sent through the scheduler. {error}"
    _passed_probes.add(probe)
    return None


def steps_under_way(build_id: str, dask_worker: Any) -> int:
    """Return how many steps of this build the worker is running. Dask passes `dask_worker`, by that name."""
    return sum(build_id in str(name) for name in dask_worker.active_keys)


def off_core(step: Callable[..., T], *arguments: Any) -> T:
    """Run a step that mostly waits, and leave the worker's slot to one that computes."""
    from distributed import secede

    secede()  # type: ignore[no-untyped-call]
    return step(*arguments)
