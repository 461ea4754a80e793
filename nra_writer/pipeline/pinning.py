"""Pinning a Hub source's commit, so that an unfinished build resumes on the same files after the branch has moved."""

from msgspec import Struct

from nra_writer.manifest import Manifest
from nra_writer.pipeline.plan import Plan, Previous
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.state.work import WorkFolder


class _Pin(Struct):
    # A signature of the source's paths and revision.
    source: str
    commit: str
    # The checksum of the archive that the build set out to replace, as in `Previous.sha256`.
    follows: str | None = None


def pin_commit(plan: Plan) -> None:
    """Record the commit that the plan lists. The record stays until the build is cleaned up."""
    if plan.listing.commit:
        work = plan.context.work
        work.save(work.pinned_commit, _Pin(_source_signature(plan.manifest), plan.listing.commit, plan.previous.sha256))


def unpin_commit(plan: Plan) -> None:
    """Let the next run follow the branch again."""
    plan.context.work.remove([plan.context.work.pinned_commit])


def pinned_commit(manifest: Manifest, work: WorkFolder, previous: Previous) -> str | None:
    """Return the commit that an unfinished build of this source has pinned, or None if the branch is to be followed."""
    pin = work.load(work.pinned_commit, _Pin)
    if pin is None or pin.source != _source_signature(manifest):
        return None
    # Once another build has published, the old commit would put older data over that build's archive.
    if pin.follows not in (None, previous.sha256):
        return None
    return pin.commit


def _source_signature(manifest: Manifest) -> str:
    return signature_of(manifest.source.paths, manifest.source.revision)
