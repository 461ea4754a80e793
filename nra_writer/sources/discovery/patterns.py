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
    """Return the distinct names that a pattern such as `{000..127}.tar` or `{a,b}.csv` spells out, up to a limit."""
    if "{" not in text:
        return [text]
    from braceexpand import braceexpand

    try:
        # Ranges are checked first, since the library builds each range in full before it yields anything.
        spans = re.findall(r"\{(-?\d+)\.\.(-?\d+)", text)
        if all(abs(int(last) - int(first)) < MAX_EXPANSIONS for first, last in spans):
            names = list(itertools.islice(braceexpand(text, escape=False), MAX_EXPANSIONS + 1))
            if len(names) <= MAX_EXPANSIONS:
                return list(dict.fromkeys(names))
    except ValueError:
        raise UsageError(f"{public_address(text)} has unbalanced braces. Write them as in {{000..127}}.tar.") from None
    raise UsageError(f"{public_address(text)} names over {MAX_EXPANSIONS:,} files. Check the numbers in its braces.")


def matcher(globs: Iterable[str], *, anywhere: bool = False) -> Callable[[str], object]:
    """Return a function that tells whether a path, or a folder above it, matches one of the globs.

    With `anywhere`, a glob that has no slash matches at any depth.
    """
    expressions = []
    for glob in globs:
        glob = glob.removeprefix("./").rstrip("/")
        any_folders = "(?:.*/)?" if anywhere and "/" not in glob else ""
        expressions.append(any_folders + expression_of(glob.removeprefix("/")))
    try:
        return re.compile(f"(?:{'|'.join(expressions)})(?:/.*)?", re.DOTALL).fullmatch
    except re.error as error:
        raise UsageError(f"A glob in the source's settings is malformed: {error.msg}.") from None


def folder_matcher(globs: Iterable[str]) -> Callable[[str], bool]:
    """Return a function that tells whether a folder could hold a file that matches one of the globs.

    The walk enters only such folders, so that `*.tar` does not list all that lies below it.
    """
    # Each glob gets a matcher for each level of its path, down to its first `**`, below which anything may match.
    matchers_of_globs = []
    for glob in globs:
        levels = itertools.takewhile(lambda level: "**" not in level, glob.split("/"))
        matchers_of_globs.append([matcher([level]) for level in levels])

    def could_hold_a_match(folder: str) -> bool:
        names = folder.split("/")
        return any(
            all(matches(name) for matches, name in zip(matchers, names, strict=False)) for matchers in matchers_of_globs
        )

    return could_hold_a_match


def expression_of(glob: str) -> str:
    """Return the regular expression that matches what the glob does."""
    return "".join(map(_translate, _TOKEN.findall(glob)))


def _translate(token: str) -> str:
    """Return the regular expression for one token of a glob: a wildcard, a character, or a class such as `[!a-z]`."""
    if token in _WILD:
        return _WILD[token]
    if len(token) == 1:
        return re.escape(token)
    members = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
    return f"[^/{members}]" if token[1] == "!" else f"[{members}]"
