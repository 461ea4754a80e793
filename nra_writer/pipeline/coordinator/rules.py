"""The manifest's conditions on what a build finds."""

import json
from itertools import islice
from pathlib import Path

from nra_reader.errors import BrokenRuleError, SourceError
from nra_reader.format.records import Contents
from nra_reader.storage.addresses import public_address
from nra_reader.units import counted
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.state.receipts import RecordCounts

# While shards are left, the number of records is an estimate. It must be wrong by this much to fail a good build.
_BENEFIT_OF_THE_DOUBT = 2


def has_too_many_rejects(plan: Plan, counts: RecordCounts, share_read: float) -> bool:
    """Return whether the rejects so far are past the manifest's limit, with `share_read` of the source read.

    Until all of it is read, the limit is taken from a generous estimate of the total, so a bad start fails no good
    build.
    """
    records = counts.samples + counts.rejected + counts.dropped
    if share_read < 1:
        records = int(_BENEFIT_OF_THE_DOUBT * records / max(share_read, 1e-9))
    return counts.rejected > plan.manifest.rejects_allowed(records)


def too_many_rejects(plan: Plan, counts: RecordCounts, remarks: Path | None) -> BrokenRuleError:
    """Return the error for a build whose rejects are past the limit, with the first few as examples."""
    limit = "10 or 1%" if plan.manifest.max_rejected is None else plan.manifest.max_rejected
    records = counts.samples + counts.rejected + counts.dropped
    return BrokenRuleError(
        f"{plan.manifest.name}: {counts.rejected:,} of the {records:,} samples "
        f"read were rejected, past the limit of {limit}.{_examples(remarks)}\n"
        f"All are listed in {remarks}. Mend the source, or raise --max-rejected (max_rejected in a manifest).",
        path=str(remarks),
    )


def require_samples(plan: Plan, counts: RecordCounts, remarks: Path | None) -> None:
    """Raise if the build has stored no sample at all."""
    if not counts.samples:
        where = ", ".join(map(public_address, plan.manifest.source.paths[:3])) or plan.listing.origin
        raise SourceError(
            f"{where} gave no samples: it is "
            f"empty, or all of it was left out.{_examples(remarks)}\nCheck the source and the manifest's settings."
        )


def require_expected(plan: Plan, contents: Contents) -> None:
    """Raise if the archive's contents differ from the manifest's `expect` section, and name every difference."""
    expect = plan.manifest.expect
    totals = contents.totals
    label = plan.listing.features.get(plan.listing.label_field or "", {})
    # The manifest describes the source, which may or may not still have the samples that were purged.
    erased = plan.context.erased.samples if plan.context.erased else 0
    samples = totals.samples
    if expect.samples and 0 <= expect.samples - totals.samples <= erased:
        samples = expect.samples
    differences = []
    for setting, noun, expected, actual in (
        ("samples", "sample", expect.samples, samples),
        ("labels", "label", expect.labels, len(label.get("names", ()))),
        ("tensors", "tensor", expect.tensors, totals.tensors),
    ):
        if expected is not None and expected != actual:
            differences.append(f"{counted(actual, noun)}, and expect.{setting} is {expected:,}")
    if totals.samples + erased < (expect.min_samples or 0):
        differences.append(f"{counted(totals.samples, 'sample')}, and expect.min_samples is {expect.min_samples:,}")
    if expect.splits is not None and not _short_by_at_most(erased, contents.splits, expect.splits):
        differences.append(f"the splits {contents.splits}, and expect.splits is {expect.splits}")
    fields_with_values = {name for name, (_, count) in contents.fields.items() if count}
    absent = [name for name in expect.fields or () if name not in fields_with_values]
    if absent:
        differences.append(f"the fields {', '.join(contents.fields)}, and expect.fields also has {', '.join(absent)}")
    if differences:
        rejected = f" {totals.rejected:,} were rejected: see {plan.context.work.remarks}." if totals.rejected else ""
        raise BrokenRuleError(
            f"{plan.manifest.name}: the build found {'; '.join(differences)}.{rejected}\n"
            "Nothing was published. If the source has changed on purpose, correct `expect` in the manifest.",
            path=str(plan.context.work.remarks) if rejected else "",
        )


def _short_by_at_most(allowed: int, actual: dict[str, int], expected: dict[str, int]) -> bool:
    """Return whether no split has more samples than expected, and the splits together lack at most `allowed`."""
    lacking = [expected.get(split, 0) - actual.get(split, 0) for split in actual.keys() | expected.keys()]
    return min(lacking, default=0) >= 0 and sum(lacking) <= allowed


def _examples(remarks: Path | None) -> str:
    """Return the first three rejects in the list of remarks, each on a line of its own, for an error message."""
    if remarks is None:
        return ""
    with remarks.open("rb") as file:
        rejected = list(islice((line for line in map(json.loads, file) if line["what"] == "rejected"), 3))
    return "".join(f"\n  {line['key']}: {line['reason']}" for line in rejected)
