"""Defines the kinds of prediction. A `Task` has the loss, the metrics and the link function for a kind of label."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from embedrock import risc
from embedrock.models.layers import Tensor
from embedrock.models.metrics import AUC, GAUC, ITEM_NDCG, LOGLOSS, METRICS, NDCG, RECALL, RMSE, Metric, Metrics, Scored

_LARGEST_LOGIT = 30.0  # not far beyond it, a float64 probability rounds to 1
_LARGEST_MARGIN = 60.0  # so that a sum of their exponentials does not overflow float32
_PRIOR_PRECISION = 2.0  # keeps the calibration near the identity when there are few validation rows
_SMALLEST_SCALE = 0.05  # a positive scale keeps the order of predictions, and so the AUC
_NEWTON_STEPS = 50


@dataclass(frozen=True)
class Task(abc.ABC):
    """Converts the network's output `x` to a prediction: `offset + scale * x`, which a subclass may transform."""

    name: ClassVar[str]  # as a label states it
    prediction_name: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]  # early stopping follows the first that is defined
    offset: float = 0
    scale: float = 1

    @abc.abstractmethod
    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """Trace the loss of each example."""

    @abc.abstractmethod
    def training_metrics(self, loss: float) -> Metrics:
        """Express an epoch's mean loss, in the label's units, as a metric."""

    @abc.abstractmethod
    def unexplained(self, metrics: Metrics, means: Sequence[float]) -> float:
        """Divide the loss that `metrics` show by that of always predicting each label's mean."""

    def in_label_units(self, loss: float) -> float:
        return loss

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Convert labels to what the network is trained towards."""
        return labels.astype(np.float32, copy=False)

    def predict(self, x: Tensor, xp: Any = np) -> Tensor:
        """Compute with NumPy or, to trace it, with `xp=risc`."""
        return self.offset + self.scale * x.astype(np.float64)

    def calibrated(self, outputs: Scored, offset: float = 0) -> "Task":
        """Return this task fitted to validation rows, given the network's `outputs` and the offset to expect."""
        return self

    def centred(self, outputs: Scored) -> "Task":
        """Return this task with the offset at which its mean prediction for some rows is their mean label."""
        return self

    def measure(self, scored: Scored, metrics: Sequence[Metric] | None = None) -> Metrics:
        scored = scored.counted()
        chosen = [x for x in metrics or self.metrics if scored.groups is not None or not x.needs_groups]
        return {metric.name: metric.compute(scored) if len(scored.labels) else None for metric in chosen}

    def measured_loss(self, scored: Scored) -> float | None:
        (name,) = self.training_metrics(0)
        loss: float | None = self.measure(scored, [METRICS[name]])[name]
        return loss

    def merits(self, metrics: Metrics) -> list[float]:
        """Return the metrics that choose an epoch, if they are defined. Losses are negated, so that more is better."""
        found = [(metrics[x.name], x.higher_is_better) for x in self.metrics if not x.needs_groups]
        return [value if is_gain else -value for value, is_gain in found if value is not None]

    def to_stored(self) -> dict[str, Any]:
        return {"task": self.name, "offset": self.offset, "scale": self.scale}


class Regression(Task):
    """Predicts a number. The network learns the standardised label, by squared error."""

    name, prediction_name, metrics = "regression", "prediction", (RMSE, NDCG)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return 0.5 * risc.square(x - targets)

    def training_metrics(self, loss: float) -> Metrics:
        return {RMSE.name: math.sqrt(loss)}

    def unexplained(self, metrics: Metrics, means: Sequence[float]) -> float:
        return float(metrics[RMSE.name] / self.scale) ** 2

    def in_label_units(self, loss: float) -> float:
        return 2 * loss * self.scale**2

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return ((labels.astype(np.float64) - self.offset) / self.scale).astype(np.float32)


class Binary(Task):
    """Predicts the probability of a 1. The network learns its logit, by log loss."""

    name, prediction_name, metrics = "binary", "probability", (AUC, LOGLOSS, GAUC, NDCG)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return risc.softplus(x) - targets * x

    def training_metrics(self, loss: float) -> Metrics:
        return {LOGLOSS.name: loss}

    def unexplained(self, metrics: Metrics, means: Sequence[float]) -> float:
        (mean,) = means
        return -float(metrics[LOGLOSS.name]) / (mean * math.log(mean) + (1 - mean) * math.log1p(-mean))

    def predict(self, x: Tensor, xp: Any = np) -> Tensor:
        return _sigmoid(super().predict(x), xp)

    def calibrated(self, outputs: Scored, offset: float = 0) -> Task:
        """Apply Platt scaling, since the epoch with the best AUC is often overconfident or underconfident."""
        labels, x, weights, _ = outputs.counted()
        if not np.isfinite(x).all() or len(np.unique(labels)) < 2:
            return self
        x = x.astype(np.float64) + offset
        weights = np.ones(len(x)) if weights is None else weights / weights.mean()
        identity, fit = np.array([0.0, 1.0]), np.zeros(2)  # from zero, Newton's method does not overshoot
        for _ in range(_NEWTON_STEPS):
            chances = _sigmoid(fit[0] + fit[1] * x)
            errors, curvatures = weights * (chances - labels), weights * chances * (1 - chances)
            gradient = np.array([errors.sum(), (errors * x).sum()]) + _PRIOR_PRECISION * (fit - identity)
            moments = [(curvatures * x**power).sum() for power in range(3)]
            step = np.linalg.solve(np.array([moments[:2], moments[1:]]) + _PRIOR_PRECISION * np.eye(2), gradient)
            fit -= step
            if np.abs(step).max() < 1e-6:
                break
        scale = max(float(fit[1]), _SMALLEST_SCALE)
        return Binary(float(fit[0]) + scale * offset, scale)

    def centred(self, outputs: Scored) -> Task:
        task, outputs = self, outputs.counted()
        if len(np.unique(outputs.labels)) != 2:
            return self
        for _ in range(_NEWTON_STEPS):
            chances = task.predict(outputs.predictions)
            step = outputs.mean(outputs.labels - chances) / outputs.mean(chances * (1 - chances))
            task = Binary(task.offset + min(max(step, -1), 1), self.scale)
            if abs(step) < 1e-6:
                break
        return task


@dataclass(frozen=True, kw_only=True)
class Several(Task):
    """Predicts each of `--labels`, from a column of the network's output. Its loss is the mean of theirs."""

    name, metrics = "several", ()
    tasks: dict[str, Task]  # by label

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return risc.stack([task.loss(x[:, i], targets[:, i]) for i, task in enumerate(self.tasks.values())], axis=1)

    def training_metrics(self, loss: float) -> Metrics:
        return {"loss": loss}

    def unexplained(self, metrics: Metrics, means: Sequence[float]) -> float:
        each = zip(self.tasks.values(), metrics["labels"].values(), means, strict=True)
        return _mean([task.unexplained(own, [mean]) for task, own, mean in each if task.merits(own)]) or 0.0

    def targets(self, labels: np.ndarray) -> np.ndarray:
        columns = [task.targets(x) for task, x in zip(self.tasks.values(), labels.T, strict=True)]
        return np.nan_to_num(np.stack(columns, 1))  # type: ignore[no-any-return]

    def predict(self, x: Tensor, xp: Any = np) -> Tensor:
        return xp.stack([task.predict(x[:, i], xp) for i, task in enumerate(self.tasks.values())], axis=1)

    def calibrated(self, outputs: Scored, offset: float = 0) -> Task:
        return Several(
            tasks={x: task.calibrated(outputs.of_label(i)) for i, (x, task) in enumerate(self.tasks.items())}
        )

    def centred(self, outputs: Scored) -> Task:
        return Several(tasks={x: task.centred(outputs.of_label(i)) for i, (x, task) in enumerate(self.tasks.items())})

    def measure(self, scored: Scored, metrics: Sequence[Metric] | None = None) -> Metrics:
        each = {x: task.measure(scored.of_label(i), metrics) for i, (x, task) in enumerate(self.tasks.items())}
        names = [name for name in METRICS if any(name in own for own in each.values())]
        means = {name: _mean([own.get(name) for own in each.values()]) for name in names}
        return means | ({} if metrics else {"loss": _mean(self._losses(each))}) | {"labels": each}

    def measured_loss(self, scored: Scored) -> float | None:
        loss: float | None = self.measure(scored)["loss"]
        return loss

    def merits(self, metrics: Metrics) -> list[float]:
        """Average the labels' AUCs. A label that has no AUC counts with its negated loss."""
        each = zip(metrics["labels"].values(), self._losses(metrics["labels"]), strict=True)
        scores = [own.get(AUC.name) or -loss for own, loss in each if loss is not None]
        return [sum(scores) / len(scores), -metrics["loss"]]

    def _losses(self, each: dict[str, Metrics]) -> list[float | None]:
        """Return each label's loss as it is trained: its logloss, or half its standardised squared error."""
        pairs = zip(self.tasks.values(), each.values(), strict=True)
        return [
            own.get(LOGLOSS.name) if own.get(RMSE.name) is None else task.unexplained(own, []) / 2
            for task, own in pairs
        ]

    def to_stored(self) -> dict[str, Any]:
        return {"task": self.name, "tasks": [[name, task.to_stored()] for name, task in self.tasks.items()]}


class Retrieval(Task):
    """Predicts a query's vector. It learns by a softmax over sampled items, the first of which are the rows' own."""

    name, prediction_name, metrics = "retrieval", "query", (ITEM_NDCG, RECALL)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """The targets are the items' ids, and the logarithm of how often each is expected among them."""
        (queries, items), (ids, corrections) = x, targets
        rows = queries.shape[0]
        margins = queries @ items.T - corrections - risc.sum(queries * items[:rows], axis=1, keepdims=True)
        others = risc.where(ids[:rows, None] == ids, 0.0, risc.exp(risc.minimum(margins, _LARGEST_MARGIN)))
        return risc.log1p(risc.sum(others, axis=1))

    def training_metrics(self, loss: float) -> Metrics:
        return {"loss": loss}

    def unexplained(self, metrics: Metrics, means: Sequence[float]) -> float:
        return float(1 - metrics[ITEM_NDCG.name])

    def measured_loss(self, scored: Scored) -> float | None:
        return self.unexplained(self.measure(scored), [])

    def predict(self, x: Tensor, xp: Any = np) -> Tensor:
        return x


def from_stored(task: str, **fields: Any) -> Task:
    if task == Several.name:
        return Several(tasks={name: from_stored(**own) for name, own in fields["tasks"]})
    kinds: dict[str, type[Task]] = {kind.name: kind for kind in (Binary, Regression, Retrieval)}
    return kinds[task](**fields)


def initial(task: str, mean: float, deviation: float, offset: float) -> tuple[Task, float]:
    """Return the task for a label with these moments, and the network's output that predicts their mean."""
    return (Binary(offset), math.log(mean / (1 - mean))) if task == Binary.name else (Regression(mean, deviation), 0)


def _mean(values: Sequence[float | None]) -> float | None:
    return sum(known) / len(known) if (known := [value for value in values if value is not None]) else None


def _sigmoid(logits: Tensor, xp: Any = np) -> Tensor:
    return 1 / (1 + xp.exp(-xp.minimum(xp.maximum(logits, -_LARGEST_LOGIT), _LARGEST_LOGIT)))
