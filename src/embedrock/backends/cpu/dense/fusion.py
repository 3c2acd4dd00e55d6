"""Groups ops that can be fused into one loop, and orders the groups."""

import heapq
from collections import defaultdict

from embedrock import dtypes
from embedrock.backends.cpu.dense.simplify import Pick
from embedrock.risc.graph import Graph, Value
from embedrock.risc.ops.elementwise import Cast, Elementwise, Select
from embedrock.risc.ops.layout import Iota
from embedrock.risc.ops.structure import Reduce

LARGEST_GROUP = 64  # LLVM's compile time grows faster than the size of a loop

Group = list[Value]


def loop_shape(value: Value) -> tuple[int, ...] | None:
    """Return the shape of the loop that can compute `value`, or None if no loop can."""
    if any(x.dtype in dtypes.COMPLEX or x.size == 0 for x in (value, *value.operands)):
        return None
    match value.op:
        case Reduce():
            return value.operands[0].shape
        case Elementwise() | Select() | Cast() | Iota() | Pick():
            return value.shape
    return None


def schedule(graph: Graph) -> list[Group]:
    """Split the graph's ops into groups, fused where possible, and return the groups in dependency order."""
    values = [value for value, _ in graph.nodes]
    shapes = {value: shape for value in values if (shape := loop_shape(value)) is not None}

    def fuses(operand: Value, value: Value) -> bool:
        is_elementwise = not isinstance(operand.op, Reduce) and not isinstance(value.op, Pick)
        return is_elementwise and operand in shapes and shapes[operand] == shapes.get(value)

    # A value's depth counts the unfused edges on its longest path to an output. Values of one depth are joined only by
    # fused edges, so merging them makes no cycle. Counting from the end delays cheap ops until their use.
    depths: dict[Value, int] = defaultdict(int)
    for value in reversed(values):
        for operand in value.operands:
            depths[operand] = max(depths[operand], depths[value] + (not fuses(operand, value)))
    for value in values:
        if isinstance(value.op, Reduce) and fuses(value.operands[0], value):  # reduce it while it is in a register
            depths[value] = depths[value.operands[0]]

    # Two ops of one depth share a loop if one feeds the other, or if they read the same array.
    sets = _DisjointSets()
    for value, shape in shapes.items():
        for x in (value, *value.operands):
            if x.shape == shape and (x is not value or not isinstance(value.op, Reduce)):
                sets.join((value.serial,), (x.serial, depths[value]))
    members: dict[object, Group] = defaultdict(list)
    for value in values:
        members[sets.find((value.serial,))].append(value)
    return _ordered([g[i : i + LARGEST_GROUP] for g in members.values() for i in range(0, len(g), LARGEST_GROUP)])


def _ordered(groups: list[Group]) -> list[Group]:
    """Sort the groups topologically, as near to tracing order as possible, so that variables are updated after use."""
    number_of = {value: number for number, group in enumerate(groups) for value in group}
    users: list[list[int]] = [[] for _ in groups]
    waiting = []
    for number, group in enumerate(groups):
        needs = {number_of[x] for value in group for x in value.operands if x in number_of} - {number}
        waiting.append(len(needs))
        for need in needs:
            users[need].append(number)
    ready = sorted((group[-1].serial, number) for number, group in enumerate(groups) if not waiting[number])
    order = []
    while ready:
        _, number = heapq.heappop(ready)
        order.append(groups[number])
        for user in users[number]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, (groups[user][-1].serial, user))
    return order


class _DisjointSets:
    def __init__(self) -> None:
        self._parents: dict[object, object] = {}

    def find(self, item: object) -> object:
        while (parent := self._parents.setdefault(item, item)) != item:
            self._parents[item] = item = self._parents[parent]
        return item

    def join(self, first: object, second: object) -> None:
        self._parents[self.find(first)] = self.find(second)
