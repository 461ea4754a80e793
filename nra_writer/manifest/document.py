"""Reads YAML by the types of the settings that it fills, so that `007` and `no` stay text where text is meant."""

import difflib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect

from nra_reader.errors import UsageError
from nra_reader.limits import MAX_NESTING, MAX_YAML_BYTES
from nra_reader.text import decode_text
from nra_reader.units import format_size

T = TypeVar("T")
# Inspecting a manifest's types takes milliseconds, and a build converts many documents.
_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Bare(str):
    """A YAML scalar that was written without quotes. Its type depends on the key that it stands under."""


def read_document(path: Path) -> dict[str, Any]:
    """Read a YAML file as `parse_document` does. Raise UsageError if it cannot be read."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Check the path.") from None
    return parse_document(content, str(path))


def parse_document(content: bytes, where: str) -> dict[str, Any]:
    """Parse YAML into a dict whose scalars are all still text or None. `convert` gives them their types.

    Raise UsageError, with `where` as the file's name, if the YAML is too large, is malformed or is not a mapping.
    """
    if len(content) > MAX_YAML_BYTES:
        raise UsageError(f"{where} is over {format_size(MAX_YAML_BYTES)}, so it is no manifest. Name a YAML file.")
    try:
        text = decode_text(content)
    except UnicodeDecodeError as error:
        raise UsageError(f"{where}: byte {error.start} is not valid {error.encoding}. Save it as UTF-8.") from None
    # White space at the ends of lines is removed, because YAML forbids a tab there and nobody can see one.
    text = re.sub(r"(?m)(?<![ \t])[ \t]+(?=\r?$)", "", text)
    # Text that was copied from a web page has no-break spaces in its indents and after its colons.
    text = re.sub(r"(?m)^[ \xa0]*(?:-[ \xa0]+)?(?:\w+:[ \xa0]+)?", lambda start: start[0].replace("\xa0", " "), text)
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except RecursionError:
        raise UsageError(f"{where} is nested more than {MAX_NESTING} deep. Flatten it.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UsageError(f"{where}{_describe_syntax_error(error)}. Correct the YAML there.") from None
    document = None if root is None else _Builder(where).build(root, 0)
    if not isinstance(document, dict):
        raise UsageError(f"{where} holds no `key: value` lines. `nra-pipeline init SOURCE` prints a manifest to copy.")
    return document


def convert(document: dict[str, Any], kind: type[T], where: str) -> T:
    """Return a parsed document as the Struct `kind`, or raise a UsageError that names the file `where` and the key."""
    try:
        return msgspec.convert(_fit(document, _type_info(kind), ""), kind)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).partition(" - at `$.")
        cause = cause.replace("Object missing required field", "missing key").removesuffix(".")
        place = f" at {key.rstrip('`')}" if key else ""
        raise UsageError(f"{where}{place}: {cause}. docs/manifests.md lists every key and its values.") from None
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _describe_syntax_error(error: Exception) -> str:
    """Return the words that follow the file's name in a message on a YAML error: the line's number and the problem."""
    # The parser's own text is not used, because it quotes the line, which may hold a secret.
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        hint = " (indent with spaces, not tabs)" if "'\\t'" in str(error.problem) else ""
        return f", line {error.problem_mark.line + 1}: {error.problem}{hint}"
    return f": {str(error).splitlines()[0]}"


class _Builder:
    """Turns YAML's nodes into dicts, lists and text, within limits on their depth and number."""

    def __init__(self, where: str) -> None:
        self._where = where
        # Aliases can make a short file stand for an enormous one.
        self._nodes_left = MAX_YAML_BYTES // 4

    def build(self, node: yaml.Node, depth: int) -> Any:
        """Return the value of a node at this depth.

        A scalar without quotes becomes None or a _Bare, to be typed later. Raise UsageError for too deep or too many
        nodes, a NUL, or a key that is repeated or is not text.
        """
        self._nodes_left -= 1
        if depth > MAX_NESTING or self._nodes_left < 0:
            raise UsageError(f"{self._where} is nested more than {MAX_NESTING} deep, or its aliases repeat too much.")
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            if "\0" in node.value:
                line = node.start_mark.line + 1
                raise UsageError(f"{self._where}, line {line}: `\\0` in double quotes is a NUL. Use single quotes.")
            if node.style is not None:
                return node.value
            return None if node.value in ("", "~", "null", "Null", "NULL") else _Bare(node.value)
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            place = f"{self._where}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{place}: a key must be plain text. Put quotes round a value that starts with {{.")
            if key.value in mapping:
                raise UsageError(f"{place}: `{key.value}` is given twice. Keep one.")
            mapping[key.value] = self.build(value, depth + 1)
        return mapping


def _fit(value: Any, kind: inspect.Type, key: str) -> Any:
    """Return a YAML value with each scalar in it converted to the type that `kind` wants there.

    `key` is the value's dotted path, with a dot at its end, for messages. A value that does not fit is returned as it
    is, for msgspec to report.
    """
    options = _options(kind)
    # Quotes round a number or a truth value do no harm where text is not wanted.
    wants_text = any(isinstance(option, inspect.StrType) for option in options)
    if isinstance(value, _Bare) or (isinstance(value, str) and not wants_text):
        return _fit_scalar(str(value), options, key.removesuffix("."))
    for option in options:
        if isinstance(value, dict) and isinstance(option, inspect.StructType):
            return _fit_section(value, option, key)
        if isinstance(value, dict) and isinstance(option, inspect.DictType):
            return {name: _fit(item, option.value_type, f"{key}{name}.") for name, item in value.items()}
        if isinstance(value, list) and isinstance(option, inspect.CollectionType):
            return [_fit(item, option.item_type, key) for item in value]
        if isinstance(value, list) and isinstance(option, inspect.TupleType) and len(value) == len(option.item_types):
            return [_fit(item, kind, key) for item, kind in zip(value, option.item_types, strict=True)]
    return value


def _fit_section(section: dict[str, Any], kind: inspect.StructType, key: str) -> dict[str, Any]:
    """Convert each value of a section to its field's type. For an unknown key, raise UsageError with a suggestion."""
    fields = {field.encode_name: field for field in kind.fields}
    for name in section:
        if name not in fields:
            raise UsageError(f"unknown key `{key}{name}`. Did you mean `{_suggested_key(name, kind, key)}`?")
    # A key with nothing after it, as when its lines are commented out, has its default.
    return {name: _fit(item, fields[name].type, f"{key}{name}.") for name, item in section.items() if item is not None}


def _suggested_key(name: str, kind: inspect.StructType, prefix: str) -> str:
    """Return the dotted path that an unknown key probably means: the same name in a subsection, or a like name here."""
    for path in _keys(kind, prefix):
        if path.rpartition(".")[2] == name:
            return path
    names = [field.encode_name for field in kind.fields]
    return prefix + difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)[0]


def _keys(kind: inspect.StructType, prefix: str) -> list[str]:
    """Return the dotted path of every key in a section and in the sections within it, each starting with `prefix`."""
    paths = [prefix + field.encode_name for field in kind.fields]
    for field in kind.fields:
        for option in _options(field.type):
            if isinstance(option, inspect.StructType):
                paths += _keys(option, f"{prefix}{field.encode_name}.")
    return paths


def _fit_scalar(text: str, options: list[inspect.Type], key: str) -> Any:
    """Return a scalar's text as a choice, a bool, an int or a float if `options` allow one that fits, and else as text.

    Raise UsageError if `key` takes fixed choices and no free text, and nothing fits.
    """
    kinds = {type(option) for option in options}
    literals = [value for option in options if isinstance(option, inspect.LiteralType) for value in option.values]
    for literal in literals:
        if str(literal).lower() == text.lower():
            return literal
    if inspect.BoolType in kinds and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if inspect.IntType in kinds and re.fullmatch(r"[-+]?([0-9]{1,20}|[0-9]{1,3}([,_][0-9]{3}){1,6})", text):
        return int(text.replace(",", ""))
    if inspect.FloatType in kinds and re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return float(text)
    if literals and inspect.StrType not in kinds:
        # Left to itself, msgspec would not say what is allowed.
        raise UsageError(f"`{key}` cannot be {text!r}. Choose one of: {', '.join(map(str, literals))}.")
    return text


def _options(kind: inspect.Type) -> list[inspect.Type]:
    """Return the types that a value may have: the members of a union, or the type itself, without their annotations."""
    if isinstance(kind, inspect.Metadata):
        return _options(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [option for member in kind.types for option in _options(member)]
    return [kind]
