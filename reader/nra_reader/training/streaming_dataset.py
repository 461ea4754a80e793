"""An archive as an `IterableDataset` of the `datasets` library, with our shuffle and our read-ahead.

The library's public `from_generator` is never told the epoch, and shuffles only the order of its shards. So this
module fills in the interface of the library's own sources, and `tests/training/test_datasets.py` fails by name if that
interface changes.

This source knows nothing of ranks or workers. Whoever divides the work asks it for a share, so it is divided once.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple, Self

import datasets
import numpy as np
from datasets.iterable_dataset import DataSourcesShufflingDisallowed, _BaseExamplesIterable

from nra_reader.errors import UsageError
from nra_reader.reading.archive import Archive
from nra_reader.reading.samples import Samples, samples_in_pass
from nra_reader.training.arguments import whole_number
from nra_reader.training.dataset_features import DatasetForm
from nra_reader.training.plans import BatchPlan
from nra_reader.training.read_ahead import AHEAD_BYTES, Bounds, ReadAhead
from nra_reader.training.shuffle import Shuffle

_SAMPLES_A_FETCH = 32
# Any number of shares can be cut. `datasets` asks for a rank's share only if the ranks divide the number of shards, and
# otherwise has each rank read everything. So the source states a number with many divisors.
_SHARD_COUNTS = (1, 2, 4, 8, 24, 48, 96, 192, 384, 768, 3840)


class _Shuffling(NamedTuple):
    """A step of an order, which permutes the `length` samples that the earlier steps give."""

    length: int
    seed: int
    epoch: int


def streaming_dataset(
    data: Samples, shuffle: bool, seed: int, endless: bool, features: "datasets.Features | None"
) -> "datasets.IterableDataset":
    """Return `data` as a streaming dataset. Its features are unknown if a transform makes the samples."""
    form = None
    if not _has_transform(data):
        if isinstance(data, Archive) and sum(feature["type"] == "image" for feature in data.features.values()) > 1:
            # A mask turns with its photo's EXIF, so a sample's images have to be decoded together.
            data = copy.copy(data)
            data.decode = True
        form = DatasetForm(data, features)
        features = form.features
    source = SampleSource(data, form, whole_number("seed", seed) if shuffle else None, endless)
    info = datasets.DatasetInfo(features=None if features is None else datasets.Features(features))
    return datasets.IterableDataset(source, info=info)


def _has_transform(data: Samples) -> bool:
    return data.transform is not None or any(map(_has_transform, getattr(data, "sources", ())))


def _is_in_a_worker() -> bool:
    # PyTorch is not imported here: if nobody else has imported it, there are no workers.
    loading = sys.modules.get("torch.utils.data")
    return loading is not None and loading.get_worker_info() is not None


class SampleSource(_BaseExamplesIterable):  # type: ignore[misc]
    """Samples in an order that is a list of steps, each a shuffle or a share of what the steps before it give.

    A shuffle after a share stays inside that share. So shares never trade samples, whatever seeds they get.
    """

    def __init__(self, data: Samples, form: DatasetForm | None, seed: int | None, endless: bool) -> None:
        """Without a `seed`, the samples keep their order in every epoch."""
        super().__init__()
        # `datasets` asks every source whether it has threads of PyArrow's to wait for.
        self._sleep_on_threads_shutdown = False
        self._state_dict: dict[str, Any] | None = None
        self._data = data
        self._form = form
        self._seed = seed
        self._endless = endless
        self._length = len(data)
        self._steps: tuple[_Shuffling | range, ...] = () if seed is None else (_Shuffling(len(data), seed, 0),)
        self._epoch = 0
        # The seed before the latest call of `shuffle_data_sources`, until another call follows that one.
        self._seed_before: int | None = None
        # The dataset's own `shuffle` puts a buffer after this source, and a saved state lacks the samples in it.
        self._buffers_after = 0

    @property
    def num_shards(self) -> int:
        """Without a shuffle this is taken for evaluation, and has one shard. accelerate then deals whole steps to the
        ranks, which have to gather their results after each."""
        if self._seed is None:
            return 1
        return max(count for count in _SHARD_COUNTS if count <= max(self._length, 1))

    def shuffle_data_sources(self, generator: np.random.Generator) -> Self:
        """Return the samples in a new order. `datasets` calls this for `shuffle`, and also to start a later epoch."""
        if self._seed is None:
            raise DataSourcesShufflingDisallowed()
        shuffled = self._shuffled(int(copy.deepcopy(generator).integers(1 << 62)), 0)
        shuffled._seed_before = self._seed
        shuffled._buffers_after += 1
        return shuffled

    def shift_rngs(self, value: int) -> Self:
        """Start the epoch `value`, if this call follows a shuffle. After a share, `value` is only a worker's number."""
        if self._seed_before is None:
            return self
        later_epoch = self._shuffled(self._seed_before, value)
        later_epoch._buffers_after -= 1
        return later_epoch

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Self:
        """Return one of `num_shards` shares. Their sizes differ by one sample at most."""
        if not 0 <= index < num_shards:
            raise UsageError(f"There is no shard {index} of {num_shards}. They are numbered from 0.")
        if _is_in_a_worker():
            # `datasets` stops the workers for which there is no shard, so those before them must take all the samples.
            num_shards = min(num_shards, self.num_shards)
        places = range(index, self._length, num_shards) if index < num_shards else range(0)
        if contiguous:
            size, larger_shares = divmod(self._length, num_shards)
            start = size * index + min(index, larger_shares)
            places = range(start, start + len(places))
        share = self._with_steps((*self._steps, places))
        share._length = len(places)
        return share

    def reshard_data_sources(self) -> Self:
        return self._with_steps(self._steps)

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"samples_taken": 0, "order": self._identity(), "type": type(self).__name__}
        return self._state_dict

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Yield each sample after its number, from where a loaded state says. Skipped samples are not fetched."""
        state = self._state_dict or self._init_state_dict()
        if state["order"] != self._identity():
            raise UsageError(f"This state was saved for other data than {self._data.access.name}, or another order.")
        if state["samples_taken"] and self._buffers_after:
            raise UsageError(
                "This state was saved after the dataset's own `shuffle`, so resuming would lose the samples in its "
                "buffer. Leave that call out, and give the seed to `to_datasets`."
            )
        while self._length and (self._endless or state["samples_taken"] < self._length):
            epochs_done, start = divmod(state["samples_taken"], self._length)
            source = self
            if epochs_done and self._seed is not None:
                source = self._shuffled(self._seed, self._epoch + epochs_done)
            for sample in source._samples_from(start):
                state["samples_taken"] += 1
                yield state["samples_taken"], sample

    def _samples_from(self, start: int) -> Iterator[Any]:
        """Yield the rest of this epoch's samples."""
        data = samples_in_pass(self._data, self._epoch)
        mappings = [Shuffle(*step) if isinstance(step, _Shuffling) else step for step in reversed(self._steps)]
        starts = range(start, self._length, _SAMPLES_A_FETCH)

        def plan_of(step: int) -> BatchPlan:
            positions = list(range(starts[step], min(starts[step] + _SAMPLES_A_FETCH, self._length)))
            for mapping in mappings:
                positions = [mapping[position] for position in positions]
            return BatchPlan(positions)

        with closing(ReadAhead(data, Bounds.of(data, _SAMPLES_A_FETCH, None, AHEAD_BYTES))) as reader:
            for step in range(len(starts)):
                # Trainers take a first sample just to look at it, so reading ahead starts only at the second fetch.
                later_steps = range(step + 1, len(starts)) if step else ()
                for fetched in reader.take(step, later_steps, plan_of):
                    (sample,) = data.present([fetched])
                    yield sample if self._form is None else self._form.example(sample)

    def _identity(self) -> str:
        return repr((self._data.access.identity(), self._steps))

    def _shuffled(self, seed: int, epoch: int) -> Self:
        """Return a copy whose last step is this shuffle. It takes the place of a shuffle that was last."""
        steps = self._steps[:-1] if isinstance(self._steps[-1], _Shuffling) else self._steps
        shuffled = self._with_steps((*steps, _Shuffling(self._length, seed, epoch)))
        shuffled._seed = seed
        shuffled._epoch = epoch
        return shuffled

    def _with_steps(self, steps: tuple[_Shuffling | range, ...]) -> Self:
        other = copy.copy(self)
        other._steps = steps
        other._seed_before = None
        other._state_dict = None
        return other
