"""Globs and brace patterns."""

import itertools
import re
from collections.abc import Callable, Iterable

from nra_reader.errors import UsageError
from nra_reader.storage.addresses import public_address

MAX_EXPANSIONS = 1_000_000
_TOKEN = re.compile(r"\*\*/|\*\*|\*|\?|\[!?[^\]/]+\]|.", re.DOTALL)
_WILD = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def is_glob(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def expand_braces(text: str) -> list[str]:
    if "{" not in text:
        return [text]
    from braceexpand import braceexpand

    try:
        # The library makes each range in full before it yields anything.
        spans = re.findall(r"\{(-?\d+)\.\.(-?\d+)", text)
        if all(abs(int(last) - int(first)) < MAX_EXPANSIONS for first, last in spans):
            names = list(itertools.islice(braceexpand(text, escape=False), MAX_EXPANSIONS + 1))
            if len(names) <= MAX_EXPANSIONS:
                return list(dict.fromkeys(names))
    except ValueError:
        raise UsageError(f"{public_address(text)} has unbalanced braces. Write them as in {{000..127}}.tar.") from None
    raise UsageError(f"{public_address(text)} names over {MAX_EXPANSIONS:,} files. Check the numbers in its braces.")


def matcher(globs: Iterable[str], *, anywhere: bool = False) -> Callable[[str], object]:
    """Tells whether a path, or a folder above it, matches a glob. `anywhere` lets a bare name match at any depth."""
    expressions = [
        ("(?:.*/)?" if anywhere and "/" not in glob else "") + expression_of(glob.removeprefix("/"))
        for glob in (glob.removeprefix("./").rstrip("/") for glob in globs)
    ]
    try:
        return re.compile(f"(?:{'|'.join(expressions)})(?:/.*)?", re.DOTALL).fullmatch
    except re.error as error:
        raise UsageError(f"A glob in the source's settings is malformed: {error.msg}.") from None


def folder_matcher(globs: Iterable[str]) -> Callable[[str], bool]:
    """Tells whether a folder could hold a match, so that `*.tar` does not walk all that lies below it."""
    stairs = [
        [matcher([part]) for part in itertools.takewhile(lambda part: "**" not in part, glob.split("/"))]
        for glob in globs
    ]
    return lambda folder: any(
        all(step(part) for step, part in zip(steps, folder.split("/"), strict=False)) for steps in stairs
    )


def expression_of(glob: str) -> str:
    """Return the regular expression that matches what the glob does."""
    return "".join(map(_translate, _TOKEN.findall(glob)))


def _translate(token: str) -> str:
    if token in _WILD:
        return _WILD[token]
    if len(token) == 1:
        return re.escape(token)
    members = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
    return f"[^/{members}]" if token[1] == "!" else f"[{members}]"
