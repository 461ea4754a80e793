"""The release flow: build a set of archives, publish them together, and tag them."""

from functools import partial

import msgspec

from nra_flows.options import own_paths, with_options, work_folder
from nra_flows.results import sent_result
from nra_flows.runtime.artifacts import shown_progress
from nra_flows.runtime.listener import Result, current_listener
from nra_flows.runtime.redaction import hide_names
from nra_flows.runtime.run import is_served, nra_flow, say
from nra_flows.runtime.steps import run_step
from nra_flows.runtime.workers import task_executor
from nra_writer import publish
from nra_writer.pipeline import history
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.interfaces import Built, VolumeStore
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.tasks.layer_rows import column_called_by
from nra_writer.publish.releases.plan import manifests_of


@nra_flow
def release(
    name: str,
    tag: str,
    to: str | None = None,
    work: str | None = None,
    workers: int | None = None,
    dask: str | None = None,
    disk_budget: int | str | None = None,
    replace: bool = False,
    rebuild: bool = False,
) -> Result:
    """Build a release's archives and publish them together under a tag, or rebuild a tag and compare the bytes."""
    settings = publish.load_release(name)
    target = publish.open_target(publish.default_target(settings, to))
    # A rebuild takes its settings from the catalogue, and not from today's manifests.
    if rebuild or any(manifest.archive.hides_names for manifest in manifests_of(settings)):
        hide_names()

    def build_one(plan: Plan, store: VolumeStore) -> Built:
        """Build one archive of the release on the workers, and make sure that its root file is on this machine."""
        say(f"Building {plan.file_name}", harmless=True)
        # A column may have its own number of workers.
        own_workers = plan.manifest.run.workers if column_called_by(plan.listing.shards) else None
        if not rebuild:
            for warning in history.warnings(plan, plan.file_name):
                say(warning)
        plan = msgspec.structs.replace(
            plan,
            manifest=with_options(plan.manifest, workers=own_workers or workers, dask=dask, disk_budget=disk_budget),
        )
        with (
            task_executor(plan, None if rebuild else target) as executor,
            shown_progress(f"build {plan.file_name}") as on_progress,
        ):
            built = run_build(plan, executor, store, on_progress=on_progress)
        for line in built.summary.source_notes:
            # These notes name files and classes. `say` would also write them to Prefect's log.
            current_listener().note(line)
        # The release is published from this machine.
        (root,) = plan.context.work.local_copies([built.root])
        return msgspec.structs.replace(built, root=root)

    purpose = "rebuild" if rebuild else "release"
    folder = work_folder(work, f"{purpose}-{settings.name}")
    exclude = own_paths(folder, target)
    if rebuild:
        compare = partial(publish.rebuild_release, settings, tag, target, folder, build_one, exclude=exclude)
        rebuilt = run_step(f"rebuild {tag}", compare)
        state = "Completed" if rebuilt.ok else "Differs"
        return Result(str(rebuilt), msgspec.to_builtins(rebuilt), state, rebuilt.ok)
    make = partial(
        publish.make_release,
        settings,
        tag,
        target,
        folder,
        build_one,
        exclude=exclude,
        replace=replace,
        may_create_key=not (is_served() or target.remote),
        announce=say,
    )
    released = run_step(f"release {tag}", make)
    value = msgspec.to_builtins(released) | {"tag": released.record.tag}
    return sent_result(released.changed, target, str(released), value)
