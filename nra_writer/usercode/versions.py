"""A hash of the user's code, which changes whenever what the code does may have.

A function counts by its bytecode, defaults, attributes and closure, and by every global that it names. A library's
function, class or module counts by its name, its package's version and its file.
"""

import dis
import os
import pickle
import random
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from blake3 import blake3

_PLAIN = frozenset({str, bytes, int, float, bool, type(None), list, tuple, dict})
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_BOOKKEEPING = frozenset({"__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"})


class Versioner(pickle.Pickler):
    """Hashes the user's code by pickling it into a hasher.

    `modules` collects the user's own modules that it meets, the main script included.
    """

    def __init__(self, *, skips_generators: bool = False) -> None:
        """`skips_generators` is for code whose random generators each worker makes anew from the source."""
        self._skipped = generator_types() if skips_generators else ()
        self._global_generators = {id(generator): name for name, generator in global_generators().items()}
        self.modules: set[ModuleType] = set()
        self._hasher = blake3()
        # Each definition met so far, by id, with its number. The object is kept too, so that its id is not reused.
        self._met: dict[int, tuple[int, Any]] = {}
        hashing_file = SimpleNamespace(write=lambda piece: self._hasher.update(memoryview(piece).cast("B")))
        super().__init__(hashing_file, protocol=4)

    def version_of(self, value: Any) -> str | None:
        """Return the hash of a value, or None if part of it cannot be pickled, so that a change would go unnoticed."""
        try:
            self.dump(value)
        except Exception:  # Each object's own __reduce__ may raise anything.
            return None
        return self._hasher.hexdigest(16)

    def persistent_id(self, value: Any) -> Any:
        """Return what is hashed in place of an object, or None to hash its usual pickle.

        Pickle calls this for every object. A stand-in is needed where the usual pickle would miss a change, as that of
        a function does, or would differ from run to run, as that of a set does.
        """
        kind = type(value)
        if kind in _PLAIN:
            return None
        if id(value) in self._global_generators:
            return self._global_generators[id(value)]
        if issubclass(kind, self._skipped):
            return kind.__name__
        if kind in (set, frozenset):
            return ["set", *sorted(value, key=repr)]
        if kind is CodeType:
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
        if isinstance(value, FunctionType | type | ModuleType):
            if id(value) in self._met:
                return self._met[id(value)][0]
            self._met[id(value)] = len(self._met), value
            return self._definition(value)
        if kind in (staticmethod, classmethod, property, cached_property) or hasattr(kind, "cache_info"):
            return [getattr(value, name, None) for name in ("__wrapped__", "fget", "func")]
        if kind.__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter", "mappingproxy", "_Environ"):
            return kind.__name__
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().reshape(-1)
            return [str(value.dtype), list(value.shape), blake3(flat.view(torch.uint8).numpy().data).digest()]
        datasets = sys.modules.get("datasets")
        if datasets and isinstance(value, datasets.Dataset):
            # `datasets` has no public name for its hash of a dataset. If this one goes, `version_of` returns None.
            return [value._fingerprint, value.format]
        return None

    def _definition(self, value: FunctionType | type | ModuleType) -> list[Any]:
        """Return the parts that are hashed for a function, a class or a module.

        A library's counts by its name, its package's version and its file. The user's own counts by its content: a
        function's code and all the values that it uses, or the members of a class or a module.
        """
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        name = getattr(value, "__qualname__", value.__name__)
        if module is not None and is_library(module):
            version = getattr(sys.modules.get(module.__name__.partition(".")[0]), "__version__", None)
            identity = [module.__name__, name, str(version), _file_hash(getattr(module, "__file__", None))]
            if isinstance(value, FunctionType):
                # A function that a library's decorator made holds the user's function in its closure.
                identity += _cells(value)
            return identity
        if module is not None:
            self.modules.add(module)
        if isinstance(value, FunctionType):
            used_globals = list(named_globals(value).items())
            import_hashes = [_hash_of_import(module_name) for module_name in _operands(value.__code__, "IMPORT_NAME")]
            return [
                value.__code__,
                value.__defaults__,
                value.__kwdefaults__,
                vars(value),
                _cells(value),
                used_globals,
                import_hashes,
            ]
        members = {key: item for key, item in vars(value).items() if key not in _BOOKKEEPING}
        if isinstance(value, type):
            return [name, value.__bases__, members]
        return [name, {key: item for key, item in members.items() if not key.startswith("__")}]


def is_library(module: ModuleType) -> bool:
    """Return whether a module is a library's, and not the user's own."""
    top = sys.modules.get(module.__name__.partition(".")[0])
    return is_library_file(module.__name__, getattr(module, "__file__", None) or getattr(top, "__file__", None) or "")


def is_library_file(module_name: str, file: str) -> bool:
    """Return whether a module, given by its name and its file, is ours, Python's, an installed package's or compiled.

    The main script is the user's own wherever it lies.
    """
    top = module_name.partition(".")[0]
    if top in ("nra_reader", "nra_writer", "nra_flows") or top in sys.builtin_module_names:
        return True
    return top != "__main__" and (file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file or file.endswith(".so"))


def named_globals(function: FunctionType) -> dict[str, Any]:
    """Return the globals that a function, or a function within it, names."""
    names = _operands(function.__code__, "LOAD_GLOBAL", "LOAD_NAME")
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def global_generators() -> dict[str, Any]:
    """Return the global random generator of each library that this process has imported, by its module's name."""
    # Neither `random` nor NumPy has a public name for its global generator, but their functions are its bound methods.
    generators = {"random": random.choice.__self__}  # type: ignore[attr-defined]
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        generators["numpy.random"] = numpy_random.choice.__self__
    torch = sys.modules.get("torch")
    if torch:
        generators["torch"] = torch.default_generator
    return generators


def generator_types() -> tuple[type, ...]:
    """Return the classes of random generator of Python, and of NumPy and PyTorch if this process has imported them."""
    kinds = [random.Random]
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        kinds += [numpy_random.Generator, numpy_random.RandomState]
    torch = sys.modules.get("torch")
    if torch:
        kinds.append(torch.Generator)
    return tuple(kinds)


def _cells(function: FunctionType) -> list[Any]:
    """Return the values in a function's closure, without the variables that have no value yet."""
    contents = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            contents.append(cell.cell_contents)
    return contents


def _operands(code: CodeType, *operations: str) -> Iterator[str]:
    """Yield the argument of each bytecode instruction named in `operations`, in this code and its inner functions."""
    yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _operands(constant, *operations)


def _hash_of_import(name: str) -> str:
    """Return the hash of the file of a module that a function imports when it runs, or its name if it is not found."""
    with suppress(ImportError, ValueError):
        spec = find_spec(name)
        if spec:
            return _file_hash(spec.origin)
    return name


def _file_hash(path: str | None) -> str:
    """Return the hash of a `.py` file's content, or "" for any other path and for a file that cannot be read."""
    with suppress(OSError):
        if path and path.endswith(".py"):
            return _hash_at(path, os.stat(path).st_mtime_ns)
    return ""


@cache
def _hash_at(path: str, modified: int) -> str:
    """Return the hash of a file's content.

    `modified` is only part of the cache key, so that an edited file is read again.
    """
    return blake3(Path(path).read_bytes()).hexdigest(16)
