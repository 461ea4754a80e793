"""One rank's batches for the rest of an epoch."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from nra_reader.reading.samples import Samples
from nra_reader.training.plans import BatchPlan, EpochOrder
from nra_reader.training.read_ahead import Bounds
from nra_reader.training.run_windows import reader_for
from nra_reader.training.schedule import BatchSchedule


class EpochSamples(list[Any]):
    """A batch's samples, with the loader's seed and epoch, so that a collate step can seed itself.

    It has to be a list: PyTorch passes a `collate_fn` nothing but the batch, and a user's own expects a list.
    """

    def __init__(self, samples: Iterable[Any] = (), seed_and_epoch: tuple[int, int] | None = None) -> None:
        super().__init__(samples)
        self.seed_and_epoch = seed_and_epoch


@dataclass(frozen=True)
class Batches:
    """The batches that one rank has left in an epoch. Step 0 is the first of those."""

    data: Samples
    order: EpochOrder
    schedule: BatchSchedule
    rank: int
    seed_and_epoch: tuple[int, int]

    def __len__(self) -> int:
        return self.schedule.steps(self.rank)

    def plan(self, step: int) -> BatchPlan:
        """Return the positions that this rank reads at a step."""
        return self.order.at(self.schedule.places(step, self.rank))

    def plans(self) -> Iterator[BatchPlan]:
        """Return the positions of every step in turn. Nothing is read."""
        return map(self.plan, range(len(self)))

    def read(
        self, bounds: Bounds, collate: Callable[[list[Any]], Any] | None, worker: int = 0, workers: int = 1
    ) -> Generator[Any, None, None]:
        """Fetch, parse and collate one worker's batches: every `workers`-th, from number `worker` on.

        Only fetching runs ahead on other threads. Transforms run on the caller's, in order, so that seeding them works.
        """
        steps = range(worker, len(self), workers)
        run_window = self.plan(steps[0]).run_window if steps else None
        with closing(reader_for(self.data, bounds.for_one_of(workers), run_window)) as reader:
            for done, step in enumerate(steps, 1):
                samples = self.data.present(reader.take(step, steps[done:], self.plan))
                yield collate(EpochSamples(samples, self.seed_and_epoch)) if collate else samples
