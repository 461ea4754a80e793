"""Finds the source of the user's own modules, and imports them from that source.

The source travels with the code, so a worker runs each module's top level even on a machine that lacks its file.
"""

import ast
import importlib
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from blake3 import blake3
from msgspec import Struct

from nra_writer.usercode.versions import is_library_file

# A worker imports the user's script under this name, so that the block under `if __name__ == "__main__"` is skipped.
_SCRIPT = "__nra_script__"


class ModuleSource(Struct, frozen=True):
    """The source of one of the user's modules, and where it was found."""

    # The module's file, or None for a package that has no `__init__.py`.
    path: str | None
    content: bytes
    # The folders of a package's submodules. None for a plain module.
    folders: tuple[str, ...] | None = None


Sources = Mapping[str, ModuleSource]


def sources_of(names: Iterable[str]) -> dict[str, ModuleSource]:
    """Return the source of these modules, and of all the user's modules that they import, without importing any.

    Libraries' modules are left out.
    """
    sources: dict[str, ModuleSource] = {}
    waiting = list(names)
    seen = set()
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        source = _read_source(name)
        if source is not None:
            sources[name] = source
            package = name.rpartition(".")[0]
            # Relative imports start from the module itself if it is a package, and otherwise from its package.
            relative_to = name if source.folders else package
            waiting += [package, *_imported_names(source, relative_to)]
    return dict(sorted(sources.items()))


def importable_names(modules: Iterable[ModuleType]) -> list[str]:
    """Return the names under which a worker can import these modules without starting this build a second time.

    A module whose top level has led to this call is left out. The main script is included, under another name, if the
    call lies under `if __name__ == "__main__"`.
    """
    # The line that each module has reached, for the modules whose top level has led to this call.
    running = {
        frame.f_globals.get("__name__"): line
        for frame, line in traceback.walk_stack(inspect.currentframe())
        if frame.f_code.co_name == "<module>"
    }
    names = []
    for module in modules:
        if module.__name__ not in running:
            names.append(module.__name__)
        elif module.__name__ == "__main__" and _is_guarded(running["__main__"]):
            names.append(_SCRIPT)
    return sorted(names)


def is_only_a_script(names: Iterable[str]) -> bool:
    """Return whether these module names include nothing but the user's main script."""
    return set(names) <= {_SCRIPT}


def version_of_sources(sources: Sources) -> str:
    """Return a hash of the modules' syntax trees. Comments, layout and the files' places do not count."""
    hasher = blake3()
    for name, source in sources.items():
        hasher.update(ascii((name, ast.dump(_parse(source)))).encode())
    return hasher.hexdigest(16)


def is_imported_by_the_program(name: str) -> bool:
    """Return whether the user's program has imported this module itself, and so may have changed its values."""
    module = sys.modules.get(name)
    if module is None or isinstance(getattr(module, "__loader__", None), _SourceImporter):
        return False
    spec = _find_spec(name)
    file: str | None = getattr(module, "__file__", None)
    if not (spec and spec.origin and file):
        return True
    # A module of the same name in another folder is another module.
    return os.path.realpath(spec.origin) == os.path.realpath(file)


def install_sources(sources: Sources, run: str | None) -> None:
    """Make `import` take these modules from their source, and forget the copies that are out of date.

    A copy is out of date if one of the sources has changed, or if it was imported for another run than `run`.
    """
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)
    if run is not None and run != _importer.run:
        _forget(_importer.sources)
        _importer.sources = {}
        _importer.run = run
    has_changed = any(_importer.sources.get(name, source) != source for name, source in sources.items())
    if has_changed:
        _forget(_importer.sources.keys() & sources.keys())
    new_names = [name for name in sources if name not in _importer.sources]
    if run is not None:
        _forget(new_names)
    else:
        # Outside a run, the modules that the user's program has imported itself are left alone.
        _forget(name for name in new_names if not is_imported_by_the_program(name))
    _importer.sources.update(sources)


def uninstall_sources() -> None:
    """Let `import` search the disk again. The modules that were imported stay."""
    with suppress(ValueError):
        sys.meta_path.remove(_importer)


class _SourceImporter(MetaPathFinder, Loader):
    """An import hook that loads the user's modules from the source that it was given, and not from their files."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}
        self.run: str | None = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Return a spec for a module whose source this importer holds, or None to leave it to the other finders."""
        source = self.sources.get(name)
        if source is None:
            return None
        spec = ModuleSpec(name, self, origin=source.path)
        spec.has_location = source.path is not None
        if source.folders is not None:
            spec.submodule_search_locations = list(source.folders)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Run a module's top level from its stored source. A package without `__init__.py` has nothing to run."""
        source = self.sources[module.__name__]
        if source.path is not None:
            code = compile(source.content, source.path, "exec", dont_inherit=True)
            # With this entry, a traceback shows the module's lines on a machine that lacks its file.
            lines = decode_source(source.content).splitlines(keepends=True)
            linecache.cache[source.path] = len(source.content), None, lines, source.path
            exec(code, vars(module))


_importer = _SourceImporter()


def _forget(names: Iterable[str]) -> None:
    """Remove these modules from `sys.modules` and from their packages, so that the next import runs them anew."""
    for name in list(names):
        module = sys.modules.pop(name, None)
        package, _, attribute = name.rpartition(".")
        # `from package import module` would still find the module as an attribute of its package.
        if module is not None and getattr(sys.modules.get(package), attribute, None) is module:
            delattr(sys.modules[package], attribute)


def _read_source(name: str) -> ModuleSource | None:
    """Read the source of the user's module of this name.

    Return None for a library's module, a compiled module, or a name that is no module.
    """
    if name == _SCRIPT:
        script = getattr(sys.modules["__main__"], "__file__", "")
        return ModuleSource(script, Path(script).read_bytes()) if os.path.isfile(script) else None
    spec = _find_spec(name)
    if spec is None:
        return None
    folders = _folders_of(spec)
    first_folder = folders[0] if folders else ""
    if is_library_file(name, spec.origin or first_folder):
        return None
    if spec.origin is None:
        return ModuleSource(None, b"", folders)
    if spec.origin.endswith(".py") and os.path.isfile(spec.origin):
        return ModuleSource(spec.origin, Path(spec.origin).read_bytes(), folders)
    return None


def _find_spec(name: str) -> ModuleSpec | None:
    """Find a module on `sys.path`, or return None if it is missing or is of the standard library.

    Unlike `importlib.util.find_spec`, this does not import the packages above it.
    """
    package, _, last = name.rpartition(".")
    if not last or name.partition(".")[0] in sys.stdlib_module_names:
        return None
    if not package:
        importlib.invalidate_caches()
        # An editable install is found by a finder of its own.
        finders: list[Any] = [PathFinder, *(finder for finder in sys.meta_path if finder is not _importer)]
        return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
    package_spec = _find_spec(package)
    folders = _folders_of(package_spec) if package_spec else None
    if not folders:
        return None
    # With the full name, the spec of a namespace package would look for its parent in `sys.modules`.
    spec = PathFinder.find_spec(last, list(folders))
    if spec and spec.origin is None:
        inner = [os.path.join(folder, last) for folder in folders]
        spec.submodule_search_locations = [folder for folder in inner if os.path.isdir(folder)]
    return spec


def _folders_of(spec: ModuleSpec) -> tuple[str, ...] | None:
    """Return the folders that hold a package's submodules, or None for a plain module."""
    if spec.submodule_search_locations is None:
        return None
    return tuple(spec.submodule_search_locations)


def _parse(source: ModuleSource) -> ast.Module:
    """Return a module's syntax tree, or an empty one if its source does not parse."""
    try:
        return ast.parse(source.content)
    except (SyntaxError, ValueError):
        # Importing the module reports this error, if the code ever imports it.
        return ast.Module([], [])


def _imported_names(source: ModuleSource, package: str) -> Iterator[str]:
    """Yield every name that an import statement could mean as a module, within functions too."""
    for node in ast.walk(_parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield module
                yield from (f"{module}.{alias.name}" for alias in node.names)


def _is_guarded(line: int) -> bool:
    """Return whether this line of the main script lies under `if __name__ == "__main__"`.

    A worker can then import the script without running that line.
    """
    script = _read_source(_SCRIPT)
    # A module that `python -m` runs within a package may have relative imports, which need its real name.
    if script is None or sys.modules["__main__"].__package__:
        return False
    return any(
        isinstance(statement, ast.If)
        and ast.unparse(statement.test) in ("__name__ == '__main__'", "'__main__' == __name__")
        and statement.lineno <= line <= (statement.body[-1].end_lineno or 0)
        for statement in _parse(script).body
    )
