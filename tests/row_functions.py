"""Everything that a user's optimizer may compute from a row `x` and its gradient `y`."""

from dataclasses import dataclass

import numpy as np

import embedrock as er
from embedrock import risc
from embedrock.risc.arithmetic import right_shift

UNARY = "negative abs sign floor ceil sqrt exp expm1 log log1p sin cos tanh sigmoid relu softplus erf isfinite"
BINARY = (
    "add subtract multiply divide fmod floor_divide remainder power maximum minimum equal not_equal less less_equal"
)
WHOLE = "add multiply floor_divide remainder maximum less bitwise_and bitwise_or bitwise_xor"


def _on_integers(function, dtype):
    return lambda x, y: function(*(risc.astype(risc.astype(z, np.int32), dtype) for z in (3 * x, y)))


FUNCTIONS = {
    **{name: lambda x, y, name=name: getattr(risc, name)(x) for name in UNARY.split()},
    **{name: getattr(risc, name) for name in BINARY.split()},
    **{name: lambda x, y, name=name: getattr(risc, name)(x) + 0 * x for name in ("sum", "max", "min")},
    **{
        f"{name}_{dtype}": _on_integers(function, dtype)
        for dtype in ("int8", "int64", "uint32")
        for name, function in [
            *((name, getattr(risc, name)) for name in WHOLE.split()),
            ("unary", lambda x, y: ~risc.sign(x) + abs(-y) + risc.max(x) + risc.sum(y)),
        ]
    },
    **{
        f"to_{dtype}": lambda x, y, dtype=dtype: risc.astype(100.3 * x, dtype)
        for dtype in ("bool", "int8", "uint8", "int64", "uint64", "float16", "bfloat16", "float64")
    },
    "shifts": lambda x, y: right_shift(risc.astype(100 * x, np.int32), risc.astype(y, np.int32)),
    "signed_zeros": lambda x, y: risc.where(y > 0, 1 / -x, 1 / risc.where(x > 0, x, -0.0)),
    "in_halves": lambda x, y: risc.sqrt(risc.astype(x, "bfloat16") * risc.astype(y, "bfloat16")),
    "logic": lambda x, y: risc.where((x > 0) & ~(y > 0) | (x == y), x, -np.inf),
    "wide_constants": lambda x, y: risc.where(np.arange(x.size) % 2 == 0, x * np.arange(x.size, dtype="f"), y),
}


@dataclass(frozen=True, kw_only=True)
class Applying(er.optimizers.Optimizer):
    """Keeps each function's result in a slot of its name."""

    names: tuple[str, ...] = ()

    def slots(self):
        return {name: er.optimizers.Slot(fill=0.0) for name in self.names}

    def update(self, row, gradient, step):
        return row.replace(**{name: FUNCTIONS[name](row.parameters, gradient) for name in self.names})
