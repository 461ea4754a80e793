"""How the flows that publish say what they did."""

from typing import Any

from nra_flows.runtime.listener import Result
from nra_reader.storage.addresses import is_hub
from nra_writer.publish import Published, Target


def published_result(published: Published, target: Target, text: str, value: dict[str, Any]) -> Result:
    """Return the result of a flow that published one archive: `text` and `value`, plus where the archive is."""
    facts = {
        "file": published.file,
        "archive": published.address,
        "commit": published.commit,
        "stale_copy": published.stale_copy,
    }
    return sent_result(published.changed, target, text, value | facts)


def sent_result(changed: bool, target: Target, text: str, value: dict[str, Any]) -> Result:
    """Return the result of a flow that publishes: `text` and `value`, plus whether anything went to the Hub.

    `changed` is False if the target held the same content already.
    """
    pushed = changed and is_hub(target.address)
    if not target.remote:
        text += "\nNothing was pushed to the Hub: the target is a folder."
    elif is_hub(target.address) and not changed:
        text += "\nNothing was pushed to the Hub: it holds this already."
    status = "published" if changed else "unchanged"
    state = "Completed" if changed else "Unchanged"
    return Result(text, value | {"status": status, "target": target.address, "pushed_to_hub": pushed}, state)
