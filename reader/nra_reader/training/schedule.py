"""Which places of an epoch's order each rank reads at each step.

A step takes the next stretch of the order and deals it to the ranks. So whatever the ranks, workers and batch size,
what has been consumed is always the start of the order, and one number describes it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class BatchSchedule:
    """The steps that deal out an order of `samples` places, of which `start` were consumed before the first step."""

    samples: int
    start: int
    batch_size: int
    world_size: int
    drop_last: bool
    even_steps: bool = True

    def __len__(self) -> int:
        """Return the number of steps, with a short last one unless `drop_last` is set."""
        full_steps, rest = divmod(self.samples - self.start, self.batch_size * self.world_size)
        if rest and not self.drop_last:
            return full_steps + 1
        return full_steps

    def steps(self, rank: int) -> int:
        """Return how many steps a rank has. Without `even_steps`, it skips a last one that has nothing for it."""
        steps = len(self)
        if self.even_steps or not steps:
            return steps
        samples_in_last_step = self.consumed(steps) - self.consumed(steps - 1)
        return steps if rank < samples_in_last_step else steps - 1

    def consumed(self, steps: int) -> int:
        """Return how many samples all ranks together have had after this many steps."""
        stride = self.batch_size * self.world_size
        consumed = min(self.samples, self.start + steps * stride)
        leaves_too_few = not self.drop_last and 0 < self.samples - consumed < self.world_size
        if leaves_too_few and steps > 0 and self.batch_size > 1:
            # The last step would leave some ranks without a batch, so this one holds back enough for one each.
            return self.samples - self.world_size
        return consumed

    def places(self, step: int, rank: int) -> range:
        """Return the places of the order that a rank reads at a step: an even share of the step's, and never none."""
        first = self.consumed(step)
        count = self.consumed(step + 1) - first
        if count < self.world_size:
            # Nothing could be held back, and every rank must take part in the step: some repeat a sample.
            return range(first + rank % count, first + rank % count + 1)
        return range(first + count * rank // self.world_size, first + count * (rank + 1) // self.world_size)
