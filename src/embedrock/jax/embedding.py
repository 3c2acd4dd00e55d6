"""`Embedding`, the tables as JAX calls them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from embedrock import arguments
from embedrock.binding.callbacks import CallbackRecorder, Form, look_up, with_arrays
from embedrock.binding.tables import HostTables
from embedrock.embedding import engine as engines
from embedrock.embedding.config import FeatureConfig
from embedrock.errors import InvalidArgumentError
from embedrock.jax import host
from embedrock.optimizers import Optimizer


class Embedding(HostTables):
    """Embedding tables that live outside JAX's arrays. Their calls run in program order, also under `jit` and `scan`.

    Close over this object in a compiled function. Differentiate with respect to the activations that `lookup` returns,
    and pass the result to `apply_gradients`.

    Args:
        features: An `er.FeatureConfig` for each feature, by name.
        seed: Decides the first values of the tables.
    Raises:
        InvalidArgumentError: The features are malformed, or a table has `DynamicKeys` and `jax_enable_x64` is off.
    Example:
        >>> sgd, ones = er.optimizers.SGD(learning_rate=0.5), er.initializers.Constant(1)
        >>> items = er.TableConfig("items", vocabulary_size=4, dim=2, optimizer=sgd, initializer=ones)
        >>> tables = embedrock.jax.Embedding({"item": er.FeatureConfig(items)})
        >>> @jax.jit
        ... def step(batch):
        ...     activations = tables.lookup(batch)
        ...     tables.apply_gradients(batch, jax.grad(lambda x: x["item"].sum())(activations))
        >>> step({"item": np.array([2])})
    """

    def __init__(self, features: Mapping[str, FeatureConfig], *, seed: int = 0) -> None:
        self.__setstate__({"tables": engines.Embedding(features, seed=seed)})

    @classmethod
    def restore(cls, path: str | os.PathLike[str], *, optimizers: Sequence[type[Optimizer]] = ()) -> Self:
        """Build the tables from a checkpoint.

        Args:
            path, optimizers: As for `er.Embedding.restore`.
        Returns:
            The tables, which continue exactly where the saved ones stood.
        Example:
            >>> tables.save("checkpoint")
            >>> embedrock.jax.Embedding.restore("checkpoint").features == tables.features
            True
        """
        tables = cls.__new__(cls)
        tables.__setstate__({"tables": engines.Embedding.restore(path, optimizers=optimizers)})
        return tables

    def lookup(self, batch: Any) -> dict[str, jax.Array]:
        """Combine the rows of each bag into one vector.

        Args:
            batch: An `er.Batch`, or a dict from feature names to `er.Ragged`, or to ids of shape `[batch]` or, for
                bags of one length, `[batch, length]`. Ids after the last offset are padding.
        Returns:
            Each feature's activations. JAX can differentiate them with respect to per-id weights.
        Raises:
            InvalidArgumentError: The batch is malformed, or an id is out of range. In a compiled function, what depends
                on the values arrives as a `JaxRuntimeError` with the same text.
        Example:
            >>> tables.lookup({"item": np.array([0, 2])})["item"].tolist()
            [[1.0, 1.0], [0.5, 0.5]]
        """
        return look_up(host, self._recorder, *self._read(batch))

    def apply_gradients(
        self,
        batch: Any,
        gradients: Mapping[str, Any],
        *,
        learning_rates: Sequence[Any] | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        """Take one training step: sum each row's gradient over all features, and apply its table's optimizer once.

        Args:
            batch: The batch that was looked up.
            gradients: The gradient of each feature's activations.
            learning_rates: A rate for each `DynamicLearningRate` tag. They may be traced, as from an Optax schedule.
            skip_nonfinite: Whether a NaN or an infinity in the gradients or the batch's weights skips the step.
        Raises:
            InvalidArgumentError: As for `er.Embedding.apply_gradients`. No table has changed.
        Example:
            >>> tables.apply_gradients({"item": np.array([0])}, {"item": np.ones((1, 2), np.float32)})
        """
        arguments.instance("gradients", gradients, Mapping, "a dict by feature, as `lookup` returns")
        form, arrays = self._read(batch)
        skip, names = arguments.flag("skip_nonfinite", skip_nonfinite), list(gradients)
        given = [_as_array(x) for x in (*gradients.values(), *(() if learning_rates is None else learning_rates))]
        recorder, count = self._recorder, len(arrays)

        def update(arrays: list[np.ndarray], _: object) -> None:
            matrices, rates = arrays[count : count + len(names)], arrays[count + len(names) :]
            by_name = {name: recorder.to_array(x, floats=True) for name, x in zip(names, matrices, strict=True)}
            term = recorder.prepare(form.batch(arrays[:count]), record=False), by_name, 1.0
            recorder.engine.update([term], recorder.engine.state.rates.resolve(rates), skip_nonfinite=skip)

        host.call(update, [], [*arrays, *given])

    def _read(self, batch: Any) -> tuple[Form, list[Any]]:
        features = self._recorder.engine.features
        host.check_keys(features)
        form, arrays = Form.of(with_arrays(batch, _as_array), features)
        return form._replace(padded=True), arrays

    def _settled(self) -> engines.Embedding:
        if host.is_tracing(()):
            raise InvalidArgumentError("This would run once, while JAX traces. Call it outside the compiled function.")
        jax.effects_barrier()
        return engines.embedding_of(self._recorder.engine)

    def __getstate__(self) -> dict[str, Any]:
        return {"tables": self._settled()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._recorder = CallbackRecorder(engines.engine_of(state["tables"]))
        host.check_keys(self._recorder.engine.features)


def _as_array(x: Any) -> Any:
    return x if isinstance(x, jax.Array) else np.asarray(x)
