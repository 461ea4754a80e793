"""Keeps the server's deployments and schedules in step with the manifests."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import version
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.client.schemas.sorting import DeploymentSort
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.types.entrypoint import EntrypointType

from nra_flows.runtime.notify import notify
from nra_flows.serving.pages import all_pages
from nra_flows.specs import DeploymentSpec, audit_spec, find_specs
from nra_writer.manifest.schedule import Schedule

_TAG = "nra-pipeline"
# A schedule whose slug starts with this comes from a manifest. Any other was added by a user.
_SLUG_PREFIX = "manifest-"


@dataclass
class Registered:
    """The deployments that were registered with the server, and a message for each that was not."""

    specs: list[DeploymentSpec] = field(default_factory=list)
    # Each deployment's flow by its id, and its active schedules by its name.
    flow_names: dict[UUID, str] = field(default_factory=dict)
    schedules: dict[str, list[str]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def register(
    client: SyncPrefectClient,
    audit: Schedule | None,
    apply: Callable[[RunnerDeployment], UUID],
    *,
    pool: str | None,
    warn: Callable[[str], object],
) -> Registered:
    """Register each manifest's deployment and schedule, and stop the schedules of those whose manifest is gone.

    The deployments are for the work pool `pool`, or for `serve` if that is None. `apply` stores one and returns its id.
    """
    specs, problems = find_specs()
    registered = Registered(problems=problems)
    ours = DeploymentFilter(tags=DeploymentFilterTags(all_=[_TAG]))
    stored: list[DeploymentResponse] = all_pages(
        client.read_deployments, deployment_filter=ours, sort=DeploymentSort.NAME_ASC
    )
    # Prefect cannot take a deployment out of a pool, so its workers and `serve` would both take its runs.
    pools_by_deployment = {
        deployment.name: deployment.work_pool_name for deployment in stored if deployment.work_pool_name and not pool
    }
    for spec in [*specs, audit_spec(specs, audit)]:
        if spec.name in pools_by_deployment:
            problems.append(
                f"{spec.name} is left to the work pool {pools_by_deployment[spec.name]}. To serve it here, first run "
                f"`prefect deployment delete {spec.flow}/{spec.name}`."
            )
            continue
        try:
            deployment_id = apply(deployment_of(spec))
            registered.schedules[spec.name] = set_schedule(client, deployment_id, spec)
        except (DeploymentApplyError, ValueError) as error:
            problems.append(f"{spec.name}: Prefect refused it: {error}")
        else:
            registered.specs.append(spec)
            registered.flow_names[deployment_id] = spec.flow
    orphans = [
        deployment
        for deployment in stored
        if deployment.id not in registered.flow_names and deployment.work_pool_name in (None, pool)
    ]
    for name in _retire(client, orphans):
        problem = f"{name} has no valid manifest any more, so its schedule has stopped."
        problems.append(problem)
        notify("not-served", name, problem, None, warn=warn)
    return registered


def deployment_of(spec: DeploymentSpec) -> RunnerDeployment:
    """Return Prefect's deployment for a spec. It has no schedules, since `set_schedule` manages those."""
    deployment = RunnerDeployment.from_flow(
        getattr(import_module(f"nra_flows.{spec.flow}"), spec.flow),
        spec.name,
        description=spec.description or None,
        parameters=dict(spec.parameters),
        tags=[_TAG],
        version=version("nra-pipeline"),
        # A file's path would not be found once the package is installed.
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    # Even an empty list would wipe out the schedules that the server has.
    deployment.model_fields_set.discard("schedules")
    return deployment


def set_schedule(client: SyncPrefectClient, deployment_id: UUID, spec: DeploymentSpec) -> list[str]:
    """Give the deployment its manifest's schedule, and return a description of each schedule that is active.

    A schedule that a user has switched on or off in Prefect stays so until the manifest's schedule changes, since its
    slug is a hash of the manifest's settings. Schedules that a user added are left alone.
    """
    slug = None
    if spec.schedule:
        settings = f"{spec.schedule.fields} {spec.schedule.timezone} {spec.is_on}"
        slug = _SLUG_PREFIX + hashlib.sha256(settings.encode()).hexdigest()[:8]
    schedules = []
    for schedule in client.read_deployment_schedules(deployment_id):
        if schedule.slug and schedule.slug.startswith(_SLUG_PREFIX) and schedule.slug != slug:
            client.delete_deployment_schedule(deployment_id, schedule.id)
        else:
            schedules.append(schedule)
    if spec.schedule and all(schedule.slug != slug for schedule in schedules):
        cron = CronSchedule(cron=spec.schedule.fields, timezone=spec.schedule.timezone)
        new_schedule = DeploymentScheduleCreate(schedule=cron, active=spec.is_on, slug=slug)
        schedules += client.create_deployment_schedules(deployment_id, [new_schedule])
    descriptions = []
    for timing in (schedule.schedule for schedule in schedules if schedule.active):
        if isinstance(timing, CronSchedule):
            descriptions.append(f"{timing.cron} ({timing.timezone or 'UTC'})")
        else:
            descriptions.append("as set in Prefect")
    return descriptions


def _retire(client: SyncPrefectClient, deployments: Collection[DeploymentResponse]) -> list[str]:
    """Delete the schedules that these deployments got from a manifest. Return the names of those that were on."""
    stopped = []
    for deployment in deployments:
        for schedule in deployment.schedules:
            if (schedule.slug or "").startswith(_SLUG_PREFIX):
                client.delete_deployment_schedule(deployment.id, schedule.id)
                if schedule.active:
                    stopped.append(deployment.name)
    return stopped
