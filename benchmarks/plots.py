"""This module draws the main tables as bar charts of medians, with a line from the lowest run to the highest."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.bench import IMAGE_FOLDER, PEERS
from benchmarks.results import Section, Table
from benchmarks.tables import number

_PLOTTED = {
    "photos": ("seconds", "memory_bytes"),
    "streaming": ("first", "1000"),
    "local": ("samples_per_second", "epoch"),
    "loader": ("local", "remote", "remote_classes"),
}
_OUR_COLOUR = "#1f6fb2"
_PEER_COLOUR = "#e0a04a"
_LIMIT_COLOUR = "#9a9a9a"


def draw(sections: Mapping[str, Section], folder: Path) -> dict[str, str]:
    """Draw the plotted tables into `folder`, and return the file name of each one's picture."""
    tables = {}
    for section in sections.values():
        tables |= {key: table for key, table in section.tables.items() if key in _PLOTTED}
    names = {key: f"benchmark-{key}.png" for key in tables}
    for key, table in tables.items():
        columns = _PLOTTED[key]
        rows = []
        for name in table.rows:
            if any(table.median(name, column) for column in columns):
                rows.append(name)
        figure = Figure(figsize=(9, 1.2 + 0.28 * len(rows)), layout="constrained")
        figure.suptitle(table.title, fontsize=11, fontweight="bold")
        for axes, column in zip(figure.subplots(1, len(columns), sharey=True), columns, strict=True):
            _bars(axes, table, rows, column)
        figure.savefig(folder / names[key], dpi=100)
    return names


def _bars(axes: Axes, table: Table, rows: list[str], key: str) -> None:
    """Draw the column `key` of a table, with a labelled bar for each of `rows`."""
    column = table.columns[key]
    longest = 0.0
    for place, name in enumerate(rows):
        cell = table.rows[name].cells.get(key)
        if cell and cell.median is not None:
            median, least, most = (value * column.scale for value in (cell.median, min(cell.runs), max(cell.runs)))
            axes.barh(place, median, height=0.7, color=_colour(name))
            axes.plot([least, most], [place, place], color="black", linewidth=1)
            label = number(median)
            longest = max(longest, most)
        else:
            most = 0
            if not cell:
                label = ""
            elif cell.failed:
                label = "failed"
            else:
                label = "cannot"
        axes.annotate(label, (most, place), (4, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_title(f"{column.title}\n({column.better} is better)", fontsize=9, loc="left")
    axes.set_yticks(range(len(rows)), rows, fontsize=9)
    axes.set(xlim=(0, longest * 1.25 or 1), ylim=(len(rows) - 0.4, -0.6), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _colour(name: str) -> str:
    if name.startswith("nra-pipeline"):
        return _OUR_COLOUR
    if name in (*PEERS, IMAGE_FOLDER) or name.startswith("Stock"):
        return _PEER_COLOUR
    return _LIMIT_COLOUR
