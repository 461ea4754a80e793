"""Emptying a work folder: after a build is published, or to force the next build to redo everything."""

from pathlib import Path

from nra_writer.pipeline.pinning import unpin_commit
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.reuse import force_next_run
from nra_writer.pipeline.state.places import work_at


def clean_up(plan: Plan) -> None:
    """Remove the work of a published build.

    The list of remarks stays. So do the receipts of an archive with several volumes, for a source that grows.
    """
    work = plan.context.work
    work.remove_leftovers()
    work.remove([work.run_record])
    unpin_commit(plan)
    for folder in (work.downloads, work.parts, work.first_pass, work.edits):
        work.clear(folder)
    if plan.reuse.has_unknown_inputs or not work.has_several_volumes():
        work.clear(work.volumes)
    work.remove(path for path in work.sizes(work.volumes) if path.suffix == ".nra")


def force_rebuild(work: Path) -> None:
    """Make the next plan in this work folder redo all of the work. The caller holds the folder's lock."""
    force_next_run(work_at(work.absolute()))
