"""Building a manifest for a target, with its columns, corrections and drops."""

from msgspec.structs import replace

from nra_reader.storage.members import member_address
from nra_writer.pipeline.edits.columns import Cache
from nra_writer.pipeline.edits.compaction import plan_compaction
from nra_writer.pipeline.edits.scheduled import build_layered, cache_at, with_totals_of
from nra_writer.pipeline.edits.stack import BuildOne, send_layer
from nra_writer.pipeline.interfaces import Built
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.state.mirror import bucket_of
from nra_writer.publish.builds import volume_store
from nra_writer.publish.guards import Guards
from nra_writer.publish.targets.addresses import open_target
from nra_writer.publish.targets.base import Target
from nra_writer.publish.volumes import TargetVolumes


def build_for(plan: Plan, target: Target, build: BuildOne, cache: Cache | None = None) -> Built:
    """Build the plan's archive, with its volumes at `target`. `build` runs each of the builds that this takes.

    The columns take their values from `cache`, or else from the archive that is being replaced.
    """
    store = volume_store(plan, target)
    if plan.changes is None:
        return build(plan, store)
    if cache is None and plan.previous.address and not plan.reuse.is_forced:
        cache = cache_at(plan.previous.address, plan)
    if plan.key_fingerprint:
        return build_layered(plan, plan.changes, store, build, cache)

    # The stock client reads a plain archive, and knows nothing of layers. So those never reach the target.
    work = plan.context.work
    folder = work.edits / "layers"
    scratch = open_target(str(bucket_of(folder) or folder))
    scratch_store = TargetVolumes(scratch, Guards(plan.file_name, public=True, replace=True))
    layered = build_layered(plan, plan.changes, scratch_store, build, cache)
    _, files = send_layer(replace(layered, volumes=[]), scratch_store, work, plan.context.crypto())
    (root_name,) = files
    address = member_address(scratch_store.address(), root_name)
    compacted = build(plan_compaction(address, None, plan.manifest, work.edits / "compacted"), store)
    volumes = [replace(volume, receipt=None) for volume in compacted.volumes]
    return Built(compacted.root, volumes, with_totals_of(layered.summary, compacted.summary), layered.remarks)
