"""Walks a graph backwards, and builds its gradient from each op's own rule."""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from embedrock import dtypes
from embedrock.risc.graph import Constant, TensorType, Value, as_value
from embedrock.risc.ops.bundles import BundleType
from embedrock.risc.ops.layout import Bitcast, Concat, Pad, StopGradient, filled, region_along


def backpropagate(outputs: Sequence[Value], cotangents: Sequence[Value], sources: Sequence[Value]) -> list[Value]:
    """Compute each source's cotangent from those of the outputs. No source may depend on another."""
    active = _between(sources, outputs)
    terms: dict[Value, list[Any]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        terms[output].append(cotangent)
    for value in reversed(active):
        if value in terms and value.op is not None and active[value]:
            # A branch may hold ops that have no gradient, so it is differentiated only for the operands that matter.
            options = {"wanted": active} if isinstance(value.type, BundleType) else {}
            cotangents_in = value.op.vjp(_total(value.type, terms.pop(value)), value, *value.operands, **options)
            for operand, term in zip(value.operands, cotangents_in, strict=True):
                if term is not None and operand in active:
                    terms[operand].append(as_value(term) if isinstance(term, np.ndarray) else term)
    return [_total(source.type, terms[source]) for source in sources]


def _between(sources: Sequence[Value], outputs: Sequence[Value]) -> dict[Value, bool]:
    """Find the values on a differentiable path from the sources to the outputs.

    They come oldest first, each mapped to False if it is a source and to True otherwise.
    """
    oldest = min((source.serial for source in sources), default=float("inf"))
    needed, pending = set(), list(outputs)
    while pending:
        value = pending.pop()
        if value.serial >= oldest and value not in needed:
            needed.add(value)
            pending += value.operands
    active = dict.fromkeys(sources, False)
    for value in sorted(needed.difference(sources), key=lambda value: value.serial):
        # A float's bitcast to integers stays on the path, so that casting back raises instead of giving no gradient.
        varies = value.dtype not in dtypes.EXACT or isinstance(value.op, Bitcast)
        if varies and not isinstance(value.op, StopGradient) and any(x in active for x in value.operands):
            active[value] = True
    return active


def _total(type: TensorType, terms: list[Any]) -> Any:
    """Add up the cotangents that a value received from its uses."""
    if not terms:
        return filled(type, 0)
    if isinstance(type, BundleType):
        parts = [(number, [term[number] for term in terms if number in term]) for number in range(len(type.parts))]
        return {number: _total(type.parts[number], summands) for number, summands in parts if summands}
    if len(terms) == 1:
        return terms[0]
    padded = [term for term in terms if _is_zero_padded(term)]
    if len(padded) > 1 and (joined := _joined(type, padded)) is not None:
        terms = [joined, *(term for term in terms if not _is_zero_padded(term))]
    return functools.reduce(operator.add, terms)


def _is_zero_padded(term: Any) -> bool:
    fill = term.operands[1].op if isinstance(term, Value) and isinstance(term.op, Pad) else None
    return isinstance(fill, Constant) and not fill.array.any()


def _joined(type: TensorType, padded: list[Any]) -> Any:
    """Concatenate the cotangents of slices that partition a value along one axis, or return None if they do not.

    Adding n zero-padded cotangents instead would cost n².
    """
    for axis in range(type.rank):
        ordered, edge = sorted(padded, key=lambda term: term.op.region[axis].start), 0
        for term in ordered:
            size = term.operands[0].shape[axis]
            if term.op.region != region_along(type.shape, axis, range(edge, edge + size)):
                break
            edge += size
        else:
            if edge == type.shape[axis]:
                return Concat(axis)(*(term.operands[0] for term in ordered))
    return None
