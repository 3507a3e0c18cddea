"""The table that parts and outputs share: a record's fields, then what `--update` needs."""

import re
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cnnreg.service.batch.reading import Provenance
from cnnreg.service.inference.batches import Array, Results

VECTORS = ("probabilities", "features")
FLAT = {"label": pa.string(), "probability": pa.float32()}  # of the top class; only Parquet has them
BOOKKEEPING = {"stamp": pa.string(), "shard": pa.string(), "member": pa.int64()}
_PREDICTION = pa.struct({"index": pa.int32(), "label": pa.string(), "probability": pa.float32()})
_TOP, _VECTOR = (pa.list_(pa.field("element", each)) for each in (_PREDICTION, pa.float32()))
_REPETITIVE = [
    "model",
    "tta",
    "views",
    "top.list.element.index",
    "top.list.element.label",
    "error",
    "shard",
    "label",
]
_RANKED = re.compile(r"(index|label|probability)_\d+")  # CSV's columns


def schema(vectors: Sequence[str], untrained: bool, kept: Sequence[str] = ()) -> pa.Schema:
    """Make the output's schema, with these vector columns and the source's `kept` ones."""
    return pa.schema(
        {
            "source": pa.string(),
            **FLAT,
            "model": pa.string(),
            "tta": pa.string(),
            "views": pa.int32(),
            "top": _TOP,
            "error": pa.string(),
            **({"untrained": pa.bool_()} if untrained else {}),
            **dict.fromkeys(vectors, _VECTOR),
            "unfamiliar": pa.bool_(),  # null where the version can't tell
            **dict.fromkeys(kept, pa.string()),
            **BOOKKEEPING,
        }
    )


def kept_names(columns: Sequence[str]) -> list[str]:
    """Name the source's own columns for the output: `label`, which is taken, becomes `source_label`."""
    taken, names = set(schema(VECTORS, untrained=True).names), []
    for name in columns:
        while name.lower() in taken or _RANKED.fullmatch(name.lower()):  # SQL ignores case
            name = f"source_{name}"
        taken.add(name.lower())
        names.append(name)
    return names


def upgraded(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Convert stored rows to this schema. Those of format 1 gain the columns that they lack."""
    if "unfamiliar" not in table.column_names:
        added = _top_class(table["top"].combine_chunks()) | {"unfamiliar": pa.nulls(len(table), pa.bool_())}
        table = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | added)
        table = table.select(sorted(table.column_names, key=schema.names.index))
    return table.cast(schema)


def at_rank(top: pa.ListArray, rank: int) -> pa.StructArray:
    """Take each row's prediction of this rank, from 0, or null for a row that failed."""
    offsets = top.offsets.to_numpy()
    return top.values.take(pa.array(offsets[:-1] + rank, mask=np.diff(offsets) <= rank))


def _top_class(top: pa.ListArray) -> dict[str, pa.Array]:
    return {name: pc.struct_field(at_rank(top, 0), name) for name in FLAT}


class TableMaker:
    """Rows from the engine's columns, without an object for each prediction."""

    def __init__(
        self, schema: pa.Schema, model: str, tta: str, labels: Sequence[str], kept: Sequence[str]
    ) -> None:
        self._schema, self._labels, self._kept = schema, pa.array(labels, pa.string()), kept
        constants = {"model": model, "tta": tta, "untrained": True}
        self._constants = {name: pa.scalar(value) for name, value in constants.items()}

    def table(self, origins: Sequence[Provenance], results: Results) -> pa.Table:
        count, found, schema = len(origins), results.columns, self._schema
        answered, views, errors = (
            np.zeros(count, bool),
            np.zeros(count, np.int32),
            list[str | None]([None] * count),
        )
        answered[results.rows], views[results.rows] = True, found.get("views", 0)
        for row, error in results.errors.items():
            errors[row] = str(error)
        before = np.concatenate([[0], answered.cumsum()]).astype(np.int32)

        def flat(name: str, dtype: type) -> tuple[pa.Array, Array]:
            """Return a column's values, and where each row's begin."""
            values: Array = found.get(name, np.zeros((0, 0))).astype(dtype, copy=False)
            return pa.array(values.ravel()), before * values.shape[1]

        (classes, offsets), (scores, _) = flat("classes", np.int32), flat("scores", np.float32)
        top = pa.StructArray.from_arrays(
            [classes, self._labels.take(classes), scores], fields=list(_PREDICTION)
        )
        columns: dict[str, Any] = dict(zip(Provenance._fields, zip(*origins, strict=True), strict=True))
        columns |= {name: pa.repeat(value, count) for name, value in self._constants.items()}
        columns |= {"views": views, "error": errors, "top": pa.ListArray.from_arrays(offsets, top, _TOP)}
        columns |= _top_class(columns["top"])
        unfamiliar = np.zeros(count, bool)
        unfamiliar[results.rows] = found.get("unfamiliar", False)
        columns["unfamiliar"] = pa.array(unfamiliar, mask=~(answered & ("unfamiliar" in found)))
        for at, name in enumerate(self._kept):
            columns[name] = [origin.cells[at] if origin.cells else None for origin in origins]
        for name in set(VECTORS) & set(schema.names):
            values, offsets = flat(name, np.float32)
            columns[name] = pa.ListArray.from_arrays(offsets, values, _VECTOR, mask=pa.array(~answered))
        return pa.table({name: columns[name] for name in schema.names}, schema)


def parquet_writer(file: IO[bytes], schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=_REPETITIVE)


def count_errors(table: pa.Table) -> int:
    return int(len(table) - table["error"].null_count)
