"""Finding a manifest by its name, and reading it."""

import difflib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from nra_reader.errors import UsageError
from nra_reader.files import user_path
from nra_writer.manifest.document import convert, read_document
from nra_writer.manifest.schema import Manifest

T = TypeVar("T")
_SUFFIXES = (".yaml", ".yml")


def shipped_folder() -> Path:
    """Return the folder of the package's own manifests: inside it once installed, and beside it in a checkout."""
    packaged = Path(__file__).with_name("shipped")
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "manifests"


def available(folder: str = "") -> dict[str, Path]:
    """Return the path of every known manifest by its name, or of those in the subfolder `folder` of each place.

    A manifest in NRA_MANIFESTS hides one of the same name in ./manifests, which hides a shipped one.
    """
    return {path.stem: path for path in _candidates(folder)}


def find(name_or_path: str | Path, folder: str = "") -> Path:
    """Return the absolute path of a manifest that is given by its path, or by a name that `available(folder)` knows.

    Raise UsageError, with the known names, for a bare name that is neither known nor a file.
    """
    text = str(name_or_path)
    path = user_path(name_or_path)
    if isinstance(name_or_path, Path) or os.sep in text or path.suffix.lower() in _SUFFIXES:
        return path.absolute()
    known = available(folder)
    if text in known:
        return known[text]
    if path.is_file():
        return path.absolute()
    near = difflib.get_close_matches(text, known, n=1)
    advice = f"Did you mean {near[0]}?" if near else "Give one of those, or a YAML file's path."
    raise UsageError(f"There is no manifest named {text!r}. Known: {', '.join(sorted(known)) or 'none'}. {advice}")


def load_yaml(path: Path, kind: type[T]) -> T:
    """Read a YAML file as the Struct `kind`.

    Unlike `read_manifest`, this follows no `extends` and leaves paths alone.
    """
    with _about(path):
        return convert(read_document(path), kind, str(path))


def parse_manifest(document: dict[str, Any], where: str) -> Manifest:
    """Return a dict of a manifest's keys as a checked Manifest. `where` names its origin in messages."""
    return convert(document, Manifest, where)


def read_manifest(path: Path) -> Manifest:
    """Read the manifest at a path, merged with any that it extends, and with its relative paths made absolute."""
    with _about(path):
        return parse_manifest(_with_its_base(path, ()), str(path))


@contextmanager
def _about(path: Path) -> Iterator[None]:
    """Record the file's path on any UsageError from the block, so that the caller can tell which file is at fault."""
    try:
        yield
    except UsageError as error:
        error.path = str(path)
        raise


def _candidates(folder: str) -> list[Path]:
    """Return the YAML files in the subfolder `folder` of each place that holds manifests.

    Later files take precedence.
    """
    user_folders = [user_path(entry) for entry in os.environ.get("NRA_MANIFESTS", "").split(os.pathsep) if entry]
    return [
        path.absolute()
        for place in (shipped_folder(), Path("manifests"), *user_folders)
        for path in sorted((place / folder).glob("*"))
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")
    ]


def _with_its_base(path: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    """Read a manifest's document, and merge it over the one that it `extends`, and so on up the chain.

    `extending` holds the files that led to this one, so that a circle is refused.
    """
    document = _with_absolute_paths(read_document(path), path.parent)
    base = document.pop("extends", None)
    if base is None:
        return document
    if not isinstance(base, str):
        raise UsageError(f"{path}: `extends` takes one manifest's name or path.")
    extending = (*extending, path.resolve())
    # A user's food101.yaml may extend the shipped one that it hides.
    same_name = [other for other in _candidates("") if other.stem == base and other.resolve() not in extending]
    base_path = same_name[-1] if same_name else path.parent / user_path(base)
    if base_path.resolve() in extending or not base_path.is_file():
        raise UsageError(f"{path}: `extends: {base}` names no other manifest. Give a known name, or a file's path.")
    return _merged(_with_its_base(base_path, extending), document)


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Return the document `over` laid on the document `base`.

    Sections merge key by key, and any other value is replaced whole. `null` brings back the default.
    """
    merged = base | over
    for name, section in over.items():
        if isinstance(section, dict) and isinstance(base.get(name), dict):
            merged[name] = base[name] | section
    return merged


def _with_absolute_paths(document: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths in a manifest's document start from its own `folder`, in place, and return the document.

    A manifest that names code of the user's and no `python_path` gets its folder as that. The document has not been
    checked yet, so a value of the wrong type is left for the check to report.
    """

    def absolute(path: Any) -> Any:
        """Return a path as seen from the manifest's folder. A URL, or a value that is no path, stays as it is."""
        if not isinstance(path, str) or not path or re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", path):
            return path
        return os.path.join(folder, os.path.expanduser(path))

    def all_absolute(paths: Any) -> Any:
        return list(map(absolute, paths)) if isinstance(paths, list) else absolute(paths)

    source = _section(document, "source")
    if source.get("path"):
        source["path"] = all_absolute(source["path"])
    for section, name in ((_section(document, "archive"), "key"), (source, "archive_key")):
        # Without a slash, the value is the name of an encryption key in the key folder.
        if isinstance(section.get(name), str) and os.sep in section[name]:
            section[name] = absolute(section[name])
    if document.get("depends_on"):
        document["depends_on"] = all_absolute(document["depends_on"])
    for name in ("update", "drop"):
        # A list or a mapping there holds keys, and is left as it is.
        if name in document:
            document[name] = absolute(document[name])
    python_path = document.get("python_path")
    names_user_code = document.get("transform") or document.get("columns") or ":" in str(source.get("kind"))
    if isinstance(python_path, list):
        document["python_path"] = all_absolute(python_path)
    elif python_path is None and names_user_code:
        document["python_path"] = [str(folder)]
    for section in _section(document, "normalize").values():
        # Any other tokenizer is a model on the Hub, or an absolute path already.
        if isinstance(section, dict) and str(section.get("tokenizer")).startswith(("./", "../", "~")):
            section["tokenizer"] = absolute(section["tokenizer"])
    publish = _section(document, "publish")
    if "to" in publish:
        publish["to"] = absolute(publish["to"])
    return document


def _section(document: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a section of the document itself, or an empty dict if it is missing or is not a mapping."""
    section = document.get(name)
    return section if isinstance(section, dict) else {}
