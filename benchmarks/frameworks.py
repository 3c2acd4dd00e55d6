"""Adagrad steps in TensorFlow, Keras and JAX, beside what their users write today.

`python benchmarks/frameworks.py [tensorflow | keras | jax ...]`. Keras runs on the back end that KERAS_BACKEND names.
"""

import functools
import sys
import time
from collections.abc import Callable

import numpy as np
from timing import medians, milliseconds, print_table
from workloads import WORKLOADS, Workload

import embedrock as er

RATE, START = 0.01, 0.1
ADAGRAD = er.optimizers.Adagrad(learning_rate=RATE, initial_accumulator_value=START)
Sides = dict[str, Callable[[int], object]]


def ids_of(workload: Workload) -> list[dict[str, np.ndarray]]:
    """Each batch as `[batch]` or `[batch, length]` ids by feature."""
    shape = (workload.batch_size, workload.bag_length)[: 1 + (workload.bag_length > 1)]
    return [
        dict(zip(workload.keys, b.values.astype(np.int32).reshape(-1, *shape), strict=True)) for b in workload.batches
    ]


def gradients_of(workload: Workload) -> dict[str, np.ndarray]:
    return dict(zip(workload.keys, map(np.array, np.hsplit(workload.gradient, len(workload.keys))), strict=True))


def assert_alike(tables: object, before: np.ndarray, theirs: np.ndarray) -> None:
    moved = tables.retrieve("f0")["parameters"] - before
    np.testing.assert_allclose(theirs - before, moved, rtol=0.01, atol=0.01 * np.abs(moved).max())
    assert moved.any()


def tensorflow(workload: Workload) -> Sides:
    import tensorflow as tf

    from embedrock.tensorflow import TPUEmbedding

    api, sizes = tf.tpu.experimental.embedding, zip(workload.keys, workload.sizes, strict=True)
    config = {key: api.FeatureConfig(api.TableConfig(n, workload.dim, combiner="sum", name=key)) for key, n in sizes}
    embedding = TPUEmbedding(config, api.Adagrad(RATE, START))
    tables = {key: tf.Variable(embedding.retrieve(key)["parameters"]) for key in config}
    slots = {key: tf.Variable(tf.fill(table.shape, START)) for key, table in tables.items()}
    convert = tf.RaggedTensor.from_tensor if workload.bag_length > 1 else tf.constant
    batches, before = tf.nest.map_structure(convert, ids_of(workload)), tables["f0"].numpy()
    gradients = tf.nest.map_structure(tf.constant, gradients_of(workload))

    @tf.function
    def ours(batch, gradients):
        embedding.enqueue(batch)
        activations = embedding.dequeue()
        embedding.apply_gradients(gradients)
        return activations

    @tf.function
    def theirs(batch, gradients):
        activations = {}
        for key, ids in batch.items():
            table, gradient = tables[key], gradients[key]
            if workload.bag_length == 1:
                activations[key], (rows, places) = tf.gather(table, ids), tf.unique(ids)
                sums = tf.math.unsorted_segment_sum(gradient, places, tf.size(rows))
            else:
                bags, (rows, places) = ids.value_rowids(), tf.unique(ids.values)
                activations[key] = tf.sparse.segment_sum(tf.gather(table, rows), places, bags)
                sums = tf.raw_ops.SparseSegmentSumGrad(
                    grad=gradient, indices=places, segment_ids=bags, output_dim0=tf.size(rows)
                )
            tf.raw_ops.ResourceSparseApplyAdagrad(
                var=table.handle, accum=slots[key].handle, lr=RATE, grad=sums, indices=rows
            )
        return activations

    sides = {"ours": lambda i: ours(batches[i], gradients), "peer": lambda i: theirs(batches[i], gradients)}
    for side in sides.values():
        side(0)
    assert_alike(embedding, before, tables["f0"].numpy())
    return sides


def keras(workload: Workload) -> Sides:
    """A side is a `fit` over all the batches, of a model with one dense layer. It returns the time of each step."""
    import keras

    from embedrock.keras import Embedding

    batches, layer = ids_of(workload), Embedding(workload.features(ADAGRAD))
    inputs = {key: keras.Input(ids.shape[1:], dtype="int32") for key, ids in batches[0].items()}
    own = {key: keras.layers.Embedding(n, workload.dim) for key, n in zip(workload.keys, workload.sizes, strict=True)}
    plain = [own[key](x) if workload.bag_length == 1 else keras.ops.sum(own[key](x), 1) for key, x in inputs.items()]
    x = {key: np.concatenate([batch[key] for batch in batches]) for key in inputs}
    y, sides, before = np.ones(len(x["f0"]), np.float32), {}, layer.retrieve("f0")["parameters"]
    for key, each in own.items():
        each.set_weights([layer.retrieve(key)["parameters"]])

    def fit(model: keras.Model, _: int) -> np.ndarray:
        starts = []
        clock = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: starts.append(time.perf_counter()))
        model.fit(x, y, workload.batch_size, shuffle=False, verbose=0, callbacks=[clock])
        return np.diff(starts)

    for name, activations in {"ours": list(layer(inputs).values()), "peer": plain}.items():
        top = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.01))
        model = keras.Model(inputs, top(keras.ops.concatenate(activations, 1)))
        model.compile(keras.optimizers.Adagrad(RATE, START), "mse")
        sides[name] = functools.partial(fit, model)
        sides[name](0)
    assert_alike(layer, before, own["f0"].get_weights()[0])
    return sides


def jax(workload: Workload) -> Sides:
    import jax
    import jax.numpy as jnp

    from embedrock.jax import Embedding

    tables = Embedding(workload.features(ADAGRAD))
    rows = {key: jnp.array(tables.retrieve(key)["parameters"]) for key in workload.keys}
    state, before = {key: (x, jnp.full_like(x, START)) for key, x in rows.items()}, np.array(rows["f0"])
    batches, gradients = jax.device_put((ids_of(workload), gradients_of(workload)))

    @jax.jit
    def ours(batch, gradients):
        activations = tables.lookup(batch)
        tables.apply_gradients(batch, gradients)
        return activations

    def scatter(state, batch, gradients):
        """The usual shortcut: it squares each occurrence's gradient, and so need not find the distinct ids."""
        activations, new = {}, {}
        for key, (table, slot) in state.items():
            ids = batch[key].reshape(workload.batch_size, -1)
            activations[key] = table[ids].sum(1)
            # As in a model, the gradient depends on the lookup. Otherwise XLA would copy the table.
            gradient = (gradients[key] + 1e-30 * activations[key])[:, None]
            slot = slot.at[ids].add(gradient**2)
            new[key] = table.at[ids].add(-RATE * gradient * jax.lax.rsqrt(slot[ids])), slot
        return activations, new

    scatter = jax.jit(scatter, donate_argnums=0)

    def theirs(i: int) -> None:
        state.update(jax.block_until_ready(scatter(dict(state), batches[i], gradients))[1])

    sides = {
        "ours": lambda i: (jax.block_until_ready(ours(batches[i], gradients)), jax.effects_barrier()),
        "peer": theirs,
    }
    for side in sides.values():
        side(0)
    moved = [after - before for after in (tables.retrieve("f0")["parameters"], np.array(state["f0"][0]))]
    assert np.corrcoef(*map(np.ravel, moved))[0, 1] > 0.95  # the rules differ where an id repeats
    return sides


def main(names: list[str]) -> None:
    rows = []
    for name in names:
        rows.append([name])
        for workload in (WORKLOADS["one-hot"], WORKLOADS["multi-hot"]):
            if name == "keras":
                times = {side: np.median([fit(0), fit(0)]) for side, fit in keras(workload).items()}
            else:
                times = medians({"tensorflow": tensorflow, "jax": jax}[name](workload), rounds=3)
            rows[-1].append(f"{times['peer'] / times['ours']:.1f} ({milliseconds(times['ours'])})")
    print(f"Times the peer's speed (and our time), on {er.get_num_threads()} threads:")
    print_table(["", "one-hot", "multi-hot"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["tensorflow", "keras", "jax"])
