"""These types hold what a run records. results.json is a mapping from names to Sections."""

import statistics
from typing import Literal

from msgspec import Struct, field

Figures = dict[str, float]


class Column(Struct, frozen=True):
    """A Column says how one kind of figure is titled and shown."""

    title: str
    better: Literal["less", "more"] = "less"
    # A figure is recorded in seconds, in bytes or as a count, and is multiplied by this scale to be shown.
    scale: float = 1
    digits: int = 3


class Cell(Struct, omit_defaults=True):
    """A Cell holds the figure of each run, or the reason why a tool cannot do the job or failed at it."""

    runs: list[float] = field(default_factory=list)
    cannot: str = ""
    failed: str = ""

    @property
    def median(self) -> float | None:
        return statistics.median(self.runs) if self.runs and not self.failed else None


class Row(Struct):
    cells: dict[str, Cell] = field(default_factory=dict)
    note: str = ""


class Target(Struct):
    """A Target compares a figure with its limit. `measured` and `met` are None if the figure is missing."""

    what: str
    relation: Literal["at most", "at least"]
    limit: float
    unit: str
    measured: float | None
    met: bool | None


class Table(Struct):
    """A Table holds a row of cells for each contender, and the targets that are judged from them."""

    title: str
    columns: dict[str, Column]
    rows: dict[str, Row] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)

    def row(self, name: str) -> Row:
        """Return the row `name`, which is added if it is new."""
        return self.rows.setdefault(name, Row())

    def cell(self, name: str, column: str) -> Cell:
        """Return a cell, which is added if it is new."""
        return self.row(name).cells.setdefault(column, Cell())

    def median(self, name: str, column: str) -> float | None:
        """Return the median of a cell, or None if the cell is missing, empty or failed."""
        if name not in self.rows:
            return None
        cell = self.rows[name].cells.get(column)
        return cell.median if cell else None

    def at_most(self, what: str, measured: float | None, limit: float, unit: str) -> None:
        """Add a target that is met if `measured` is at most `limit`."""
        met = None if measured is None else measured <= limit
        self.targets.append(Target(what, "at most", limit, unit, measured, met))

    def at_least(self, what: str, measured: float | None, limit: float, unit: str) -> None:
        """Add a target that is met if `measured` is at least `limit`."""
        met = None if measured is None else measured >= limit
        self.targets.append(Target(what, "at least", limit, unit, measured, met))


class Section(Struct):
    """A Section holds its tables with its own command, date and versions, since it can be measured again alone."""

    command: str
    date: str
    versions: dict[str, str]
    hardware: str
    repetitions: int
    seconds: float = 0
    failed: str = ""
    tables: dict[str, Table] = field(default_factory=dict)


def ratio(figure: float | None, other: float | None) -> float | None:
    """Return `figure / other`, or None if either is missing or `other` is zero."""
    return None if figure is None or not other else figure / other
