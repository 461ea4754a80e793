"""This module writes the short table that leads the page: for each job, our figure beside the best peer's."""

from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.bench import IMAGE_FOLDER, OURS, PEERS
from benchmarks.results import Section, Table
from benchmarks.sections.loading import OWN
from benchmarks.sections.packing import GROUPED, PYARROW
from benchmarks.sections.tokens import MEMORY_MAP

_RIVALS = (*PEERS, IMAGE_FOLDER, PYARROW, MEMORY_MAP)


class Job(NamedTuple):
    """A Job names the cell of a table that holds our figure for something that a user wants done."""

    what: str
    table: str
    column: str
    our_row: str = OURS


class Comparison(NamedTuple):
    """A Comparison has the figures as they are shown, and says whose is the better."""

    what: str
    ours: float
    rival: str
    theirs: float
    we_lead: bool


_JOBS = (
    Job("The first shuffled batch from a URL, seconds", "streaming", "first"),
    Job("Shuffled photos over 1 Gbit/s, a second", "streaming", "1000"),
    Job("Random crops from a local disk, a second", "loader", "local", OWN),
    Job("Random crops over 1 Gbit/s, a second", "loader", "remote", OWN),
    Job("Shuffled photos from memory, a second", "local", "epoch"),
    Job("Shuffled rows of tokens from memory, a second", "tokens", "read"),
    Job("Writing rows of tokens, a second", "tokens", "written"),
    Job("Size of rows of tokens, as a share of 16-bit ids", "tokens", "size"),
    Job("Writing vectors from a generator, seconds", "write", "arrays", GROUPED),
    Job("Packing photos unchecked, seconds", "photos", "seconds"),
    Job("Packing lines of text, a second on each core", "lines", "per_core", GROUPED),
    Job("Packing short rows, seconds", "rows", "seconds", GROUPED),
)


def comparisons(sections: Mapping[str, Section]) -> list[Comparison]:
    """Return a comparison for each job that has our figure and a peer's."""
    tables = {name: table for section in sections.values() for name, table in section.tables.items()}
    found = (_compared(job, tables[job.table]) for job in _JOBS if job.table in tables)
    return [comparison for comparison in found if comparison]


def _compared(job: Job, table: Table) -> Comparison | None:
    ours = table.median(job.our_row, job.column)
    rivals = {name: figure for name in _RIVALS if (figure := table.median(name, job.column)) is not None}
    if ours is None or not rivals:
        return None
    column = table.columns[job.column]
    best = max if column.better == "more" else min
    rival = best(rivals, key=rivals.__getitem__)
    we_lead = best(rivals[rival], ours) != rivals[rival]
    return Comparison(job.what, ours * column.scale, rival, rivals[rival] * column.scale, we_lead)
