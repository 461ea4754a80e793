"""A file of JSON, which readers get parsed."""

import json
from pathlib import Path
from typing import Any

from nra_reader.field_types import text
from nra_reader.field_types.base import CheckedFile, CheckOptions, FieldType
from nra_reader.format.values import decode_json
from nra_reader.limits import MAX_NESTING, MiB
from nra_reader.nesting import nests_too_deeply

# JSON is parsed whole, into many times its size.
_LARGEST_JSON = 64 * MiB


class JsonType(FieldType):
    extensions = ("json", "cls")

    def check_file(self, content: bytes | Path, options: CheckOptions) -> CheckedFile:
        """Store a file that readers could not parse as text, or as binary. This check always runs."""
        if isinstance(content, bytes) and _can_be_parsed(content):
            return CheckedFile()
        if (
            isinstance(content, Path)
            and content.stat().st_size <= _LARGEST_JSON
            and _can_be_parsed(content.read_bytes())
        ):
            return CheckedFile()
        as_text = text.TYPE.check_file(content, options)
        if as_text.stored_as:
            return as_text
        return CheckedFile(
            notice="JSON that is malformed, too deep or too large to parse, kept as text", stored_as="text"
        )

    def parse(self, content: bytes) -> Any:
        return decode_json(content)


TYPE = JsonType()


def _can_be_parsed(content: bytes) -> bool:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return False
    # Counting brackets is much quicker than walking the value, and clears most documents.
    brackets = content.count(b"[") + content.count(b"{")
    return brackets <= MAX_NESTING or not nests_too_deeply(value)
