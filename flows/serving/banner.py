"""What `serve` says at the start: what it will do, and what stands in its way."""

from collections import defaultdict
from collections.abc import Mapping
from importlib.util import find_spec

from flows.offers import Offer
from flows.runtime.notify import notify_url
from nra_writer import publish
from nra_writer.archive.keys import writing_key
from nra_writer.errors import NraError


def banner(server: str, offers: list[Offer], schedules: Mapping[str, list[str]], problems: list[str]) -> str:
    missing: list[str] = []
    rows = {
        "Server": [server],
        "Target": _targets(offers, missing),
        "Key": _keys(offers, missing),
        "Hub account": [_hub_account(offers, missing)],
        "Notify": ["NRA_NOTIFY_URL" if notify_url() else "nobody (NRA_NOTIFY_URL is not set)"],
        "Deployments": [", ".join(offer.name for offer in offers)],
        "Schedules": [f"{name}: {when}" for name, active in schedules.items() for when in active] or ["none is active"],
        "Paused": [", ".join(offer.name for offer in offers if offer.schedule and not schedules[offer.name])],
        "Not served": problems,
        "Missing": missing + _extras(offers),
    }
    lines = []
    for title, values in rows.items():
        for number, line in enumerate(line for value in values for line in value.splitlines()):
            lines.append(f"{'' if number else title + ':':<13}{line}")
    return "\n".join(lines)


def _targets(offers: list[Offer], missing: list[str]) -> list[str]:
    users = defaultdict(list)
    for offer in offers:
        if offer.flow != "audit":
            users[publish.open_target(offer.target or publish.default_target(None)).address].append(offer.name)
    if any(offer.schedule and not offer.target for offer in offers):
        missing.append("A target. Schedules are paused until NRA_PUBLISH_TO, or a manifest's publish.to, is set.")
    return _grouped(users)


def _keys(offers: list[Offer], missing: list[str]) -> list[str]:
    users = defaultdict(list)
    for offer in offers:
        if offer.manifest and offer.manifest.archive.encrypt:
            try:
                key = writing_key(offer.manifest.archive.key, may_create=False)
                users[f"fingerprint {key.fingerprint}"].append(offer.name)
            except NraError as error:
                if str(error) not in missing:
                    missing.append(str(error))
    return _grouped(users) or ["none"]


def _hub_account(offers: list[Offer], missing: list[str]) -> str:
    needed = any(offer.target and publish.open_target(offer.target).remote for offer in offers)
    try:
        account = publish.hub_account()
    except NraError as error:
        missing.append(str(error))
        return "unknown"
    if needed and not account:
        missing.append("A Hub token that can write. Set HF_TOKEN, or run `hf auth login`.")
    return account or "none"


def _extras(offers: list[Offer]) -> list[str]:
    on_dask = [offer.name for offer in offers if offer.manifest and offer.manifest.run.dask]
    if on_dask and not find_spec("prefect_dask"):
        return [f"The `dask` extra of nra-pipeline, for {', '.join(on_dask)}."]
    return []


def _grouped(users: Mapping[str, list[str]]) -> list[str]:
    """The most common value alone, then the others with who uses them."""
    values = sorted(users, key=lambda value: -len(users[value]))
    return values[:1] + [f"{value}, for {', '.join(users[value])}" for value in values[1:]]
