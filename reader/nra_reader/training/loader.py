"""Epochs of shuffled batches that can be stopped, and resumed on other hardware."""

import hashlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from nra_reader.extras import require
from nra_reader.reading.samples import Samples
from nra_reader.training.arguments import as_collated, require_samples, whole_number
from nra_reader.training.batches import Batches
from nra_reader.training.epochs import Epochs
from nra_reader.training.read_ahead import AHEAD_BYTES, Bounds
from nra_reader.training.run_windows import WINDOW_BYTES

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext


class Loader:
    """This rank's batches of `data`. Iterating goes on from the current place to the end of the epoch, and
    reaching the end moves the loader to the start of the next.

    Every rank gets the same number of batches, and together they get each sample once. docs/training.md has the rule.
    """

    # Lightning expects a `batch_sampler` of whatever has a `sampler`.
    batch_sampler = None

    def __init__(
        self,
        data: Samples,
        batch_size: int | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        even_steps: bool = True,
        bucket_by: str | Sequence[float] | None = None,
        max_batch_length: float | None = None,
        run_length: int = 1,
        window_bytes: int | str = WINDOW_BYTES,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        multiprocessing_context: "str | BaseContext | None" = None,
        read_ahead: int | None = None,
        read_ahead_bytes: int | str = AHEAD_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        require_samples("Loader", data)
        data = as_collated(data, collate_fn)
        self._epochs = Epochs(
            data,
            batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            even_steps=even_steps,
            bucket_by=bucket_by,
            max_batch_length=max_batch_length,
            rank=rank,
            world_size=world_size,
            run_length=run_length,
            window_bytes=window_bytes,
            workers=num_workers,
        )
        self._collate = collate_fn
        self._context = multiprocessing_context
        self._bounds = Bounds.of(data, self.batch_size, read_ahead, read_ahead_bytes)
        if self._epochs.workers:
            require("torch", "num_workers")

    @property
    def data(self) -> Samples:
        return self._epochs.data

    @property
    def batch_size(self) -> int:
        return self._epochs.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        self._epochs.batch_size = batch_size

    @property
    def rank(self) -> int:
        return self._epochs.rank

    @rank.setter
    def rank(self, rank: int) -> None:
        self._epochs.rank = rank

    @property
    def world_size(self) -> int:
        return self._epochs.world_size

    @world_size.setter
    def world_size(self, world_size: int) -> None:
        self._epochs.world_size = world_size

    @property
    def epoch(self) -> int:
        return self._epochs.epoch

    @property
    def batches_left(self) -> int:
        return self._epochs.batches_left

    def __len__(self) -> int:
        """Return the batches that this rank gets in a whole epoch."""
        return len(self._epochs)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the current one keeps the place, so a resumed loop may call it."""
        epoch = whole_number("epoch", epoch)
        if epoch != self.epoch:
            self._epochs.move_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the order and the place as plain values. After a step all ranks have the same, so save just one."""
        return self._epochs.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved order and place. The ranks, the workers and the batch size may all have changed."""
        self._epochs.load_state_dict(state)

    @property
    def sampler(self) -> SimpleNamespace:
        """Where Lightning says which epoch starts. Without it, validation would go on from its sanity check."""
        return SimpleNamespace(set_epoch=self._epochs.start_epoch)

    def __iter__(self) -> Iterator[Any]:
        """Yield this rank's batches from the current place to the end of the epoch, moving the place along."""
        rest = self._epochs.rest_of_epoch()
        with closing(self._read(rest)) as batches:
            yield from self._epochs.counted(rest, batches)

    def _read(self, rest: Batches) -> Generator[Any, None, None]:
        """Return these batches, read and collated: in worker processes if there are any, and otherwise in this one."""
        epochs = self._epochs
        if not epochs.workers or not len(rest):
            return rest.read(self._bounds, self._collate)
        from nra_reader.training.workers import read_in_workers

        # The workers' seed differs for each rank, epoch and place of resuming, so each draws its own augmentations.
        seed_text = f"{epochs.seed} {epochs.epoch} {epochs.consumed} {rest.rank}".encode()
        seed = int.from_bytes(hashlib.sha256(seed_text).digest()[:7])
        self.data.prepare()
        return read_in_workers(partial(rest.read, self._bounds, self._collate), epochs.workers, self._context, seed)
