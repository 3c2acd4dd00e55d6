"""A graph compiled for exact shapes on one back end, and the checks of its arguments."""

import functools
from collections.abc import Sequence
from typing import Any, cast

from embedrock.backends.devices import Device, DeviceArray
from embedrock.backends.protocol import Backend, Buffer, Dense, Executable
from embedrock.errors import InvalidArgumentError
from embedrock.risc.graph import Graph, TensorType, Value, as_tensor
from embedrock.risc.tracing import is_tracing

CACHED_BINDINGS = 8  # a program is nearly always run with one set of variables


class Compiled:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.graph, self._backend = graph, backend
        dense = backend.dense
        self.executable = dense.compile(graph, {})
        self._types = [(value.dtype, value.shape) for value in graph.inputs]
        self.bind = functools.lru_cache(CACHED_BINDINGS)(functools.partial(_bind, graph, dense))
        """`bind(reads, updates)` gives the executable for these variables, and the input that each output updates."""

    def check(self, args: Sequence[Any]) -> list[Buffer]:
        """Convert `args` to arrays, and check that they have exactly the types that were compiled."""
        if is_tracing():
            raise InvalidArgumentError("A program cannot be executed by key while a function is traced. Call it.")
        if not isinstance(args, list | tuple):
            raise InvalidArgumentError(f"args must be a list of arrays, but is a {type(args).__name__}.")
        if len(args) != len(self._types):
            raise InvalidArgumentError(f"The program takes a flat list of {len(self._types)} args, not {len(args)}.")
        arrays = as_arrays(args, self._backend)
        if [(array.dtype, array.shape) for array in arrays] != self._types:
            for number, (array, value) in enumerate(zip(arrays, self.graph.inputs, strict=True)):
                if TensorType.of(array) != value.type:
                    raise InvalidArgumentError(
                        f"args[{number}] is {TensorType.of(array)}, but this key was compiled for {value.type}. "
                        "Compile again for other shapes, or call the program itself."
                    )
        return arrays


def as_arrays(args: Sequence[Any], backend: Backend) -> list[Buffer]:
    if backend.on_host:
        arrays = [as_tensor(arg) for arg in args]
    else:
        arrays = [x if type(x) is DeviceArray else as_tensor(x) for x in map(cast(Device, backend).adopt, args)]
    if any(isinstance(array, Value) for array in arrays):
        raise InvalidArgumentError("An argument is a traced value, used outside the function that it belongs to.")
    return arrays


def _bind(
    graph: Graph, dense: Dense, reads: tuple[int, ...], updates: tuple[int, ...]
) -> tuple[Executable, dict[int, int]]:
    if len(reads) != len(updates):
        raise InvalidArgumentError(f"There are {len(reads)} reads_indices but {len(updates)} updates_indices.")
    variables: dict[int, int] = {}
    seen: set[int] = set()
    for i, (read, update) in enumerate(zip(reads, updates, strict=True)):
        if not 0 <= read < len(graph.inputs):
            raise InvalidArgumentError(f"reads_indices[{i}] = {read} is not in [0, {len(graph.inputs)}).")
        if update >= len(graph.outputs):
            raise InvalidArgumentError(
                f"updates_indices[{i}] = {update}, but the program has {len(graph.outputs)} outputs."
            )
        if read in seen:
            raise InvalidArgumentError(f"reads_indices[{i}] = {read} is a repeat.")
        if update in variables:
            raise InvalidArgumentError(f"updates_indices[{i}] = {update} is a repeat.")
        seen.add(read)
        if update >= 0:
            if (new := graph.outputs[update].type) != (old := graph.inputs[read].type):
                raise InvalidArgumentError(f"Output {update} is {new}, so it cannot replace args[{read}], a {old}.")
            variables[update] = read
    return dense.compile(graph, variables), variables
