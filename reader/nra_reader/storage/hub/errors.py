"""What the Hub's refusals mean. Each caller adds its own advice."""

from collections.abc import Mapping
from typing import Literal

from nra_reader.storage.addresses import HubAddress

HubErrorKind = Literal["revision", "file", "gated", "access", "other"]


def hub_error(address: HubAddress, status: int, headers: Mapping[str, str]) -> tuple[HubErrorKind, str]:
    """Return the kind of a refusal by the Hub, and its cause in words."""
    repo = f"the {address.repo_type} repo {address.repo_id}"
    code = headers.get("X-Error-Code")
    if code == "RevisionNotFound":
        return "revision", f'{repo} has no branch, tag or commit "{address.revision or "main"}"'
    if code == "EntryNotFound":
        return "file", f"{repo} has no such file or folder"
    if code == "GatedRepo":
        return "gated", f"{repo} is gated ({status})"
    if status in (401, 403, 404) and code != "EgressLimitReached":
        return "access", f"{repo} is private, gated or does not exist ({status})"
    message = headers.get("X-Error-Message", "")[:300]
    detail = f" ({message!r})" if message else ""
    return "other", f"the Hub answers {status}{detail} for {repo}"
