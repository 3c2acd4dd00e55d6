"""The dense half of a model: its variables, and the compiled programs that predict with them and update them."""

import bisect
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from embedrock import risc, runtime
from embedrock.backends import get_backend
from embedrock.backends.devices import DeviceArray, placed
from embedrock.backends.protocol import Buffer
from embedrock.dtypes import float32
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.counts import NUMBERS
from embedrock.models.layers import ModelInputs, Network, Tensor
from embedrock.models.settings import AVERAGED, Settings
from embedrock.models.tasks import Several, Task
from embedrock.optimizers import Adam, Row, Step
from embedrock.risc.autodiff import value_and_grad
from embedrock.risc.graph import Graph, TensorType
from embedrock.risc.tracing import trace
from embedrock.risc.trees import flatten

Variables = dict[str, dict[str, Tensor]]
"""The variables by name, within the groups "parameters", "statistics" and each slot."""

_OPTIMIZER = Adam(bias_correction=True)
_LAGS = "lags"  # the slot of the averaged recipe: the moving average, less the parameters
MOST_ROWS = 2048
_BLOCKS = (6, 12, 24, 36, 48, 64, 80, 96, 112, 128, 160, 192, 216, 256, 320, 384, 448, 512, 768, 1024, 1536, MOST_ROWS)


class Pace(NamedTuple):
    """Holds the scalars of one step."""

    number: Tensor  # an int64, from 1
    rate: Tensor
    fading: Tensor  # the share of the parameters' average that is kept


class DenseVariables:
    """Keeps the dense variables on a device. Activations and their gradients stay there too.

    The network gets so many `LabelCounts`. `biases` are the first values of each label's bias.
    """

    def __init__(
        self, settings: Settings, task: Task, features: int, device: str, counts: int = 0, biases: Sequence[float] = ()
    ) -> None:
        self.functions = DenseFunctions(settings, task, features)
        self._device, self.backend, self._counts = device, get_backend(device), counts
        arrays, tree = flatten(self.functions.initial_variables(counts, biases))
        self._buffers = [placed(array, self.backend) for array in arrays]
        self.groups: Variables = tree.fill(self._buffers)
        self._programs: dict[tuple[Callable[..., Any], int], runtime.Program] = {}
        self._blocks: dict[int, tuple[list[Buffer], Any]] = {}

    def arrays(self, slots: bool = True) -> dict[str, Buffer]:
        """Return the variables under the names `group/name`, with or without the optimizer's slots."""
        groups = [group for group in self.groups if slots or group in ("parameters", "statistics")]
        return {f"{group}/{name}": buffer for group in groups for name, buffer in self.groups[group].items()}

    def outputs(self, activations: Tensor, counts: Sequence[np.ndarray]) -> np.ndarray:
        arguments = self.groups["parameters"], self.groups["statistics"], activations, counts
        outputs = self.compiled(self.functions.predict, *arguments)(*arguments)
        return np.asarray(outputs if self.backend.on_host else DeviceArray(outputs))

    def outputs_after(self, look_up: Callable[..., None], rows: int, counts: Sequence[np.ndarray]) -> np.ndarray:
        """Run a lookup and the network as one call on the CPU, since a thread is slow to get the GIL back.

        The rows are padded with whatever is in memory, so that a few programs serve for all sizes.
        """
        variables, executable = self._block(size := _BLOCKS[bisect.bisect_left(_BLOCKS, rows)])
        activations, *padded = (np.empty((size, x), float32) for x in (self.functions.width, *[NUMBERS] * len(counts)))
        for numbers, room in zip(counts, padded, strict=True):
            room[:rows] = numbers
        (outputs,) = executable([*variables, activations, *padded], functools.partial(look_up, activations[:rows]))
        return np.asarray(outputs[:rows])

    def compile_every_size(self) -> None:
        for size in _BLOCKS if self._device == "cpu" else ():
            self._block(size)

    def _block(self, size: int) -> tuple[list[Buffer], Any]:
        if size not in self._blocks:
            variables, graph = self.trace(size)
            self._blocks[size] = variables, self.backend.dense.compile(graph, {})
        return self._blocks[size]

    def trace(self, rows: int) -> tuple[list[Buffer], Graph]:
        """Return the variables that predict, and the graph that takes those, the activations and the counts."""
        variables, tree = flatten((self.groups["parameters"], self.groups["statistics"]))

        def predict(*values: Tensor) -> list[Tensor]:
            activations, *counts = values[len(variables) :]
            parameters, statistics = tree.fill(values[: len(variables)])
            return [self.functions.predict(parameters, statistics, activations, counts)]

        shapes = [*(x.shape for x in variables), (rows, self.functions.width), *[(rows, NUMBERS)] * self._counts]
        return variables, trace(predict, *(TensorType(float32, shape) for shape in shapes))

    def step(
        self, activations: Tensor, counts: Sequence[np.ndarray], targets: Sequence[np.ndarray], pace: Pace
    ) -> tuple[float, Tensor]:
        """Train on a batch, in one fused program. Return its summed loss, and the gradient of `activations`.

        `targets` has the targets, and then their weights unless all are 1.
        """
        inputs = activations, *targets, *pace, *counts
        program = self.compiled(
            self.functions.train, self.groups, activations, targets, pace, counts, batch_size=len(targets[0])
        )
        loss, gradient = self.update(program, inputs)
        return float(loss), gradient

    def shift(self, sign: float) -> None:
        """Move the parameters to their average if `sign` is 1, and back if it is -1."""
        self.update(self.compiled(self.functions.shift, self.groups, np.float32(sign)), [np.float32(sign)])

    def restart_average(self) -> None:
        """Take the parameters, which are an average, for the weights themselves."""
        for lags in self.groups.get(_LAGS, {}).values():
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


class DenseFunctions:
    """Expresses a model's prediction and training step as pure functions, ready to trace."""

    def __init__(self, settings: Settings, task: Task, features: int) -> None:
        settings.check_size(features)
        self._settings, self._task, self._features = settings, task, features
        self._architecture = ARCHITECTURES[settings.model]
        self._scopes = [f"label{i}/" for i in range(len(task.tasks))] if isinstance(task, Several) else [""]
        self._dims = self._architecture.lookups(settings.dim, len(self._scopes))
        self.width = features * sum(self._dims.values())  # of the activations

    def initial_variables(self, counts: int, biases: Sequence[float]) -> Variables:
        network = Network(self._settings, {}, {}, counts=[np.zeros((1, NUMBERS), np.float32)] * counts)
        self._logits(network, np.zeros((1, self.width), np.float32))
        for scope, bias in zip(self._scopes, biases, strict=False):
            network.parameters[f"{scope}bias"][:] = bias
        slots = {
            slot: {name: np.zeros_like(array) for name, array in network.parameters.items()}
            for slot in [*_OPTIMIZER.slots(), *[_LAGS] * (self._settings.recipe == AVERAGED)]
        }
        return {"parameters": network.parameters, "statistics": network.statistics, **slots}

    def predict(
        self, parameters: Mapping[str, Tensor], statistics: Mapping[str, Tensor], activations: Tensor, counts: Tensor
    ) -> Tensor:
        return self._logits(Network(self._settings, parameters, statistics, counts=counts), activations)

    def train(
        self, variables: Variables, activations: Tensor, targets: Tensor, pace: Pace, counts: Tensor
    ) -> tuple[Variables, Tensor, Tensor]:
        loss, statistics, gradients, gradient = self.differentiate(variables, activations, counts, targets, pace.number)
        return self.update(variables, statistics, gradients, pace), loss, gradient

    def differentiate(
        self, variables: Variables, activations: Tensor, counts: Tensor, targets: Tensor, key: Tensor
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor], Tensor]:
        """Return the summed loss, the new statistics, and the gradients for the parameters and for `activations`."""

        def loss_of(parameters: Tensor, activations: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            network = Network(self._settings, parameters, variables["statistics"], key, counts)
            losses = self._task.loss(self._logits(network, activations), targets[0])
            return risc.sum(losses * targets[1] if targets[1:] else losses), network.statistics

        (loss, statistics), (gradients, gradient) = value_and_grad(loss_of, (0, 1), has_aux=True)(
            variables["parameters"], activations
        )
        return loss, statistics, gradients, gradient

    def update(self, variables: Variables, statistics: Tensor, gradients: Tensor, pace: Pace) -> Variables:
        step = Step(learning_rate=pace.rate, count=risc.astype(pace.number, np.float32))
        groups = [group for group in variables if group != "statistics"]

        def updated(name: str) -> Row:
            old = Row(**{group: variables[group][name] for group in groups})
            new = _OPTIMIZER.update(old, gradients[name], step)
            if _LAGS not in groups:
                return new
            return new.replace(lags=pace.fading * (old.lags + (old.parameters - new.parameters)))

        rows = {name: updated(name) for name in gradients}
        changes = {group: {name: getattr(row, group) for name, row in rows.items()} for group in groups}
        return variables | changes | {"statistics": statistics}

    def shift(self, variables: Variables, sign: Tensor) -> Variables:
        moved = {name: array + sign * variables[_LAGS][name] for name, array in variables["parameters"].items()}
        return variables | {"parameters": moved}

    def _logits(self, network: Network, activations: Tensor) -> Tensor:
        edge = self._features * self._dims.get("vectors", 0)
        flat, weights, logits = activations[:, :edge], activations[:, edge:], []
        for index, scope in enumerate(self._scopes):  # each label has dense layers and linear weights of its own
            network.scope = scope
            inputs = ModelInputs(flat, weights[:, index :: len(self._scopes)], self._features)
            if network.scope and edge:  # or all labels would get the same products of vectors
                gate = network.parameter("gate", lambda _: np.ones(self._settings.dim))
                inputs = replace(inputs, flat=risc.reshape(inputs.vectors * gate, flat.shape))
            logits.append(
                self._architecture.outputs(network, inputs) + network.parameter("bias", lambda _: np.zeros(1))
            )
        return risc.stack(logits, axis=1) if network.scope else logits[0]
