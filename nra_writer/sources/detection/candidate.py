"""One way to read a source, as a proposer hands it to the checks."""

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
    # The user's settings, with nothing left to detect.
    settings: SourceSettings
    # The files that are samples, or that hold them.
    samples: list[SourceFile] = []
    # The files that have no role, by the rule that leaves them out.
    left_out: dict[str, list[SourceFile]] = {}
    # The structure that this reading leaves unexplained, or what it only guesses, each in a sentence.
    doubts: list[str] = []
    # The name of a well-known layout.
    layout: str = ""

    def doubted(self, doubt: str) -> "Candidate":
        return replace(self, doubts=[*self.doubts, doubt]) if doubt else self

    def with_settings(self, **changes: Any) -> "Candidate":
        return replace(self, settings=replace(self.settings, **changes))

    def files_in(self, found: SourceFiles) -> SourceFiles:
        """Return what the reader is given."""
        taken = found.copy()
        for rule, files in self.left_out.items():
            taken.leave_out(files, rule)
        return taken

    def as_manifest(self) -> dict[str, Any]:
        """Return the `source` section that reads the source in this way, without its defaults."""
        settings = self.settings
        if settings.files:
            patterns = FilePatterns(settings.files)
            matching = [file for files in self.left_out.values() for file in files if patterns.match(file.name)]
            globs = [*(settings.exclude or ()), *_globs_for(matching, self.samples)]
            settings = replace(settings, exclude=globs or None)
        return without_defaults(settings)


def _globs_for(files: list[SourceFile], samples: list[SourceFile]) -> list[str]:
    def family_of(file: SourceFile) -> str:
        folder, slash, base = file.name.rpartition("/")
        return f"/{glob_for(folder)}{slash}*.{glob_for(base.rpartition('.')[2])}" if "." in base else ""

    by_name = [f"/{glob_for(file.name)}" for file in files]
    if len(files) <= _MOST_EXCLUDED_BY_NAME:
        return by_name
    shared = {"", *map(family_of, samples)}
    globs = (name if family_of(file) in shared else family_of(file) for file, name in zip(files, by_name, strict=True))
    return list(dict.fromkeys(globs))


def without_defaults(settings: Struct) -> dict[str, Any]:
    section = {}
    for field in msgspec.structs.fields(settings):
        value = getattr(settings, field.name)
        if value == field.default:
            continue
        if isinstance(value, list):
            value = [without_defaults(item) if isinstance(item, Struct) else item for item in value]
        section[field.encode_name] = without_defaults(value) if isinstance(value, Struct) else value
    return section


def one_or_all(patterns: list[str]) -> str | list[str]:
    distinct = list(dict.fromkeys(patterns))
    return distinct[0] if len(distinct) == 1 else distinct


def choice_of(text: str) -> str:
    """Return a glob for this text that may stand inside a part's braces."""
    return "".join("?" if character in "{},*?[]" else character for character in text)
