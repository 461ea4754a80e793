"""The JSON Schema that editors check manifests with. `python -m nra_writer.manifest.json_schema` prints it."""

import json
from typing import Any

import msgspec

from nra_writer.manifest.schema import Manifest


def json_schema() -> str:
    """Return the JSON Schema of a manifest as text.

    It is msgspec's, but any optional key may be empty, and a manifest with `extends` needs no other key.
    """
    definitions = msgspec.json.schema(Manifest)["$defs"]
    for definition in definitions.values():
        for name, rules in definition["properties"].items():
            if name not in definition["required"]:
                definition["properties"][name] = _or_nothing(rules)
    manifest = definitions.pop("Manifest")
    # Sections merge key by key, so what one needs may be in the manifest that this one extends.
    schedule_needs = {"properties": {"schedule": {"required": definitions["Schedule"].pop("required")}}}
    complete = {"required": manifest.pop("required"), **schedule_needs}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **manifest,
        "anyOf": [{"required": ["extends"]}, complete],
        "$defs": definitions,
    }
    # JSON Schema's patterns are JavaScript's, which spell the end of the text as `$`.
    return json.dumps(schema, indent=1).replace(r"\\Z", "$") + "\n"


def _or_nothing(rules: dict[str, Any]) -> dict[str, Any]:
    """Return a key's schema with null allowed too, since a key with nothing after it has its default."""
    notes: dict[str, Any] = {key: rules.pop(key) for key in ("description", "default") if key in rules}
    options = [option for option in rules.get("anyOf", [rules]) if option != {"type": "null"}]
    return {**notes, "anyOf": [*options, {"type": "null"}]}


if __name__ == "__main__":
    print(json_schema(), end="")
