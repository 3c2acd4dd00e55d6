"""Assembles a model's ONNX file, from raw column values to predictions."""

from typing import Any

import numpy as np

from embedrock import risc
from embedrock.checkpoint.folder import AnyPath, replacing
from embedrock.data.columns import kept_values
from embedrock.data.columns.kinds.category import Category
from embedrock.data.columns.kinds.vector import VECTOR
from embedrock.dtypes import float32
from embedrock.embedding.config import dtype_name
from embedrock.embedding.formats.stored_table import EXPORT_DTYPES, StoredTable
from embedrock.errors import InvalidArgumentError
from embedrock.models.onnx import columns, lookups
from embedrock.models.onnx.builder import Builder
from embedrock.models.onnx.ops import translate
from embedrock.models.parts import ModelParts
from embedrock.risc.graph import Graph, Tensor, TensorType
from embedrock.risc.tracing import trace

MOST_BYTES = 2**31 - 2**20  # of a Protocol Buffers message, less room for the nodes
_BYTES_A_KEY = 16  # the most that a key of a LabelEncoder takes, not counting its text


def write(path: AnyPath, parts: ModelParts, dtype: str) -> None:
    with replacing(path, ".onnx") as draft:
        draft.write_bytes(_build(parts, dtype_name(dtype, EXPORT_DTYPES)).model.SerializeToString())


def _build(parts: ModelParts, dtype: str) -> Builder:
    encoder = parts.encoder.for_queries
    values = parts.values() if parts.values else {}
    outputs = [parts.task.prediction_name] if parts.catalogue else [label.name for label in encoder.labels]
    while parts.catalogue and outputs[0] in encoder.inputs:
        outputs[0] += "_vector"
    if "" in (*outputs, *encoder.inputs):
        raise InvalidArgumentError("A column of the model has an empty name, which ONNX does not allow.")
    if not all(kept_values.has(values, column.table) for column in encoder.used if isinstance(column.kind, Category)):
        raise InvalidArgumentError(
            "An ONNX file needs the text of the categories' values, and this model holds only their hashes. "
            + kept_values.ADVICE
        )
    add = Builder([*outputs, *encoder.inputs])
    variables = list(map(np.asarray, parts.dense.trace(2)[0]))
    keys = sum(len(codec.lookup) for codec in encoder.features) + sum(len(counts.keys) for counts in parts.counts)
    others = [*values.values(), *variables, *(counts.totals for counts in parts.counts)]
    tables = _add_tables(add, parts, dtype, _BYTES_A_KEY * keys + sum(array.nbytes for array in others))
    inputs = [*map(add.constant, variables), *_add_inputs(add, parts, tables, values)]
    rows = add("Shape", next(iter(encoder.inputs)), end=1)
    found = translate(add, lambda rows: parts.dense.trace(rows)[1], inputs, rows)
    if parts.catalogue:
        add.output(outputs[0], found[0], np.float32, parts.settings.dim)
        return add

    def link(rows: int) -> Graph:
        def by_label(x: Tensor) -> list[Tensor]:
            return [parts.task.predict(x, risc).reshape(rows, len(outputs))[:, i] for i in range(len(outputs))]

        return trace(by_label, TensorType(float32, (rows, *parts.output_shape)))

    for label, predictions in zip(outputs, translate(add, link, found, rows), strict=True):
        add.output(label, predictions, np.float64)
    return add


def _add_tables(add: Builder, parts: ModelParts, dtype: str, other_bytes: int) -> dict[str, Any]:
    """Return what `lookups.look_up` needs of each table that a prediction reads."""
    state = parts.engine.state
    names = {parts.engine.features[name].table.name for name in parts.towers[0].keys}
    forms = {name: StoredTable.exported(state.tables[name].config, dtype) for name in names}
    with state.snapshot() as snapshot:
        streams = {
            x.name: next(iter(forms[x.name].streams(state.tables[x.name], x).values()))
            for x in snapshot.tables
            if x.name in names
        }
        if (size := other_bytes + sum(stream.array.nbytes for stream in streams.values())) > MOST_BYTES:
            raise InvalidArgumentError(
                f"The ONNX file would have about {size:,} bytes, and the format's limit is 2 GiB. Choose a smaller "
                "--dtype, train with a higher --min-count, or deploy the model with `embedrock serve`."
            )
        tables = {}
        for name, stream in streams.items():
            quantized = forms[name].quantized
            tables[name] = lookups.add_table(add, stream.read(0, stream.shape[0]), quantized), quantized
        return tables


def _add_inputs(add: Builder, parts: ModelParts, tables: dict[str, Any], values: kept_values.Arrays) -> list[str]:
    """Return the network's activations and extras."""
    encoder, activations, marks = parts.encoder.for_queries, [], []
    ids = {codec.column.name: columns.read_ids(add, codec, values) for codec in encoder.features}
    for name, (_, codec) in parts.towers[0].keys.items():
        feature, own = parts.engine.features[name], ids[codec.column.name]
        rows = lookups.look_up(add, own, *tables[feature.table.name])
        if feature.max_sequence_length:
            rows, own_marks = lookups.in_order(add, own, rows, ids.get(codec.column.table))
            marks.append(own_marks)
        elif codec.column.kind.is_list:
            rows = lookups.mean_of_items(add, own, rows)
        activations.append(rows)
    counts = [lookups.label_counts(add, each, list(ids.values())) for each in parts.counts]
    floats = [column.name for column in encoder.used if column.kind is VECTOR]
    return [add("Concat", *activations, axis=1), *counts, *([add("Concat", *floats, axis=1)] if floats else []), *marks]
