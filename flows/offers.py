"""What `serve` offers: a build for each manifest, each release, and the audit."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from nra_writer import publish
from nra_writer.errors import NraError, UsageError
from nra_writer.manifest import load_manifest
from nra_writer.manifest.base import Name
from nra_writer.manifest.load import available
from nra_writer.manifest.schedule import Schedule
from nra_writer.manifest.schema import Manifest


@dataclass(frozen=True)
class Offer:
    flow: str
    name: str
    description: str
    parameters: dict[str, str] = field(default_factory=dict)
    schedule: Schedule | None = None
    # None when no target is set, so that ./published is used and the schedule is paused.
    target: str | None = None
    manifest: Manifest | None = None

    @property
    def is_on(self) -> bool:
        return bool(self.schedule and self.schedule.active and self.target)


def find_offers() -> tuple[list[Offer], list[str]]:
    """The builds and releases, and what is wrong with the manifests that are left out."""
    offers, problems = [], []
    for folder, make in (("", _build), ("releases", _release)):
        for name, path in available(folder).items():
            try:
                _check_name(name, path)
                offers.append(make(name))
            except (NraError, OSError) as error:
                problems.append(str(error) if path.name in str(error) else f"{path}: {error}")
    return offers, problems


def audit_offer(offers: list[Offer], schedule: Schedule | None) -> Offer:
    target = next((offer.target for offer in offers if offer.target), None)
    return Offer("audit", "audit", "Verify what is published.", {}, schedule, target)


def targets_of(offers: list[Offer]) -> list[str]:
    return sorted({offer.target or publish.default_target(None) for offer in offers})


def _build(name: str) -> Offer:
    manifest = load_manifest(name)
    target = _checked(publish.chosen_target(manifest))
    return Offer(
        "build", f"build-{name}", manifest.description, {"manifest": name}, manifest.schedule, target, manifest
    )


def _release(name: str) -> Offer:
    release = publish.load_release(name)
    target = _checked(publish.chosen_target(release))
    return Offer("release", f"release-{name}", release.description, {"name": name}, None, target)


def _checked(target: str | None) -> str | None:
    if target:
        publish.open_target(target)
    return target


def _check_name(name: str, path: Path) -> None:
    try:
        msgspec.convert(name, Name)
    except msgspec.ValidationError:
        raise UsageError(
            f"{path}: a deployment cannot be named after this file. Rename it with letters, digits, . _ and - only."
        ) from None
