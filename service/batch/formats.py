"""Writing rows as Parquet, CSV or JSON Lines. Each writer is a context that gives a `write(table)`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cnnreg.service.batch.rows import BOOKKEEPING, FLAT, VECTORS, at_rank, parquet_writer

Write = Callable[[pa.Table], None]

# Spreadsheets run a cell that starts like this as a formula, even in quotation marks.
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"  # noqa: RUF001


@contextmanager
def parquet(file: IO[bytes], schema: pa.Schema) -> Iterator[Write]:
    with parquet_writer(file, schema) as writer:
        yield writer.write_table


@contextmanager
def json_lines(file: IO[bytes]) -> Iterator[Write]:
    """Give a function that writes a table's rows to the file as records, one a line."""
    encoder = msgspec.json.Encoder()

    def write(table: pa.Table) -> None:
        for batch in table.drop_columns([*FLAT, *BOOKKEEPING]).to_batches(512):
            records = batch.to_pylist()
            for record in records:
                if not record["unfamiliar"]:  # a record has it only when it is true
                    del record["unfamiliar"]
            file.write(encoder.encode_lines(records))

    yield write


@contextmanager
def csv(file: IO[bytes], schema: pa.Schema, ranks: int) -> Iterator[Write]:
    """Give a function that writes a table to the file as CSV, with columns for each of the `ranks`."""
    with pyarrow.csv.CSVWriter(file, _flatten(schema.empty_table(), ranks).schema) as writer:
        yield lambda table: writer.write_table(_flatten(table, ranks))


def _flatten(table: pa.Table, ranks: int) -> pa.Table:
    columns = {}
    for name in table.drop_columns([*FLAT, *BOOKKEEPING]).column_names:
        column = table[name].combine_chunks()
        if name == "top":
            for rank in range(ranks):
                ranked = at_rank(column, rank)
                for field, values in zip(ranked.type, ranked.flatten(), strict=True):
                    columns[f"{field.name}_{rank + 1}"] = inert(values)
        elif name in VECTORS:
            numbers = pc.binary_join(column.cast(pa.list_(pa.string())), ",")
            columns[name] = pc.binary_join_element_wise("[", numbers, "]", "")
        else:
            columns[name] = inert(column)
    return pa.table(list(columns.values()), inert(pa.array(list(columns))).to_pylist())


def inert(column: pa.Array) -> pa.Array:
    """Put an apostrophe before each text that a spreadsheet would run."""
    return pc.replace_substring_regex(column, _FORMULA, r"'\1") if column.type == pa.string() else column
