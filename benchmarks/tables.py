"""The results as Markdown."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from benchmarks.results import Cell, Column, Section, Table, Target

_MARKED = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def number(value: float, digits: int = 3) -> str:
    """At least `digits` significant ones."""
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"


def blocks(sections: Mapping[str, Section], plots: Mapping[str, str]) -> dict[str, str]:
    """By the name of the marker that each goes under. `plots` has the links to the tables' pictures."""
    found = {"targets": _targets(sections)}
    for name, section in sections.items():
        parts = [f"This section failed: {_text(section.failed)}"] if section.failed else []
        for key, table in section.tables.items():
            parts.append(_table(table, 1 if name == "sizes" else section.repetitions))
            if key in plots:
                parts.append(f"![{table.title}]({plots[key]})")
        found[name] = "\n\n".join(parts)
    return found | {"setting": _setting(sections)}


def fill(page: str, found: Mapping[str, str]) -> str:
    """`page`, with each block between its markers. A marker with no block keeps what it has."""
    return _MARKED.sub(lambda old: f"{old[1]}{found[old[2]]}\n{old[3]}" if old[2] in found else old[0], page)


def _targets(sections: Mapping[str, Section]) -> str:
    def row(target: Target) -> list[str]:
        limit = f"{target.relation} {round(target.limit, 3):,g} {target.unit}"
        if target.measured is None:
            return [target.what, "no figure", limit, "unknown"]
        # A near miss must not be rounded into the limit itself.
        digits = 5 if number(target.measured) == number(target.limit) else 3
        return [
            target.what,
            f"{number(target.measured, digits)} {target.unit}",
            limit,
            "yes" if target.met else "**no**",
        ]

    tables = [table for section in sections.values() for table in section.tables.values()]
    return _grid(["Measure", "Result", "Target", "Met"], [row(target) for table in tables for target in table.targets])


def _table(table: Table, repetitions: int) -> str:
    rows, reasons = [], {}
    for name, row in table.rows.items():
        wanted = 1 if row.note == "computed" else repetitions
        cells = [_cell(row.cells.get(key, Cell()), column, wanted) for key, column in table.columns.items()]
        rows.append([f"{name} ({row.note})" if row.note else name, *cells])
        for cell in row.cells.values():
            if reason := cell.cannot or cell.failed:
                reasons[f"- {name}: {_text(reason)}."] = None
    grid = _grid(["", *(column.title for column in table.columns.values())], rows, "---:")
    return "\n\n".join(filter(None, [f"**{table.title}**", grid, "\n".join(reasons)]))


def _cell(cell: Cell, column: Column, repetitions: int) -> str:
    if cell.median is None:
        skipped = cell.cannot.startswith("not measured")
        return "failed" if cell.failed else "not measured" if skipped else "cannot" if cell.cannot else ""
    median, least, most = (
        number(value * column.scale, column.digits) for value in (cell.median, min(cell.runs), max(cell.runs))
    )
    remarks = [f"{least} to {most}"] if least != most else []
    if len(cell.runs) < repetitions:
        remarks.append("1 run" if len(cell.runs) == 1 else f"{len(cell.runs)} runs")
    return f"{median} ({', '.join(remarks)})" if remarks else median


def _setting(sections: Mapping[str, Section]) -> str:
    runs = defaultdict(list)
    for name, section in sections.items():
        versions = ", ".join(f"{package} {version}" for package, version in section.versions.items())
        runs[section.command, section.date, section.hardware, versions].append(name)
    return "\n\n".join(
        f"- Sections: {', '.join(names)}\n- Command: `{command}`, on {date}\n"
        f"- Hardware: {hardware}\n- Versions: {versions}"
        for (command, date, hardware, versions), names in runs.items()
    )


def _grid(head: list[str], rows: Iterable[list[str]], rule: str = "---") -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], f"|---|{'|'.join([rule] * (len(head) - 1))}|", *lines[1:]])


def _text(message: str) -> str:
    return re.sub(r"([\\`*<\[|])", r"\\\1", " ".join(message.split()).rstrip("."))
