"""Choosing a target from the arguments, the manifest or the environment, and opening it by its address."""

import os
import re

from nra_reader.errors import UsageError
from nra_reader.files import user_path
from nra_reader.storage.addresses import is_hub, is_s3, parse_hub_address, parse_s3_address, public_address
from nra_writer.manifest import Manifest
from nra_writer.manifest.release import Release
from nra_writer.publish.targets.base import Target
from nra_writer.publish.targets.folder import FolderTarget

_DEFAULT_FOLDER = "published"


def chosen_target(manifest: Manifest | Release | None, to: str | None = None) -> str | None:
    """Return the address of the target that the user chose, or None if they chose none.

    The choice is `to`, else the manifest's `publish.to`, else NRA_PUBLISH_TO. A blank value counts as unset.
    """
    manifest_choice = manifest.publish.to if manifest else None
    for choice in (to, manifest_choice, os.environ.get("NRA_PUBLISH_TO")):
        if choice and choice.strip():
            return open_target(choice).address
    return None


def default_target(manifest: Manifest | Release | None, to: str | None = None) -> str:
    """Return the address of the target that the user chose, or else that of the folder `published`."""
    return chosen_target(manifest, to) or open_target(_DEFAULT_FOLDER).address


def open_target(to: str | os.PathLike[str]) -> Target:
    """Return the target for a folder, an `s3://` prefix or a Hub repo. It does no I/O."""
    text = os.fspath(to).strip()
    if is_s3(text):
        from nra_writer.publish.targets.bucket import BucketTarget

        return BucketTarget(parse_s3_address(text))
    if is_hub(text):
        address = parse_hub_address(text)
        if address.repo_type == "dataset" and not address.revision and not address.path:
            # The Hub's client is slow to import.
            from nra_writer.publish.targets.hub import HubTarget

            return HubTarget(address.repo_id)
    # A mistyped address must not become a folder's name in silence.
    elif text and not re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/|hf:|s3:|(www\.)?(huggingface|hf)\.co/", text, re.IGNORECASE):
        return FolderTarget(user_path(text))
    raise UsageError(
        f"{public_address(text)!r} is not a target. "
        "Name a folder, s3://BUCKET/PATH, or hf://datasets/ORG/REPO with no revision or path."
    )


def hub_account() -> str | None:
    """Return the name of the Hub account whose token is set, or None if no token is set."""
    from nra_writer.publish.targets.hub import account

    return account()
