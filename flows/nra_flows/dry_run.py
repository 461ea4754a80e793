"""`build --dry-run`. It needs no Prefect, and changes neither the target nor a build's receipts."""

import os

import msgspec

from nra_flows.options import key_for, own_paths, work_folder
from nra_flows.runtime.listener import Result
from nra_reader.errors import EncryptionKeyError
from nra_reader.format.keys import DEFAULT_NAME, Key, key_path
from nra_writer import publish
from nra_writer.held_keys import hold_key
from nra_writer.manifest.schema import Manifest
from nra_writer.pipeline import history
from nra_writer.pipeline.estimate import estimate
from nra_writer.sources import notes_of


def preview_build(manifest: Manifest, to: str | None, work: str | None, limit: int | None, replace: bool) -> Result:
    """Estimate a build's size and time, and check that the target would accept the archive. Nothing is published."""
    target = publish.open_target(publish.default_target(manifest, to))
    lines: list[str] = []
    try:
        key = key_for(manifest, may_create=False, announce=lines.append)
    except EncryptionKeyError:
        named_key = manifest.archive.key or os.environ.get("NRA_ENCRYPTION_KEY") or os.environ.get("NRA_KEY_FILE")
        if named_key or key_path(DEFAULT_NAME).exists():
            raise
        # The user has no key at all, and a dry run must not create one. A throwaway key gives the same estimate.
        key = Key(os.urandom(32))
        hold_key(key)
        advice = "run `nra-pipeline keygen`" if target.remote else "the build makes one"
        lines.append(f"There is no key yet: {advice}.")
    folder = work_folder(work, manifest.name, limit)
    plan = publish.plan_for(target, manifest, folder, key, limit=limit, exclude=own_paths(folder, target))
    estimated = estimate(plan)
    estimated.warnings += history.warnings(plan, plan.file_name)
    publish.check_target(plan, target, replace=replace, dry_run=True)
    lines += notes_of(plan.listing)
    lines.append(f"It would be published as {plan.file_name} in {target.address}. Nothing was written there.")
    value = msgspec.to_builtins(estimated) | {"status": "dry-run", "file": plan.file_name, "target": target.address}
    return Result("\n".join([str(estimated), *lines]), value)
