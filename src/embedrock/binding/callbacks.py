"""Lookups as host callbacks, which get a flat list of NumPy arrays. The Keras and JAX bindings use them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from embedrock import arguments
from embedrock.binding.recorder import Record, Recorder
from embedrock.dtypes import float32
from embedrock.embedding.batch import AnyBatch, Batch, Ragged, arrays_of
from embedrock.embedding.config import FeatureConfig, activation_shape
from embedrock.embedding.inputs import owner
from embedrock.embedding.step.local import LocalEngine
from embedrock.errors import InvalidArgumentError

Shape = tuple[int | None, ...]


class Form(NamedTuple):
    """All that is known of a batch while a graph is traced."""

    keys: tuple[str, ...]
    parts: tuple[tuple[str | None, bool, bool], ...]
    """Each feature's name, or None for a whole Batch, and whether it has offsets and weights."""
    shapes: dict[str, Shape]
    """The shape of each feature's activations, in the engine's order."""
    padded: bool = False
    """Whether ids after the last offset are padding. Padding keeps shapes fixed, so nothing is compiled again."""

    @staticmethod
    def of(batch: AnyBatch, features: Mapping[str, FeatureConfig]) -> tuple["Form", list[Any]]:
        """Check what can be checked of a batch whose arrays have no values yet, and list those arrays."""
        arguments.instance("A batch", batch, Batch | Mapping, "an er.Batch, or a dict of feature names to ids")
        keys = tuple(batch.keys if isinstance(batch, Batch) else batch)
        if not keys or not features.keys() >= set(keys):
            raise InvalidArgumentError(f"A batch must hold features out of {list(features)}, but has {list(keys)}.")
        parts = {None: arrays_of(batch)} if isinstance(batch, Batch) else {k: arrays_of(x) for k, x in batch.items()}
        for name, (ids, offsets, _) in parts.items():
            ranks = (1, 2) if name is not None and offsets is None else (1,)
            if len(ids.shape) not in ranks or (offsets is not None and len(offsets.shape) != 1):
                raise InvalidArgumentError(
                    f"{owner(name)}: ids must be [batch], or [batch, length] for bags of one length, or a vector with "
                    f"a vector of offsets, but they have shape {list(ids.shape)}."
                )
        ids, offsets, _ = next(iter(parts.values()))
        if (size := (ids if offsets is None else offsets).shape[0]) is not None:
            bags = size if offsets is None else max(size - 1, 0)
            size = bags * len(parts) // len(keys)  # a Batch is one part, with the bags of all its features
        shapes = {name: (size, *activation_shape(feature)) for name, feature in features.items() if name in keys}
        described = tuple((name, x[1] is not None, x[2] is not None) for name, x in parts.items())
        return Form(keys, described, shapes), [x for arrays in parts.values() for x in arrays if x is not None]

    def split(self, arrays: Sequence[Any]) -> dict[str | None, list[Any]]:
        """Return each part's ids, offsets and weights."""
        rest = iter(arrays)
        return {name: [next(rest) if has else None for has in (True, *others)] for name, *others in self.parts}

    def weights(self, arrays: Sequence[Any]) -> dict[str | None, Any]:
        return {name: weights for name, (_, _, weights) in self.split(arrays).items() if weights is not None}

    def batch(self, arrays: Sequence[np.ndarray]) -> AnyBatch:
        parts = {name: _bags(self.padded, *own) for name, own in self.split(arrays).items()}
        if None in parts:
            return Batch(self.keys, *parts[None])
        return {str(name): own[0] if own[1] is own[2] is None else Ragged(*own) for name, own in parts.items()}


def _bags(padded: bool, ids: np.ndarray, offsets: Any, weights: Any) -> tuple[Any, Any, Any]:
    if ids.ndim == 2:
        return ids.ravel(), np.arange(len(ids) + 1) * ids.shape[1], None if weights is None else weights.ravel()
    if padded and offsets is not None and len(offsets) and 0 <= offsets[-1] < len(ids):
        return ids[: offsets[-1]], offsets, None if weights is None else weights[: offsets[-1]]
    return ids, offsets, weights


class CallbackRecorder(Recorder):
    engine: LocalEngine

    def to_array(self, x: Any, floats: bool = False) -> Any:
        is_other_float = floats and x is not None and x.dtype != float32 and x.dtype.kind in "fV"
        return x.astype(float32) if is_other_float else x

    def activations(
        self, form: Form, arrays: Sequence[np.ndarray], outs: Sequence[np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """Look up a batch, into an array for each feature."""
        return self.run(self.engine.lookup_each, self.prepare(form.batch(arrays), record=False), outs)

    def record(self, form: Form, arrays: Sequence[np.ndarray], gradients: Mapping[str, np.ndarray]) -> Record:
        """Copy a batch and its gradients, whose memory belongs to the graph."""
        copies: dict[str | None, Any] = {name: np.array(x, float32) for name, x in gradients.items()}
        return Record(self.prepare(form.batch(arrays), record=True), copies)

    def weight_gradients(
        self, form: Form, arrays: Sequence[np.ndarray], gradients: Mapping[str, np.ndarray]
    ) -> list[np.ndarray]:
        """Compute the gradient of each of a batch's arrays of weights. That of any padding is 0."""
        prepared = self.prepare(form.batch(arrays), record=False)
        matrix = np.zeros((prepared.inputs.size, prepared.arrangement.width), float32)
        for name, gradient in gradients.items():
            span = prepared.arrangement.spans[name]
            matrix[:, span.columns] = gradient.reshape(len(matrix), math.prod(span.shape))
        found = self.gradients_of_weights(prepared, matrix)
        pairs = ((found[name], weights) for name, weights in form.weights(arrays).items())
        return [np.pad(own, (0, weights.size - len(own))).reshape(weights.shape) for own, weights in pairs]


def with_arrays(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert each array of a batch. Whatever is malformed is left for `Form.of` to refuse."""

    def each(x: Any) -> Any:
        if not isinstance(x, Batch | Ragged):
            return convert(x)
        arrays = [own if own is None else convert(own) for own in arrays_of(x)]
        return Batch(x.keys, *arrays) if isinstance(x, Batch) else Ragged(*arrays)

    if isinstance(batch, Mapping):
        return {name: each(x) for name, x in batch.items()}
    return each(batch) if isinstance(batch, Batch) else batch


class Training(NamedTuple):
    """Ties a lookup to a trainable vector, through which a framework reaches the tables."""

    handle: Any
    check: Callable[[np.ndarray], None]
    """Called with the handle's value at each lookup."""
    keep: Callable[[Record], np.ndarray]
    """Stores the record of a backward pass, and returns the handle's gradient."""


def look_up(
    host: Any, recorder: CallbackRecorder, form: Form, arrays: list[Any], training: Training | None = None
) -> dict[str, Any]:
    """Add a lookup and its gradient to a graph. `host` is a framework's module with `call` and `differentiable`.

    `host.call(function, shapes, inputs)` runs `function(arrays, outs)`, where `outs` are output buffers or None.
    """
    count = len(arrays)  # the handle, if there is one, is the input after these
    weights = list(form.weights(range(count)).values())  # their positions among the inputs

    def activations(given: list[np.ndarray], outs: Any) -> list[np.ndarray]:
        if training:
            training.check(given[count])
        return recorder.activations(form, given[:count], outs)

    def backward(inputs: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
        used = {name: x for name, x in zip(form.shapes, gradients, strict=True) if x is not None}
        names = list(used)
        wanted = [*weights, count] if training else weights  # the inputs that get a gradient

        def run(given: list[np.ndarray], _: Any) -> list[np.ndarray]:
            own = form, given[:count], dict(zip(names, given[count:], strict=True))
            found = recorder.weight_gradients(*own) if weights else []
            return [*found, training.keep(recorder.record(*own))] if training else found

        results = host.call(run, [inputs[i].shape for i in wanted], [*inputs[:count], *used.values()]) if used else []
        by_input = dict(zip(wanted, results, strict=False))
        return [by_input.get(i) for i in range(len(inputs))]

    forward = functools.partial(host.call, activations, list(form.shapes.values()))
    inputs = [*arrays, training.handle] if training else arrays
    found = host.differentiable(forward, backward, *inputs) if weights or training else forward(inputs)
    return dict(zip(form.shapes, found, strict=True))
