"""The audit flow: verify again what is published."""

from functools import partial
from typing import Any, Literal

import msgspec

from nra_flows.runtime.artifacts import shown_progress
from nra_flows.runtime.listener import Result
from nra_flows.runtime.redaction import hide_names
from nra_flows.runtime.run import AUDIT_FAILED, nra_flow
from nra_flows.runtime.steps import run_step
from nra_flows.specs import find_specs, targets_of
from nra_reader.errors import NraError, UsageError
from nra_writer import publish


@nra_flow
def audit(to: str | None = None, level: Literal["structure", "sample", "full"] = "sample") -> Result:
    """Check a target's files against its catalogue, and verify its archives. Default: every manifest's target."""
    hide_names()
    found_damage = False
    lines: list[str] = []
    reports: list[dict[str, Any]] = []
    if to:
        addresses = [to]
    else:
        specs, _ = find_specs()
        addresses = targets_of(specs)
    for address in addresses:
        target = publish.open_target(address)
        try:
            with shown_progress("audit") as on_progress:
                check = partial(publish.audit, target, level, on_progress=on_progress)
                findings = run_step(f"audit {target.address}", check, first_contact=True)
        except UsageError:
            raise
        except NraError as error:
            # The other targets still get their turn.
            lines.append(f"{target.address} could not be audited. {error}")
            reports.append({"target": target.address, "ok": False, "problems": [str(error)]})
        else:
            found_damage |= not findings.ok
            # An empty target that the user named is mistyped or not mounted. A schedule's target may just be new.
            if to and not findings.archives and findings.ok:
                findings.ok = False
                findings.problems = ["Nothing is published there. Check the target's name."]
            lines.append(str(findings))
            reports.append(msgspec.to_builtins(findings) | {"target": target.address, "ok": findings.ok})
    ok = all(report["ok"] for report in reports)
    value = {
        "ok": ok,
        "problems": [problem for report in reports for problem in report["problems"]],
        "stale": [file for report in reports for file in report.get("stale", ())],
        "targets": reports,
    }
    state = "Completed" if ok else AUDIT_FAILED
    event = "damage-found" if found_damage else None
    return Result("\n".join(lines), value, state, ok, event)
