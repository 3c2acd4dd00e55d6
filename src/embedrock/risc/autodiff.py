"""Reverse-mode differentiation. A gradient is made of ordinary ops, so it can be compiled or differentiated again."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from embedrock import dtypes
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Constant, Graph, TensorType, Value, as_value
from embedrock.risc.ops.bundles import BundleType
from embedrock.risc.ops.layout import Bitcast, Concat, Identity, Pad, StopGradient, filled, region_along
from embedrock.risc.static import Ints, check_callable, integers
from embedrock.risc.tracing import is_tracing, tracing
from embedrock.risc.trees import flatten


def grad(fn: Callable[..., Any], argnums: Ints = 0, *, has_aux: bool = False) -> Callable[..., Any]:
    """Like `value_and_grad`, but it gives only the gradient, or with `has_aux` the pair (gradient, aux)."""
    both = value_and_grad(fn, argnums, has_aux=has_aux)

    @functools.wraps(fn)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(fn: Callable[..., Any], argnums: Ints = 0, *, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the pair (what `fn` returns, its gradient).

    `fn` returns a float scalar, or with `has_aux` a pair of that and any arrays. The gradient is with respect to
    argument number `argnums`, which may be nested lists, tuples and dicts of float arrays, and has the same form.
    A tuple of numbers gives a tuple of gradients.
    """
    check_callable(fn=fn)
    numbers = integers("grad: argnums", argnums)

    @functools.wraps(fn)
    def both(*args: Any, **kwargs: Any) -> Any:
        if len({n % len(args) for n in numbers if -len(args) <= n < len(args)}) != len(numbers):
            raise InvalidArgumentError(f"grad: argnums = {argnums} must name distinct ones of {len(args)} arguments.")
        leaves, tree = flatten(tuple(args[n] for n in numbers))
        sources = [_source(leaf) for leaf in leaves]
        arguments = list(args)
        for n, argument in zip(numbers, tree.fill(sources), strict=True):
            arguments[n] = argument
        with tracing():
            result = fn(*arguments, **kwargs)
            loss = _loss(result, has_aux)
            gradients = tree.fill(backpropagate([loss], [filled(loss.type, 1)], sources))
        pair = (result, gradients if isinstance(argnums, Sequence) else gradients[0])
        if is_tracing():
            return pair
        leaves, tree = flatten(pair)
        return tree.fill(Graph((), tuple(map(as_value, leaves))).evaluate())

    return both


def _source(leaf: Any) -> Value:
    """A new value for `leaf`, so that a use of the same array by another route is not differentiated."""
    source: Value = Identity()(as_value(leaf))
    if source.dtype not in dtypes.INEXACT:
        raise InvalidArgumentError(f"grad: only floats have gradients, but an argument is {source.type}. Use astype.")
    return source


def _loss(result: Any, has_aux: bool) -> Value:
    if isinstance(result, tuple | list) != has_aux or (has_aux and len(result) != 2):
        wanted = "a pair (scalar, aux)" if has_aux else "one scalar, or a pair (scalar, aux) with has_aux=True"
        raise InvalidArgumentError(f"grad: the function must return {wanted}, but returned {result!r}.")
    loss = as_value(result[0] if has_aux else result)
    if loss.dtype not in dtypes.FLOATS or loss.ndim:
        raise InvalidArgumentError(f"grad: the function must return a float scalar, but returned {loss.type}.")
    return loss


def backpropagate(outputs: Sequence[Value], cotangents: Sequence[Value], sources: Sequence[Value]) -> list[Value]:
    """The cotangent of each source, given those of the outputs. No source is computed from another."""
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
    """The values on a differentiable path from sources to outputs, oldest first: False for a source, else True."""
    oldest = min((source.serial for source in sources), default=float("inf"))
    needed, pending = set(), list(outputs)
    while pending:
        value = pending.pop()
        if value.serial >= oldest and value not in needed:
            needed.add(value)
            pending += value.operands
    active = dict.fromkeys(sources, False)
    for value in sorted(needed.difference(sources), key=lambda value: value.serial):
        # A bitcast to integers hides a float. It stays on the path so that casting back is refused, not ignored.
        varies = value.dtype not in dtypes.EXACT or isinstance(value.op, Bitcast)
        if varies and not isinstance(value.op, StopGradient) and any(x in active for x in value.operands):
            active[value] = True
    return active


def _total(type: TensorType, terms: list[Any]) -> Any:
    """The sum of a value's cotangents."""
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
    """The cotangents of slices that cut a value along one axis, side by side. Adding n padded ones would cost n²."""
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
