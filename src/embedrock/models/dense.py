"""The dense half of a model: its variables, and the compiled programs that predict with them and update them."""

import functools
import weakref
from collections.abc import Mapping

import numpy as np

from embedrock import risc, runtime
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
    def __init__(self, settings: Settings, task: Task, features: int, device: str) -> None:
        self._functions = functions = _Functions(settings, task, features)
        self._device = device
        self.variables = functions.initial_variables()
        self._leaves = flatten(self.variables)[0]
        self._keys: dict[int, tuple[str, str, str]] = {}  # of the training step, by batch size
        self._predict: runtime.Program | None = None

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The variables themselves, under flat names."""
        return {f"{group}/{name}": array for group, arrays in self.variables.items() for name, array in arrays.items()}

    def logits(self, activations: np.ndarray) -> np.ndarray:
        arguments = (self.variables["parameters"], self.variables["statistics"], activations)
        self._predict = self._predict or self._compile(self._functions.predict, arguments)
        return np.asarray(self._predict(*arguments))

    def step(self, activations: np.ndarray, targets: np.ndarray, count: int, rate: float) -> tuple[float, np.ndarray]:
        """Update the variables in place. Return the batch's summed loss, and its gradient for `activations`."""
        inputs = (activations, targets, np.int64(count), np.float32(rate))
        if len(targets) not in self._keys:
            self._keys[len(targets)] = self._compile(self._functions.train, (self.variables, *inputs)).key
        updated = range(len(self._leaves))
        key = self._keys[len(targets)]
        loss, gradient = runtime.execute_and_update_variables(key, [*self._leaves, *inputs], updated, updated)
        return float(loss), gradient

    def _compile(self, function: Tensor, arguments: tuple[Tensor, ...]) -> runtime.Program:
        program = runtime.compile(function, *arguments, device=self._device)
        weakref.finalize(self, runtime.release, program.key)
        return program


class _Functions:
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
