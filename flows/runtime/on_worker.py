"""What a Dask worker runs besides the steps themselves. It loads no Prefect."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from nra_writer.archive.keys import reading_key
from nra_writer.errors import NraError

T = TypeVar("T")

# Two versions of one of these can give different bytes for the same shard.
_PACKAGES = ("nra-pipeline", "zstandard", "pillow", "pyfastcdc", "soundfile", "soxr", "tokenizers")


def versions() -> dict[str, str]:
    from importlib.metadata import version

    return {name: version(name) for name in _PACKAGES}


def complaint(probe: Path, fingerprint: str | None, expected: dict[str, str]) -> str | None:
    """Why this worker cannot take part in the build, if it cannot."""
    if not probe.exists():
        return f"does not see the work folder {probe.parent}. Mount it there on every worker, under the same path."
    if other := [f"{name} {has}, not {expected[name]}" for name, has in versions().items() if has != expected[name]]:
        return f"has {'; '.join(other)}. Install the same versions on every worker."
    try:
        if fingerprint:
            reading_key(fingerprint, address="It")
    except NraError as error:
        return f"lacks the key, which is never sent through the scheduler. {error}"
    return None


def off_core(step: Callable[..., T], *arguments: Any) -> T:
    """Run a step that mostly waits, and leave the worker's slot to one that computes."""
    from distributed import secede

    secede()  # type: ignore[no-untyped-call]
    return step(*arguments)
