"""Registers the deployments for a work pool, whose workers then run them."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import WorkPool
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from nra_flows.serving.banner import banner
from nra_flows.serving.deployments import register
from nra_flows.serving.pages import all_pages
from nra_reader.errors import NraError, UsageError
from nra_reader.storage.addresses import public_address
from nra_writer.manifest.schedule import Schedule

# These variables say where things are and decide which schedules are on, so a run must see the values that `deploy`
# saw. None is secret.
_PLACE_VARIABLES = ("NRA_PUBLISH_TO", "NRA_MANIFESTS", "NRA_WORK")


def deploy(
    name: str,
    folder: str | None,
    secrets: Sequence[str],
    audit: Schedule | None,
    *,
    show: Callable[[str], None],
    warn: Callable[[str], None],
) -> bool:
    """Register every deployment for the work pool `name`, and print the banner. Return False if any was left out."""
    settings = get_current_settings()
    blocks = dict(_parse_secrets(secrets))
    try:
        with get_client(sync_client=True) as client:
            pool = _find_pool(client, name)
            variables = _job_variables(client, pool, folder, blocks)

            def apply(deployment: RunnerDeployment) -> UUID:
                deployment.work_pool_name = pool.name
                deployment.job_variables = _with_stored_variables(client, deployment, variables)
                return cast(UUID, deployment.apply())

            registered = register(client, audit, apply, pool=pool.name, warn=warn)
    except httpx.HTTPError as error:
        raise NraError(f"The Prefect server failed ({type(error).__name__}). See its log, then deploy again.") from None
    workers = {
        "Work pool": [f"{pool.name} ({pool.type})"],
        "Folder": [variables.get("working_dir", "the pool's own. A run resumes only if NRA_WORK is kept.")],
        "Secrets": [
            *(f"{variable} from the block {block}" for variable, block in blocks.items()),
            "Any other key or token comes from the worker's environment or its key folder, and not from .env.",
        ],
    }
    show(banner(public_address(settings.ui_url or settings.api.url or ""), registered, workers))
    show("Deployed. Start a run with `prefect deployment run NAME`.")
    return not registered.problems


def _parse_secrets(secrets: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the variable and the Secret block's name of each `--secret`. Refuse a name that looks like a key."""
    for secret in secrets:
        # No message repeats the option, in case it holds the secret itself.
        match = re.fullmatch(r"([A-Z_][A-Z0-9_]*)=([a-z0-9-]+)", secret.strip())
        if match is None or re.search("[0-9a-f]{40}", match[2]):
            raise UsageError(
                "--secret takes a variable and the name of a Secret block, such as HF_TOKEN=hub-token, "
                "and never the secret itself."
            )
        yield match[1], match[2]


def _find_pool(client: SyncPrefectClient, name: str) -> WorkPool:
    """Return the server's work pool of this name, or raise an error that lists the pools that it has."""
    pools: list[WorkPool] = all_pages(client.read_work_pools)
    for pool in pools:
        if pool.name == name:
            return pool
    raise UsageError(
        f"The server has no work pool {name!r} (it has: {', '.join(pool.name for pool in pools) or 'none'}). "
        "`prefect worker start --type process --pool NAME` makes one."
    )


def _job_variables(
    client: SyncPrefectClient, pool: WorkPool, folder: str | None, blocks: dict[str, str]
) -> dict[str, Any]:
    """Return the job variables that give a pool's runs their environment and their folder.

    `blocks` names a Secret block for each variable. Raise if a block is missing, or the pool cannot take a variable.
    """
    places = {name: os.environ.get(name, "").strip() for name in _PLACE_VARIABLES}
    environment = {name: value for name, value in places.items() if value}
    for variable, block in blocks.items():
        try:
            client.read_block_document_by_name(block, "secret", include_secrets=False)
        except ObjectNotFound:
            raise UsageError(
                f"The server has no Secret block of the name given for {variable}. Make it on Prefect's Blocks page."
            ) from None
        # The worker fills this in as it starts a run, so the deployment holds only the block's name.
        environment[variable] = f"{{{{ prefect.blocks.secret.{block} }}}}"
    pool_variables = pool.base_job_template.get("variables", {}).get("properties", {})
    for option, variable, wanted in (("--folder", "working_dir", folder), ("A run's settings", "env", environment)):
        if wanted and variable not in pool_variables:
            raise UsageError(
                f"{option} cannot be passed on: the job template of {pool.name} has no `{variable}`. "
                "Add that variable to it, or use a process pool."
            )
    if folder and not os.path.isabs(folder):
        raise UsageError("--folder is a path on the workers, so give all of it, from /.")
    job_variables: dict[str, Any] = {"env": environment}
    if "working_dir" in pool_variables:
        # Otherwise a process worker gives each run a temporary folder, and deletes its receipts and ./published.
        job_variables["working_dir"] = folder or os.getcwd()
    return job_variables


def _with_stored_variables(
    client: SyncPrefectClient, deployment: RunnerDeployment, variables: dict[str, Any]
) -> dict[str, Any]:
    """Return `variables` merged over the job variables that the server has for this deployment in the same pool.

    What a user has set in Prefect, such as an image or another variable, then survives a new `deploy`.
    """
    try:
        stored = client.read_deployment_by_name(deployment.full_name)
    except ObjectNotFound:
        return variables
    if stored.work_pool_name != deployment.work_pool_name:
        return variables
    stored_variables = stored.job_variables or {}
    stored_environment = stored_variables.get("env") or {}
    environment = {name: value for name, value in stored_environment.items() if name not in _PLACE_VARIABLES}
    return stored_variables | variables | {"env": environment | variables["env"]}
