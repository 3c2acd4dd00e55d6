"""A TPUEmbedding program without a TPU. It learns which genres each user likes, and serves from a checkpoint."""

import tempfile

import numpy as np
import tensorflow as tf

import embedrock.tensorflow

api = tf.tpu.experimental.embedding
feature_config = {
    "user": api.FeatureConfig(api.TableConfig(500, 8, name="users")),
    "genres": api.FeatureConfig(api.TableConfig(20, 8, combiner="mean", name="genres")),
}
embedding = embedrock.tensorflow.TPUEmbedding(feature_config, api.Adagrad(0.5))


def logits(activations):
    return tf.reduce_sum(activations["user"] * activations["genres"], axis=1)


@tf.function(reduce_retracing=True)
def train_step(features, clicks):
    embedding.enqueue(features)
    with tf.GradientTape() as tape:
        activations = embedding.dequeue()
        tape.watch(activations)
        losses = tf.nn.sigmoid_cross_entropy_with_logits(clicks, logits(activations))
    embedding.apply_gradients(tape.gradient(losses, activations))
    return tf.reduce_mean(losses)


rng = np.random.default_rng(0)
tastes = rng.standard_normal((500, 2)) @ rng.standard_normal((2, 20))
for step in range(201):
    users, genres = rng.integers(500, size=512), rng.integers(20, size=(512, 2))
    features = {"user": tf.constant(users), "genres": tf.RaggedTensor.from_tensor(genres)}
    loss = train_step(features, tf.constant(tastes[users[:, None], genres].sum(1) > 0, tf.float32))
    if step % 50 == 0:
        print(f"step {step}: loss {loss:.3f}")

with tempfile.TemporaryDirectory() as folder:
    serving = api.TPUEmbeddingForServing(feature_config, None)
    path = tf.train.Checkpoint(embedding=embedding).save(f"{folder}/ckpt")
    tf.train.Checkpoint(embedding=serving).restore(path).expect_partial()
    print("served:", tf.sigmoid(logits(serving(features)))[:3].numpy())
