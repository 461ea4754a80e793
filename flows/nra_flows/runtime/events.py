"""The one event that each run emits as it ends, for Prefect's automations."""

from collections.abc import Mapping
from typing import Any

from prefect.events import emit_event

from nra_flows.runtime.artifacts import printable

_FACTS = ("target", "archive", "commit", "tag", "samples", "stale_copy", "stale", "problems")
# The server refuses a large event, and a notice is better than none.
_MAX_LETTERS = 2000
_MAX_ITEMS = 20


def emit(outcome: str, subject: str, message: str, facts: Mapping[str, Any]) -> None:
    """Emit the Prefect event `nra-pipeline.<outcome>`, with the message and those of the facts that automations use.

    `subject` is the flow's name and what it works on, such as `build food101`.
    """
    subject = printable(subject)[:200]
    flow, _, name = subject.partition(" ")
    resource = {
        "prefect.resource.id": f"nra-pipeline.{flow}.{name}".removesuffix("."),
        "prefect.resource.name": subject,
    }
    payload = {"message": message} | {key: facts[key] for key in _FACTS if key in facts}
    emit_event(f"nra-pipeline.{outcome}", resource, payload={key: _shortened(value) for key, value in payload.items()})


def _shortened(value: Any) -> Any:
    """Return `value` with its lists and texts cut to a size that the server accepts in an event."""
    if isinstance(value, list):
        return [_shortened(item) for item in value[:_MAX_ITEMS]]
    return printable(value)[:_MAX_LETTERS] if isinstance(value, str) else value
