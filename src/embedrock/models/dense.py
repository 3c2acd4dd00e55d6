"""The dense half of a model: its variables, and the compiled programs that predict with them and update them."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from embedrock import risc, runtime
from embedrock.backends import get_backend
from embedrock.backends.devices import DeviceArray, placed
from embedrock.backends.protocol import Buffer
from embedrock.models.architectures import ARCHITECTURES
from embedrock.models.layers import ModelInputs, Network, Tensor
from embedrock.models.settings import Settings
from embedrock.models.tasks import Task
from embedrock.optimizers import Adam, Row, Step
from embedrock.risc.autodiff import value_and_grad
from embedrock.risc.trees import flatten

Variables = dict[str, dict[str, Tensor]]
"""The variables by name, within the groups "parameters", "statistics" and each of the optimizer's slots."""

_OPTIMIZER = Adam(bias_correction=True)


class DenseVariables:
    """Keeps the dense variables on a device. Activations and their gradients stay there too.

    `bias` is the first value of the model's output bias.
    """

    def __init__(self, settings: Settings, task: Task, features: int, device: str, bias: float = 0) -> None:
        self.functions = DenseFunctions(settings, task, features)
        self._device, self.backend = device, get_backend(device)
        arrays, tree = flatten(self.functions.initial_variables(bias))
        self._buffers = [placed(array, self.backend) for array in arrays]
        self.groups: Variables = tree.fill(self._buffers)
        self._programs: dict[tuple[Callable[..., Any], int], runtime.Program] = {}

    def arrays(self, slots: bool = True) -> dict[str, Buffer]:
        """Return the variables under the names `group/name`, with or without the optimizer's slots."""
        groups = [group for group in self.groups if slots or group not in _OPTIMIZER.slots()]
        return {f"{group}/{name}": buffer for group in groups for name, buffer in self.groups[group].items()}

    def outputs(self, activations: Tensor) -> np.ndarray:
        arguments = self.groups["parameters"], self.groups["statistics"], activations
        outputs = self.compiled(self.functions.predict, *arguments)(*arguments)
        return np.asarray(outputs if self.backend.on_host else DeviceArray(outputs))

    def step(self, activations: Tensor, targets: np.ndarray, count: int, rate: float) -> tuple[float, Tensor]:
        """Train on a batch, in one fused program. Return its summed loss, and the gradient of `activations`."""
        inputs = activations, targets, np.int64(count), np.float32(rate)
        program = self.compiled(self.functions.train, self.groups, *inputs, batch_size=len(targets))
        loss, gradient = self.update(program, inputs)
        return float(loss), gradient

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
        self._dims = self._architecture.lookups(settings.dim)

    def initial_variables(self, bias: float) -> Variables:
        network = Network(self._settings, {}, {})
        self._logits(network, np.zeros((1, self._features * sum(self._dims.values())), np.float32))
        network.parameters["bias"][:] = bias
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
        """Return the summed loss, the new statistics, and the gradients for the parameters and for `activations`."""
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
        return risc.sum(self._task.loss(self._logits(network, activations), targets)), network.statistics

    def _logits(self, network: Network, activations: Tensor) -> Tensor:
        edge = self._features * self._dims.get("vectors", 0)
        inputs = ModelInputs(flat=activations[:, :edge], weights=activations[:, edge:], features=self._features)
        return self._architecture.outputs(network, inputs) + network.parameter("bias", lambda _: np.zeros(1))
