"""The table that parts and outputs share: a record's fields, then what `--update` needs."""

from collections.abc import Sequence
from itertools import accumulate
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cnnreg.records import Record
from cnnreg.service.batch.reading import Origin
from cnnreg.service.inference.backend import Floats

VECTORS = ("probabilities", "features")
BOOKKEEPING = {"stamp": pa.string(), "shard": pa.string(), "member": pa.int64()}
_PREDICTION = pa.struct({"index": pa.int32(), "label": pa.string(), "probability": pa.float32()})
_REPETITIVE = ["model", "tta", "views", "top.list.element.index", "top.list.element.label", "error", "shard"]


class Row(NamedTuple):
    origin: Origin
    record: Record
    probabilities: Floats | None
    features: Floats | None


def schema(vectors: Sequence[str], untrained: bool) -> pa.Schema:
    return pa.schema(
        {
            "source": pa.string(),
            "model": pa.string(),
            "tta": pa.string(),
            "views": pa.int32(),
            "top": pa.list_(pa.field("element", _PREDICTION)),
            "error": pa.string(),
            **({"untrained": pa.bool_()} if untrained else {}),
            **dict.fromkeys(vectors, pa.list_(pa.field("element", pa.float32()))),
            **BOOKKEEPING,
        }
    )


def to_table(rows: Sequence[Row], schema: pa.Schema) -> pa.Table:
    origins, records = [row.origin for row in rows], [row.record for row in rows]

    def column(name: str) -> object:
        if name == "top":
            return _predictions(records)
        if name in VECTORS:
            return [getattr(row, name) for row in rows]
        return [getattr(holder, name) for holder in (origins if name in BOOKKEEPING else records)]

    return pa.table({name: column(name) for name in schema.names}, schema)


def _predictions(records: Sequence[Record]) -> pa.Array:
    flat = [prediction for record in records for prediction in record.top]
    fields = [pa.array([getattr(each, field.name) for each in flat], field.type) for field in _PREDICTION]
    offsets = np.fromiter(accumulate((len(record.top) for record in records), initial=0), np.int32)
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, fields=list(_PREDICTION)))


def parquet_writer(file: IO[bytes], schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=_REPETITIVE)


def count_errors(table: pa.Table) -> int:
    return int(len(table) - table["error"].null_count)
