"""The dense half of a model: its variables, and the compiled programs that predict with them and update them."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from embedrock import risc, runtime
from embedrock.backends import get_backend
from embedrock.backends.devices import DeviceArray, placed
from embedrock.backends.protocol import Buffer
from embedrock.data.labels import Task
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.layers import Activations, Network, Tensor
from embedrock.models.settings import Settings
from embedrock.optimizers import Adam, Row, Step
from embedrock.risc.autodiff import value_and_grad
from embedrock.risc.trees import flatten

Variables = dict[str, dict[str, Tensor]]
"""By name, within the groups "parameters", "statistics" and each of the optimizer's slots."""

_OPTIMIZER = Adam(bias_correction=True)


class Dense:
    """The variables stay on the device. So do activations and their gradients, which are its arrays or tensors."""

    def __init__(self, settings: Settings, task: Task, features: int, device: str) -> None:
        self.functions = Functions(settings, task, features)
        self._device, self._backend = device, get_backend(device)
        arrays, tree = flatten(self.functions.initial_variables())
        self.variables: Variables = tree.fill(placed(array, self._backend) for array in arrays)
        self.arrays: dict[str, Buffer] = {
            f"{group}/{name}": buffer for group, buffers in self.variables.items() for name, buffer in buffers.items()
        }
        """The variables themselves, under flat names."""
        self.slots = {name for name in self.arrays if name.partition("/")[0] in _OPTIMIZER.slots()}
        """The names of those that only training needs."""
        self._train: dict[int, runtime.Program] = {}  # by batch size
        self._predict: runtime.Program | None = None

    def load(self, name: str, values: np.ndarray) -> None:
        self._backend.upload(values, self.arrays[name])

    def logits(self, activations: Tensor) -> np.ndarray:
        arguments = (self.variables["parameters"], self.variables["statistics"], activations)
        self._predict = self._predict or self.compile(self.functions.predict, *arguments)
        logits = self._predict(*arguments)
        return np.asarray(logits if self._backend.on_host else DeviceArray(logits))

    def step(self, activations: Tensor, targets: np.ndarray, count: int, rate: float) -> tuple[float, Tensor]:
        """Update the variables in place. Return the batch's summed loss, and its gradient for `activations`."""
        inputs = (activations, targets, np.int64(count), np.float32(rate))
        if len(targets) not in self._train:
            self._train[len(targets)] = self.compile(self.functions.train, self.variables, *inputs)
        loss, gradient = self.update(self._train[len(targets)], *inputs)
        return float(loss), gradient

    def compile(self, function: Callable[..., Any], *arguments: Any) -> runtime.Program:
        program = runtime.compile(function, *arguments, device=self._device)
        weakref.finalize(self, runtime.release, program.key)
        return program

    def update(self, program: runtime.Program, *inputs: Tensor) -> list[Tensor]:
        """Run a program whose first arguments and results are the variables. Return its other results."""
        numbers = range(len(self.arrays))
        return runtime.execute_and_update_variables(program.key, [*self.arrays.values(), *inputs], numbers, numbers)


class Functions:
    """The model as pure functions, ready to trace."""

    def __init__(self, settings: Settings, task: Task, features: int) -> None:
        self._settings, self._task, self._features = settings, task, features
        self._architecture = ARCHITECTURES[settings.model]
        self._dim = settings.dim if self._architecture.vectors else 0

    def initial_variables(self) -> Variables:
        network = Network(self._settings, {}, {})
        width = self._features * (self._dim + self._architecture.weights)
        self._logits(network, np.zeros((1, width), np.float32))
        slots = {
            name: {parameter: np.full_like(array, slot.fill) for parameter, array in network.parameters.items()}
            for name, slot in _OPTIMIZER.slots().items()
        }
        return {"parameters": network.parameters, "statistics": network.statistics, **slots}

    def predict(
        self, parameters: Mapping[str, Tensor], statistics: Mapping[str, Tensor], activations: Tensor
    ) -> Tensor:
        return self._logits(Network(self._settings, parameters, statistics), activations)

    def train(
        self, variables: Variables, activations: Tensor, targets: Tensor, count: Tensor, rate: Tensor
    ) -> tuple[Variables, Tensor, Tensor]:
        loss, statistics, gradients, gradient = self.differentiate(variables, activations, targets, count)
        return self.update(variables, statistics, gradients, count, rate), loss, gradient

    def differentiate(
        self, variables: Variables, activations: Tensor, targets: Tensor, count: Tensor
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor], Tensor]:
        """The summed loss, the new statistics, and the gradients for the parameters and for `activations`."""
        loss_of = functools.partial(self._loss, statistics=variables["statistics"], targets=targets, key=count)
        (loss, statistics), (gradients, gradient) = value_and_grad(loss_of, (0, 1), has_aux=True)(
            variables["parameters"], activations
        )
        return loss, statistics, gradients, gradient

    def update(
        self, variables: Variables, statistics: Tensor, gradients: Tensor, count: Tensor, rate: Tensor
    ) -> Variables:
        step = Step(learning_rate=rate, count=risc.astype(count, np.float32))
        groups = [group for group in variables if group != "statistics"]
        rows = {
            name: _OPTIMIZER.update(Row(**{group: variables[group][name] for group in groups}), gradients[name], step)
            for name in gradients
        }
        updated = {group: {name: getattr(row, group) for name, row in rows.items()} for group in groups}
        return variables | updated | {"statistics": statistics}

    def _loss(
        self, parameters: Tensor, activations: Tensor, *, statistics: Tensor, targets: Tensor, key: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        network = Network(self._settings, parameters, statistics, key)
        logits = self._logits(network, activations)
        if self._task == "binary":
            return risc.sum(risc.softplus(logits) - targets * logits), network.statistics
        return 0.5 * risc.sum(risc.square(logits - targets)), network.statistics

    def _logits(self, network: Network, activations: Tensor) -> Tensor:
        edge = self._features * self._dim
        parts = Activations(flat=activations[:, :edge], weights=activations[:, edge:], features=self._features)
        return self._architecture.logits(network, parts) + network.parameter("bias", lambda _: np.zeros(1))
