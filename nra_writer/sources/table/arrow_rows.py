"""Rows from Parquet and Arrow files, in batches of bounded size, with media as raw bytes."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from nra_reader.limits import MiB
from nra_reader.reading.arrow import DECLARED
from nra_writer.formats import inner_extension
from nra_writer.sources.containers.streams import unpacked
from nra_writer.sources.files import SourceFile, damaged
from nra_writer.sources.table.arrow_values import plain_columns, rows_of, values_of
from nra_writer.sources.table.rows import Row, RowBatch
from nra_writer.sources.text.lines import Span, is_packed

_BATCH_BYTES = 8 * MiB
_MOST_ROWS = 4096
_FILE_MARK = b"ARROW1"


class ArrowTable:
    """One open Parquet or Arrow file. With no `path` of a local copy, a remote file is read by ranges."""

    def __init__(self, file: SourceFile, path: Path | None) -> None:
        self._file = file
        self._parquet = self._arrow = None
        self._scratch = ExitStack()
        try:
            self._source = self._scratch.enter_context(self._seekable(path))
            with self._explaining_damage("in its footer, or is no such table"):
                self._open()
        except BaseException:
            self.close()
            raise
        # The number in the file of the first row that `rows` gives.
        self.first_row = 0
        # The INT96 columns of the current batch, read again in microseconds, or None if there are none.
        self._wide_times: Any = None

    def close(self) -> None:
        self._scratch.close()

    def _seekable(self, path: Path | None) -> Any:
        """Open the file so that it can be read at any offset.

        A compressed file is first unpacked to a temporary one.
        """
        file = self._file
        if is_packed(file):
            copy = self._scratch.enter_context(tempfile.NamedTemporaryFile(prefix="nra-table-"))  # noqa: SIM115
            with file.open(path) as raw, file.explaining_damage():
                shutil.copyfileobj(unpacked(raw), copy)
            copy.flush()
            return pa.OSFile(copy.name)
        if file.member or (file.remote and not path):
            return file.open(path)
        return pa.OSFile(str(path or file.location))

    def _open(self) -> None:
        """Read the schema: from a Parquet file's footer, or from the start of an Arrow file or stream."""
        if inner_extension(self._file.name) in ("parquet", "pq"):
            self._parquet = pq.ParquetFile(
                self._source, buffer_size=MiB, pre_buffer=False, page_checksum_verification=True
            )
            self.schema = self._parquet.schema_arrow
            return
        self._first_bytes = self._source.read(6)
        # An Arrow file is an Arrow stream between eight bytes of magic number and a footer.
        stream_start = 8 if self._first_bytes == _FILE_MARK else 0
        self._source.seek(stream_start)
        self._arrow = pa.ipc.open_stream(self._source)
        self.schema = self._arrow.schema

    def _arrow_batches(self) -> Iterator[Any]:
        """Yield the batches of an Arrow file or stream, and then raise unless it ended where it should.

        pyarrow takes a truncation between two batches for the end, and stops at the first of two streams.
        """
        assert self._arrow is not None
        count = 0
        for batch in self._arrow:
            count += 1
            yield batch
        if self._first_bytes == _FILE_MARK:
            if pa.ipc.open_file(self._source).num_record_batches != count:
                raise pa.ArrowInvalid("its footer counts other batches than it holds")
            return
        # A stream ends with four zeros. Since 2019, each message and that ending have a prefix of four 0xFF bytes.
        prefix = b"\xff" * 4
        ending = prefix + bytes(4) if self._first_bytes.startswith(prefix) else bytes(4)
        self._source.seek(self._source.tell() - len(ending))
        rest = self._source.read(len(ending) + 1)
        if rest != ending:
            cause = "more data follows its end" if rest.startswith(ending) else "it is cut short"
            raise pa.ArrowInvalid(cause)

    @property
    def declared(self) -> dict[str, dict[str, Any]]:
        """What our own export noted about the columns, such as the classes of a mask."""
        try:
            return msgspec.json.decode(self.schema.metadata[DECLARED.encode()], type=dict[str, dict[str, Any]])
        except (KeyError, TypeError, ValueError, RecursionError):
            return {}

    @property
    def features(self) -> dict[str, Any]:
        """What `datasets` noted about the columns, if it wrote the file."""
        try:
            return dict(json.loads(self.schema.metadata[b"huggingface"])["info"]["features"])
        except (KeyError, TypeError, ValueError):
            return {}

    @property
    def label_columns(self) -> list[str]:
        """The columns whose type could hold a class: integers or strings, dictionary-encoded or not."""
        names = []
        for field in self.schema:
            kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
            # The names of the text types are `string`, `string_view` and `large_string`.
            if pa.types.is_integer(kind) or "string" in str(kind)[: len("large_string")]:
                names.append(field.name)
        return names

    def rows(self, span: Span, columns: list[str] | None) -> Iterator[Row]:
        """Return the rows that belong to a span of the file's bytes, with only these `columns`, or with all if None."""
        return chain.from_iterable(map(self._rows_of, self._checked_batches(span, columns)))

    def batches(self, span: Span, columns: list[str] | None) -> Iterator[RowBatch | list[Row]]:
        """Return the same rows as `rows`, many at a time: as columns where all are plain, and else as a list."""

        # This is an inner generator so that `first_row` is set by the call, before the first batch is asked for.
        def converted(batches: Iterator[Any]) -> Iterator[RowBatch | list[Row]]:
            for batch in batches:
                # An Arrow file may be one batch.
                for start in range(0, len(batch), _MOST_ROWS):
                    piece = batch.slice(start, _MOST_ROWS)
                    yield plain_columns(piece) or list(self._rows_of(piece))

        return converted(self._checked_batches(span, columns))

    def _rows_of(self, batch: Any) -> Iterator[Row]:
        rows = rows_of(batch)
        return rows if self._wide_times is None else _with_wide_times(rows, self._wide_times)

    def _checked_batches(self, span: Span, columns: list[str] | None) -> Iterator[Any]:
        """Return the validated batches that belong to a span of the file's bytes, and set `first_row`.

        A Parquet row group belongs to the span that it would start in if all rows were of one size. An Arrow file is
        always read whole.
        """
        if self._parquet is None:
            return self._validated(self._arrow_batches(), columns)
        # Row counts place the groups, and not their columns' sizes: asking pyarrow for those aborts the process when
        # the footer is damaged.
        counts = [self._parquet.metadata.row_group(number).num_rows for number in range(self._parquet.num_row_groups)]
        if sum(counts) != self._parquet.metadata.num_rows or min(counts, default=0) < 0:
            raise damaged(self._file.name, "in its footer", "its counts of rows disagree")
        span_start, span_end = span
        total_rows = sum(counts) or 1
        rows_before = 0
        groups = []
        for number, count in enumerate(counts):
            offset = self._file.size * rows_before // total_rows
            rows_before += count
            if offset < span_start:
                self.first_row += count
            elif span_end is None or offset < span_end:
                groups.append(number)
        return self._validated(self._parquet_batches(groups, columns), None)

    def _parquet_batches(self, groups: list[int], columns: list[str] | None) -> Iterator[Any]:
        """Yield the rows of these Parquet row groups in batches of about 8 MiB. Raise if a group is miscounted."""
        assert self._parquet is not None
        # A footer counts a repeated value once, so only what has been read tells how large rows are. The batches start
        # at one row and grow.
        batch_rows = 1
        for group in groups:
            rows_left = rows = self._parquet.metadata.row_group(group).num_rows
            self._require_values(group, rows)
            wide_times = self._int96_in_microseconds(group, columns)
            for batch in self._parquet.iter_batches(batch_rows, [group], columns, use_threads=False):
                self._wide_times = None if wide_times is None else wide_times.slice(rows - rows_left, len(batch))
                rows_left -= len(batch)
                yield batch
                rows_that_fit = _BATCH_BYTES * len(batch) // (batch.nbytes or 1)
                batch_rows = max(1, min(4 * batch_rows, _MOST_ROWS, rows_that_fit))
                # No documented call resizes the batches within a row group, so tests/sources/test_plumbing.py checks
                # that this one still does.
                self._parquet.reader.set_batch_size(batch_rows)
            if rows_left:
                raise pa.ArrowInvalid("a row group does not hold the rows that the footer counts")

    def _require_values(self, group: int, rows: int) -> None:
        """Raise unless the first column that is no list has one value for each of the row group's `rows`.

        pyarrow reads only as many rows as the footer counts, however many the pages hold.
        """
        assert self._parquet is not None
        schema = self._parquet.schema
        chunks = self._parquet.metadata.row_group(group)
        flat_column = next(
            (number for number in range(len(schema)) if not schema.column(number).max_repetition_level), None
        )
        if flat_column is not None and chunks.column(flat_column).num_values != rows:
            raise pa.ArrowInvalid("a row group does not hold the rows that the footer counts")

    def _int96_in_microseconds(self, group: int, wanted: list[str] | None) -> Any:
        """Read again, in microseconds, those columns of a row group that hold INT96 times. Return None if none does.

        Spark's INT96 times span more years than nanoseconds can count, and pyarrow lets them wrap round.
        """
        assert self._parquet is not None
        leaves = map(self._parquet.schema.column, range(len(self._parquet.schema)))
        paths = [f"{leaf.path}." for leaf in leaves if leaf.physical_type == "INT96"]
        names = [name for name in wanted or self.schema.names if any(path.startswith(f"{name}.") for path in paths)]
        if not names:
            return None
        return pq.ParquetFile(self._source, coerce_int96_timestamp_unit="us").read_row_group(group, names)

    def _validated(self, batches: Any, columns: list[str] | None) -> Iterator[Any]:
        """Yield each batch once it is validated, narrowed to `columns` if any are given. Damage is reported by row."""
        row = self.first_row
        batches = iter(batches)
        while True:
            with self._explaining_damage(f"at row {row:,}"):
                batch = next(batches, None)
                if batch is None:
                    return
                batch.validate(full=self._parquet is None)
            yield batch.select(columns) if columns else batch
            row += len(batch)

    @contextmanager
    def _explaining_damage(self, where: str) -> Iterator[None]:
        """Turn pyarrow's errors in the `with` block into a DamagedShardError. Disk errors and MemoryError pass."""
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeError, EOFError) as error:
            if getattr(error, "errno", None):
                raise
            raise damaged(self._file.name, where, str(error).replace(self._file.root, "")) from None


def _with_wide_times(rows: Iterator[Row], wide: Any) -> Iterator[Row]:
    """Yield the rows, taking each cell that overflows nanoseconds from `wide`, the same rows in microseconds."""
    for number, row in enumerate(rows):
        if isinstance(row, dict):
            for name in wide.schema.names:
                cell = wide[name].slice(number, 1).combine_chunks()
                if not _fits_nanoseconds(cell):
                    row[name] = values_of(cell)[0]
        yield row


def _fits_nanoseconds(values: Any) -> bool:
    """Tell whether every timestamp in an array of microseconds, at any depth, fits in 64 bits as nanoseconds."""
    if pa.types.is_timestamp(values.type):
        return all(abs(value or 0) < (1 << 63) // 1000 for value in values.cast(pa.int64()).to_pylist())
    if pa.types.is_map(values.type):
        values = values.cast(pa.list_(values.type.field(0)))
    if not pa.types.is_nested(values.type):
        return True
    # A struct flattens to a list of arrays, and a list to one array.
    inner = values.flatten()
    arrays = inner if isinstance(inner, list) else [inner]
    return all(map(_fits_nanoseconds, arrays))
