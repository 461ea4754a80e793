"""The index of a volume with grouped rows: an entry for each group, and a table that leads from a row to its group."""

from collections import deque
from collections.abc import Iterator

from nra_reader.format.described import Described
from nra_reader.format.groups import GROUPS, Series, SeriesLayout
from nra_reader.format.head import Head
from nra_reader.format.records import Contents, Naming, Table, Volume
from nra_writer.writer.hash_set import HashSet
from nra_writer.writer.output import Output
from nra_writer.writer.part import PartTable
from nra_writer.writer.volume import Overview, Placement, VolumeWriter, repeated, require_few_fields


class GroupedVolumeWriter(VolumeWriter):
    """Its base counts groups as samples, until `finish` puts the rows in their place."""

    def __init__(self, output: Output, number: int, naming: Naming, opaque_names: bool) -> None:
        super().__init__(output, number, naming, opaque_names)
        self._rows = Contents()
        self._series: list[tuple[Series, SeriesLayout]] = []
        self._row_names = HashSet()

    def add_part(self, table: PartTable, placement: Placement) -> Iterator[Described]:
        """It describes no sample, since the part has its rows' statistics in columns."""
        rows, first = table.grouped_rows(), self._rows.totals.samples
        if any(series.stem is None for series, _ in rows.series):
            name_hash = self._output.crypto.name_hash
            for row, key in rows.keys.items():
                if not self._row_names.add(name_hash(key), (first + row).to_bytes(4)):
                    raise repeated("samples have the key", key)
        deque(super().add_part(table, placement), maxlen=0)
        self._series += rows.series
        self._rows.totals.samples += table.samples
        self._rows.add_run(table.split, table.samples)
        for name, (kind, count) in rows.fields.items():
            self._rows.add_field(name, kind, count)
        require_few_fields(self._rows)
        return iter(())

    def finish(self, overview: Overview | None) -> tuple[Head, Volume]:
        self.contents.totals.samples, self._names = self._rows.totals.samples, self._row_names
        self.contents.runs, self.contents.fields = self._rows.runs, self._rows.fields
        return super().finish(overview)

    def _more_tables(self) -> dict[str, Table]:
        contents = [[series for series, _ in self._series], *(layout for _, layout in self._series)]
        return {GROUPS: self._output.add_table(GROUPS, contents)}
