"""What Prefect is told of a run that hides names.

No message is filtered. Each text here is built anew from fixed words, counts, and names that the catalogue shows too.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from nra_flows.runtime.listener import Result
from nra_reader import errors
from nra_reader.storage import volume_folder
from nra_reader.storage.addresses import is_hub
from nra_reader.units import counted, format_size

# Whether the current run may have met a key, a file name, a split or a label that its archive hides.
HIDES_NAMES = ContextVar("hides_names", default=False)
SEE_THE_OUTPUT = (
    "The whole message may hold names that an archive hides. It is in the output of the command, `serve` or the worker."
)
# The first class that fits an error describes it.
_KINDS_OF_ERROR = (
    (errors.TransientError, "A server or the network failed."),
    (errors.UsageError, "The manifest, an option or a setting is wrong."),
    (errors.DamagedShardError, "A shard of the source is damaged."),
    (errors.SourceError, "The source cannot be read."),
    (errors.StorageError, "A file or a server cannot be read or written."),
    (errors.EncryptionKeyError, "An encryption key is missing or wrong."),
    (errors.ArchiveError, "An archive is damaged or cannot be opened."),
    (errors.BrokenRuleError, "The source breaks a rule of the build, such as its limit on rejected samples."),
    (errors.UserCodeError, "The manifest's own code raised an error."),
    (errors.PublishError, "The target refused the archive, or does not hold what was sent."),
    (errors.NraError, "The work cannot go on."),
)
_HARMLESS_FACTS = ("status", "target", "archive", "commit", "tag", "samples", "stale_copy", "stale")
_COUNTS = ("rejected", "skipped", "dropped")


def hide_names() -> None:
    """Keep the rest of this run's messages from Prefect. A flow calls this before it reads a source or an archive."""
    HIDES_NAMES.set(True)


def redacted_error(error: Exception) -> Exception:
    """Return an error that tells only the kind of `error`."""
    for kind, description in _KINDS_OF_ERROR:
        if isinstance(error, kind):
            return kind(f"{description} {SEE_THE_OUTPUT}")
    return RuntimeError(f"An unexpected {type(error).__name__}. {SEE_THE_OUTPUT}")


def redacted_result(result: Result) -> Result:
    """Return `result` with only its harmless facts, and a text that is made from them."""
    value = result.value
    facts = {name: value[name] for name in _HARMLESS_FACTS if name in value}
    if "targets" in value:
        lines = []
        facts["problems"] = []
        for report in value["targets"]:
            problems = _audit_problems(report)
            lines += [_audit_verdict(report), *(f"  {problem}" for problem in problems)]
            facts["problems"] += problems
    elif "archive" in value:
        lines = _archive_lines(value)
    elif "status" in value and "tag" in value:
        verdict = "is released now" if value["status"] == "published" else "was released already"
        lines = [f"{value['tag']} {verdict} in {value['target']}."]
    else:
        lines = [f"The run ended as {result.state}."]
    if is_hub(value.get("target", "")) and not value.get("pushed_to_hub"):
        lines.append("Nothing was pushed to the Hub.")
    if not result.ok:
        lines.append(SEE_THE_OUTPUT)
    return Result("\n".join(lines), facts, result.state, result.ok, result.event)


def _archive_lines(value: Mapping[str, Any]) -> list[str]:
    """Return the summary of a published archive, made only from its counts, its size and its address."""
    left_out = ", ".join(f"{value[name]:,} {name}" for name in _COUNTS)
    archive = f"{value['archive']} ({format_size(value['archive_bytes'])})"
    lines = [f"{counted(value['samples'], 'sample')}: {left_out}"]
    if value["status"] == "published":
        lines.append(f"Published {archive}.")
    else:
        lines.append(f"{archive} is up to date.")
    if value["stale_copy"]:
        lines.append(f"The plain copy {value['stale_copy']} is behind it.")
    return lines


def _audit_verdict(report: Mapping[str, Any]) -> str:
    """Return one sentence on how the audit of a target went, with counts and no sample's name."""
    if "archives" not in report:
        return f"{report['target']} could not be audited."
    verdict = "all is well" if report["ok"] else counted(len(report["problems"]), "problem")
    return f"Audited {counted(len(report['archives']), 'archive')} in {report['target']}: {verdict}."


def _audit_problems(report: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each archive that has a problem. The problem's own text may name a sample."""
    return [
        f"{file} has a problem."
        for file in report.get("archives", ())
        if any(problem.startswith((file, volume_folder(file))) for problem in report["problems"])
    ]
