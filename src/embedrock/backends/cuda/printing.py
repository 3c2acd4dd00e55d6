"""Generates a Triton function from a traced rule. The kernels take it as a constant and inline it."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from embedrock import dtypes
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType
from embedrock.risc.graph import Constant, Op, Value
from embedrock.risc.ops.elementwise import Cast, Select
from embedrock.risc.ops.structure import Broadcast, Reduce, Reshape

_HEADER = """\
import triton
import triton.language as tl

from embedrock.backends.cuda.kernels import numbers
from embedrock.backends.cuda.kernels.records import CONSTANTS, RANDOM_KEY
from embedrock.backends.cuda.kernels.update import elements


@triton.jit
"""

EXACT = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "numbers.divide({}, {})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "negative": "numbers.negative({})",
    "abs": "tl.abs({})",
    "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, tl.full((), -1, tl.int8).to({0}.dtype), {0}))",
    "floor": "tl.floor({})",
    "ceil": "tl.ceil({})",
    "sqrt": "numbers.sqrt({})",
    "relu": "tl.where({0} < 0, 0, {0})",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "isfinite": "tl.abs({}) < float('inf')",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "invert": "numbers.invert({})",
    "right_shift": "numbers.right_shift({}, {})",
}
IN_FLOAT64 = {
    **{name: f"tl.{name}({{}})" for name in ("exp", "log", "sin", "cos", "erf")},
    **{name: f"numbers.{name}({{}})" for name in ("expm1", "log1p", "tanh", "softplus")},
    "sigmoid": "1 / (1 + tl.exp(-{}))",
    "power": "numbers.power({}, {})",
    "fmod": "numbers.fmod({}, {})",
    "floor_divide": "numbers.floor_divmod({}, {})[0]",
    "remainder": "numbers.floor_divmod({}, {})[1]",
}
_REDUCTIONS = {
    "sum": "tl.sum(tl.where(inside, {}, 0), 1, keep_dims=True)",
    "max": "numbers.row_max({}, inside)",
    "min": "numbers.row_min({}, inside)",
}


class Printed(NamedTuple):
    function: Any
    constants: np.ndarray
    """The rule's wide constants as int64 words. The function reads them at its table's `CONSTANTS` address."""
    whole_rows: bool
    """Whether columns depend on each other, so that one program must hold all of a row."""


@functools.lru_cache(1024)
def print_rule(rule: Rule, stored: tuple[DType, ...]) -> Printed:
    """Generate a function that reads some rows of arrays with the `stored` dtypes, and writes their new values."""
    inputs, printer = rule.inputs, _Printer()
    word = "tl.load({} + tl.zeros((1, 1), tl.int32))".format  # the interpreter mistypes comparisons of scalars
    printer.define(inputs.learning_rate, word("rate"))
    printer.define(inputs.count, f"{word('count')}.to(tl.float32)")
    printer.define(inputs.key, word("table + RANDOM_KEY"))
    printer.define(inputs.column, "columns.to(tl.int64)")
    printer.names |= {inputs.row: "rows", inputs.gradient: "gradient"}
    stores = []
    for number, (old, new, dtype) in enumerate(zip(inputs.arrays, rule.graph.outputs, stored, strict=True)):
        columns, vector, mask = ("columns", "VECTOR", "live & inside") if old.size > 1 else (0, 1, "live")
        printer.lines.append(f"array{number} = elements(table, {number}, rows, {columns}, {_type(dtype)}, {vector})")
        printer.define(old, f"numbers.widen(tl.load(array{number}, mask={mask}, other=0), {_held(old.dtype)})")
        if new is not old:
            stores.append((f"tl.store(array{number}, numbers.narrow({{}}, {_type(dtype)}), mask={mask})", new))
    printer.define_all(rule)
    printer.lines.append("tl.debug_barrier()")  # several warps may read a value that one of them is about to write
    printer.lines += [store.format(printer.names[new]) for store, new in stores]

    signature = "rule(table, rate, count, rows, columns, live, inside, gradient, VECTOR: tl.constexpr)"
    function = _load(signature, printer.lines)
    reduces = any(isinstance(op, Reduce) for _, op in rule.graph.nodes)
    whole_rows = reduces or any(array.size < rule.dim for array in inputs.arrays)
    return Printed(function, np.frombuffer(bytes(printer.constants), np.int64), whole_rows)


@functools.lru_cache(1024)
def print_transform(rule: Rule) -> Any:
    """Generate a function from parameters to new values, for a rule that is elementwise in the parameters alone."""
    printer = _Printer()
    printer.names[rule.inputs.arrays[0]] = "parameters"
    printer.define_all(rule)
    return _load("rule(parameters)", [*printer.lines, f"return {printer.names[rule.graph.outputs[0]]}"])


class _Printer:
    """Writes a rule's lines of Triton code.

    Every value broadcasts to `[lanes, columns]`, and a 16-bit float is held as a float32 that is rounded after every
    op.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.constants = bytearray()

    def define(self, value: Value, expression: str) -> None:
        self.names[value] = f"v{len(self.lines)}"
        self.lines.append(f"{self.names[value]} = {expression}")

    def define_all(self, rule: Rule) -> None:
        for value, op in rule.graph.nodes:
            operands = [self.names[operand] for operand in value.operands]
            if isinstance(op, Constant):
                self.define(value, self._constant(op.array.astype(dtypes.computed_in(value.dtype))))
            elif _keeps_elements(value):
                self.names[value] = operands[0]
            else:
                result = _expression(value, op, operands)
                if value.dtype in dtypes.HALVES:
                    result = f"numbers.widen(numbers.narrow({result}, {_type(value.dtype)}), tl.float32)"
                self.define(value, result)

    def _constant(self, array: np.ndarray) -> str:
        if array.size == 1 and array.dtype in dtypes.FLOATS:  # by its bits, since `tl.full` drops the sign of -0.0
            bits = array.view(dtypes.bits_of(array.dtype))
            return f"{self._constant(bits)}.to({_type(array.dtype)}, bitcast=True)"
        if array.size == 1:
            return f"tl.full((1, 1), {array.item()}, {_type(array.dtype)})"
        address, stored = len(self.constants), array.astype(np.int8) if array.dtype == bool else array
        self.constants += stored.tobytes() + bytes(-stored.nbytes % 8)
        pointer = f"(tl.load(table + CONSTANTS) + {address}).to(tl.pointer_type({_type(stored.dtype)}))"
        return f"tl.load({pointer} + columns, mask=inside, other=0).to({_type(array.dtype)})"


def _keeps_elements(value: Value) -> bool:
    """Return whether an op only changes its operand's shape, so that it needs no code."""
    if isinstance(value.op, Reduce):
        return value.operands[0].size == value.size
    return isinstance(value.op, Broadcast | Reshape)


def _expression(value: Value, op: Op, operands: Sequence[str]) -> str:
    held, source = _held(value.dtype), value.operands[0].dtype
    if isinstance(op, Select):
        return "tl.where({}, {}, {})".format(*operands)
    if isinstance(op, Reduce):
        spread = f"tl.broadcast_to({operands[0]}, gradient.shape)"
        return f"{_REDUCTIONS[op.kind].format(spread)}.to({held})"
    if isinstance(op, Cast):
        if source in dtypes.FLOATS and value.dtype in dtypes.INTEGERS:
            limits = np.iinfo(value.dtype)
            return f"numbers.saturate({operands[0]}, {held}, {limits.min}, {limits.max})"
        return f"{operands[0]}.to({held})"
    if op.name in EXACT:
        return f"({EXACT[op.name].format(*operands)}).to({held})"
    widened = [f"{name}.to(tl.float64)" for name in operands] if source in dtypes.FLOATS else operands
    return f"({IN_FLOAT64[op.name].format(*widened)}).to({held})"


def _type(dtype: DType) -> str:
    return "tl.int1" if dtype == dtypes.bool_ else f"tl.{dtype.name}"


def _held(dtype: DType) -> str:
    return _type(dtypes.computed_in(dtype))


def _load(signature: str, lines: Sequence[str]) -> Any:
    """Compile the lines into a function. Its source goes into `linecache`, since Triton reads it through `inspect`."""
    source = _HEADER + "\n    ".join([f"def {signature}:", *lines]) + "\n"
    name = f"embedrock_rule_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    linecache.cache[f"<{name}>"] = len(source), None, source.splitlines(keepends=True), f"<{name}>"
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"<{name}>", "exec"), namespace)
    return namespace["rule"]
