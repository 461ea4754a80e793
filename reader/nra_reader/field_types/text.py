"""A file of text, which readers get as a string."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nra_reader.errors import BadValue
from nra_reader.field_types.base import CheckedFile, CheckOptions, FieldType, with_new_numbers
from nra_reader.files import opened
from nra_reader.limits import MiB
from nra_reader.text import decode_text, is_text

# A line of YOLO's labels starts with its class's number.
_CLASS_NUMBER = re.compile(r"^([ \t]*)(\d+)(?:\.0*)?(?=[ \t,])", re.MULTILINE)


class TextType(FieldType):
    extensions = (
        "txt", "text", "caption", "md", "rst", "csv", "tsv", "jsonl", "ndjson", "xml", "html", "htm", "yaml", "yml",
        "srt", "vtt", "lab",
    )  # fmt: skip

    def check_file(self, content: bytes | Path, options: CheckOptions) -> CheckedFile:
        """Store a file that is not valid text as binary. This check always runs, or the sample could not be read."""
        # Most text is ASCII in memory, which `is_text` would accept. This shortcut saves opening it as a file.
        if isinstance(content, bytes) and content.isascii() and b"\0" not in content[:2]:
            return CheckedFile()
        with opened(content) as file:
            if is_text(iter(partial(file.read, MiB), b"")):
                return CheckedFile()
        notice = "text that is not valid Unicode, kept as bytes: source.encoding converts it"
        return CheckedFile(notice=notice, stored_as="binary")

    def parse(self, content: bytes) -> str:
        return decode_text(content)

    def renumbered(self, value: Any, new_numbers: Sequence[int]) -> Any:
        """Renumber the class at the start of each line, where YOLO has it."""
        if not isinstance(value, str):
            return with_new_numbers(value, new_numbers)
        if value.strip() and not _CLASS_NUMBER.search(value):
            raise BadValue(f"no class number starts a line of {value!r:.60}")
        return _CLASS_NUMBER.sub(lambda match: f"{match[1]}{with_new_numbers(int(match[2]), new_numbers)}", value)


TYPE = TextType()
