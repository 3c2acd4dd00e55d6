"""Calls the host from JAX, in program order. The Keras layer uses this too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from embedrock.dtypes import float32
from embedrock.embedding.batch import Batch, Ragged
from embedrock.embedding.config import FeatureConfig
from embedrock.errors import InvalidArgumentError

jax.tree_util.register_dataclass(Ragged, ["values", "offsets", "weights"], [])
jax.tree_util.register_pytree_node(
    Batch,
    lambda batch: ((batch.values, batch.offsets, batch.weights), tuple(batch.keys)),
    lambda keys, arrays: Batch(keys, *arrays),
)

Function = Callable[[list[np.ndarray], list[np.ndarray] | None], Any]
_TOKEN = jax.ShapeDtypeStruct((), float32)


def call(function: Function, shapes: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """Return `function(arrays, outs)`, a list of float32 arrays of these shapes. `outs` are output buffers or None."""
    if not is_tracing(arrays):  # then our own errors reach the caller, and NumPy's int64 is not cut to 32 bits
        jax.effects_barrier()
        return list(jax.device_put(function(list(map(np.asarray, arrays)), None) or []))
    results = [jax.ShapeDtypeStruct(shape, float32) for shape in shapes]
    alone = jax.default_backend() == "cpu" and jax.device_count() == 1  # each device would run a buffer callback
    try:
        return (_in_place if alone else _by_copies)(function, results, [*map(_as_jax, arrays)])
    except (ValueError, NotImplementedError) as error:
        if "vmap" not in str(error):
            raise
        raise InvalidArgumentError(
            "The tables cannot run under vmap, since their calls keep their order. Look up the batch outside it."
        ) from error


def _in_place(function: Function, results: list[Any], arrays: list[Any]) -> list[Any]:
    """Work on XLA's own buffers. A buffer callback is unordered, so it is chained between two empty ordered ones."""

    def run(_: Any, outs: list[Any], token: Any, *given: Any) -> None:
        *buffers, done = map(np.asarray, outs)
        for own, result in zip(buffers, function(list(map(np.asarray, given)), buffers) or (), strict=True):
            if result is not own:
                own[...] = result
        done[...] = 0

    token = io_callback(lambda: float32.type(0), _TOKEN, ordered=True)
    *found, done = buffer_callback(run, [*results, _TOKEN])(token, *arrays)
    io_callback(lambda _: None, None, done, ordered=True)
    return list(found)


def _by_copies(function: Function, results: list[Any], arrays: list[Any]) -> list[Any]:
    described = [(x.dtype, x.shape) for x in arrays]

    def run(*given: Any) -> Any:
        pairs = zip(given, described, strict=True)
        return function([np.asarray(x).ravel().view(dtype).reshape(shape) for x, (dtype, shape) in pairs], None) or []

    # The host's thread may not have 64-bit types enabled.
    halves = [x if x.itemsize < 8 else jax.lax.bitcast_convert_type(x, np.uint32) for x in arrays]
    return list(io_callback(run, results, *halves, ordered=True))


def is_tracing(arrays: Sequence[Any]) -> bool:
    """Return whether JAX is tracing, which it may be even if all of `arrays` are constants."""
    return any(isinstance(x, jax.core.Tracer) for x in arrays) or isinstance(jnp.logical_not(True), jax.core.Tracer)


def _as_jax(x: Any) -> Any:
    if not (isinstance(x, np.ndarray) and x.dtype == np.int64):
        return jnp.asarray(x)
    # Without 64 bits, a huge id must stay out of range.
    return jnp.asarray(x, np.int64) if _has_int64() else jnp.asarray(x.clip(-1, np.iinfo(np.int32).max), np.int32)


def _has_int64() -> bool:
    return bool(jax.config.jax_enable_x64 or jax.config.jax_explicit_x64_dtypes.name == "ALLOW")


def check_keys(features: Mapping[str, FeatureConfig]) -> None:
    for feature in features.values():
        if feature.table.keys is not None and not _has_int64():
            raise InvalidArgumentError(
                f"Table {feature.table.name!r} has DynamicKeys, and JAX would cut its keys to 32 bits. "
                'Call jax.config.update("jax_enable_x64", True) first.'
            )


def differentiable(forward: Callable[..., list[Any]], backward: Callable[..., list[Any]], *inputs: Any) -> list[Any]:
    """Return `forward(inputs)`. `backward(inputs, gradients)` gives a gradient or None for each input.

    A result that the loss does not use has a gradient of None.
    """

    @jax.custom_vjp  # type: ignore[untyped-decorator]
    def function(*inputs: Any) -> list[Any]:
        return forward(inputs)

    def function_forward(*wrapped: Any) -> Any:
        inputs = [x.value for x in wrapped]
        return forward(inputs), inputs

    def function_backward(inputs: list[Any], gradients: list[Any]) -> tuple[Any, ...]:
        given = [None if isinstance(x, jax.custom_derivatives.SymbolicZero) else x for x in gradients]
        return tuple(
            x if x is None else x.astype(own.dtype) for x, own in zip(backward(inputs, given), inputs, strict=True)
        )

    function.defvjp(function_forward, function_backward, symbolic_zeros=True)
    return list(function(*(map(_as_jax, inputs) if is_tracing(inputs) else inputs)))
