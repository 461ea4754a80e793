"""The YAML at the top of a card, by which the Hub lists a dataset. A key that the owner has set is never changed."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import yaml

from nra_writer.publish.catalogue.copies import plain_name
from nra_writer.publish.catalogue.schema import Catalogue

_FRONT_MATTER = re.compile(r"(\s*---[ \t]*\r?\n)(.*?)(^---[ \t]*(?:\r?\n|\Z))", re.DOTALL | re.MULTILINE)
_KEYS = ("license", "size_categories", "source_datasets", "tags", "viewer")
# The Hub refuses a card with an identifier that it does not list. These are the listed ones that data commonly has.
_LICENSES = re.compile(
    r"mit|apache-2\.0|bsd-[23]-clause|cc0-1\.0|cc-by(-sa|-nc|-nc-sa|-nc-nd)?-[34]\.0|cc-by(-nc|-nc-sa)?-2\.0"
    r"|cc-by-2\.5|cc-by-nd-4\.0|cdla-(sharing-1|permissive-[12])\.0|c-uda|odc-by|odbl|pddl|gfdl|gpl-[23]\.0"
    r"|lgpl-(2\.1|3\.0)|agpl-3\.0|mpl-2\.0|etalab-2\.0|openrail|isc|unlicense|unknown"
)
_POWERS = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T")
_UNREADABLE = (yaml.YAMLError, ValueError, RecursionError)


def metadata_of(catalogue: Catalogue) -> dict[str, Any]:
    """Return the front matter that describes the catalogue's archives: licences, size, sources, tags and viewer."""
    entries = catalogue.archives.values()
    # An archive and its plain copy are one dataset, so their samples are counted once.
    samples_by_dataset = {plain_name(file): entry.counts.samples for file, entry in catalogue.archives.items()}
    samples = sum(samples_by_dataset.values())
    licenses = sorted({name for entry in entries for name in _license_ids(entry.license)})
    sources = (entry.build.source for entry in entries if entry.build and entry.build.source)
    repos = (re.match(r"hf://datasets/([\w.-]+/[\w.-]+)", source, re.ASCII) for source in sources)
    kinds = {field.type for entry in entries for field in (entry.features or {}).values()}
    license_value = licenses[0] if len(licenses) == 1 else licenses
    metadata = {
        "license": license_value,
        "size_categories": [_size_category(samples)],
        "source_datasets": sorted({repo[1] for repo in repos if repo}),
        "tags": ["nra", *sorted(kinds & {"audio", "image", "text", "video"})],
    }
    known_metadata = {key: value for key, value in metadata.items() if value and value != "unknown"}
    # The Hub's viewer is turned off, since it would take the catalogue for the data.
    return known_metadata | {"viewer": False}


def with_front_matter(
    card: str, metadata: Mapping[str, Any], last_metadata: Mapping[str, Any], newline: str
) -> tuple[str, dict[str, Any]]:
    """Set those keys of `metadata` in the card's front matter that are ours. Return the card, and what was set.

    A key is ours if it is missing, or if it still has the value that we wrote last time, as in `last_metadata`. A key
    of ours that `metadata` lacks is removed.
    """
    if match := _FRONT_MATTER.match(card):
        opening, text, closing = match.groups()
        body = card[match.end() :]
    else:
        opening = f"---{newline}"
        text = ""
        closing = f"---{newline}{newline}"
        body = card
    try:
        old_values = yaml.safe_load(text) or {}
    except _UNREADABLE:
        old_values = None
    if not isinstance(old_values, dict):
        # Broken front matter is the owner's to mend, and the Hub says how.
        return card, {}

    def is_ours(key: str) -> bool:
        return key not in old_values or (key in last_metadata and old_values[key] == last_metadata[key])

    our_keys = [key for key in _KEYS if is_ours(key)]
    our_values = {key: metadata[key] for key in our_keys if key in metadata}
    if "configs" in old_values:
        # With `configs` the owner has told the viewer which files are data, so the viewer stays on.
        our_values.pop("viewer", None)
    changed_keys = [key for key in our_keys if old_values.get(key) != our_values.get(key)]
    if changed_keys:
        text = _edit_yaml(text, old_values, changed_keys, our_values, newline)
    return opening + text + closing + body, our_values


def _edit_yaml(
    text: str, old_values: dict[Any, Any], changed_keys: list[str], our_values: Mapping[str, Any], newline: str
) -> str:
    """Return the YAML `text` with `changed_keys` removed, and with those of them that are in `our_values` added again.

    Only the lines of those keys are touched, so that the owner's comments and formatting stay. If the result does not
    parse as it should, the whole mapping is written anew. `old_values` is `text`, parsed.
    """
    additions = {key: our_values[key] for key in changed_keys if key in our_values}
    expected = {key: value for key, value in old_values.items() if key not in changed_keys} | additions
    with suppress(*_UNREADABLE):
        root = yaml.compose(text, yaml.SafeLoader)
        pairs = root.value if isinstance(root, yaml.MappingNode) else []
        # Keys are cut from the end backwards, so that the offsets of the earlier ones stay valid.
        for key, value in reversed(pairs):
            if key.value in changed_keys:
                # A list in block style ends only at the next key, after any comment on that key. So the cut ends at
                # the list's last item.
                last = value.value[-1] if isinstance(value, yaml.SequenceNode) and not value.flow_style else value
                text = text[: key.start_mark.index] + text[last.end_mark.index :].lstrip(" \t").removeprefix(newline)
        text += "".join(f"{key}: {json.dumps(value)}{newline}" for key, value in additions.items())
        parsed = yaml.safe_load(text)
        has_expected_keys = isinstance(parsed, dict) and parsed.keys() == expected.keys()
        if has_expected_keys and all(parsed[key] == additions[key] for key in additions):
            return text
    # The mapping is indented, or in braces, so no line can be added to it.
    return yaml.safe_dump(expected, sort_keys=False, allow_unicode=True, line_break=newline)


def _license_ids(terms: str) -> Iterator[str]:
    """Yield the Hub's identifier of each licence in free text, such as "MIT and CC BY 4.0".

    Words that are not a licence's name may restrict its terms, so they give `other`. Blank text gives `unknown`.
    """
    if not terms.strip():
        yield "unknown"
        return
    for phrase in re.split(r"[,;]|\s(?:and|or)\s", terms.lower()):
        words = re.sub(r"\blicen[cs]e\b", "", phrase).split()
        name = "-".join(words).rstrip(".")
        if _LICENSES.fullmatch(name):
            yield name
        elif name:
            yield "other"


def _size_category(samples: int) -> str:
    """Return the Hub's size category for this many samples, such as `1K<n<10K`."""
    # `_POWERS` starts at 1K, which has four digits.
    power = len(str(samples)) - 4
    if power < 0:
        return "n<1K"
    return f"{_POWERS[power]}<n<{_POWERS[power + 1]}" if power + 1 < len(_POWERS) else "n>1T"
