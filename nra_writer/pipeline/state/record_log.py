"""The local list of records that were rejected, skipped, dropped or found odd. It is never published."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from nra_reader.files import written_aside
from nra_reader.format.records import Rejected
from nra_writer.pipeline.state.receipts import RecordCounts
from nra_writer.sample import Added, Drop, Notice, Reject, Skip

# A corpus has millions of blank lines. All are counted, and every reject and dropped sample is listed.
_LISTED_A_RULE = 1000


class RecordLog:
    """The remarks of one shard, or of the listing: their counts, the rejects, and a line of JSON for each."""

    def __init__(self, shard: str) -> None:
        self.counts = RecordCounts()
        self.rejects: list[Rejected] = []
        self.lines = bytearray()
        self._shard = printable(shard)

    def add(self, remark: Reject | Skip | Notice | Drop | Added) -> None:
        """Count a remark under its kind, and list it. Samples that a transform added are only counted."""
        if isinstance(remark, Reject):
            self.counts.rejected += 1
            self.rejects.append(Rejected(printable(remark.key), self._shard, printable(remark.reason)))
            self._add_line("rejected", remark.key, remark.reason)
        elif isinstance(remark, Drop):
            self.drop(remark.key, remark.reason)
        elif isinstance(remark, Added):
            self.counts.added += remark.count
        elif isinstance(remark, Skip):
            self._count(self.counts.skipped_by_rule, "skipped", remark.key, remark.rule)
        else:
            self._count(self.counts.notices, "noticed", remark.key, printable(remark.topic))

    def drop(self, key: str, reason: str) -> None:
        """Count and list a sample that was dropped on request."""
        self.counts.dropped += 1
        self._add_line("dropped", key, reason)

    def _count(self, counts: dict[str, int], what: str, key: str, reason: str) -> None:
        """Count a skip or a notice under its reason, and list it unless that reason has been listed often enough."""
        counts[reason] = counts.get(reason, 0) + 1
        if counts[reason] <= _LISTED_A_RULE:
            self._add_line(what, key, reason)

    def _add_line(self, what: str, key: str, reason: str) -> None:
        """Add a remark's line of JSON to the list. `what` is the kind of remark, such as `rejected`."""
        line = {"what": what, "key": printable(key), "shard": self._shard, "reason": printable(reason)}
        self.lines += msgspec.json.encode(line) + b"\n"


def write_list(path: Path, pieces: Iterable[bytes]) -> Path | None:
    """Join the pieces into the list of remarks at `path`, and return that path.

    If all are empty, leave no file and return None.
    """
    with written_aside(path) as file:
        file.writelines(pieces)
    if path.stat().st_size:
        return path
    path.unlink()
    return None


def skips_in_shards(path: Path | None, rules: Iterable[str]) -> list[Skip]:
    """Return what the list at `path` shows that shards skipped by these rules."""
    if path is None:
        return []
    endings = tuple(msgspec.json.encode(rule) + b"}\n" for rule in rules)
    with path.open("rb") as file:
        lines = [msgspec.json.decode(line) for line in file if line.endswith(endings)]
    return [Skip(line["key"], line["reason"]) for line in lines if line["shard"]]


def printable(value: Any) -> Any:
    """Return a text, list or dict with the bytes of names that are not UTF-8 escaped, so that JSON can hold it."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {printable(name): printable(item) for name, item in value.items()}
    return [printable(item) for item in value] if isinstance(value, list) else value
