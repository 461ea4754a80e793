"""The build of a manifest that has `columns`, `update` or `drop`: its source first, and then those edits as layers."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

import nra_reader
from nra_reader.errors import BrokenRuleError, BuildError, EncryptionKeyError, UsageError
from nra_reader.reading.archive_access import ArchiveAccess
from nra_writer.edit_record import record_in
from nra_writer.pipeline.changes import Changes
from nra_writer.pipeline.edits.columns import Cache
from nra_writer.pipeline.edits.editor import apply_changes, finish
from nra_writer.pipeline.edits.stack import BuildOne, LayerStore, Stack, batches_of, send_layer
from nra_writer.pipeline.erased import is_position, key_hash
from nra_writer.pipeline.interfaces import Built, Summary
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.staged import Staged, descriptor_over, staged_of
from nra_writer.quality.duplicates import policy

# The hex digits of a key's hash at the start of each of `EditRecord.rows`.
_KEY_DIGITS = 12
_TOTALS = ("samples", "dropped", "duplicates", "files", "file_bytes", "unique_bytes", "archive_bytes", "volumes")


def build_layered(plan: Plan, changes: Changes, store: LayerStore, build: BuildOne, cache: Cache | None) -> Built:
    """Build the plan's source into `store`, lay the changes over it, and return the archive of all those layers."""
    quality = plan.manifest.quality
    # A leak that the edits remove is none. But only the source's build sees dropped duplicates and thorough matches.
    checks_leaks_last = not (quality.thorough or plan.checks_leaks_first)
    base = build(_plan_of_source(plan, changes, checks_leaks_last), store)
    work = plan.context.work
    crypto = plan.context.crypto()
    layer, files = send_layer(base, store, work, crypto)
    stack = Stack(Staged(store.address(), descriptor_over(layer)), plan.manifest, crypto, store, work, build)
    stack.new_files = files
    updated_keys = [key for updates in changes.updates for key in updates.values]
    purged_keys = plan.context.erased.former_keys if plan.context.erased else frozenset()
    _require_none_purged(
        stack, [key for key in updated_keys if key_hash(key) in purged_keys and key not in changes.drop]
    )
    _record_rows(stack, [key for key in (*updated_keys, *changes.drop) if is_position(key)], cache)

    def may_be_gone(key: str) -> bool:
        return plan.limit is not None or key_hash(key) in purged_keys

    edits = apply_changes(stack, changes, cache=cache, may_be_gone=may_be_gone)
    built = finish(stack, edits, work.edited_root)
    if checks_leaks_last:
        try:
            policy.enforce(built.summary.quality, quality)
        except BuildError as error:
            raise BrokenRuleError(f"{plan.manifest.name}: {error}") from None
    summary = with_totals_of(base.summary, built.summary)
    summary.read_as = [*summary.read_as, *edits.changes]
    summary.quality = base.summary.quality if quality.thorough else built.summary.quality
    summary.seconds += built.summary.seconds
    return Built(built.root, built.volumes, summary, base.remarks)


def with_totals_of(summary: Summary, later: Summary) -> Summary:
    """Return the summary of a source's build, with the counts and sizes of the archive that it has since become."""
    return replace(summary, **{name: asdict(later)[name] for name in (*_TOTALS, "splits", "missing", "layers")})


def cache_at(address: str, plan: Plan, *, is_trusted: bool = False) -> Cache | None:
    """Return the archive at `address` as the cache of the plan's columns, or None if it has another key."""
    try:
        with nra_reader.open(address, key=plan.context.crypto().key) as archive:
            return Cache(staged_of(archive, address), is_trusted)
    except EncryptionKeyError:
        return None


def _plan_of_source(plan: Plan, changes: Changes, checks_leaks_last: bool) -> Plan:
    """Return the plan without the conditions that only the edited archive has to meet."""
    manifest = plan.manifest
    fields = [name for name in manifest.expect.fields or () if name not in changes.columns]
    manifest = replace(manifest, expect=replace(manifest.expect, fields=fields))
    if checks_leaks_last and manifest.quality.leaks == "fail":
        manifest = replace(manifest, quality=replace(manifest.quality, leaks="keep"))
    return replace(plan, manifest=manifest)


def _require_none_purged(stack: Stack, keys: Sequence[str]) -> None:
    """Raise if the source still gives a sample under one of these keys, which both a purge and the updates name.

    A purge knows an updated sample by its new values, so it may not recognise that sample in the source.
    """
    with stack.opened() as index:
        for key, position in zip(keys, index.find_keys(keys), strict=True):
            if position is not None:
                raise UsageError(
                    f"{stack.manifest.name}: {key!r} was purged, and the source and `update` both still have that key. "
                    "Take it out of `update`, and out of the source if it is the same sample."
                )


def _record_rows(stack: Stack, keys: Sequence[str], cache: Cache | None) -> None:
    """Record the content of the rows that these keys name by position. Raise if the last build saw other rows."""
    earlier_rows = record_in(cache.staged.descriptor.features).rows if cache else []
    earlier = {row[:_KEY_DIGITS]: row for row in earlier_rows}
    hash_of = stack.crypto.chunk_hash
    with stack.opened() as index:
        access = ArchiveAccess(index.storage, index, None, None, decode=False)
        positions = sorted({position for position in index.find_keys(keys) if position is not None})
        for batch in batches_of(positions):
            for entry, contents in access.fetch(batch):
                content_hash = hash_of(b"".join(map(hash_of, contents)))
                row = hash_of(entry.key.encode()).hex()[:_KEY_DIGITS] + content_hash[:4].hex()
                if earlier.get(row[:_KEY_DIGITS], row) != row:
                    raise UsageError(
                        f"{stack.manifest.name}: `update` or `drop` names {entry.key!r}, which is a row's position, "
                        "and that row has changed since the last build. Check the keys, and then build with --force. "
                        "With source.key, a key stays with its row."
                    )
                stack.record.rows.append(row)
