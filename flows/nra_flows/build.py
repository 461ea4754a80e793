"""The build flow: from a manifest to a published archive."""

import dataclasses
from functools import partial
from pathlib import Path

import msgspec

import nra_writer
from nra_flows.options import configured, key_for, own_paths, work_folder
from nra_flows.results import published_result
from nra_flows.runtime.artifacts import shown_progress
from nra_flows.runtime.listener import Result
from nra_flows.runtime.redaction import hide_names
from nra_flows.runtime.run import is_served, nra_flow, say
from nra_flows.runtime.steps import run_step
from nra_flows.runtime.workers import needs_own_workers, task_executor
from nra_reader.files import make_private, write_whole
from nra_reader.progress import Progress
from nra_writer import publish
from nra_writer.pipeline import history
from nra_writer.pipeline.cleaning import clean_up, force_rebuild
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.executors.choice import runner_for
from nra_writer.pipeline.interfaces import Built, VolumeStore
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.state.places import locked
from nra_writer.publish.steps import publishing
from nra_writer.sources import notes_of


@nra_flow
def build(
    manifest: str,
    to: str | None = None,
    work: str | None = None,
    limit: int | None = None,
    workers: int | None = None,
    dask: str | None = None,
    disk_budget: int | str | None = None,
    volume_size: int | str | None = None,
    max_rejected: int | str | None = None,
    check: str | None = None,
    encrypt: bool | None = None,
    opaque_names: bool | None = None,
    revision: str | None = None,
    replace: bool = False,
    force: bool = False,
    depends_on: list[str] | None = None,
) -> Result:
    """Fetch a manifest's source, then write, verify and publish its archive. An option overrides the manifest."""
    settings = configured(
        manifest,
        workers=workers,
        dask=dask,
        disk_budget=disk_budget,
        volume_size=volume_size,
        max_rejected=max_rejected,
        check=check,
        encrypt=encrypt,
        opaque_names=opaque_names,
        revision=revision,
        depends_on=depends_on,
    )
    target = publish.open_target(publish.default_target(settings, to))
    key = key_for(settings, may_create=not (is_served() or target.remote), announce=say)
    folder = work_folder(work, settings.name, limit)
    if settings.archive.hides_names:
        hide_names()
    with locked(folder):
        if force:
            force_rebuild(folder)
        list_source = partial(
            publish.plan_for, target, settings, folder, key, limit=limit, exclude=own_paths(folder, target)
        )
        plan = run_step("list the source", list_source, first_contact=True)
        run_step("check the target", partial(publish.check_target, plan, target, replace=replace), first_contact=True)
        up_to_date = run_step("compare recipes", partial(publish.already_published, plan, target))
        if up_to_date:
            clean_up(plan)
            return _result(plan, target, up_to_date, built=None)
        for warning in history.warnings(plan, plan.file_name):
            say(warning)
        with task_executor(plan, target) as executor, shown_progress(f"build {settings.name}") as on_progress:

            def build_one(step: Plan, store: VolumeStore) -> Built:
                """Run the build of the source, or that of one layer of the manifest's edits."""
                if not needs_own_workers(step):
                    return run_build(step, executor, store, on_progress=on_progress)
                with task_executor(step, target) as own_executor:
                    return run_build(step, own_executor, store, on_progress=on_progress)

            built = publish.build_for(plan, target, build_one)
            _report_path(plan).unlink(missing_ok=True)
            on_progress(Progress("publishing and reading back", 1, 1, 0))
            published = runner_for(plan.context, executor).run(publishing(plan, built, target, replace=replace))
        clean_up(plan)
        return _result(plan, target, published, built)


def _result(plan: Plan, target: publish.Target, published: publish.Published, built: Built | None) -> Result:
    """Write the archive's report, and return the flow's result. `built` is None if the target was up to date."""
    report = _write_report(plan, published)
    if built:
        summary = built.summary
        remarks = built.remarks
        notes = summary.source_notes
        # The notes name files and classes, so they go in the private lines, which Prefect never gets.
        lines = [str(msgspec.structs.replace(summary, source_notes=[]))]
    else:
        summary = published.summary
        remarks = None
        notes = notes_of(plan.listing)
        lines = []
    lines.append(str(published))
    if remarks:
        lines.append(f"What was left out or found odd is listed in {remarks}")
    if report:
        lines.append(f"The report is {report}")
    facts = {"remarks": remarks and str(remarks), "report": report and str(report), "source_notes": notes}
    result = published_result(published, target, "\n".join(lines), msgspec.to_builtins(summary) | facts)
    return dataclasses.replace(result, private_lines=tuple(notes))


def _report_path(plan: Plan) -> Path:
    """Return the path of the HTML report. It lies beside the build's work folder, which a success clears."""
    return plan.work.with_name(f"{plan.file_name.removesuffix('.nra')}.report.html")


def _write_report(plan: Plan, published: publish.Published) -> Path | None:
    """Write the published archive's HTML report, unless a valid one exists, and return its path.

    Return None if the manifest asks for no report.
    """
    if plan.manifest.quality.report == "none":
        return None

    def write() -> None:
        from nra_writer.quality.report import make_report, render_html

        key = plan.manifest.archive.key if plan.key_fingerprint else None
        with nra_writer.open(published.address, key=key) as archive:
            report = make_report(archive, name=plan.file_name, thorough=plan.manifest.quality.thorough)
            write_whole(path, render_html(report).encode(), private=True)

    path = _report_path(plan)
    # A purge that ran elsewhere could not remove this report, which may show the purged samples.
    if not path.exists() or published.entry.purged:
        run_step("report on the archive", write)
    make_private(path)
    return path
