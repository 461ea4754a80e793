"""What `serve` and `deploy` say: what will run, and what stands in its way."""

from collections import defaultdict
from collections.abc import Mapping
from importlib.util import find_spec

from nra_flows.runtime.notify import notify_url
from nra_flows.serving.deployments import Registered
from nra_flows.specs import DeploymentSpec
from nra_reader.errors import NraError
from nra_reader.format.keys import writing_key
from nra_reader.storage.addresses import is_hub
from nra_writer import publish


def banner(server: str, registered: Registered, workers: Mapping[str, list[str]] | None = None, login: str = "") -> str:
    """Return the table that `serve` and `deploy` print: the server, the deployments, and what is missing.

    `workers` are the rows about a work pool. They replace the rows about this machine, which then runs nothing. `login`
    says how to log in to the server's pages.
    """
    specs = registered.specs
    schedules = registered.schedules
    missing: list[str] = []
    rows = {"Server": [server], "Login": [login], "Target": _target_lines(specs, missing)}
    if workers:
        rows |= workers
    else:
        rows["Key"] = _key_lines(specs, missing)
        rows["Hub account"] = [_hub_account(specs, missing)]
        rows["Notify"] = ["NRA_NOTIFY_URL" if notify_url() else "nobody (NRA_NOTIFY_URL is not set)"]
        missing += _missing_extras(specs)
    rows |= {
        "Deployments": [", ".join(spec.name for spec in specs)],
        "Schedules": [f"{name}: {when}" for name, active in schedules.items() for when in active] or ["none is active"],
        "Paused": [", ".join(spec.name for spec in specs if spec.schedule and not schedules[spec.name])],
        "Not served": registered.problems,
        "Missing": missing,
    }
    lines = []
    for title, values in rows.items():
        heading = f"{title}:"
        for value in values:
            for line in value.splitlines():
                lines.append(f"{heading:<13}{line}")
                heading = ""
    return "\n".join(lines)


def _target_lines(specs: list[DeploymentSpec], missing: list[str]) -> list[str]:
    """Return the banner's lines about targets. Add a message to `missing` if a schedule has no target."""
    deployments_by_value = defaultdict(list)
    for spec in specs:
        if spec.flow != "audit":
            target = publish.open_target(spec.target or publish.default_target(None))
            deployments_by_value[target.address].append(spec.name)
    if any(spec.schedule and not spec.target for spec in specs):
        missing.append("A target. Schedules are paused until NRA_PUBLISH_TO, or a manifest's publish.to, is set.")
    return _most_common_first(deployments_by_value)


def _key_lines(specs: list[DeploymentSpec], missing: list[str]) -> list[str]:
    """Return the banner's lines about encryption keys. Add a message to `missing` for each key that is not found."""
    deployments_by_value = defaultdict(list)
    for spec in specs:
        if spec.manifest and spec.manifest.archive.encrypt:
            try:
                key = writing_key(spec.manifest.archive.key, may_create=False)
                deployments_by_value[f"fingerprint {key.fingerprint}"].append(spec.name)
            except NraError as error:
                if str(error) not in missing:
                    missing.append(str(error))
    return _most_common_first(deployments_by_value) or ["none"]


def _hub_account(specs: list[DeploymentSpec], missing: list[str]) -> str:
    """Return the name of the Hub account in use.

    Add a message to `missing` if its token fails, or is needed and absent.
    """
    needed = any(spec.target and is_hub(spec.target) for spec in specs)
    try:
        account = publish.hub_account()
    except NraError as error:
        missing.append(str(error))
        return "unknown"
    if needed and not account:
        missing.append("A Hub token that can write. Set HF_TOKEN, or run `hf auth login`.")
    return account or "none"


def _missing_extras(specs: list[DeploymentSpec]) -> list[str]:
    """Return a message for each optional package that a deployment needs and that is not installed."""
    on_dask = [spec.name for spec in specs if spec.manifest and spec.manifest.run.dask]
    if on_dask and not find_spec("prefect_dask"):
        return [f"The `dask` extra of nra-pipeline, for {', '.join(on_dask)}."]
    return []


def _most_common_first(deployments_by_value: Mapping[str, list[str]]) -> list[str]:
    """Return a line for each value: first the most common one alone, then the others with their deployments."""
    values = sorted(deployments_by_value, key=lambda value: -len(deployments_by_value[value]))
    return values[:1] + [f"{value}, for {', '.join(deployments_by_value[value])}" for value in values[1:]]
