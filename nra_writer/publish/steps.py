"""Publishing as a step of a build, so that it runs on a worker that has the root file."""

from functools import partial

from msgspec.structs import replace as copy_with

from nra_writer.pipeline.context import BuildContext
from nra_writer.pipeline.executors.runner import Step
from nra_writer.pipeline.interfaces import Built
from nra_writer.pipeline.plan import Plan
from nra_writer.publish.builds import publish_built
from nra_writer.publish.catalogue.entries import Published
from nra_writer.publish.targets.base import Target


def publishing(plan: Plan, built: Built, target: Target, *, replace: bool) -> Step[Published]:
    """Return the step that commits a built archive's root file and its catalogue entry to the target."""
    publish = partial(_publish, plan=plan, built=built, target=target, replace=replace)
    return Step(f"publish {plan.file_name}", publish, inputs=[built.root], is_transfer=True)


def _publish(context: BuildContext, plan: Plan, built: Built, target: Target, replace: bool) -> Published:
    root_on_this_machine = context.work.path / plan.context.work.name_of(built.root)
    return publish_built(plan, copy_with(built, root=root_on_this_machine), target, replace=replace)
