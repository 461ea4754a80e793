"""The user's code on its way to the workers, and what happens when it raises."""

import contextlib
import importlib
import io
import marshal
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from importlib import import_module
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from blake3 import blake3
from msgspec import Struct

from nra_reader.errors import NraError, UsageError, UserCodeError
from nra_writer.usercode import modules
from nra_writer.usercode.randomness import Seeds, generators_in
from nra_writer.usercode.versions import Versioner, global_generators

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# This random id tells the process that prepared some code, and its forks, from a new worker that has imported nothing.
_THIS_INTERPRETER = os.urandom(16)
# A process caches only this many pieces of code: a build has a transform and a source, and each may hold a model.
_MOST_LOADED = 2


class UserCode(Struct, frozen=True):
    """A transform, a source or a dataset, with all that a worker needs to run it.

    It is made only from what the user gave, and is never read from a receipt, a catalogue or an archive.
    """

    version: str
    # This is False if the code cannot be hashed. Its version is then random, so that no finished work is reused for it.
    is_versioned: bool
    # The code's name as package.module:name, or the pickle of an object that the user's program holds.
    content: str | bytes
    # The modules that a worker imports first, and the source of all of the user's modules that those need.
    imports: tuple[str, ...]
    sources: dict[str, modules.ModuleSource]
    python_path: tuple[str, ...]
    # A worker runs each module's top level once in each run. None stands for whichever run the worker is in.
    run: str | None
    # The interpreter and the process that prepared it.
    origin: tuple[bytes, int]
    # A random cache key, by which each process loads the code once.
    id: bytes
    is_callable: bool = False
    is_class: bool = False
    # Those of the code's attributes that `prepare` was asked for, other than methods.
    attributes: dict[str, Any] = {}

    @property
    def needs_new_workers(self) -> bool:
        """Whether workers must be started afresh and not forked, because the code has modules of the user's own.

        A forked worker would share the files, connections and threads that a module's top level has opened.
        """
        return bool(self.sources) and not modules.is_only_a_script(self.imports)

    def load(self) -> "LoadedCode":
        """Import or unpickle the code in this process, without the cache. A failure is raised as the user's error."""
        with _loading, importing_from(self.python_path), blamed("Loading your code in a worker"):
            return _load(self)

    @contextmanager
    def loaded(self, shard_name: str | None = None) -> Iterator[Any]:
        """Yield the user's function or object, ready to run.

        Each process loads it once and caches it. If `shard_name` is given, the code's random generators are first
        seeded for that shard.
        """
        with _loading:
            if self.id not in _loaded:
                if len(_loaded) == _MOST_LOADED:
                    oldest = next(iter(_loaded))
                    del _loaded[oldest]
                _loaded[self.id] = self.load()
            loaded = _loaded[self.id]
        with loaded.running(shard_name) as code:
            yield code


class LoadedCode(NamedTuple):
    """The user's function or object in this process, with its random generators and its import folders."""

    value: Any
    seeds: Seeds
    python_path: tuple[str, ...]

    @contextmanager
    def running(self, shard_name: str | None) -> Iterator[Any]:
        """Yield the user's code, with its folders on `sys.path`.

        If a shard is named, the code's random generators are first seeded for that shard.
        """
        if shard_name is not None:
            self.seeds.start_shard(shard_name)
        with importing_from(self.python_path):
            yield self.value


_loading = threading.RLock()
_loaded: dict[bytes, LoadedCode] = {}
# A worker's seeds for the run that it is in. The transform and the source share them, as they may share a generator.
_seeds_by_run: dict[str | None, Seeds] = {}


def prepare(
    code: Any, what: str, python_path: Sequence[str] = (), run: str | None = None, attributes: Sequence[str] = ()
) -> UserCode:
    """Return the user's code with its version hash and all that a worker needs to load it.

    `code` is an object, or its name as package.module:name. `what` is the option that gave it, for messages. `run`
    identifies this execution of the build. Code travels by name if each worker can import it afresh, and otherwise as a
    pickle.
    """
    folders = tuple(dict.fromkeys([*python_path, os.getcwd()]))
    with importing_from(folders):
        name = None
        if isinstance(code, str):
            code, name = _import_named(code, what)
        if what == "transform" and not callable(code):
            raise UsageError(f"transform is a {type(code).__name__}. Give a function that takes one sample.")
        versioner = Versioner(skips_generators=name is not None)
        version = versioner.version_of(code)
        content: str | bytes
        if name is not None:
            content = name
            imports = [name.partition(":")[0]]
            # The source stands for code whose values cannot be pickled, since each worker makes them from it.
            version = version or name
        else:
            content = _pickle_or_refuse(code, what, versioner)
            imports = modules.importable_names(versioner.modules)
        sources = modules.sources_of(imports)
    stated = {attribute: getattr(code, attribute, None) for attribute in attributes}
    if version is not None:
        version = blake3(f"{version} {modules.version_of_sources(sources)}".encode()).hexdigest(16)
    return UserCode(
        version=version or os.urandom(16).hex(),
        is_versioned=version is not None,
        content=content,
        imports=tuple(module for module in imports if module in sources),
        sources=sources,
        python_path=folders,
        run=run,
        origin=(_THIS_INTERPRETER, os.getpid()),
        id=os.urandom(16),
        is_callable=callable(code),
        is_class=isinstance(code, type),
        attributes={name: value for name, value in stated.items() if not (callable(value) or type(value) is property)},
    )


class NotPicklableError(UsageError):
    """The user's object cannot be sent to a worker."""


def _pickle_or_refuse(code: Any, what: str, versioner: Versioner) -> bytes:
    """Pickle the user's code for the workers, or raise NotPicklableError with advice.

    `versioner` has already gone through the code, and so knows which of the user's modules it uses.
    """
    try:
        return _pickled(code, [module for module in versioner.modules if module.__name__ != "__main__"])
    except Exception as error:
        raise NotPicklableError(
            f"{what} cannot be sent to the workers: {error}. Open files, connections and locks inside the "
            "function, or define it at the top of a module."
        ) from None


def _pickled(value: Any, user_modules: Collection[ModuleType]) -> bytes:
    """Pickle a value with cloudpickle, taking the user's modules by value if they allow it, and otherwise by name.

    By value is tried first because the program may have changed a module's globals since importing it.
    """
    import cloudpickle

    library_by_id = {id(generator): name for name, generator in global_generators().items()}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """A cloudpickle pickler that keeps code's file names, and refers to global random generators by library."""

        def reducer_override(self, part: Any) -> Any:
            """Tell pickle how to rebuild a code object or a global random generator. cloudpickle does the rest."""
            if type(part) is CodeType:
                # cloudpickle drops code's file name, without which a traceback shows neither the file nor the lines.
                return marshal.loads, (marshal.dumps(part),)
            if id(part) in library_by_id:
                # After `from random import choice`, `choice` must still follow the worker's `random.seed`.
                return _global_generator, (library_by_id[id(part)],)
            return super().reducer_override(part)

    def dumps() -> bytes:
        file = io.BytesIO()
        Pickler(file).dump(value)
        return file.getvalue()

    newly_registered = [
        module for module in user_modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    try:
        for module in newly_registered:
            cloudpickle.register_pickle_by_value(module)
        with suppress(Exception):
            return dumps()
    finally:
        for module in newly_registered:
            with suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)
    # Pickling by value failed, as for a module that holds a connection, so the modules go by their names.
    return dumps()


@contextmanager
def blamed(doing: str, passing: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Raise any exception from the block, or a call of `sys.exit`, as a UserCodeError that blames the user's code.

    `doing` starts the message, as in "The dataset, at its start,". An exception of the type `passing` is raised
    unchanged.
    """
    try:
        yield
    except passing:
        raise
    except (Exception, SystemExit) as error:
        raise raised_by_user(doing, error) from error


def raised_by_user(doing: str, error: BaseException) -> NraError:
    """Return a UserCodeError for an exception in the user's code, with the traceback from the user's first frame on.

    The traceback goes into the message, since only the message is sure to arrive from a worker.
    """
    frames = error.__traceback__
    our_files = _OUR_FOLDER, contextlib.__file__, importlib.__file__, "<frozen importlib"
    while frames and frames.tb_frame.f_code.co_filename.startswith(our_files):
        frames = frames.tb_next
    traceback_text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    cause = f"{doing} raised {type(error).__name__}"
    return UserCodeError(
        f"{cause}. No archive was written. Mend the code, and run it again.\n\n{traceback_text}", cause=cause
    )


@contextmanager
def importing_from(folders: Sequence[str]) -> Iterator[None]:
    """Put these folders at the front of `sys.path` within the block.

    Those that are on it already stay where they are.
    """
    added = [folder for folder in folders if folder not in sys.path]
    sys.path[:0] = added
    try:
        yield
    finally:
        for folder in added:
            with suppress(ValueError):
                sys.path.remove(folder)


def _import_named(name: str, what: str) -> tuple[Any, str | None]:
    """Import the object named as package.module:name, and return it with the name by which workers can import it.

    That name is None if the user's program has imported the module itself. The program may have changed the module's
    values, so the object must then be pickled.
    """
    module_name, _, attribute = name.partition(":")
    if not (module_name and attribute):
        raise UsageError(f"{what} is {name!r}. Write it as package.module:name.")
    is_imported_already = modules.is_imported_by_the_program(module_name)
    try:
        if not is_imported_already:
            modules.install_sources(modules.sources_of([module_name]), run=None)
        module = import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise UsageError(
                f"{what} names the module {module_name}, which is not found. Put it beside the manifest or in the "
                "current folder, install it, or name its folder in python_path."
            ) from None
        raise raised_by_user(f"Importing {module_name}", error) from error
    finally:
        modules.uninstall_sources()
    try:
        code = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise UsageError(f"{what} names {attribute}, which {module.__file__} does not define. Check it.") from None
    if is_imported_already:
        return code, None
    return code, name


def _load(code: UserCode) -> LoadedCode:
    """Import or unpickle the user's code in this process, and draw a seed from each random generator that it can reach.

    A new worker first imports the user's modules from the source that travels with the code.
    """
    interpreter, process = code.origin
    is_forked_or_same = interpreter == _THIS_INTERPRETER
    # The global generators of the user's own process are left alone.
    is_worker = not is_forked_or_same or process != os.getpid()
    seeds = _seeds_of_run(code.run) if is_worker else Seeds()
    if is_worker:
        seeds.release_global_generators()
    if not is_forked_or_same:
        modules.install_sources(code.sources, code.run)
        for name in code.imports:
            import_module(name)
    if isinstance(code.content, str):
        module_name, _, attribute = code.content.partition(":")
        value = reduce(getattr, attribute.split("."), import_module(module_name))
    else:
        value = pickle.loads(code.content)
    if is_worker:
        seeds.add(global_generators().values())
    seeds.add(generators_in(value))
    return LoadedCode(value, seeds, code.python_path)


def _seeds_of_run(run: str | None) -> Seeds:
    """Return this worker's Seeds for a run. A new run replaces those of the last, and None means the current run."""
    if run is not None and run not in _seeds_by_run:
        _seeds_by_run.clear()
    if not _seeds_by_run:
        _seeds_by_run[run] = Seeds()
    return next(iter(_seeds_by_run.values()))


def _global_generator(library: str) -> Any:
    """Return a library's global random generator in this process. A pickle calls this in place of holding a copy."""
    import_module(library)
    return global_generators()[library]
