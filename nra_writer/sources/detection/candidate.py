"""One way to read a source, as a proposer hands it to the checks."""

import re
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.discovery.path_patterns import FilePatterns
from nra_writer.sources.discovery.private import glob_for
from nra_writer.sources.files import SourceFile, SourceFiles

# The checks look closely at what is left out by this rule, since no name or place explains it.
UNCLAIMED = "a file that is no sample and belongs to none: source.unit `file` stores it"
_MOST_EXCLUDED_BY_NAME = 100


class Candidate(Struct):
    """A proposed reading of a source: its settings, the files that it takes and leaves, and the evidence against it."""

    # The user's settings, with nothing left to detect.
    settings: SourceSettings
    # The files that are samples, or that hold them.
    samples: list[SourceFile] = []
    # The files that have no role, by the rule that leaves them out.
    left_out: dict[str, list[SourceFile]] = {}
    # The structure that this reading leaves unexplained, or what it only guesses, each in a sentence.
    doubts: list[str] = []
    # The name of a well-known dataset layout, such as COCO.
    layout_name: str = ""

    @property
    def is_annotated(self) -> bool:
        """Tell whether the reading gives its samples the rows of a table, or more than one file each."""
        files = self.settings.files
        return bool(self.settings.join) or (isinstance(files, dict) and len(files) > 1)

    def with_doubt(self, doubt: str) -> "Candidate":
        """Return a copy with one more piece of evidence against it. An empty `doubt` changes nothing."""
        return replace(self, doubts=[*self.doubts, doubt]) if doubt else self

    def with_settings(self, **changes: Any) -> "Candidate":
        return replace(self, settings=replace(self.settings, **changes))

    def with_left_out(self, rule: str, files: list[SourceFile]) -> "Candidate":
        """Return a copy in which these files, and no others, are left out under `rule`."""
        return replace(self, left_out={**self.left_out, rule: files})

    def files_in(self, found: SourceFiles) -> SourceFiles:
        """Return a copy of the source's files for the reader, without those that this reading leaves out."""
        taken = found.copy()
        for rule, files in self.left_out.items():
            taken.leave_out(files, rule)
        return taken

    def as_manifest(self) -> dict[str, Any]:
        """Return the `source` section that reads the source in this way, without its defaults.

        A file that is left out, although the patterns would match it, is added to `exclude`.
        """
        settings = self.settings
        if settings.files:
            patterns = FilePatterns(settings.files)
            to_exclude = []
            for files in self.left_out.values():
                to_exclude += [file for file in files if patterns.match(file.name)]
            globs = [*(settings.exclude or ()), *_exclude_globs(to_exclude, self.samples)]
            settings = replace(settings, exclude=globs or None)
        return without_defaults(settings)


def _exclude_globs(files: list[SourceFile], samples: list[SourceFile]) -> list[str]:
    """Return globs for `source.exclude` that match `files` and none of the `samples`.

    A few files are each named. Many are covered by globs such as `/plots/*.png`, where no sample matches that too.
    """
    if len(files) <= _MOST_EXCLUDED_BY_NAME:
        return [f"/{glob_for(file.name)}" for file in files]
    globs_with_samples = set(map(_family_glob, samples))
    globs = []
    for file in files:
        glob = _family_glob(file)
        if not glob or glob in globs_with_samples:
            glob = f"/{glob_for(file.name)}"
        globs.append(glob)
    return list(dict.fromkeys(globs))


def _family_glob(file: SourceFile) -> str:
    """Return the glob for all files of this file's folder and extension, or "" if it has no extension."""
    folder, slash, base = file.name.rpartition("/")
    if "." not in base:
        return ""
    extension = base.rpartition(".")[2]
    return f"/{glob_for(folder)}{slash}*.{glob_for(extension)}"


def without_defaults(settings: Struct) -> dict[str, Any]:
    """Return settings as the nested dicts of a manifest, with only the keys that differ from their defaults."""
    section = {}
    for field in msgspec.structs.fields(settings):
        value = getattr(settings, field.name)
        if value != field.default:
            section[field.encode_name] = _as_plain_value(value)
    return section


def _as_plain_value(value: Any) -> Any:
    """Return a setting's value with each Struct in it turned into a dict without its defaults."""
    if isinstance(value, Struct):
        return without_defaults(value)
    if isinstance(value, list):
        return [_as_plain_value(item) for item in value]
    return value


def one_or_list(values: list[str]) -> str | list[str]:
    """Return the values without repeats, as a manifest writes them: a single one bare, and several as a list."""
    distinct = list(dict.fromkeys(values))
    return distinct[0] if len(distinct) == 1 else distinct


def glob_inside_braces(text: str) -> str:
    """Return a glob for this text that may stand inside a pattern's braces, as `cat` does in `{label:cat,dog}`.

    Each character that has a meaning there is replaced by the wildcard `?`.
    """
    return re.sub(r"[{},*?\[\]]", "?", text)


def numbered_columns(count: int) -> list[str]:
    """Return made-up names for the columns of a table that has none: `column_1`, `column_2` and so on."""
    return [f"column_{number}" for number in range(1, count + 1)]
