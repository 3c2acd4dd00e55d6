"""Reads the conformance vectors in `tests/vectors`."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import embedrock as er

VECTORS = Path(__file__).parent / "vectors"


def tensor(encoded):
    """The array that `{"dtype", "shape", "data"}` stands for. Floats are written short, and round to their dtype."""
    dtype = np.dtype(ml_dtypes.bfloat16 if encoded["dtype"] == "bfloat16" else encoded["dtype"])
    if dtype.kind in "biu":
        flat = np.array(encoded["data"], dtype)
    else:
        flat = np.array(encoded["data"], object).astype(np.float64)
        with np.errstate(over="ignore"):
            flat = (flat.view(np.complex128) if dtype.kind == "c" else flat).astype(dtype)
    return flat.reshape(encoded["shape"])


def tensors(encoded):
    return {name: tensor(value) for name, value in encoded.items()}


def cases(file_name):
    """A pytest parameter for each line of a JSON Lines file."""
    lines = (VECTORS / file_name).read_text().splitlines()
    return [pytest.param(case, id=case["name"]) for case in map(json.loads, lines)]


def op_cases(file_name):
    """The cases of an op file that have outputs, and those that must raise."""
    every = cases(file_name)
    return [[case for case in every if key in case.values[0]] for key in ("outputs", "error")]


def run_op(case, constants=None):
    """Call a case's op. Given the names of the inputs that decide shapes, call it inside a compiled program."""
    op = getattr(er.raw_ops, case["op"])
    inputs = {name: list(map(tensor, x)) if isinstance(x, list) else tensor(x) for name, x in case["inputs"].items()}
    if constants is None:
        return op(**inputs, **case["attrs"])
    fixed = {name: inputs.pop(name) for name in constants & inputs.keys()}
    program = er.compile(lambda traced: op(**traced, **fixed, **case["attrs"]), inputs)
    er.release(program.key)
    return program(inputs)


def assert_outputs(results, case):
    results = results if isinstance(results, tuple) else (results,)
    for got, want in zip(results, map(tensor, case["outputs"]), strict=True):
        assert isinstance(got, np.ndarray)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            wide = np.complex128 if want.dtype.kind == "c" else np.float64
            with np.errstate(invalid="ignore"):  # widening a signalling NaN
                np.testing.assert_allclose(got.astype(wide), want.astype(wide), case["rtol"], case["atol"])


def assert_refused(case, constants=None):
    with pytest.raises(er.InvalidArgumentError) as caught:
        run_op(case, constants)
    for word in case.get("mentions", []):
        assert word in str(caught.value)
