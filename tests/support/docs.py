"""The code blocks of the README and the docs, for tests to run."""

import re
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def snippets(page, language):
    """`page` is a file in docs/, or README.md."""
    text = (PROJECT / (page if page == "README.md" else f"docs/{page}")).read_text()
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert found, f"{page} has no {language} block"
    return found
