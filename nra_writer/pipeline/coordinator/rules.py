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
    if not counts.samples:
        where = ", ".join(map(public_address, plan.manifest.source.paths[:3])) or plan.listing.origin
        raise SourceError(
            f"{where} gave no samples: it is "
            f"empty, or all of it was left out.{_examples(remarks)}\nCheck the source and the manifest's settings."
        )


def require_expected(plan: Plan, contents: Contents) -> None:
    expect, totals = plan.manifest.expect, contents.totals
    label = plan.listing.features.get(plan.listing.label_field or "", {})
    # The manifest describes the source, which may or may not still have the samples that were purged.
    erased = plan.context.erased.samples if plan.context.erased else 0
    samples = expect.samples if expect.samples and 0 <= expect.samples - totals.samples <= erased else totals.samples
    wrong = [
        f"{counted(found, noun)}, and expect.{key} is {wanted:,}"
        for key, noun, wanted, found in (
            ("samples", "sample", expect.samples, samples),
            ("labels", "label", expect.labels, len(label.get("names", ()))),
            ("tensors", "tensor", expect.tensors, totals.tensors),
        )
        if wanted not in (None, found)
    ]
    if totals.samples + erased < (expect.min_samples or 0):
        wrong.append(f"{counted(totals.samples, 'sample')}, and expect.min_samples is {expect.min_samples:,}")
    if expect.splits is not None and not _short_by_at_most(erased, contents.splits, expect.splits):
        wrong.append(f"the splits {contents.splits}, and expect.splits is {expect.splits}")
    if absent := [name for name in expect.fields or () if not contents.fields.get(name, ("", 0))[1]]:
        wrong.append(f"the fields {', '.join(contents.fields)}, and expect.fields also has {', '.join(absent)}")
    if wrong:
        rejected = f" {totals.rejected:,} were rejected: see {plan.context.work.remarks}." if totals.rejected else ""
        raise BrokenRuleError(
            f"{plan.manifest.name}: the build found {'; '.join(wrong)}.{rejected}\n"
            "Nothing was published. If the source has changed on purpose, correct `expect` in the manifest.",
            path=str(plan.context.work.remarks) if rejected else "",
        )


def _short_by_at_most(allowed: int, found: dict[str, int], wanted: dict[str, int]) -> bool:
    lacking = [wanted.get(split, 0) - found.get(split, 0) for split in found.keys() | wanted.keys()]
    return min(lacking, default=0) >= 0 and sum(lacking) <= allowed


def _examples(remarks: Path | None) -> str:
    if remarks is None:
        return ""
    with remarks.open("rb") as file:
        rejected = list(islice((line for line in map(json.loads, file) if line["what"] == "rejected"), 3))
    return "".join(f"\n  {line['key']}: {line['reason']}" for line in rejected)
