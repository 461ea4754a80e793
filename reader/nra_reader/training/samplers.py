"""The samplers of our DataLoader, through which frameworks set the epoch and deal the batches."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch.utils.data

from nra_reader.errors import UsageError
from nra_reader.training.batches import Batches
from nra_reader.training.dataset import ReadAheadDataset, SampledBatch
from nra_reader.training.epochs import Epochs
from nra_reader.training.plans import BatchPlan

# The attributes of a DistributedSampler that frameworks read, each with its name in `Epochs`.
_IN_EPOCHS = {"num_replicas": "world_size", "rank": "rank", "epoch": "epoch", "seed": "seed", "shuffle": "shuffle"}


class RankSampler(torch.utils.data.DistributedSampler[int]):
    """This rank's positions. It is a DistributedSampler so that Lightning does not put another in its place."""

    def __init__(self, epochs: Epochs, dataset: ReadAheadDataset) -> None:
        # The base class's `__init__` is not called, since it needs the rank, which may not be known yet.
        self.epochs = epochs
        self.read_ahead_dataset = dataset
        # Whether a state was loaded, and whether accelerate dealt the batches, since the loader's own last loop began.
        self.state_was_loaded = False
        self.dealt_elsewhere = False

    def __getattr__(self, name: str) -> Any:
        """Answer for the attributes that DistributedSampler's `__init__` would have set, with their current values."""
        if name not in _IN_EPOCHS:
            raise AttributeError(name)
        return getattr(self.epochs, _IN_EPOCHS[name])

    def __iter__(self) -> Iterator[int]:
        """Return this rank's positions for the rest of the epoch, without moving the place."""
        return chain.from_iterable(plan.positions for plan in self.epochs.rest_of_epoch().plans())

    def __len__(self) -> int:
        """Return how many samples this rank has left in the epoch."""
        schedule = self.epochs.schedule_from(self.epochs.consumed)
        rank = self.epochs.rank
        return sum(len(schedule.places(step, rank)) for step in range(schedule.steps(rank)))

    def set_epoch(self, epoch: int) -> None:
        self.epochs.start_epoch(epoch)

    def begin_loop(self) -> Batches:
        """Return the batches for a new loop over the loader.

        Only a loaded state is gone on from. After a loop that was left early, the next epoch starts, as in PyTorch.
        """
        if self.epochs.consumed and not self.epochs.is_resuming:
            self.epochs.move_to(self.epochs.epoch + 1)
        self.state_was_loaded = False
        self.dealt_elsewhere = False
        return self.epochs.rest_of_epoch()


class DealtBatchSampler:
    """Every rank's batches in turn, for accelerate to deal out.

    With a `batch_size`, accelerate fills up the last step with repeats, which `gather_for_metrics` drops again. That
    suits evaluation. For training it is None, and our own even deal stands.

    To predict, Lightning makes another from the first three arguments. That one has this rank's batches, and no repeat.
    """

    def __init__(self, sampler: RankSampler, batch_size: int | None, drop_last: bool, every_rank: bool = False) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last
        self._every_rank = every_rank

    def __len__(self) -> int:
        """Return the batches of a whole epoch: those of all ranks together, or without `every_rank` this rank's."""
        epochs = self.sampler.epochs
        schedule = replace(epochs.schedule_from(0), drop_last=self.drop_last)
        if not self._every_rank:
            return replace(schedule, even_steps=False).steps(epochs.rank)
        if self.batch_size:
            return len(replace(schedule, world_size=1))
        return len(schedule) * schedule.world_size

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the epoch's batches from its start: every rank's in turn, or without `every_rank` this rank's."""
        if self._every_rank and self.sampler.state_was_loaded:
            raise not_ours_to_resume()
        epochs = self.sampler.epochs
        epochs.move_to(epochs.epoch)
        batches = epochs.rest_of_epoch()
        if self._every_rank:
            yield from self._all_ranks_in_turn(batches)
            return
        schedule = replace(batches.schedule, drop_last=self.drop_last, even_steps=False)
        for plan in replace(batches, schedule=schedule).plans():
            yield SampledBatch(plan.positions, plan.run_window)

    def _all_ranks_in_turn(self, batches: Batches) -> Iterator[list[int]]:
        """Yield a batch for each rank in turn. Other ranks' are marked, so that reading one here raises."""
        self.sampler.dealt_elsewhere = True
        world_size = batches.schedule.world_size
        loop_id = os.urandom(8)
        dataset = self.sampler.read_ahead_dataset
        by_rank = [
            dataset.announced(self._plans_of_rank(batches, rank), loop_id, for_another_rank=rank != batches.rank)
            for rank in range(world_size)
        ]
        try:
            for number in range(len(self)):
                batch = next(by_rank[number % world_size])
                if self.batch_size and len(batch) < self.batch_size:
                    # accelerate adds to a short batch in place, so what was read ahead for it would be too little.
                    batch = list(batch)
                yield batch
        finally:
            dataset.stop(loop_id)

    def _plans_of_rank(self, batches: Batches, rank: int) -> Iterator[BatchPlan]:
        """Return a rank's batches: by our own even deal or, with a `batch_size`, by taking full ones in turn."""
        if self.batch_size is None:
            return map(replace(batches, rank=rank).plan, range(len(batches.schedule)))
        as_one_rank = replace(batches, rank=0, schedule=replace(batches.schedule, world_size=1))
        return map(as_one_rank.plan, range(rank, len(as_one_rank), batches.schedule.world_size))


def not_ours_to_resume() -> UsageError:
    """Return the error for saving or loading the state of a DataLoader whose batches accelerate deals out."""
    return UsageError(
        "accelerate iterates a copy of this DataLoader, so this one cannot save or set the place. Save the epoch and "
        "the step, and resume with the prepared loader's set_epoch and accelerator.skip_first_batches."
    )
