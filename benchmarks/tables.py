"""This module writes the results as Markdown."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from benchmarks.choosing import comparisons
from benchmarks.results import Cell, Column, Section, Table, Target

_MARKED = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def number(value: float, digits: int = 3) -> str:
    """Format a number with at least `digits` significant digits."""
    decimals = 0
    if value:
        magnitude = math.floor(math.log10(abs(value)))
        decimals = max(0, digits - 1 - magnitude)
    return f"{value:,.{decimals}f}"


def blocks(sections: Mapping[str, Section], plots: Mapping[str, str]) -> dict[str, str]:
    """Return each block of Markdown by the name of its marker. `plots` has the links to the tables' pictures."""
    found = {"choice": _choice(sections), "targets": _targets(sections)}
    for name, section in sections.items():
        parts = []
        if section.failed:
            parts.append(f"This section failed: {_escaped(section.failed)}")
        # Builds are reproducible, so each size is measured only once.
        repetitions = 1 if name == "sizes" else section.repetitions
        for key, table in section.tables.items():
            parts.append(_table(table, repetitions))
            if key in plots:
                parts.append(f"![{table.title}]({plots[key]})")
        found[name] = "\n\n".join(parts)
    return found | {"setting": _setting(sections)}


def fill(page: str, found: Mapping[str, str]) -> str:
    """Return `page` with each block put between its markers. A marker with no block keeps what it has."""

    def replace(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        if name not in found:
            return match[0]
        return f"{opening}{found[name]}\n{closing}"

    return _MARKED.sub(replace, page)


def _choice(sections: Mapping[str, Section]) -> str:
    """Return the table of our figures beside the best peer's, with the better of each two in bold."""
    rows = []
    for what, ours, rival, theirs, we_lead in comparisons(sections):
        cells = [number(ours), f"{number(theirs)}, {rival}"]
        better = 0 if we_lead else 1
        cells[better] = f"**{cells[better]}**"
        rows.append([what, *cells])
    return _grid(["Job", "nra-pipeline, encrypted", "The best peer, not encrypted"], rows)


def _targets(sections: Mapping[str, Section]) -> str:
    """Return one table of every section's targets."""

    def row(target: Target) -> list[str]:
        limit = f"{target.relation} {round(target.limit, 3):,g} {target.unit}"
        if target.measured is None:
            return [target.what, "no figure", limit, "unknown"]
        # A near miss must not be rounded into the limit itself.
        digits = 5 if number(target.measured) == number(target.limit) else 3
        met = "yes" if target.met else "**no**"
        return [target.what, f"{number(target.measured, digits)} {target.unit}", limit, met]

    rows = []
    for section in sections.values():
        for table in section.tables.values():
            rows += [row(target) for target in table.targets]
    return _grid(["Measure", "Result", "Target", "Met"], rows)


def _table(table: Table, repetitions: int) -> str:
    """Return a table with its title, followed by the distinct reasons for its missing figures."""
    rows = []
    reasons = {}
    for name, row in table.rows.items():
        wanted = 1 if row.note == "computed" else repetitions
        cells = [_cell(row.cells.get(key, Cell()), column, wanted) for key, column in table.columns.items()]
        label = f"{name} ({row.note})" if row.note else name
        rows.append([label, *cells])
        for cell in row.cells.values():
            reason = cell.cannot or cell.failed
            if reason:
                reasons[f"- {name}: {_escaped(reason)}."] = None
    grid = _grid(["", *(column.title for column in table.columns.values())], rows, "---:")
    return "\n\n".join(filter(None, [f"**{table.title}**", grid, "\n".join(reasons)]))


def _cell(cell: Cell, column: Column, repetitions: int) -> str:
    """Return a cell's median, with its spread and its number of runs if that is short, or say why it has none."""
    if cell.median is None:
        if cell.failed:
            return "failed"
        if cell.cannot.startswith("not measured"):
            return "not measured"
        return "cannot" if cell.cannot else ""
    median, least, most = (
        number(value * column.scale, column.digits) for value in (cell.median, min(cell.runs), max(cell.runs))
    )
    remarks = []
    if least != most:
        remarks.append(f"{least} to {most}")
    if len(cell.runs) < repetitions:
        runs = "1 run" if len(cell.runs) == 1 else f"{len(cell.runs)} runs"
        remarks.append(runs)
    return f"{median} ({', '.join(remarks)})" if remarks else median


def _setting(sections: Mapping[str, Section]) -> str:
    """Return the command, date, hardware and versions of each run, with the sections that it measured."""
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
    """Return a Markdown table. `rule` sets the alignment of every column but the first."""
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    rules = "|".join([rule] * (len(head) - 1))
    lines.insert(1, f"|---|{rules}|")
    return "\n".join(lines)


def _escaped(message: str) -> str:
    """Return a message on one line, with no final full stop and with Markdown's special characters escaped."""
    line = " ".join(message.split()).rstrip(".")
    return re.sub(r"([\\`*<\[|])", r"\\\1", line)
