"""The tables inside and outside `jit` and `scan`, beside Optax."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
from bindings import Jax, driver_of
from engines import counting_rows, ones

import embedrock as er

jax = pytest.importorskip("jax")
jnp = jax.numpy


def tables_of(*arguments, **options):
    return driver_of(Jax, *arguments, **options).tables


def column(tables):
    return tables.retrieve("t")["parameters"][:, 0].tolist()


@pytest.mark.parametrize("how", ["eager", "jit", "scan", "as beside a GPU"])
def test_training_matches_optax_on_a_dense_table(how, monkeypatch):
    if how == "as beside a GPU":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    optax = pytest.importorskip("optax")
    schedule, rng = optax.linear_schedule(0.2, 0.1, 5), np.random.default_rng(0)
    tables = tables_of(er.optimizers.SGD(learning_rate=er.DynamicLearningRate(tag=0)), "ab", combiner="mean")
    batches, optimizer = {"a": rng.integers(8, size=(5, 6)), "b": rng.integers(8, size=(5, 6, 3))}, optax.sgd(schedule)

    def loss(top, activations):
        return jnp.tanh((activations["a"] * activations["b"]) @ top / 50).mean()

    def ours(carry, batch):
        top, state = carry
        value, (of_top, of_activations) = jax.value_and_grad(loss, (0, 1))(top, tables.lookup(batch))
        tables.apply_gradients(batch, of_activations, learning_rates=[schedule(state[1].count)])
        updates, state = optimizer.update(of_top, state)
        return (optax.apply_updates(top, updates), state), value

    def theirs(carry, batch):
        both, state = carry
        value, gradients = jax.value_and_grad(
            lambda x: loss(x[0], {"a": x[1][batch["a"]], "b": x[1][batch["b"]].mean(1)})
        )(both)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(both, updates), state), value

    top = jnp.ones(4)
    ((expected_top, rows), _), losses = jax.lax.scan(
        theirs, (both := (top, counting_rows()), optimizer.init(both)), batches
    )
    carry, found = (top, optimizer.init(top)), []
    if how == "scan":
        carry, found = jax.jit(lambda carry: jax.lax.scan(ours, carry, batches))(carry)
    step = ours if how == "eager" else jax.jit(ours)
    for i in range(5 - len(found)):
        carry, value = step(carry, {name: x[i] for name, x in batches.items()})
        found.append(value)
    for got, want in [(found, losses), (carry[0], expected_top), (tables.retrieve("t")["parameters"], rows)]:
        np.testing.assert_allclose(got, want, rtol=1e-5)


def test_equal_lookups_in_a_loop_see_each_update():
    tables, batch = tables_of(), {"x": np.array([7])}

    def body(carry, _):
        before = tables.lookup(batch)["x"][0, 0]
        tables.apply_gradients(batch, {"x": ones(1, 4)})
        return carry, (before, tables.lookup(batch)["x"][0, 0])

    assert np.array(jax.jit(lambda: jax.lax.scan(body, 0, length=3)[1])()).tolist() == [[8, 7, 6], [7, 6, 5]]


@pytest.mark.parametrize("packed", [False, True])
def test_our_batches_are_arguments_and_may_be_padded(packed):
    tables, arrays = (
        tables_of(features="ba"),
        (np.array([1, 2, 3, -1, 99]), np.array([0, 2, 3]), np.float32([1, 2, 3, 9, 9])),
    )
    batch = er.Batch(["a", "b"], *arrays) if packed else dict.fromkeys("ab", er.Ragged(*arrays))

    @jax.jit
    def step(batch):
        found = tables.lookup(batch)
        tables.apply_gradients(batch, jax.tree.map(jnp.ones_like, found))
        return found

    assert step(batch)["b"][:, 0].tolist() == ([12] if packed else [8, 12])
    assert column(tables)[:4] == ([1, 1, 1, 1] if packed else [1, 0, -1, -2])


def test_a_large_batch_crosses_in_both_directions():
    tables, ids = tables_of(seed=0, dim=256), np.arange(40_000) % 8
    before = tables.retrieve("t")["parameters"]
    for _ in range(3):
        jax.jit(lambda x: tables.apply_gradients(x, {"x": tables.lookup(x)["x"] / 10_000}))({"x": ids})
    np.testing.assert_allclose(tables.retrieve("t")["parameters"], before / 8, rtol=2e-3)  # sums of 5,000 in float32


def test_an_overflow_can_skip_the_step_and_a_missing_gradient_is_refused():
    tables, batch = tables_of(features="ab"), dict.fromkeys("ab", jnp.array([1]))
    tables.apply_gradients(batch, {"a": ones(1, 4), "b": jnp.full((1, 4), jnp.inf, jnp.bfloat16)}, skip_nonfinite=True)
    with pytest.raises(er.InvalidArgumentError, match="'b' is in the batch, but has no gradient"):
        tables.apply_gradients(batch, {"a": ones(1, 4)})
    assert column(tables) == list(range(1, 9))


def test_what_jax_would_get_wrong_is_refused():
    tables = tables_of()
    with pytest.raises(er.InvalidArgumentError, match="vmap"):
        jax.vmap(lambda x: tables.lookup({"x": x}))(jnp.ones((2, 2), int))
    with pytest.raises(NotImplementedError, match="vmap"):
        jax.vmap(jax.jit(lambda x: tables.lookup({"x": x})))(jnp.ones((2, 2), int))
    with pytest.raises(er.InvalidArgumentError, match="jax_enable_x64"):
        tables_of(keys=er.DynamicKeys())
    with pytest.raises(er.InvalidArgumentError, match="while JAX traces"):
        jax.jit(lambda: tables.retrieve("t"))()


def test_a_copy_has_the_steps_that_are_still_under_way():
    tables = tables_of()
    jax.jit(lambda: tables.apply_gradients({"x": np.array([0])}, {"x": ones(1, 4)}))()
    twin = copy.deepcopy(tables)
    twin.apply_gradients({"x": [0]}, {"x": ones(1, 4)})
    assert (column(tables)[0], column(twin)[0]) == (0, -1)


def test_ids_on_several_devices_make_one_update():
    code = """
import jax, embedrock as er, embedrock.jax
sgd, ones = er.optimizers.SGD(learning_rate=0.5), er.initializers.Constant(1)
table = er.TableConfig("t", vocabulary_size=2, dim=1, optimizer=sgd, initializer=ones)
tables = embedrock.jax.Embedding({"a": er.FeatureConfig(table)})
ids = jax.device_put(jax.numpy.arange(2), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d")))
jax.jit(lambda ids: tables.apply_gradients({"a": ids}, {"a": jax.numpy.ones((2, 1))}))(ids)
print(tables.retrieve("t")["parameters"].tolist())
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    assert result.stdout == "[[0.5], [0.5]]\n", result.stderr
