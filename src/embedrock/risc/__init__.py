"""The small set of operations that optimizers and programs are written in. Each works on plain arrays too."""

# ruff: noqa: F403, F405
from typing import TYPE_CHECKING

from embedrock import lazy
from embedrock.risc.graph import Value

if TYPE_CHECKING:
    from embedrock.risc.arithmetic import *
    from embedrock.risc.control import *
    from embedrock.risc.indexing import *
    from embedrock.risc.linalg import *
    from embedrock.risc.random import *
    from embedrock.risc.shapes import *
    from embedrock.risc.windows import *
else:  # tables and optimizers need only the first three, and each op class takes a millisecond to define
    __getattr__, __dir__ = lazy.exports(
        __name__, "arithmetic", "shapes", "random", "control", "indexing", "linalg", "windows"
    )

__all__ = [
    "Value",
    "abs",
    "add",
    "argmax",
    "argmin",
    "argsort",
    "astype",
    "avg_pool",
    "bitcast",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_to",
    "ceil",
    "cholesky",
    "clip",
    "concatenate",
    "cond",
    "conv2d",
    "cos",
    "divide",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "fft",
    "flip",
    "floor",
    "floor_divide",
    "fmod",
    "greater",
    "greater_equal",
    "imag",
    "invert",
    "isfinite",
    "less",
    "less_equal",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "matmul",
    "matrix_transpose",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "ones_like",
    "pad",
    "power",
    "random_uniform",
    "real",
    "relu",
    "remainder",
    "reshape",
    "rsqrt",
    "scatter",
    "sigmoid",
    "sign",
    "sin",
    "softplus",
    "solve_triangular",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "stop_gradient",
    "subtract",
    "sum",
    "swapaxes",
    "take",
    "tanh",
    "tile",
    "transpose",
    "where",
    "while_loop",
    "zeros_like",
]
