"""The order of each epoch and the place in it, for both loaders."""

import math
import re
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from nra_reader.errors import UsageError
from nra_reader.reading.samples import Samples, samples_in_pass
from nra_reader.training import ranks
from nra_reader.training.arguments import whole_number
from nra_reader.training.batches import Batches
from nra_reader.training.plans import EpochOrder, ListedOrder
from nra_reader.training.run_windows import WINDOW_BYTES
from nra_reader.training.schedule import BatchSchedule
from nra_reader.training.shuffle import ShuffleOrder
from nra_reader.units import parse_size

if TYPE_CHECKING:
    from nra_reader.training.buckets import Buckets
    from nra_reader.training.runs import RunShuffle
    from nra_reader.training.totals import TotalBatches

STATE_VERSION = 1
# A state inside an order of runs has this version, or an older reader would take its place for one in an exact shuffle.
_RUNS_VERSION = 2
_LONGEST_RUN = 4096
_STATE_KEYS = "version", "archive", "split", "samples", "shuffle", "seed", "epoch", "consumed"


class Epochs:
    """Decides each epoch's order, and keeps the place in it. It reads no samples.

    A loader runs a loop by taking `rest_of_epoch`, reading those batches in its own way, and passing them through
    `counted`. Only `move_to`, `counted` and `load_state_dict` change the place.
    """

    def __init__(
        self,
        data: Samples,
        batch_size: int | None,
        *,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        even_steps: bool,
        bucket_by: str | Sequence[float] | None,
        rank: int | None,
        world_size: int | None,
        run_length: int = 1,
        window_bytes: int | str = WINDOW_BYTES,
        workers: int = 0,
        max_batch_length: float | None = None,
    ) -> None:
        if (rank is None) != (world_size is None):
            raise UsageError("Give both rank and world_size, or neither to take them from torch.distributed.")
        self.data = data
        self._max_batch_length = _checked_total(max_batch_length, bucket_by)
        # With `max_batch_length`, this is the most samples in a batch, or None for any number.
        self._most_samples = None
        if batch_size is not None or max_batch_length is None:
            self._most_samples = whole_number("batch_size", batch_size, least=1)
        self.batch_size = self._most_samples or 1
        self._latest_totals: tuple[Buckets, TotalBatches] | None = None
        self._world_size = None if world_size is None else whole_number("world_size", world_size, least=1)
        self._rank = None if rank is None else whole_number("rank", rank, most=self.world_size - 1)
        self.shuffle = bool(shuffle)
        self.seed = whole_number("seed", seed)
        self._drop_last = drop_last
        self._even_steps = even_steps
        self.epoch = 0
        # The place in this epoch: how many samples all ranks together have had.
        self.consumed = 0
        # Whether a state has been loaded, and no loop has gone on from it yet.
        self.is_resuming = False
        # For data that changes each pass, the epoch that reads its pass 0.
        self._first_pass_epoch = 0
        if data.access.changes_each_pass and not isinstance(bucket_by, str | None):
            raise UsageError("This mixture has other samples in each epoch, so give bucket_by a column's name.")
        self._bucket_by = bucket_by
        # The pass over the data that the latest lengths were measured in, and those lengths.
        self._latest_buckets: tuple[int, Buckets] | None = None
        # Measuring now raises at once for a `bucket_by` that gives no lengths.
        self._buckets_in(0)
        totals = self._totals()
        if totals and len(data):
            # The read-ahead is sized by the mean batch.
            self.batch_size = math.ceil(len(data) / len(totals.ends(None)))
        # The samples in a step when this epoch began. A bucketed order rests on that, so a resumed epoch keeps it.
        self._bucket_size = 1
        # This rank's worker processes. An order of runs is laid out for them.
        self.workers = whole_number("num_workers", workers)
        self._run_shuffle: RunShuffle | None = None
        run_length = whole_number("run_length", run_length, least=1, most=_LONGEST_RUN)
        if run_length > 1:
            from nra_reader.training import runs

            if bucket_by is not None:
                raise UsageError("bucket_by would pull the runs apart. Give either it or run_length.")
            self._run_shuffle = runs.RunShuffle(data, run_length, parse_size(window_bytes))
        # This is replaced whenever the place is set or another loop starts, which makes a running loop stale.
        self._loop_token = object()

    @property
    def rank(self) -> int:
        """The rank that was given, or else this process's, looked up each time."""
        return ranks.rank() if self._rank is None else self._rank

    @rank.setter
    def rank(self, rank: int) -> None:
        self._rank = whole_number("rank", rank)

    @property
    def world_size(self) -> int:
        """The number of ranks that was given, or else the launcher's, looked up each time."""
        return ranks.world_size() if self._world_size is None else self._world_size

    @world_size.setter
    def world_size(self, world_size: int) -> None:
        self._world_size = whole_number("world_size", world_size, least=1)

    @property
    def data_pass(self) -> int:
        """Which pass over the data this epoch reads. It is always 0, unless the data changes each pass."""
        return self._pass_in(self.epoch, self._first_pass_epoch)

    @property
    def batches_left(self) -> int:
        return self._steps_from(self.consumed)

    def __len__(self) -> int:
        """Return the batches that this rank gets in a whole epoch."""
        return self._steps_from(0)

    def move_to(self, epoch: int, consumed: int = 0) -> None:
        """Set the epoch and the place in it. A loop that is running becomes stale."""
        self.epoch = epoch
        self.consumed = consumed
        self.is_resuming = False
        self._loop_token = object()

    def start_epoch(self, epoch: int) -> None:
        """Do what frameworks mean by `set_epoch`: go to that epoch's start, unless a loaded state says where in it."""
        epoch = whole_number("epoch", epoch)
        if epoch < self.epoch and self.is_resuming and self.consumed:
            warnings.warn(
                f"The loaded state is in epoch {self.epoch}, and set_epoch({epoch}) gives that place up. To go on "
                "from it, start the loop at loader.epoch.",
                stacklevel=3,
            )
        if epoch != self.epoch or not self.is_resuming:
            self.move_to(epoch)

    def schedule_from(self, consumed: int) -> BatchSchedule:
        """Return how the places of an epoch, from `consumed` on, are dealt to steps and ranks."""
        settings = len(self.data), consumed, self.batch_size, self.world_size, self._drop_last, self._even_steps
        totals = self._totals()
        if totals is None:
            return BatchSchedule(*settings)
        from nra_reader.training.totals import TotalsSchedule

        return TotalsSchedule(*settings, ends=totals.ends(self._shuffle_seed()))

    def rest_of_epoch(self) -> Batches:
        """Return this rank's batches from the current place to the end of the epoch. The place does not move."""
        data = samples_in_pass(self.data, self.data_pass)
        return Batches(data, self._order(), self.schedule_from(self.consumed), self.rank, (self.seed, self.epoch))

    def counted(self, rest: Batches, batches: Iterable[Any]) -> Generator[Any, None, None]:
        """Yield `batches`, which are those of `rest`, and move the place along. After the last, start the next epoch.

        Raise if the place is set, or another loop starts, while this loop is running.
        """
        token = self._loop_token = object()
        self.is_resuming = False
        for step, batch in enumerate(batches, 1):
            # A batch counts once the loop has it. Those read ahead do not.
            self.consumed = rest.schedule.consumed(step)
            try:
                yield batch
            except GeneratorExit:
                # `islice(loader, len(loader))` never asks past the last batch, and its next loop would be empty.
                if step == len(rest) and self._loop_token is token:
                    self.move_to(self.epoch + 1)
                raise
            if self._loop_token is not token:
                raise UsageError("The loader was moved or iterated again during this loop. Start a new loop.")
        self.move_to(self.epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        """Return which data this is, its order and the place in it, as plain values that are the same on every rank."""
        access = self.data.access
        state = {"version": STATE_VERSION, **access.identity()}
        versions = " ".join(access.versions())
        if versions != state["archive"]:
            # A mixture's own identity is a hash, which does not lead back to the versions that it read.
            state["archives"] = versions
        state |= {"shuffle": self.shuffle, "seed": self.seed, "epoch": self.epoch, "consumed": self.consumed}
        if access.changes_each_pass:
            state["first_pass"] = self._first_pass_epoch
        buckets = self._buckets_in(self.data_pass)
        if buckets:
            state |= {"bucket_by": self._name_of_order(buckets), "bucket_size": self._bucket_size}
        if self._run_shuffle and self.shuffle and self.consumed:
            state |= {"version": _RUNS_VERSION, **self._run_shuffle.state(self.consumed)}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved order and place. Raise if the state is for other data, or an order that this cannot resume."""
        _check_state_fits(state, self.data)
        seed = whole_number("The state's seed", state["seed"])
        epoch = whole_number("The state's epoch", state["epoch"])
        consumed = whole_number("The state's consumed", state["consumed"], most=len(self.data))
        first_pass_epoch = 0
        if self.data.access.changes_each_pass:
            # A state without this entry was saved in an epoch that read the mixture's pass 0.
            first_pass_epoch = whole_number("The state's first_pass", state.get("first_pass", epoch))
        buckets = self._buckets_in(self._pass_in(epoch, first_pass_epoch))
        lengths_digest = self._name_of_order(buckets) if buckets else None
        if consumed and state.get("bucket_by") != lengths_digest:
            raise UsageError(
                "This loader state was saved in mid-epoch with another bucket_by. Give the same one, and the same "
                "max_batch_length if it had one. With that, batch_size must be the same too."
            )
        if consumed and state["shuffle"]:
            saved_length = state.get("run_length", 1)
            run_length = self._run_shuffle.run_length if self._run_shuffle else 1
            if saved_length != run_length:
                raise UsageError(
                    f"This loader state was saved in mid-epoch with run_length={saved_length}. Give the same."
                )
            if self._run_shuffle:
                self._run_shuffle.load(state.get("run_layout"), consumed)
        self._bucket_size = whole_number("The state's bucket_size", state.get("bucket_size", 1), least=1)
        self._first_pass_epoch = first_pass_epoch
        self.move_to(epoch, consumed)
        self.shuffle = bool(state["shuffle"])
        self.seed = seed
        self.is_resuming = True

    def _pass_in(self, epoch: int, first_pass_epoch: int) -> int:
        """Return which pass over the data an epoch reads, given the epoch that reads pass 0."""
        return max(epoch - first_pass_epoch, 0) if self.data.access.changes_each_pass else 0

    def _buckets_in(self, data_pass: int) -> "Buckets | None":
        """Return the samples' lengths in one pass over the data, or None without `bucket_by`. The latest are cached."""
        if self._bucket_by is None:
            return None
        if self._latest_buckets is None or self._latest_buckets[0] != data_pass:
            from nra_reader.training.buckets import Buckets

            data = samples_in_pass(self.data, data_pass)
            self._latest_buckets = data_pass, Buckets(data, self._bucket_by, self._max_batch_length is not None)
        return self._latest_buckets[1]

    def _totals(self) -> "TotalBatches | None":
        """Return this epoch's batches by their total length, or None without `max_batch_length`."""
        buckets = self._buckets_in(self.data_pass)
        if buckets is None or self._max_batch_length is None:
            return None
        if self._latest_totals is None or self._latest_totals[0] is not buckets:
            from nra_reader.training.totals import TotalBatches

            self._latest_totals = buckets, TotalBatches(buckets.lengths, self._max_batch_length, self._most_samples)
        return self._latest_totals[1]

    def _name_of_order(self, buckets: "Buckets") -> str:
        """Return what a state records of a bucketed order. A reader that lacks `max_batch_length` refuses that name."""
        if self._max_batch_length is None:
            return buckets.digest
        return f"{buckets.digest} max_batch_length={self._max_batch_length!r} batch_size={self._most_samples}"

    def _shuffle_seed(self) -> tuple[int, int] | None:
        return (self.seed, self.epoch) if self.shuffle else None

    def _steps_from(self, consumed: int) -> int:
        """Return how many batches this rank gets from that place to the end of the epoch."""
        # With even steps all ranks get as many, so this works before the rank can be known.
        rank = 0 if self._even_steps else self.rank
        return self.schedule_from(consumed).steps(rank)

    def _order(self) -> EpochOrder:
        """Return this epoch's order: of runs, bucketed by length, an exact shuffle, or the data's own."""
        if self._run_shuffle and self.shuffle:
            readers = self.world_size * max(self.workers, 1)
            return self._run_shuffle.order(self.seed, self.epoch, self.consumed, self.batch_size, readers)
        totals = self._totals()
        if totals:
            return ListedOrder(totals.order(self._shuffle_seed()))
        buckets = self._buckets_in(self.data_pass)
        if buckets:
            if not self.consumed:
                self._bucket_size = self.batch_size * self.world_size
            return ListedOrder(buckets.order(self._bucket_size, self._shuffle_seed()))
        if self.shuffle:
            return ShuffleOrder(len(self.data), self.seed, self.epoch)
        return ListedOrder(range(len(self.data)))


def _checked_total(max_batch_length: object, bucket_by: object) -> float | None:
    """Return `max_batch_length` as a float, or None. Raise unless it is above 0 and has lengths to add up."""
    if max_batch_length is None:
        return None
    if not isinstance(max_batch_length, Real) or not 0 < float(max_batch_length) < 1e30:
        raise UsageError(f"max_batch_length is {max_batch_length!r}. It must be a number above 0.")
    if bucket_by is None:
        raise UsageError('max_batch_length adds up the lengths that bucket_by gives, such as bucket_by="duration".')
    return float(max_batch_length)


def _check_state_fits(state: Mapping[str, Any], data: Samples) -> None:
    """Raise unless this is a loader's state, of a version that can be read, and was saved for this very data."""
    if not isinstance(state, Mapping):
        state = {}
    if state.get("version", STATE_VERSION) not in (STATE_VERSION, _RUNS_VERSION):
        raise UsageError(
            f"This loader state has version {state['version']!r}, and this nra-pipeline reads up to "
            f"version {_RUNS_VERSION}. Upgrade nra-pipeline."
        )
    missing = [name for name in _STATE_KEYS if name not in state]
    if missing:
        raise UsageError(f"This is not a loader's state: it lacks {', '.join(missing)}. Pass what state_dict gave.")
    identity = data.access.identity()
    for name in ("archive", "split", "view", "samples"):
        if state.get(name) != identity.get(name):
            raise UsageError(
                f"This loader state is for other data: its {name} is {state.get(name)!r}, not "
                f"{identity.get(name)!r}. {_way_to_resume(state, data)}"
            )


def _way_to_resume(state: Mapping[str, Any], data: Samples) -> str:
    """Return advice for a state that does not fit the data: the address of its own version, if a target keeps that."""
    saved_versions = str(state.get("archives") or state["archive"]).split()
    addresses = []
    for storage, saved, current in zip(data.access.storages(), saved_versions, data.access.versions(), strict=False):
        address_of = getattr(storage, "address_of", None)
        if address_of and saved != current and re.fullmatch("[0-9a-f]{32}", saved):
            address = address_of(saved)
            if address and address not in addresses:
                addresses.append(address)
    if addresses:
        return f"A newer version has been published since. To resume, open the one that is kept: {' '.join(addresses)}"
    return (
        "Open the same archive and split (on the Hub, at the same commit), make any view or mixture in the same way, "
        "or start a new epoch."
    )
