"""What a run records. results.json is a mapping from names to Sections."""

import statistics
from typing import Literal

from msgspec import Struct, field

Figures = dict[str, float]


class Column(Struct, frozen=True):
    title: str
    better: Literal["less", "more"] = "less"
    # What a recorded figure, which is in seconds, bytes or a count, is multiplied by to be shown.
    scale: float = 1
    digits: int = 3


class Cell(Struct, omit_defaults=True):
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
    """`measured` and `met` are None where a figure is missing."""

    what: str
    relation: Literal["at most", "at least"]
    limit: float
    unit: str
    measured: float | None
    met: bool | None


class Table(Struct):
    title: str
    columns: dict[str, Column]
    rows: dict[str, Row] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)

    def row(self, name: str) -> Row:
        return self.rows.setdefault(name, Row())

    def cell(self, name: str, column: str) -> Cell:
        return self.row(name).cells.setdefault(column, Cell())

    def median(self, name: str, column: str) -> float | None:
        cell = self.rows[name].cells.get(column) if name in self.rows else None
        return cell.median if cell else None

    def at_most(self, what: str, measured: float | None, limit: float, unit: str) -> None:
        met = None if measured is None else measured <= limit
        self.targets.append(Target(what, "at most", limit, unit, measured, met))

    def at_least(self, what: str, measured: float | None, limit: float, unit: str) -> None:
        met = None if measured is None else measured >= limit
        self.targets.append(Target(what, "at least", limit, unit, measured, met))


class Section(Struct):
    """Each has its own circumstances, since one can be measured again alone."""

    command: str
    date: str
    versions: dict[str, str]
    hardware: str
    repetitions: int
    seconds: float = 0
    failed: str = ""
    tables: dict[str, Table] = field(default_factory=dict)


def ratio(figure: float | None, other: float | None) -> float | None:
    return None if figure is None or not other else figure / other
