"""The index of a volume with grouped rows: an entry for each group, and a table that leads from a row to its group."""

from collections.abc import Iterator

from nra_reader.format.described import Described
from nra_reader.format.groups import ARRAYS, GROUPS, Series, SeriesLayout
from nra_reader.format.head import Head
from nra_reader.format.records import Contents, Naming, Table, Volume
from nra_writer.writer.hash_set import HashSet
from nra_writer.writer.output import Output
from nra_writer.writer.part import PartTable
from nra_writer.writer.volume import Overview, Placement, VolumeWriter, repeated, require_few_fields


class GroupedVolumeWriter(VolumeWriter):
    """A VolumeWriter for grouped rows. The base class counts groups as samples, until `finish` counts the rows."""

    def __init__(self, output: Output, number: int, naming: Naming, opaque_names: bool) -> None:
        super().__init__(output, number, naming, opaque_names)
        self._rows = Contents()
        self._series: list[tuple[Series, SeriesLayout]] = []
        self._row_names = HashSet()
        self._has_arrays = False

    def add_part(self, table: PartTable, placement: Placement) -> Iterator[Described]:
        """Index a part's groups, and count its rows.

        It describes no sample, since the part has its statistics in columns.
        """
        rows = table.grouped_rows()
        first = self._rows.totals.samples
        if any(series.stem is None for series, _ in rows.series):
            name_hash = self._output.crypto.name_hash
            for row, key in rows.keys.items():
                if not self._row_names.add(name_hash(key), (first + row).to_bytes(4)):
                    raise repeated("samples have the key", key)
        # The base class indexes the groups only as its descriptions are consumed.
        kinds = {group.files[0].kind for group in super().add_part(table, placement)}
        self._has_arrays |= ARRAYS in kinds
        self._series += rows.series
        self._rows.totals.samples += table.samples
        for split, count in table.split_stretches():
            self._rows.add_run(split, count)
        for name, (kind, count) in rows.fields.items():
            self._rows.add_field(name, kind, count)
        require_few_fields(self._rows)
        return iter(())

    def finish(self, overview: Overview | None) -> tuple[Head, Volume]:
        """Replace the groups' counts and names with those of the rows, and finish the volume."""
        self.contents.totals.samples = self._rows.totals.samples
        self.contents.runs = self._rows.runs
        self.contents.fields = self._rows.fields
        self._names = self._row_names
        return super().finish(overview)

    def _more_tables(self) -> dict[str, Table]:
        """Write the table of groups: one page that lists every series, and then a page with each series' layout."""
        contents = [[series for series, _ in self._series], *(layout for _, layout in self._series)]
        tables = {GROUPS: self._output.add_table(GROUPS, contents)}
        if self._has_arrays:
            tables[ARRAYS] = Table()
        return tables
