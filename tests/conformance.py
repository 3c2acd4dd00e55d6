"""Reads the conformance vectors in `tests/vectors`."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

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
