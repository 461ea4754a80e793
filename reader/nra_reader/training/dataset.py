"""The dataset of our DataLoader. It reads ahead by itself, since a framework may keep nothing else of the loader."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch.utils.data

from nra_reader.errors import UsageError
from nra_reader.reading.samples import Samples, samples_in_pass
from nra_reader.training.batches import EpochSamples
from nra_reader.training.epochs import Epochs
from nra_reader.training.plans import BatchPlan, RunWindow
from nra_reader.training.read_ahead import Bounds, ReadAhead
from nra_reader.training.run_windows import RunWindowReader, reader_for

# The fields of a `BatchPlan` as a plain tuple, by step. Each batch takes many to its worker, and a plain tuple pickles
# several times as fast as a named one.
PlansByStep = dict[int, tuple[list[int], RunWindow | None]]


class Announcement(NamedTuple):
    """What the process that reads a batch has to be told, since a worker cannot ask the training process."""

    # Random bytes that tell one loop over the loader from the next.
    loop_id: bytes
    step: int
    seed_and_epoch: tuple[int, int]
    # Which pass over the data to read, for a mixture that changes each pass.
    data_pass: int
    # The batches that the same process will be asked for next, by step. It is None inside a run window, whose first
    # batch has announced them.
    later_batches: PlansByStep | None
    for_another_rank: bool


class SampledBatch(list[int]):
    """A batch's positions on their way from a batch sampler to the dataset, with what is known of how to read them.

    It has to be a list: PyTorch passes a dataset nothing but the batch, accelerate measures, slices and extends each
    batch, and Lightning records them. A plain list in its place is read correctly, but without read-ahead.
    """

    def __init__(
        self,
        positions: Iterable[int] = (),
        run_window: RunWindow | None = None,
        announcement: Announcement | None = None,
    ) -> None:
        super().__init__(positions)
        self.run_window = run_window
        self.announcement = announcement


class _LoopReader(NamedTuple):
    """A reader, and the process and the loop that it was made for."""

    process_id: int
    loop_id: bytes
    reader: ReadAhead | RunWindowReader


class ReadAheadDataset(torch.utils.data.Dataset[Any]):
    """The data, with a read-ahead in each process that reads it.

    `announced` runs in the training process, and `__getitems__` in whichever process is handed the batch.
    """

    def __init__(self, data: Samples, bounds: Bounds, workers: int, epochs: Epochs | None) -> None:
        """`epochs` is None where a sampler of the user's own decides the order."""
        self.data = data
        self.workers = max(workers, 1)
        self._bounds = bounds
        self._epochs = epochs
        self._loop_reader: _LoopReader | None = None
        self._later_batches: PlansByStep = {}
        # This epoch number is used only where `epochs` is None.
        self.epoch = 0

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, which: Any) -> Any:
        return samples_in_pass(self.data, self._data_pass)[which]

    def __getattr__(self, name: str) -> Any:
        """Pass on the data's user-facing attributes, so that `loader.dataset.features` works."""
        # Pickle asks for attributes before `data` is set. With `access`, this would pass for the data itself.
        if name.startswith("_") or name in ("data", "access"):
            raise AttributeError(name)
        return getattr(self.data, name)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the running read-ahead out of a pickle, since threads cannot be sent to a worker."""
        return vars(self) | {"_loop_reader": None, "_later_batches": {}}

    def __getitems__(self, batch: list[int]) -> list[Any]:
        """Return a batch's samples. If it carries an announcement, start fetching the batches that come after it."""
        if not isinstance(batch, SampledBatch) or batch.announcement is None:
            return samples_in_pass(self.data, self._data_pass).get_batch(batch)
        announcement = batch.announcement
        if announcement.for_another_rank:
            raise UsageError(
                "This rank was handed another rank's batch, so every rank would see every sample. With accelerate or "
                "the Transformers Trainer, pass the loader through accelerator.prepare, without dispatch_batches. If "
                "the data-parallel group is not the whole world, give the loader that group's rank and world_size."
            )
        reader = self._reader_for(announcement, batch.run_window)
        if announcement.later_batches is not None:
            self._later_batches = dict(announcement.later_batches)
        later_batches = self._later_batches
        later_batches.pop(announcement.step, None)

        def plan_at(step: int) -> BatchPlan:
            return BatchPlan(*later_batches[step]) if step in later_batches else plan_of(batch)

        fetched = reader.take(announcement.step, list(later_batches), plan_at)
        if not later_batches:
            self.stop()
        return EpochSamples(self.data.present(fetched), announcement.seed_and_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Start an epoch. Once accelerate has skipped some batches, it tells only the dataset, and not the sampler."""
        self.epoch = epoch
        if self._epochs is not None:
            self._epochs.start_epoch(epoch)

    def announced(
        self, plans: Iterable[BatchPlan], loop_id: bytes, for_another_rank: bool = False
    ) -> Iterator[list[int]]:
        """Yield each batch's positions, with an announcement of the batches that the same process will get next.

        PyTorch hands batches to its workers in turn, so one worker's are every `workers`-th.
        """
        numbered_plans = enumerate((plan.positions, plan.run_window) for plan in plans)
        # The batch that is due, and then those that have been looked ahead to.
        upcoming = deque(islice(numbered_plans, 1))
        # The run window of each worker's latest batch. The first is that of the worker whose turn it is.
        latest_run_windows = deque[RunWindow | None](maxlen=self.workers)
        batches_ahead_a_worker = self._bounds.for_one_of(self.workers).batches
        while upcoming:
            step, (positions, run_window) = upcoming[0]
            seed_and_epoch = (0, self.epoch) if self._epochs is None else (self._epochs.seed, self._epochs.epoch)
            if not for_another_rank:
                batches_ahead = run_window.reach if run_window else batches_ahead_a_worker
                missing = self.workers * batches_ahead + 1 - len(upcoming)
                upcoming.extend(islice(numbered_plans, max(missing, 0)))
            workers_latest = latest_run_windows[0] if len(latest_run_windows) == self.workers else None
            later_batches = None
            if run_window is None or run_window != workers_latest:
                later_batches = dict(islice(upcoming, self.workers, None, self.workers))
            latest_run_windows.append(run_window)
            announcement = Announcement(loop_id, step, seed_and_epoch, self._data_pass, later_batches, for_another_rank)
            yield SampledBatch(positions, run_window, announcement)
            upcoming.popleft()
            upcoming.extend(islice(numbered_plans, 1))

    def stop(self, loop_id: bytes | None = None) -> None:
        """Stop this process's read-ahead. With `loop_id`, stop it only if it is still that loop's."""
        loop_reader = self._loop_reader
        if loop_reader is None or loop_id not in (None, loop_reader.loop_id):
            return
        self._loop_reader = None
        # A forked copy has none of the threads, so there is nothing to close.
        if loop_reader.process_id == os.getpid():
            loop_reader.reader.close()

    @property
    def _data_pass(self) -> int:
        """Which pass over the data to read. It stays 0 for a user's sampler, which may choose by what lies where."""
        return 0 if self._epochs is None else self._epochs.data_pass

    def _reader_for(self, announcement: Announcement, run_window: RunWindow | None) -> ReadAhead | RunWindowReader:
        """Return this process's reader for the announced loop. One from another loop, or before a fork, is replaced."""
        current = self._loop_reader
        if current is not None and current.process_id == os.getpid() and current.loop_id == announcement.loop_id:
            return current.reader
        self.stop()
        data = samples_in_pass(self.data, announcement.data_pass)
        reader = reader_for(data, self._bounds.for_one_of(self.workers), run_window)
        self._loop_reader = _LoopReader(os.getpid(), announcement.loop_id, reader)
        self._later_batches = {}
        return reader


def plan_of(batch: list[int]) -> BatchPlan:
    """Return the plan for a batch from any batch sampler. One of our own keeps its run window."""
    run_window = batch.run_window if isinstance(batch, SampledBatch) else None
    return BatchPlan(batch, run_window)
