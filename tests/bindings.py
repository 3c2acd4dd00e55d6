"""One way to drive each binding, so that one suite tests them all. Batches and results are NumPy arrays."""

import importlib

import numpy as np
import pytest
from engines import UNIT_SGD, counting_rows

import embedrock as er


class Driver:
    """`step` takes any number of (batch, gradients) passes, and applies them in one step."""

    errors = er.InvalidArgumentError

    def retrieve(self, table="t"):
        return {name: np.asarray(x) for name, x in self.tables.retrieve(table).items()}

    def column(self):
        return self.retrieve()["parameters"][:, 0].tolist()


class Torch(Driver):
    def __init__(self, features, seed):
        self.torch = importlib.import_module("torch")
        self.tables = importlib.import_module("embedrock.torch").Embedding(features, seed=seed)
        self.sparse = self.tables.optimizer()

    def lookup(self, batch):
        return {name: x.detach().numpy() for name, x in self.tables(batch).items()}

    def step(self, batch, gradients):
        found = self.tables(batch)
        self.torch.autograd.backward([found[name] for name in gradients], [*map(self.torch.tensor, gradients.values())])
        self.sparse.step()
        self.sparse.zero_grad()

    def weight_gradients(self, bags):
        weights = self.torch.tensor(bags.weights, requires_grad=True)
        self.tables({"x": er.Ragged(bags.values, bags.offsets, weights)})["x"].sum().backward()
        return weights.grad.numpy()

    def carry_to(self, other, folder):
        other.tables.load_state_dict(self.tables.state_dict())


class TensorFlow(Driver):
    """Every call is a `tf.function`."""

    def __init__(self, features, seed):
        self.tf = tf = pytest.importorskip("tensorflow")
        api, self.errors, tables = tf.tpu.experimental.embedding, (self.errors, tf.errors.InvalidArgumentError), {}
        for table in {feature.table: None for feature in features.values()}:
            if table.keys or table.dtype != "float32":
                pytest.skip("TensorFlow's tables have neither raw keys nor 16 bits")
            optimizer = table.optimizer and getattr(api, type(table.optimizer).__name__)()
            for name in vars(optimizer or self).keys() & vars(table.optimizer or api).keys():
                setattr(optimizer, name, getattr(table.optimizer, name))
            start = tf.random_uniform_initializer(seed=seed + 1)
            tables[table] = api.TableConfig(
                table.vocabulary_size, table.dim, start, optimizer, table.combiner, table.name
            )
        config = {name: api.FeatureConfig(tables[feature.table]) for name, feature in features.items()}
        self.tables = importlib.import_module("embedrock.tensorflow").TPUEmbedding(config, None)

    def _enqueue(self, batch, training):
        def ragged(x, values):
            return None if values is None else self.tf.RaggedTensor.from_row_splits(values, x.offsets, validate=False)

        ids = {name: ragged(x, x.values) if isinstance(x, er.Ragged) else x for name, x in batch.items()}
        self.tables.enqueue(ids, {name: ragged(x, getattr(x, "weights", None)) for name, x in batch.items()}, training)
        return self.tables.dequeue()

    def lookup(self, batch):
        found = self.tf.function(lambda: self._enqueue(batch, False), autograph=False)()
        return {name: x.numpy() for name, x in found.items()}

    def step(self, batch, gradients):
        @self.tf.function(autograph=False)
        def step():
            self._enqueue(batch, True)
            self.tables.apply_gradients(dict.fromkeys(batch) | gradients)

        step()

    def weight_gradients(self, bags):
        pytest.skip("a TPU gives weights no gradient")

    def carry_to(self, other, folder):
        path = self.tf.train.Checkpoint(embedding=self.tables).save(str(folder / "ckpt"))
        self.tf.train.Checkpoint(embedding=other.tables).restore(path).assert_consumed()


class Jax(Driver):
    """Every call is under `jit`."""

    def __init__(self, features, seed):
        self.jax = jax = pytest.importorskip("jax")
        self.errors = self.errors, jax.errors.JaxRuntimeError, ValueError
        self.tables = importlib.import_module("embedrock.jax").Embedding(features, seed=seed)

    def lookup(self, batch):
        return {name: np.asarray(x) for name, x in self.jax.jit(lambda: self.tables.lookup(batch))().items()}

    def step(self, batch, gradients):
        self.jax.jit(lambda given: self.tables.apply_gradients(batch, given))(gradients)
        self.jax.effects_barrier()

    def weight_gradients(self, bags):
        def loss(weights):
            return self.tables.lookup({"x": er.Ragged(bags.values, bags.offsets, weights)})["x"].sum()

        return np.asarray(self.jax.jit(self.jax.grad(loss))(bags.weights))

    def carry_to(self, other, folder):
        self.tables.save(folder)
        other.tables = type(self.tables).restore(folder)


class Keras(Driver):
    """On the back end that KERAS_BACKEND names. A step is a `fit`."""

    def __init__(self, features, seed):
        self.keras = pytest.importorskip("keras")
        self.tables = importlib.import_module("embedrock.keras").Embedding(features, seed=seed)
        self.errors = Exception  # each back end wraps ours in its own

    def model(self, loss_of):
        """A model of one made-up example, whose loss is `loss_of(model)`."""

        class Given(self.keras.Model):
            def call(self, x):
                return x * loss_of(self)

        model = Given()
        model.tables = self.tables
        return model

    def lookup(self, batch):
        return {name: self.keras.ops.convert_to_numpy(x) for name, x in self.tables(batch).items()}

    def fit(self, model, optimizer="sgd"):
        model.compile(optimizer, lambda _, y: y)
        model.fit(np.ones((1, 1), np.float32), np.ones((1, 1)), verbose=0)

    def step(self, batch, gradients):
        def loss_of(model):
            found = model.tables(batch)
            return sum(self.keras.ops.sum(found[name] * self.keras.ops.array(x)) for name, x in gradients.items())

        self.fit(self.model(loss_of))

    def weight_gradients(self, bags):
        ids, offsets = map(self.keras.ops.array, (bags.values, bags.offsets))
        model = self.model(lambda m: self.keras.ops.sum(m.tables({"x": er.Ragged(ids, offsets, m.own.value)})["x"]))
        model.own = self.keras.Variable(bags.weights)
        self.fit(model, self.keras.optimizers.SGD(1.0))
        return bags.weights - model.own.numpy()

    def carry_to(self, other, folder):
        models = [driver.model(lambda _: 1.0) for driver in (self, other)]
        for model in models:
            model.build((1, 1))
        models[0].save_weights(folder / "model.weights.h5")
        models[1].load_weights(folder / "model.weights.h5")


DRIVERS = {"torch": Torch, "tensorflow": TensorFlow, "keras": Keras, "jax": Jax}


def driver_of(kind, optimizer=UNIT_SGD, features="x", seed=None, **options):
    """Features that all read the table "t". Without a seed, its row i is filled with i + 1."""
    table = er.TableConfig("t", **{"vocabulary_size": 8, "dim": 4, "combiner": "sum", "optimizer": optimizer} | options)
    driver = kind({name: er.FeatureConfig(table) for name in features}, seed or 0)
    if seed is None:
        driver.tables.load("t", {"parameters": counting_rows()})
    return driver
