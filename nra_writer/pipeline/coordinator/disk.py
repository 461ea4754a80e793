"""Keeping the work folder within its disk budget."""

from collections.abc import Hashable

from nra_reader.errors import BuildError
from nra_reader.units import format_size
from nra_writer.pipeline.context import ShardTask
from nra_writer.pipeline.plan import Plan

# Until one shard is converted, a part is taken to be this much larger than its shard.
_FIRST_GUESS = 1.1
# A part is copied into its volume before it is deleted, and the volume adds an index and a manifest.
COPIES = 2


class DiskBudget:
    """Counts the room that work files take. Room is claimed at a file's expected size, and corrected afterwards."""

    def __init__(self, plan: Plan) -> None:
        self._budget = plan.disk_budget
        self._is_stated = plan.manifest.run.disk_budget is not None
        self._applies = self._is_stated or plan.context.work.has_limited_room
        self._claims: dict[Hashable, int] = {}
        self._claimed = 0
        # The total sizes of the shards that were converted, and of their parts.
        self._shard_bytes = 0
        self._part_bytes = 0

    def claim(self, owner: Hashable, size: int) -> None:
        """Set the room that `owner` takes, in place of any earlier claim of its own."""
        self._claimed += size - self._claims.get(owner, 0)
        self._claims[owner] = size

    def claimed_by(self, owner: Hashable) -> int:
        return self._claims.get(owner, 0)

    def release(self, owner: Hashable) -> None:
        self._claimed -= self._claims.pop(owner, 0)

    def has_room_for(self, size: int) -> bool:
        return not self._applies or self._claimed + size <= self._budget

    def expected_part_size(self, task: ShardTask) -> int:
        """Estimate the size of a shard's part, with a margin, from how the shards so far have grown or shrunk."""
        growth = self._part_bytes / self._shard_bytes if self._shard_bytes else _FIRST_GUESS
        return int(task.shard.size * max(growth * 1.05, 0.1))

    def note_part_size(self, task: ShardTask, part_size: int) -> None:
        self._shard_bytes += task.shard.size
        self._part_bytes += part_size

    def overdraw(self, size: int) -> None:
        """Allow `size` more bytes than there is room for, or raise if the user has stated the budget."""
        if self._is_stated:
            raise BuildError(
                f"The disk budget of {format_size(self._budget)} is too small: going on takes at least "
                f"{format_size(self._claimed + size)}. Raise --disk-budget (run.disk_budget) to about four volumes, "
                "or lower --volume-size. The finished work is kept."
            )
