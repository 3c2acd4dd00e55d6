"""The dense half of a model: its variables, and the compiled programs that predict with them and update them."""

import bisect
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from embedrock import runtime
from embedrock.backends import get_backend
from embedrock.backends.devices import Device, placed
from embedrock.backends.protocol import Buffer
from embedrock.dtypes import float32
from embedrock.models.functions import LAGS, DenseFunctions, Pace, Variables
from embedrock.models.layers import Tensor
from embedrock.models.layout import Signature
from embedrock.models.settings import Settings
from embedrock.models.tasks import Task
from embedrock.risc.graph import Graph, TensorType
from embedrock.risc.tracing import trace
from embedrock.risc.trees import flatten

MOST_ROWS = 2048
_BLOCKS = (6, 12, 24, 36, 48, 64, 80, 96, 112, 128, 160, 192, 216, 256, 320, 384, 448, 512, 768, 1024, 1536, MOST_ROWS)


class DenseVariables:
    """Keeps the dense variables on a device. Activations and their gradients stay there too.

    There is a signature for each tower. `biases` are the first values of each label's bias.
    """

    def __init__(
        self, settings: Settings, task: Task, signatures: Sequence[Signature], device: str, biases: Sequence[float] = ()
    ) -> None:
        self.functions = DenseFunctions(settings, task, signatures)
        self._predict = [functools.partial(self.functions.predict, tower=tower) for tower in range(len(signatures))]
        self._device, self.backend = device, get_backend(device)
        arrays, tree = flatten(self.functions.initial_variables(biases))
        self._buffers = [placed(array, self.backend) for array in arrays]
        self.groups: Variables = tree.fill(self._buffers)
        self._programs: dict[tuple[Callable[..., Any], int], runtime.Program] = {}
        self._blocks: dict[tuple[int, int], tuple[list[Buffer], Any]] = {}

    def arrays(self, slots: bool = True) -> dict[str, Buffer]:
        """Return the variables under the names `group/name`, with or without the optimizer's slots."""
        groups = [group for group in self.groups if slots or group in ("parameters", "statistics")]
        return {f"{group}/{name}": buffer for group in groups for name, buffer in self.groups[group].items()}

    def outputs(self, activations: Tensor, extras: Sequence[np.ndarray], tower: int = 0) -> np.ndarray:
        arguments = self.groups["parameters"], self.groups["statistics"], activations, *extras
        return self.on_host(self.compiled(self._predict[tower], *arguments)(*arguments))

    def on_host(self, x: Tensor) -> np.ndarray:
        return np.asarray(x if self.backend.on_host else cast(Device, self.backend).adopt(x))

    def outputs_after(
        self, look_up: Callable[..., None], rows: int, extras: Sequence[np.ndarray], tower: int
    ) -> np.ndarray:
        """Run a lookup and the network as one call on the CPU, since a thread is slow to get the GIL back.

        The rows are padded with whatever is in memory, so that a few programs serve for all sizes.
        """
        variables, executable = self._block(size := _BLOCKS[bisect.bisect_left(_BLOCKS, rows)], tower)
        activations, *padded = (np.empty((size, width), float32) for width in self.functions.widths[tower])
        for numbers, room in zip(extras, padded, strict=True):
            room[:rows] = numbers
        (outputs,) = executable([*variables, activations, *padded], functools.partial(look_up, activations[:rows]))
        return np.asarray(outputs[:rows])

    def compile_every_size(self) -> None:
        for size in _BLOCKS if self._device == "cpu" else ():
            self._block(size, tower=0)

    def _block(self, size: int, tower: int) -> tuple[list[Buffer], Any]:
        if (size, tower) not in self._blocks:
            variables, graph = self.trace(size, tower)
            self._blocks[size, tower] = variables, self.backend.dense.compile(graph, {})
        return self._blocks[size, tower]

    def trace(self, rows: int, tower: int = 0) -> tuple[list[Buffer], Graph]:
        """Return the variables that predict, and the graph that takes those, the activations and the extras."""
        variables, tree = flatten((self.groups["parameters"], self.groups["statistics"]))

        def predict(*values: Tensor) -> list[Tensor]:
            return [self._predict[tower](*tree.fill(values[: len(variables)]), *values[len(variables) :])]

        shapes = [*(x.shape for x in variables), *((rows, width) for width in self.functions.widths[tower])]
        return variables, trace(predict, *(TensorType(float32, shape) for shape in shapes))

    def step(
        self, activations: list[Tensor], extras: list[list[np.ndarray]], targets: list[Any], pace: Pace
    ) -> tuple[float, list[Tensor]]:
        """Train on a batch, in one fused program. Return its summed loss, and the gradients of `activations`.

        The first two have each tower's. `targets` has the targets, and then their weights unless all are 1.
        """
        arguments = activations, targets, pace, extras
        program = self.compiled(self.functions.train, self.groups, *arguments, batch_size=activations[0].shape[0])
        loss, *gradients = self.update(program, flatten(arguments)[0])
        return float(loss), gradients

    def shift(self, sign: float) -> None:
        """Move the parameters to their average if `sign` is 1, and back if it is -1."""
        self.update(self.compiled(self.functions.shift, self.groups, np.float32(sign)), [np.float32(sign)])

    def restart_average(self) -> None:
        """Take the parameters, which are an average, for the weights themselves."""
        for lags in self.groups.get(LAGS, {}).values():
            self.backend.upload(np.zeros(lags.shape, float32), lags)

    def compiled(self, function: Callable[..., Any], *arguments: Any, batch_size: int = 0) -> runtime.Program:
        """Compile one of `functions` on first use, and again for each new `batch_size`."""
        if (program := self._programs.get((function, batch_size))) is None:
            program = self._programs[function, batch_size] = runtime.compile(function, *arguments, device=self._device)
            weakref.finalize(self, runtime.release, program.key)
        return program

    def update(self, program: runtime.Program, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run a program whose first arguments and results are the variables, in place. Return its other results."""
        numbers = range(len(self._buffers))
        return runtime.execute_and_update_variables(program.key, [*self._buffers, *inputs], numbers, numbers)
