"""Finds the values that can be computed straight into their final place, their *home*."""

from collections import Counter
from collections.abc import Container, Mapping

from embedrock.backends.cpu.dense import products
from embedrock.backends.cpu.dense.fusion import Group, loop_shape
from embedrock.backends.cpu.dense.simplify import Pick
from embedrock.backends.cpu.dense.views import Buffer, View
from embedrock.risc.graph import Graph, Value
from embedrock.risc.ops.layout import Concat
from embedrock.risc.ops.linalg import Matmul
from embedrock.risc.ops.structure import Reduce, Reshape


def final_homes(graph: Graph, outputs: list[View]) -> dict[Value, View]:
    """Find the values whose final place is an output or part of a concatenation. Computing them there saves a copy."""
    homes = dict(zip(graph.outputs, outputs, strict=True))
    for value, op in reversed(graph.nodes):
        if isinstance(op, Concat):
            home = homes.setdefault(value, View.new(value.type))
            for part, region in zip(value.operands, op.regions(*value.operands), strict=True):
                homes.setdefault(part, home.slice(region))
        elif isinstance(op, Reshape) and value in homes and (reshaped := homes[value].reshape(value.operands[0].shape)):
            homes.setdefault(value.operands[0], reshaped)
    return homes


def borrowed_homes(
    graph: Graph, groups: list[Group], homes: Mapping[Value, View], variables: Container[Buffer]
) -> dict[Value, View]:
    """Find the products that only one loop reads, and that can be stored in the home of one of that loop's results.

    The loop then works in place, with one array fewer to pull through the cache. `variables` are not lent, since their
    old values are still there.
    """
    readers = Counter(x for group in groups for x in {x for value in group for x in value.operands})
    readers.update(graph.outputs)
    borrowed: dict[Value, View] = {}
    for group in groups:
        if loop_shape(group[0]) is None or any(isinstance(value.op, Pick) for value in group):
            continue  # a gather reads other positions than it writes, so it cannot work in place
        operands = [x for value in group for x in value.operands if isinstance(x.op, Matmul) and readers[x] == 1]
        for value in group:
            if value not in homes or homes[value].buffer in variables or isinstance(value.op, Reduce):
                continue
            x = next((x for x in operands if x.type == value.type and x not in borrowed), None)
            if x is not None and products.can_write(homes[value], depth=x.operands[0].shape[-1]):
                borrowed[x] = homes[value]
    return borrowed
