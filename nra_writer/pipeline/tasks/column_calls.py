"""Calling a column's function on batches of samples, in a worker."""

import fcntl
import inspect
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

from nra_reader.errors import NraError, UsageError
from nra_reader.files import make_private_folder
from nra_reader.format.records import KEY_FIELD
from nra_reader.reading.archive_access import ArchiveAccess
from nra_reader.reading.columns import SPLIT
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.threads import map_ahead
from nra_writer.pipeline.changes import ColumnCode
from nra_writer.usercode.code import blamed
from nra_writer.usercode.values import from_torch

_BATCHES_AHEAD = 2


class UndeclaredInput(NraError):
    """A column's function has asked for something that its values are not yet kept by. The message is its name.

    The edit then starts the column again with that among its inputs, so that no value is shared by samples that differ
    in it.
    """


class _Inputs(dict[str, Any]):
    """One sample as a column's function gets it. It notes what the function asks for and is not given."""

    def __init__(self, values: Mapping[str, Any], withheld: Collection[str], asked: list[str]) -> None:
        super().__init__(values)
        self._withheld = withheld
        self._asked = asked

    def __missing__(self, name: str) -> Any:
        self._note(name)
        raise KeyError(f"The sample has no {name!r}. It has: {', '.join(self)}. A column gets only its `fields`")

    def __contains__(self, name: object) -> bool:
        self._note(name)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._note(name)
        return super().get(name, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _note(self, name: object) -> None:
        if isinstance(name, str) and name in self._withheld:
            self._asked.append(name)


class _Model(NamedTuple):
    """The instance of a column's class in this process."""

    code_id: bytes
    instance: Callable[..., Any]
    # The locked file by which this process holds its place among the machine's GPU workers.
    slot: IO[bytes] | None


_making = threading.Lock()
# A process holds one model at a time, since a model may fill its GPU.
_models: list[_Model] = []


class ColumnCall:
    """Computes one column's values for samples of one shard."""

    def __init__(self, name: str, column: ColumnCode, inputs: list[str], index: LayeredIndex, shard_name: str) -> None:
        self._name = name
        self._column = column
        self._inputs = inputs
        self._shard_name = shard_name
        fields = [field for field in inputs if field in index.contents.fields]
        self._access = ArchiveAccess(index.storage, index, None, fields, column.decode)
        available = {KEY_FIELD} if column.fields is not None else {KEY_FIELD, SPLIT, *index.contents.fields}
        self._withheld = available - {name, *inputs}

    def values(self, positions: Sequence[int]) -> Iterator[Any]:
        """Yield the value of the sample at each position. The next batches are fetched while one is computed."""
        if not positions:
            return
        size = self._column.batch_size
        batches = [positions[start : start + size] for start in range(0, len(positions), size)]
        with self._column.code.loaded(self._shard_name) as code:
            function = _instance_of(code, self._name, self._column) if inspect.isclass(code) else code
            for samples in map_ahead(self._samples_at, batches, 1, _BATCHES_AHEAD):
                yield from self._call(function, samples)

    def _samples_at(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        """Read the samples at these positions, with their keys and the column's inputs."""
        samples = [self._access.parse(fetched, None) for fetched in self._access.fetch(positions)]
        if SPLIT in self._inputs:
            for sample, row in zip(samples, self._access.rows(positions, [SPLIT], media=False), strict=True):
                sample[SPLIT] = row[SPLIT]
        return samples

    def _call(self, function: Callable[..., Any], samples: list[dict[str, Any]]) -> list[Any]:
        """Call the function on one batch, and return one value for each sample."""
        where = f"The column {self._name!r}, at the batch that starts with {samples[0][KEY_FIELD]!r},"
        asked: list[str] = []
        batch = [
            _Inputs({name: sample.get(name) for name in self._inputs}, self._withheld, asked) for sample in samples
        ]
        try:
            with blamed(where):
                result = function(batch)
                values = _as_list(result)
        finally:
            # The function may have caught the KeyError, and made up a value.
            if asked:
                raise UndeclaredInput(asked[0])
        if values is None or len(values) != len(samples):
            gave = f"a {type(result).__name__}" if values is None else f"{len(values):,} values"
            raise UsageError(
                f"{where} gave {gave} for {len(samples):,} samples. Give a list or an array, with a value for each."
            )
        return values


def release_model() -> None:
    """Let go of the model that this process has made, and of its GPU."""
    while _models:
        slot = _models.pop().slot
        if slot:
            slot.close()


def _as_list(result: Any) -> list[Any] | None:
    """Return a function's result as a list of values, or None if it is no sequence of them."""
    torch = sys.modules.get("torch")
    if torch and isinstance(result, torch.Tensor):
        result = from_torch(result, torch)
    is_one_value = isinstance(result, str | bytes | Mapping | set) or getattr(result, "ndim", None) == 0
    # Going through a table gives its columns.
    if is_one_value or hasattr(result, "columns") or not isinstance(result, Iterable):
        return None
    return list(result)


def _instance_of(model_class: type, name: str, column: ColumnCode) -> Callable[..., Any]:
    """Return this process's instance of a column's class, and make it at the first call."""
    with _making:
        if not (_models and _models[0].code_id == column.code.id):
            release_model()
            device = "cpu"
            slot = None
            if column.gpus:
                number, slot = _free_slot()
                device = f"cuda:{number % column.gpus}"
            takes_device = "device" in inspect.signature(model_class).parameters
            if column.gpus and not takes_device:
                raise UsageError(f"The column {name!r} has `gpus`, and its class takes no `device`. Add that argument.")
            with blamed(f"Making the class of the column {name!r}"):
                instance = model_class(device=device) if takes_device else model_class()
            _models.append(_Model(column.code.id, instance, slot))
        return _models[0].instance


def _free_slot() -> tuple[int, IO[bytes]]:
    """Return the lowest number that no other worker on this machine has, and the locked file that reserves it."""
    folder = Path(tempfile.gettempdir(), f"nra-pipeline-gpus-{os.getuid()}")
    make_private_folder(folder)
    for number in count():
        file = (folder / str(number)).open("wb")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
        else:
            return number, file
    raise AssertionError
