"""What `serve` and `deploy` offer: a build for each manifest, each release, and the audit."""

from dataclasses import dataclass, field

import msgspec

from nra_reader.errors import NraError, UsageError
from nra_writer import publish
from nra_writer.manifest import load_manifest
from nra_writer.manifest.base import Name
from nra_writer.manifest.load import available
from nra_writer.manifest.schedule import Schedule
from nra_writer.manifest.schema import Manifest
from nra_writer.publish.releases.plan import DATE


@dataclass(frozen=True)
class DeploymentSpec:
    """One deployment that Prefect should have: its flow, its parameters and its schedule."""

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
        """Return whether the schedule should be active. A deployment with no target stays paused."""
        return bool(self.schedule and self.schedule.active and self.target)


def find_specs() -> tuple[list[DeploymentSpec], list[str]]:
    """Return a spec for each valid manifest and release file, and a message for each file that is invalid."""
    specs = []
    problems = []
    for folder, spec_of in (("", _build_spec), ("releases", _release_spec)):
        for name, path in available(folder).items():
            try:
                _check_name(name)
                specs.append(spec_of(name))
            except (NraError, OSError) as error:
                names_the_file = getattr(error, "path", "") == str(path)
                prefix = "" if names_the_file else f"{path}: "
                problems.append(f"{prefix}{error}")
    return specs, problems


def audit_spec(specs: list[DeploymentSpec], schedule: Schedule | None) -> DeploymentSpec:
    """Return the spec of the audit's deployment. Its schedule is active only if one of `specs` has a target."""
    target = next((spec.target for spec in specs if spec.target), None)
    return DeploymentSpec("audit", "audit", "Verify what is published.", {}, schedule, target)


def targets_of(specs: list[DeploymentSpec]) -> list[str]:
    """Return the distinct targets that these deployments publish to, with the default for any that names none."""
    return sorted({spec.target or publish.default_target(None) for spec in specs})


def _build_spec(name: str) -> DeploymentSpec:
    """Return the spec of the deployment that builds the manifest `name`."""
    manifest = load_manifest(name)
    target = _validated_target(publish.chosen_target(manifest))
    return DeploymentSpec(
        "build", f"build-{name}", manifest.description, {"manifest": name}, manifest.schedule, target, manifest
    )


def _release_spec(name: str) -> DeploymentSpec:
    """Return the spec of the deployment that makes the release `name`. A scheduled release is tagged by date."""
    release = publish.load_release(name)
    target = _validated_target(publish.chosen_target(release))
    parameters = {"name": name}
    if release.schedule:
        parameters["tag"] = DATE
    return DeploymentSpec("release", f"release-{name}", release.description, parameters, release.schedule, target)


def _validated_target(target: str | None) -> str | None:
    """Return `target` unchanged, or raise if it is not a valid target's address."""
    if target:
        publish.open_target(target)
    return target


def _check_name(name: str) -> None:
    """Raise unless a deployment can be named after the manifest file with this name."""
    try:
        msgspec.convert(name, Name)
    except msgspec.ValidationError:
        raise UsageError(
            "a deployment cannot be named after this file. Rename it with letters, digits, . _ and - only."
        ) from None
