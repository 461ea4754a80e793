"""Gives each shard random numbers of its own, so that workers do not repeat each other's.

Every worker starts with the same copy of a generator. So one seed is drawn from that copy, and before each shard the
generator is seeded from that seed and the shard's name. A generator that the user seeded then gives the same numbers
with any number of workers.
"""

import gc
import os
import random
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from blake3 import blake3

from nra_writer.usercode.versions import generator_types, global_generators, is_library, named_globals

_SEED_BYTES = 16


class Seeds:
    """The generators that the user's code can reach in this process, each with the seed that was drawn from it."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Any, bytes]] = {}

    def add(self, generators: Iterable[Any]) -> None:
        """Draw a seed from each generator that has none yet."""
        for generator in generators:
            if id(generator) not in self._by_id:
                self._by_id[id(generator)] = generator, _draw(generator)

    def release_global_generators(self) -> None:
        """Seed the global generators and forget them, before a module's top level runs and perhaps seeds them itself.

        Each gets the seed that was drawn from it, or a random one. A later `add` draws from them again, and so picks up
        the user's seed if there is one.
        """
        for generator in global_generators().values():
            _, seed = self._by_id.pop(id(generator), (generator, os.urandom(_SEED_BYTES)))
            _seed(generator, seed)

    def start_shard(self, name: str) -> None:
        """Seed every generator from its own seed and the shard's name.

        The shard then gets the same random numbers in any worker.
        """
        for generator, seed in list(self._by_id.values()):
            _seed(generator, blake3(seed + ascii(name).encode()).digest(_SEED_BYTES))


def generators_in(code: Any) -> list[Any]:
    """Return the random generators that the code holds in its attributes, its closure and the globals that it names.

    The libraries' global generators are left out.
    """
    kinds = generator_types()
    generators = []
    seen = {id(generator) for generator in global_generators().values()}
    waiting = [code]
    while waiting:
        value = waiting.pop()
        # The garbage collector does not track numbers, text, or containers that hold nothing else.
        if id(value) in seen or not (gc.is_tracked(value) or issubclass(type(value), kinds)):
            continue
        seen.add(id(value))
        if issubclass(type(value), kinds):
            generators.append(value)
        else:
            waiting += _parts_of(value)
    return generators


def _parts_of(value: Any) -> list[Any]:
    """Return the objects that an object refers to, for the search for generators. Libraries' globals are left out."""
    if type(value) is FunctionType:
        parts = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        if not _is_from_a_library(value):
            parts += named_globals(value).values()
        return parts
    if issubclass(type(value), ModuleType):
        if is_library(value):
            return []
        return [member for name, member in vars(value).items() if not name.startswith("__")]
    if issubclass(type(value), type) and _is_from_a_library(value):
        return []
    return gc.get_referents(value)


def _is_from_a_library(definition: Any) -> bool:
    """Return whether a function or a class is defined by a library, and not by the user."""
    module = sys.modules.get(definition.__module__)
    return module is not None and is_library(module)


def _draw(generator: Any) -> bytes:
    """Draw the bytes of a seed from a random generator of Python, PyTorch or NumPy."""
    if isinstance(generator, random.Random):
        return generator.randbytes(_SEED_BYTES)
    if hasattr(generator, "manual_seed"):
        numbers = sys.modules["torch"].randint(256, (_SEED_BYTES,), generator=generator, device=generator.device)
        return bytes(numbers.tolist())
    return bytes(generator.bytes(_SEED_BYTES))


def _seed(generator: Any, seed: bytes) -> None:
    """Seed a random generator in place: Python's, PyTorch's, a NumPy Generator or, last, a NumPy RandomState."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif generator is global_generators().get("torch"):
        # `torch.manual_seed` seeds the generators of the GPUs too.
        sys.modules["torch"].manual_seed(int.from_bytes(seed[:8]))
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(int.from_bytes(seed[:8]))
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(int.from_bytes(seed)).state
    else:
        generator.seed(list(seed))
