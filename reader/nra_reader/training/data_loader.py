"""A PyTorch DataLoader that frameworks can take apart and put together again.

Lightning leaves alone a loader whose `sampler` is a DistributedSampler, so ours deals to the ranks itself.
accelerate builds a plain DataLoader from `dataset` and `batch_sampler`, and deals the latter's batches to the ranks.
So `batch_sampler` has every rank's batches, and the read-ahead lives in the dataset: each batch tells it of the next.
"""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from inspect import signature
from itertools import islice
from typing import Any, cast

import torch.utils.data

from nra_reader.errors import UsageError
from nra_reader.reading.samples import Samples
from nra_reader.training.arguments import as_collated, require_samples, whole_number
from nra_reader.training.dataset import ReadAheadDataset, plan_of
from nra_reader.training.epochs import Epochs
from nra_reader.training.plans import BatchPlan
from nra_reader.training.read_ahead import AHEAD_BYTES, Bounds
from nra_reader.training.run_windows import WINDOW_BYTES
from nra_reader.training.samplers import DealtBatchSampler, RankSampler, not_ours_to_resume

# The arguments of PyTorch's DataLoader that ours acts on itself, and those that it passes on to one of PyTorch's.
_DECIDED_HERE = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_PASSED_ON = [name for name in signature(torch.utils.data.DataLoader).parameters if name not in _DECIDED_HERE]


class DataLoader(torch.utils.data.DataLoader[Any]):
    """PyTorch's DataLoader, with the read-ahead, shuffle, ranks and `state_dict` of `Loader`.

    Each loop starts an epoch, except the first after `load_state_dict`. With a `sampler` or a `batch_sampler` of your
    own, the order and the ranks are its concern, as in PyTorch.
    """

    def __init__(
        self,
        dataset: Samples,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[list[int]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        seed: int | None = None,
        even_steps: bool = True,
        bucket_by: str | Sequence[float] | None = None,
        max_batch_length: float | None = None,
        run_length: int = 1,
        window_bytes: int | str = WINDOW_BYTES,
        read_ahead: int | None = None,
        read_ahead_bytes: int | str = AHEAD_BYTES,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        """`options` are PyTorch's. The seed is by default that of their `generator`, or 0."""
        data = dataset.data if isinstance(dataset, ReadAheadDataset) else dataset
        require_samples("DataLoader", data)
        data = as_collated(data, collate_fn)
        if not options.get("in_order", True):
            raise UsageError("in_order=False would leave a saved state wrong about what was seen. Leave it out.")
        if sampler is not None and (shuffle or bucket_by is not None or rank is not None):
            raise UsageError("A sampler decides the order and the ranks. Leave out shuffle, bucket_by and rank.")
        if run_length != 1 and (sampler is not None or batch_sampler is not None):
            raise UsageError("A sampler decides the order. Leave out either it or run_length.")
        is_by_total = max_batch_length is not None
        if is_by_total and (sampler is not None or batch_sampler is not None):
            raise UsageError("A sampler decides the batches. Leave out either it or max_batch_length.")
        batch_size = whole_number("batch_size", batch_size, least=1)
        self._epochs: Epochs | None = None
        if sampler is None and batch_sampler is None:
            if seed is None:
                generator = options.get("generator")
                seed = generator.initial_seed() if generator else 0
            self._epochs = Epochs(
                data,
                # PyTorch's default of 1 sets no limit on a batch that is made by its total length.
                None if is_by_total and batch_size == 1 else batch_size,
                shuffle=bool(shuffle),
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
        samples_a_batch = getattr(batch_sampler, "batch_size", 0) or batch_size
        if self._epochs is not None:
            samples_a_batch = self._epochs.batch_size
        bounds = Bounds.of(data, samples_a_batch, read_ahead, read_ahead_bytes)
        self._dataset = ReadAheadDataset(data, bounds, num_workers, self._epochs)
        # This is None, as `_epochs` is, where a sampler of the user's own decides the order.
        self._rank_sampler: RankSampler | None = None
        if self._epochs is not None:
            sampler = self._rank_sampler = RankSampler(self._epochs, self._dataset)
        options |= {"num_workers": num_workers, "collate_fn": collate_fn, "pin_memory": pin_memory}
        super().__init__(self._dataset, batch_size, False, sampler, batch_sampler, drop_last=drop_last, **options)
        if self._rank_sampler is not None:
            # Without a shuffle this is taken for evaluation, where accelerate may fill up the last step.
            size_to_fill = None if shuffle or is_by_total else batch_size
            dealt = DealtBatchSampler(self._rank_sampler, size_to_fill, drop_last, every_rank=True)
            # Frameworks need both samplers, but PyTorch takes only one as an argument and refuses to set either later.
            # `tests/training/test_torch_internals.py` fails if this way round stops working.
            vars(self)["batch_sampler"] = dealt
        self._feed = _Feed()
        self._persistent_loader: torch.utils.data.DataLoader[Any] | None = None
        # With a sampler of the user's own: the batches that this loop has had, and those that the next is to skip.
        self._batches_taken = 0
        self._batches_to_skip = 0

    @property
    def epoch(self) -> int:
        return self._require_epochs("epoch").epoch

    @property
    def batches_left(self) -> int:
        return self._require_epochs("batches_left").batches_left

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop this epoch. After `load_state_dict`, naming the saved epoch keeps the place."""
        self._dataset.epoch = epoch
        for sampler in (self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            set_epoch = getattr(sampler, "set_epoch", None)
            if set_epoch:
                set_epoch(epoch)
                return

    def __len__(self) -> int:
        return super().__len__() if self._epochs is None else len(self._epochs)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Yield this rank's batches for one epoch, or for the rest of one after `load_state_dict`."""
        if self._rank_sampler is None:
            yield from self._follow_sampler()
            return
        epochs = self._rank_sampler.epochs
        # A framework may have changed `num_workers` since the loader was made.
        epochs.workers = self.num_workers
        rest = self._rank_sampler.begin_loop()
        with closing(self._load(rest.plans())) as batches:
            yield from epochs.counted(rest, batches)

    def state_dict(self) -> dict[str, Any]:
        """Return the same state as `Loader`, so either loads the other's. With your own sampler, it counts batches."""
        if self._rank_sampler is None:
            return {"batches": self._batches_taken}
        if self._rank_sampler.dealt_elsewhere:
            raise not_ours_to_resume()
        return self._rank_sampler.epochs.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop go on from the place that `state_dict` saved."""
        if self._rank_sampler is not None:
            self._rank_sampler.epochs.load_state_dict(state)
            self._rank_sampler.state_was_loaded = True
        elif isinstance(state, Mapping) and "batches" in state:
            # A state that was saved on an epoch's last batch starts a whole epoch.
            self._batches_to_skip = whole_number("The state's batches", state["batches"]) % max(len(self), 1)
            self._batches_taken = self._batches_to_skip
        else:
            raise UsageError("This is not the state of a DataLoader with a sampler. Pass what its state_dict gave.")

    def __getstate__(self) -> dict[str, Any]:
        """Leave the running loop and any persistent workers out of a pickle."""
        return vars(self) | {"_feed": _Feed(), "_persistent_loader": None}

    def _require_epochs(self, attribute: str) -> Epochs:
        """Return the loader's `Epochs`. With a sampler of the user's own it has none, so raise for that attribute."""
        if self._epochs is None:
            raise AttributeError(f"A DataLoader with a sampler of your own has no {attribute}")
        return self._epochs

    def _follow_sampler(self) -> Iterator[Any]:
        """Yield one epoch's batches in the order of the user's own sampler, skipping those that a loaded state had."""
        self._batches_taken = self._batches_to_skip
        self._batches_to_skip = 0
        # Lightning tells the epoch to a DistributedSampler, and not to the loader.
        self._dataset.epoch = getattr(self.sampler, "epoch", self._dataset.epoch)
        remaining = islice(cast(Iterable[list[int]], self.batch_sampler), self._batches_taken, None)
        for batch in self._load(map(plan_of, remaining)):
            self._batches_taken += 1
            yield batch
        self._batches_taken = 0
        self._dataset.epoch += 1

    def _load(self, plans: Iterable[BatchPlan]) -> Generator[Any, None, None]:
        """Read and collate these batches through a plain DataLoader of PyTorch's, which runs any workers.

        That loader is made here and not in `__init__`, since frameworks set some options after ours is made.
        """
        if self.num_workers:
            self._dataset.data.prepare()
        self._dataset.workers = max(self.num_workers, 1)
        loop_id = os.urandom(8)
        self._feed.batches = self._dataset.announced(plans, loop_id)
        loader = self._persistent_loader
        if loader is None:
            options = {name: getattr(self, name) for name in _PASSED_ON}
            # A batch that is on a GPU already cannot be pinned.
            options["pin_memory"] = self.pin_memory and not getattr(self.collate_fn, "leaves_the_cpu", False)
            loader = torch.utils.data.DataLoader(self._dataset, batch_sampler=self._feed, **options)
        self._persistent_loader = loader if self.persistent_workers else None
        try:
            yield from loader
        finally:
            self._dataset.stop(loop_id)


class _Feed:
    """A batch sampler whose batches can be changed while its loader's workers live on."""

    def __init__(self) -> None:
        self.batches: Iterable[list[int]] = ()

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches)
