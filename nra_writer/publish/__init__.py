"""Publishing archives to a folder, a bucket or the Hub: targets, the catalogue, releases, the audit and upkeep."""

from nra_writer.pipeline.edits.stack import BuildOne
from nra_writer.publish.auditing import Audit, audit
from nra_writer.publish.builds import already_published, check_target, plan_for, publish_built, volume_store
from nra_writer.publish.catalogue.entries import Published
from nra_writer.publish.edited_builds import build_for
from nra_writer.publish.packed import publish_packed
from nra_writer.publish.releases.plan import ReleasePreview, load_release, preview_release
from nra_writer.publish.releases.rebuild import Rebuilt, rebuild_release
from nra_writer.publish.releases.release import Released, make_release
from nra_writer.publish.targets.addresses import chosen_target, default_target, hub_account, open_target
from nra_writer.publish.targets.base import Target
from nra_writer.publish.upkeep.listing import list_target
from nra_writer.publish.upkeep.purging import purge_samples
from nra_writer.publish.upkeep.removal import remove_archive

__all__ = [
    "Audit",
    "BuildOne",
    "Published",
    "Rebuilt",
    "ReleasePreview",
    "Released",
    "Target",
    "already_published",
    "audit",
    "build_for",
    "check_target",
    "chosen_target",
    "default_target",
    "hub_account",
    "list_target",
    "load_release",
    "make_release",
    "open_target",
    "plan_for",
    "preview_release",
    "publish_built",
    "publish_packed",
    "purge_samples",
    "rebuild_release",
    "remove_archive",
    "volume_store",
]
