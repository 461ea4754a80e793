"""`pack --dry-run`: how a source would be read, and its first samples."""

import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Struct

from nra_reader.errors import explain_os_error
from nra_reader.format.values import is_array
from nra_reader.storage.addresses import public_address
from nra_reader.text import decode_text
from nra_reader.units import counted, format_size
from nra_writer.manifest import Manifest
from nra_writer.net import telemetry
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.tasks.convert import records_of
from nra_writer.sample import Blob, Reject, Sample, Skip
from nra_writer.sources import decided_and_listed, notes_of
from nra_writer.sources.download import fetch

_SAMPLES = 3
_RECORDS_LOOKED_AT = 1000
_CHARACTERS = 80
# These kinds of shard can be read from a remote file by byte ranges, with no download.
_KINDS_READ_BY_RANGES = ("folder", "table", "text", "arrays")


class PackPreview(Struct):
    """How `pack` would read a source, with its first samples as short texts."""

    read_as: list[str]
    # The `source` section of a manifest that reads it the same.
    source: dict[str, Any]
    shards: int
    source_bytes: int
    # What the listing itself rejects or notices, by reason, with the count and the first key of each.
    rejected: dict[str, tuple[int, str]]
    notices: dict[str, tuple[int, str]]
    samples: list[dict[str, str]]

    def __str__(self) -> str:
        lines = [*self.read_as, f"{format_size(self.source_bytes)} in {counted(self.shards, 'shard')}."]
        for title, counts in (("Rejected", self.rejected), ("Noticed", self.notices)):
            lines += [f"{title}: {why}: {count:,}, such as {key}" for why, (count, key) in islice(counts.items(), 10)]
        lines += ["", "The first samples:"]
        for sample in self.samples:
            lines += [f"  {value}" if name == "__key__" else f"    {name}: {value}" for name, value in sample.items()]
        lines += ["", "As a manifest:", "  source:"]
        lines += [f"    {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in self.source.items()]
        return "\n".join([*lines, "", "Nothing was written."])


def preview_pack(manifest: Manifest, transform: str | None, reading: int | None = None) -> PackPreview:
    """Return how the manifest's source would be read, and its first samples. No archive is written.

    The first shard of a remote source is downloaded to a temporary folder, unless byte ranges will do.
    """
    try:
        with telemetry.off, tempfile.TemporaryDirectory(prefix="nra-preview-") as folder:
            return _preview(manifest, transform, reading, Path(folder))
    except OSError as error:
        raise explain_os_error(error) from None


def _preview(manifest: Manifest, transform: str | None, reading: int | None, folder: Path) -> PackPreview:
    """Plan the build in the temporary `folder`, read its first samples, and count the remarks by reason."""
    decided = None if manifest.source.is_users else decided_and_listed(manifest.source, reading=reading)
    plan = plan_build(manifest, folder, None, listing=decided.listing if decided else None, transform=transform)
    listing = plan.listing
    samples, shard_remarks = _first_samples(plan, folder)
    rejected: dict[str, tuple[int, str]] = {}
    notices: dict[str, tuple[int, str]] = {}
    for remark in [*listing.remarks, *shard_remarks]:
        reason = getattr(remark, "reason", None) or getattr(remark, "topic", None)
        if reason:
            counts = rejected if isinstance(remark, Reject) else notices
            count, first_key = counts.get(reason, (0, remark.key))
            counts[reason] = count + 1, first_key
    source: dict[str, Any] = decided.candidate.as_manifest() if decided else {"kind": manifest.source.kind}
    source["path"] = [public_address(path) for path in manifest.source.paths]
    size = sum(shard.size for shard in listing.shards)
    read_as = [*listing.read_as, *notes_of(listing, shard_remarks)]
    return PackPreview(read_as, source, len(listing.shards), size, rejected, notices, samples)


def _first_samples(plan: Plan, folder: Path) -> tuple[list[dict[str, str]], list[Reject | Skip]]:
    """Return the first samples of the first shard as short texts, and what was rejected or skipped before them."""
    shard = plan.listing.shards[0]
    downloaded: dict[str, Path] = {}
    for download in shard.downloads:
        if download.packed_size is not None or shard.kind not in _KINDS_READ_BY_RANGES:
            path = folder / str(len(downloaded))
            fetch(download, path)
            downloaded[download.address] = path
    samples = []
    remarks: list[Reject | Skip] = []
    for record in islice(records_of(plan.context, shard, downloaded), _RECORDS_LOOKED_AT):
        if isinstance(record, Sample):
            sample = {"__key__": record.key}
            for name, value in record.fields.items():
                label_names = plan.listing.features.get(name, {}).get("names") or []
                sample[name] = _describe_value(value, label_names)
            samples.append(sample)
            if len(samples) == _SAMPLES:
                break
        elif isinstance(record, Reject | Skip):
            remarks.append(record)
    return samples, remarks


def _describe_value(value: Any, label_names: list[str]) -> str:
    """Return a short text for a value: a file's kind and size, an array's shape, a label's name, or else its repr."""
    if isinstance(value, Blob):
        if value.kind == "text":
            return _describe_value(decode_text(value.read()[: 4 * _CHARACTERS], errors="replace"), [])
        size = len(value.content) if isinstance(value.content, bytes) else value.content.stat().st_size
        return f"{value.kind}, {format_size(size)}, {value.id}"
    if is_array(value):
        return f"{value.dtype} array of shape {list(value.shape)}"
    if type(value) is int and 0 <= value < len(label_names):
        return f"{value} ({label_names[value]})"
    text = repr(value)
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}..."
