"""The code blocks of the README and the docs, for tests to run."""

import re
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).parents[2]
_HEADING_OR_BLOCK = re.compile(
    r"^#+ (?P<heading>[^\n]*)|^```(?P<language>\w*)\n(?P<text>.*?)^```", re.DOTALL | re.MULTILINE
)


class Block(NamedTuple):
    """A fenced code block that is not indented, with the nearest heading above it."""

    heading: str
    language: str
    text: str


def blocks(page):
    """Return a page's code blocks in order. `page` is a file in docs/, or README.md."""
    path = PROJECT / page if page == "README.md" else PROJECT / "docs" / page
    page_blocks = []
    heading = ""
    for match in _HEADING_OR_BLOCK.finditer(path.read_text()):
        if match["heading"]:
            heading = match["heading"]
        else:
            page_blocks.append(Block(heading, match["language"], match["text"]))
    return page_blocks


def snippets(page, language):
    """Return the text of each of a page's code blocks in one language. There must be at least one."""
    texts = [block.text for block in blocks(page) if block.language == language]
    assert texts, f"{page} has no {language} block"
    return texts
