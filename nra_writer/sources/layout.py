"""Reads splits and classes from the names of folders and files."""

import re
from collections.abc import Collection, Iterable

from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.files import File, Found

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ORDER = {"train": 0, "validation": 1, "test": 2, None: 4}


def split_named(name: str) -> str | None:
    """The split that a name such as `Train`, `val2017` or `wiki.test.raw` speaks of."""
    splits = {_SPLIT_OF_WORD.get(word) for word in re.findall(r"[^\W\d_]+", name.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None


def split_order(split: str | None) -> tuple[int, str]:
    """Training data comes first, so that it owns the files that it shares with the other splits."""
    return _ORDER.get(split, 3), split or ""


def files_by_split(found: Found, files: Iterable[File], settings: SourceSettings) -> list[tuple[str | None, File]]:
    """For files that each hold many samples."""

    def split_of(name: str) -> str | None:
        if found.splits:
            return found.splits.get(name)
        return next(filter(None, map(split_named, name.split("/"))), None)

    pairs = [(settings.split or split_of(file.name), file) for file in files]
    return sorted(pairs, key=lambda pair: split_order(pair[0]))


class Layout:
    """The split and the class of each folder that holds samples."""

    def __init__(self, folders: Collection[str], *, prefixed: bool) -> None:
        self._skip = int(prefixed)
        paths = [self._parts(folder) for folder in folders]
        self._split_depth = _find_splits(paths)
        rests = [rest for path in paths if (rest := self._without_split(path))]
        # Folders that wrap all the classes, as in images/cat and images/dog, are no classes.
        self._class_depth = 0
        while len({rest[self._class_depth] for rest in rests}) == 1:
            if not (deeper := [rest for rest in rests if len(rest) > self._class_depth + 1]):
                break
            rests = deeper
            self._class_depth += 1
        self.classes = sorted({rest[self._class_depth] for rest in rests})

    def split(self, folder: str) -> str | None:
        parts = self._parts(folder)
        if self._split_depth is None or len(parts) <= self._split_depth:
            return None
        return split_named(parts[self._split_depth]) or parts[self._split_depth]

    def class_name(self, folder: str) -> str | None:
        rest = self._without_split(self._parts(folder))
        return rest[self._class_depth] if len(rest) > self._class_depth else None

    def _parts(self, folder: str) -> list[str]:
        return folder.split("/")[self._skip :] if folder else []

    def _without_split(self, parts: list[str]) -> list[str]:
        return parts if self._split_depth is None else parts[: self._split_depth] + parts[self._split_depth + 1 :]


def _find_splits(paths: list[list[str]]) -> int | None:
    """The depth whose folders are splits. One `train` among `bus` and `car` is a class."""
    for depth in range(max(map(len, paths), default=0)):
        below: dict[str, set[str]] = {}
        for path in paths:
            if len(path) > depth:
                below.setdefault(path[depth], set()).update(path[depth + 1 : depth + 2])
        splits = {name: split for name in below if (split := split_named(name))}
        if not splits:
            continue
        others = [name for name in below if name not in splits]
        several = len(set(splits.values())) > 1 and len(splits) >= len(others)
        # As in train/cat beside holdout/cat.
        same_classes = len(others) < 3 and len(set.intersection(*below.values())) > 1
        # A lone folder such as `test_photos` that wraps real splits is no split itself.
        wraps = (
            len(below) == 1
            and any(map(split_named, inner := next(iter(below.values()))))
            and all(map(split_named, inner))
        )
        if (not others or several or same_classes) and not wraps:
            return depth
    return None
