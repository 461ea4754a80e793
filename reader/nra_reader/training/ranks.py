"""Which rank this process is. It is asked anew each time, since frameworks start their ranks after making a loader."""

import os
import sys
from typing import NamedTuple

from nra_reader.errors import UsageError

_TORCH = "RANK", "WORLD_SIZE"
# The variables for the rank and for the number of ranks. torchrun comes first, since the others may start it.
_LAUNCHERS = (
    _TORCH,
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
# For each variable, the least value that shows that there are several ranks.
_SIGNS = {"LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1, "NODE_RANK": 1} | {rank: 1 for rank, _ in _LAUNCHERS}


class _Ranks(NamedTuple):
    # This is None where WORLD_SIZE is set and RANK is not yet.
    rank: int | None
    world_size: int


def world_size() -> int:
    """Return how many ranks there are: 1 if nothing shows that there are more."""
    return _detect().world_size


def rank() -> int:
    """Return this process's rank. Raise if there are several, and nothing says which this is."""
    number, size = _detect()
    if number is None or not 0 <= number < size:
        raise _cannot_tell("WORLD_SIZE")
    return number


def _detect() -> _Ranks:
    """Find the rank and the world size from PyTorch's process group, or else from torchrun's variables.

    Raise, and do not guess, where other variables show that several processes were started.
    """
    # PyTorch is not imported here: if nobody else has imported it, there is no process group.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return _Ranks(distributed.get_rank(), distributed.get_world_size())
    for rank_variable, size_variable in _LAUNCHERS:
        size = _number(size_variable)
        if size == 1:
            return _Ranks(0, 1)
        if not size or (rank_variable == "SLURM_PROCID" and _in_batch_script()):
            continue
        if (rank_variable, size_variable) != _TORCH:
            raise _may_be_independent(size_variable)
        return _Ranks(_number(rank_variable), size)
    for name, least in _SIGNS.items():
        if (_number(name) or 0) >= least:
            raise _cannot_tell(name)
    return _Ranks(0, 1)


def _in_batch_script() -> bool:
    """Return whether this is sbatch's one process. It is told of tasks that only srun would start."""
    return "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ and not _number("SLURM_PROCID")


def _number(name: str) -> int | None:
    """Return an environment variable as a whole number, or None if it is not set to one."""
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def _may_be_independent(name: str) -> UsageError:
    """Return the error for a launcher's variable that may mean either ranks of one job or separate jobs."""
    return UsageError(
        f"{name} is {os.environ[name]} and there is no process group, so these may be several ranks of one run, or "
        "independent runs as in a sweep. Start the process group before the loop, or give the loader rank and "
        "world_size: 0 and 1 read everything."
    )


def _cannot_tell(name: str) -> UsageError:
    """Return the error for a variable that shows several ranks, where this process's own is not known."""
    return UsageError(
        f"{name} is {os.environ[name]}, so there are several ranks, but nothing says which of how many this is. "
        "Start the process group before the loop, or give the loader rank and world_size."
    )
