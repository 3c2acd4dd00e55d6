"""A JAX model that learns which genres each user likes. Optax trains its dense weights, in a compiled loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import embedrock as er
import embedrock.jax

adagrad = er.optimizers.Adagrad(learning_rate=0.5)
users = er.TableConfig("users", vocabulary_size=500, dim=8, optimizer=adagrad)
genres = er.TableConfig("genres", vocabulary_size=20, dim=8, optimizer=adagrad)
tables = embedrock.jax.Embedding({"user": er.FeatureConfig(users), "genres": er.FeatureConfig(genres)})
dense = optax.adam(0.01)


def total_loss(weights, activations, clicks):
    return optax.sigmoid_binary_cross_entropy(activations["user"] * activations["genres"] @ weights, clicks).sum()


def step(state, examples):
    (weights, moments), (batch, clicks) = state, examples
    loss, (of_weights, of_activations) = jax.value_and_grad(total_loss, (0, 1))(weights, tables.lookup(batch), clicks)
    tables.apply_gradients(batch, of_activations)
    updates, moments = dense.update(of_weights, moments)
    return (optax.apply_updates(weights, updates), moments), loss / len(clicks)


rng = np.random.default_rng(0)
tastes = rng.standard_normal((500, 2)) @ rng.standard_normal((2, 20))
batches = {"user": rng.integers(500, size=(201, 512)), "genres": rng.integers(20, size=(201, 512, 2))}
clicks = (tastes[batches["user"][..., None], batches["genres"]].sum(-1) > 0).astype(np.float32)
_, losses = jax.lax.scan(step, (jnp.ones(8), dense.init(jnp.ones(8))), (batches, clicks))
for number in range(0, 201, 50):
    print(f"step {number}: loss {losses[number]:.3f}")
