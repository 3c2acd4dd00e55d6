"""Assembles a model's ONNX file, from raw column values to predictions."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from embedrock import risc
from embedrock.checkpoint.folder import AnyPath, as_folder, create, storage_errors
from embedrock.data.columns.kinds.category import Category
from embedrock.dtypes import float32
from embedrock.embedding.config import dtype_name
from embedrock.embedding.formats.stored_table import EXPORT_DTYPES, StoredTable
from embedrock.errors import InvalidArgumentError
from embedrock.models.onnx import columns
from embedrock.models.onnx.builder import Builder
from embedrock.models.onnx.ops import translate
from embedrock.models.parts import ModelParts
from embedrock.risc.graph import Graph, Tensor, TensorType
from embedrock.risc.tracing import trace

MOST_BYTES = 2**31 - 2**20  # of a Protocol Buffers message, less room for the nodes
_BYTES_A_KEY = 16  # at most, beside its text


def write(path: AnyPath, parts: ModelParts, dtype: str) -> None:
    """Write the file in one step, so that a failure leaves an earlier one whole."""
    path = as_folder(path)
    with storage_errors(f"Cannot export to {path}"):
        if path.exists() and not (path.is_file() and path.suffix == ".onnx"):
            raise InvalidArgumentError(f"{path} exists, and only a file named *.onnx is replaced. Choose another name.")
        message = _build(parts, dtype_name(dtype, EXPORT_DTYPES)).model.SerializeToString()
        create(path.parent)
        with tempfile.TemporaryDirectory(prefix=".embedrock-", dir=path.parent) as folder:
            (draft := Path(folder, path.name)).write_bytes(message)
            draft.replace(path)


def _build(parts: ModelParts, dtype: str) -> Builder:
    codecs, state, labels = parts.encoder.features, parts.engine.state, [x.name for x in parts.encoder.labels]
    if "" in (*labels, *parts.encoder.inputs):
        raise InvalidArgumentError("A column of the model has an empty name, which ONNX does not allow.")
    if parts.values is None and any(isinstance(codec.column.kind, Category) for codec in codecs):
        raise InvalidArgumentError(
            "An ONNX file needs the text of the categories' values, and this model holds only their hashes. Train it "
            "with --keep-values. Beside --resume and the same data, that adds them to a finished run."
        )
    values, variables = parts.values() if parts.values else {}, list(map(np.asarray, parts.dense.trace(2)[0]))
    forms = {name: StoredTable.exported(table.config, dtype) for name, table in state.tables.items()}
    with state.snapshot() as snapshot:
        streams = {x.name: next(iter(forms[x.name].streams(state.tables[x.name], x).values())) for x in snapshot.tables}
        keys = [*(codec.lookup for codec in codecs), *(counts.keys for counts in parts.counts)]
        arrays: list[Any] = [
            *(x.array for x in streams.values()),
            *values.values(),
            *variables,
            *(x.totals for x in parts.counts),
        ]
        if (size := sum(x.nbytes for x in arrays) + _BYTES_A_KEY * sum(map(len, keys))) > MOST_BYTES:
            raise InvalidArgumentError(
                f"The ONNX file would have about {size:,} bytes, and the format's limit is 2 GiB. Choose a smaller "
                "--dtype, train with a higher --min-count, or deploy the model with `embedrock serve`."
            )
        add = Builder([*labels, *parts.encoder.inputs])
        ids, activations = [columns.read_ids(add, codec, values) for codec in codecs], []
        for place, feature in enumerate(parts.engine.features.values()):
            stream, own = streams[feature.table.name], ids[place % len(codecs)]
            rows = columns.look_up(add, own, stream.read(0, stream.shape[0]), forms[feature.table.name].quantized)
            activations.append(columns.mean_of_items(add, own, rows) if feature.table.combiner == "mean" else rows)

    def link(rows: int) -> Graph:
        def by_label(x: Tensor) -> list[Tensor]:
            return [parts.task.predict(x, risc).reshape(rows, len(labels))[:, i] for i in range(len(labels))]

        return trace(by_label, TensorType(float32, (rows, *parts.output_shape)))

    inputs = [*map(add.constant, variables), add("Concat", *activations, axis=1)]
    inputs += [columns.label_counts(add, counts, ids) for counts in parts.counts]
    rows = add("Shape", codecs[0].column.source)
    outputs = translate(add, lambda rows: parts.dense.trace(rows)[1], inputs, rows)
    for label, predictions in zip(labels, translate(add, link, outputs, rows), strict=True):
        add.output(label, predictions, np.float64)
    return add
