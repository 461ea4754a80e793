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
    # Local paths of the source and the target, with what each is.
    paths: dict[Path, str]
    fingerprint: str | None
    libraries: dict[str, str]


_met: set[Path] = set()


def checked(needs: Requirements, call: Callable[[], T]) -> T:
    """A worker that joins late is held to the same as the first ones."""
    if needs.probe not in _met and (found := complaint(needs)):
        from distributed import get_worker

        raise UsageError(f"The Dask worker {get_worker().address} {found}")
    return call()


def complaint(needs: Requirements) -> str | None:
    """Why this worker cannot take part in the build, if it cannot."""
    telemetry.turn_off()
    work, probe, paths, fingerprint, expected = needs
    try:
        seen = probe in work.sizes(probe.parent)
    except TransientError:
        raise
    except NraError as error:
        return f"cannot use the work bucket. Its AWS_* variables are its own, and are never sent to it. {error}"
    if not seen:
        return work.why_unseen()
    for path, what in paths.items():
        if not path.exists():
            return f"does not see {what}. Mount it there on every worker, or use one in a bucket."
    # Two versions of a library can give different bytes for the same shard.
    has = library_versions()
    other = [f"{name} {has.get(name)}, not {wanted}" for name, wanted in expected.items() if has.get(name) != wanted]
    if other:
        return f"has {'; '.join(other)}. Install the same versions on every worker."
    try:
        if fingerprint:
            reading_key(fingerprint, address="It")
    except NraError as error:
        return f"lacks the key, which is never sent through the scheduler. {error}"
    _met.add(probe)
    return None


def steps_under_way(mark: str, dask_worker: Any) -> int:
    return sum(mark in str(name) for name in dask_worker.active_keys)


def off_core(step: Callable[..., T], *arguments: Any) -> T:
    """Run a step that mostly waits, and leave the worker's slot to one that computes."""
    from distributed import secede

    secede()  # type: ignore[no-untyped-call]
    return step(*arguments)
