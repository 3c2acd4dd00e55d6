"""The request and response bodies of TensorFlow Serving's REST protocol, which is also KServe's version 1."""

import base64
import json
import re
from typing import Any

import jiter
import numpy as np

from embedrock.data.columns.kinds.base import Column
from embedrock.data.columns.kinds.clock import CYCLES
from embedrock.data.columns.kinds.date import DATE
from embedrock.data.columns.kinds.number import NUMBER
from embedrock.data.columns.kinds.vector import VECTOR
from embedrock.data.dataset.encoding import read_examples
from embedrock.data.dataset.findings import Findings
from embedrock.data.messages import quote_all
from embedrock.data.sources.memory import InMemory
from embedrock.data.sources.options import FileOptions
from embedrock.data.sources.source import Source
from embedrock.errors import InvalidArgumentError
from embedrock.serving.versions import Version

MOST_BYTES, MOST_ROWS = 8 << 20, 10_000
SIGNATURE = "serving_default"


class TooLarge(InvalidArgumentError):
    pass


def answer(model: Version, body: bytes, top: int) -> tuple[bytes, Findings]:
    """Return the answer to a request for predictions, and what was found in its rows."""
    key, data = _read(body, list(model.encoder.inputs))
    findings = Findings()
    predictions = model.scorer.predict_request(data, findings)
    if predictions is None:  # the fast path cannot read these rows, so start again with the general reader
        findings = Findings()
        source = Source([InMemory(data, "the request", omits_missing=False)], FileOptions(), model.warn)
        parts = read_examples(source, model.encoder, findings, labelled=False)
        predictions = np.concatenate([model.scorer.predict(examples) for _, examples in parts])
    findings.warn_of_values(model.warn)
    if model.parts.catalogue:
        values: Any = model.recommend(predictions, top)
    elif predictions.ndim == 2:
        values = dict(zip(model.parts.prediction_names, predictions.T.tolist(), strict=True))
    else:
        values = predictions.tolist()
    if isinstance(values, dict) and key == "predictions":
        values = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    return json.dumps({key: values}, allow_nan=False).encode(), findings


def _read(body: bytes, names: list[str]) -> tuple[str, Any]:
    """Return the key of the answer, and a list of rows or a dict of columns."""
    try:
        request = jiter.from_json(body, cache_mode="keys")
    except ValueError as error:
        raise InvalidArgumentError(f"The body cannot be read as JSON: {error}.") from None
    try:
        request = _decode_bytes(request) if b'"b64"' in body else request
    except ValueError as error:
        raise InvalidArgumentError(f'A value of "b64" is not base64: {error}.') from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise InvalidArgumentError('The body must be an object that has either "instances" or "inputs".')
    if request.get("signature_name") not in (None, "", SIGNATURE):
        raise InvalidArgumentError(f"The model's only signature is {SIGNATURE}.")
    key, data = ("predictions", request["instances"]) if "instances" in request else ("outputs", request["inputs"])
    are_rows = isinstance(data, list) and key == "predictions" and set(map(type, data)) <= {dict}
    if isinstance(data, list) and not are_rows and len(names) == 1:  # the only input needs no name
        data = {names[0]: data}
    elif key == "predictions" and not are_rows:
        raise InvalidArgumentError(f'"instances" must be a list of objects, with the keys {quote_all(names)}.')
    elif key == "outputs" and not (isinstance(data, dict) and set(map(type, data.values())) == {list}):
        raise InvalidArgumentError(f'"inputs" must be an object of lists, with the keys {quote_all(names)}.')
    if (rows := len(data) if are_rows else max(map(len, data.values()))) > MOST_ROWS:
        raise TooLarge(f"The request has {rows:,} rows, and the limit is {MOST_ROWS:,}.")
    if not rows:
        raise InvalidArgumentError("The request has no rows.")
    return key, data


def _decode_bytes(value: Any) -> Any:
    match value:
        case {"b64": str(text)} if len(value) == 1:
            return base64.b64decode(text, validate=True)
        case dict():
            return {key: _decode_bytes(item) for key, item in value.items()}
        case list():
            return list(map(_decode_bytes, value))
    return value


def explain(error: InvalidArgumentError) -> str:
    """Word an error for a client, which has no flags to pass."""
    message = re.sub(r"^the (list of rows|dict)", "the request", str(error))
    return re.sub(r"Pass --date-order .*", "Write it as 2024-03-31.", message)


def status(name: str, model: Version) -> dict[str, Any]:
    state = {"version": model.number, "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    return {"model_version_status": [state], "name": name, "ready": True}  # the last two are KServe's


def metadata(name: str, model: Version) -> dict[str, Any]:
    def tensor(name: str, is_number: bool, rank: int = 1) -> dict[str, Any]:
        shape = {"dim": [{"size": "-1", "name": ""}] * rank, "unknown_rank": False}
        return {"dtype": "DT_DOUBLE" if is_number else "DT_STRING", "tensor_shape": shape, "name": name}

    def input_tensor(column: Column) -> dict[str, Any]:
        is_number = column.kind in (NUMBER, DATE, VECTOR, *CYCLES)
        return tensor(column.source, is_number, 2 if column.kind.is_list or column.kind is VECTOR else 1)

    if model.parts.catalogue:
        outputs = {"items": tensor("items", False, 2), "scores": tensor("scores", True, 2)}
    else:
        outputs = {label.name: tensor(label.name, True) for label in model.encoder.labels}
    inputs = {column.source: input_tensor(column) for column in model.columns}
    signature = {"inputs": inputs, "outputs": outputs, "method_name": "tensorflow/serving/predict"}
    return {
        "model_spec": {"name": name, "signature_name": "", "version": model.number},
        "metadata": {"signature_def": {"signature_def": {SIGNATURE: signature}}},
    }
