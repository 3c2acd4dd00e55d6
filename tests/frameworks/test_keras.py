"""The layer under `fit`, on the back end that KERAS_BACKEND names, beside `keras.layers.Embedding`."""

import dataclasses

import numpy as np
import pytest
from engines import counting_rows

import embedrock as er

keras = pytest.importorskip("keras")

from embedrock.keras import Embedding  # noqa: E402

BACKEND, ROWS = keras.backend.backend(), counting_rows() / 8
RNG = np.random.default_rng(0)
X, Y = {"a": RNG.integers(8, size=16), "b": RNG.integers(8, size=(16, 3))}, RNG.standard_normal((16, 1))
SGD, ADAM = er.optimizers.SGD(learning_rate=0.1), er.optimizers.Adam(learning_rate=0.1, bias_correction=True)


def layer_of(optimizer=SGD, **options):
    table = er.TableConfig("t", vocabulary_size=8, dim=4, optimizer=optimizer)
    layer = Embedding(dict.fromkeys("ab", er.FeatureConfig(table)), name="tables", **options)
    layer.load("t", {"parameters": ROWS})
    return layer


def model_of(layer=None):
    """It calls the layer twice. Without one, it has Keras' own."""
    inputs = {"a": keras.Input((), dtype="int32"), "b": keras.Input((3,), dtype="int32")}
    if layer is None:
        own = keras.layers.Embedding(8, 4, weights=[ROWS], name="tables")
        first, second = own(inputs["a"]), keras.ops.mean(own(inputs["b"]), 1)
    else:
        first, second = layer({"a": inputs["a"]})["a"], layer({"b": inputs["b"]})["b"]
    return keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(first * second))


def fitted(model, optimizer=None, compile=(), x=X, **options):
    if optimizer is not False:
        model.compile(optimizer or keras.optimizers.SGD(0.1), "mse", **dict(compile))
    model.fit(x, Y, **{"batch_size": 4, "shuffle": False, "verbose": 0} | options)
    return model


def rows_of(model):
    return model.get_layer("tables").get_weights()[isinstance(model.get_layer("tables"), Embedding)]


def assert_alike(ours, theirs, tolerance=1e-5):
    assert not np.allclose(rows_of(ours), ROWS)
    np.testing.assert_allclose(rows_of(ours), rows_of(theirs), atol=tolerance)
    np.testing.assert_allclose(*(model.predict(X, verbose=0) for model in (ours, theirs)), atol=10 * tolerance)


OPTIMIZERS = {
    "plain": lambda: keras.optimizers.SGD(0.1),
    "accumulating": lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=2),
    "a fixed loss scale": lambda: keras.optimizers.SGD(0.1, loss_scale_factor=1024.0),
    "a growing loss scale": lambda: keras.optimizers.LossScaleOptimizer(
        keras.optimizers.SGD(0.1), dynamic_growth_steps=2
    ),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_fit_trains_as_keras_own_layer_does(optimizer):
    unscaled = OPTIMIZERS["plain" if "scale" in optimizer else optimizer]()
    assert_alike(
        fitted(model_of(layer_of()), OPTIMIZERS[optimizer](), epochs=2), fitted(model_of(), unscaled, epochs=2)
    )


def test_a_step_that_overflows_is_skipped_and_forgotten():
    weights = np.where(np.arange(16) == 5, 1e38, 1)
    ours = fitted(model_of(layer_of()), OPTIMIZERS["a growing loss scale"](), sample_weight=weights)
    assert_alike(ours, fitted(model_of(), sample_weight=np.arange(16) // 4 != 1))
    assert ours.get_layer("tables").get_weights()[-1] == 3


@pytest.mark.parametrize("options", [{"run_eagerly": True}, {"steps_per_execution": 2}, {"jit_compile": True}], ids=str)
def test_every_way_to_run_trains_alike_with_one_step_a_batch(options):
    ours = fitted(model_of(layer_of()), compile=options)
    assert_alike(ours, fitted(model_of()))
    assert ours.get_layer("tables").get_weights()[-1] == 4


def test_a_dynamic_rate_is_that_of_the_models_optimizer():
    layer = layer_of(er.optimizers.SGD(learning_rate=er.DynamicLearningRate(tag=0)))
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    assert_alike(*(fitted(model_of(each), keras.optimizers.SGD(schedule)) for each in (layer, None)))


def test_mixed_precision_gives_its_dtype_and_undoes_its_scale():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        ours = model_of(layer_of())
        fitted(ours, keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 64.0))
        assert keras.backend.standardize_dtype(ours.get_layer("tables")(X)["a"].dtype) == "float16"
    finally:
        keras.config.set_dtype_policy("float32")
    np.testing.assert_allclose(rows_of(ours), rows_of(fitted(model_of())), atol=5e-3)  # float16 has 11 bits


class OwnScale(keras.optimizers.SGD):
    def scale_loss(self, loss):
        return loss * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: keras.optimizers.SGD(global_clipnorm=1.0), "global_clipnorm"),
        (lambda: keras.optimizers.SGD(use_ema=True), "use_ema"),
        (OwnScale, "cannot undo what OwnScale"),
        (
            lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(gradient_accumulation_steps=2)),
            "accumulated",
        ),
    ],
)
def test_what_the_tables_cannot_follow_is_refused(make, message):
    model = model_of(layer_of())
    with pytest.raises((er.InvalidArgumentError, TypeError)) as error:  # on JAX, Keras may then fail to clean up
        fitted(model, make())
    assert message in f"{error.value} {error.value.__context__}"
    np.testing.assert_array_equal(model.get_layer("tables").retrieve("t")["parameters"], ROWS)


@pytest.mark.parametrize("how", ["argument", "attribute", "no optimizer"])
def test_a_frozen_layer_keeps_its_rows(how):
    layer = layer_of(None if how == "no optimizer" else SGD, trainable=how != "argument")
    layer.trainable = how == "no optimizer"
    np.testing.assert_array_equal(rows_of_layer(fitted(model_of(layer))), ROWS)
    if how != "no optimizer":
        layer.trainable = True
        assert_alike(fitted(model_of(layer)), fitted(model_of()))


def rows_of_layer(model):
    return model.get_layer("tables").retrieve("t")["parameters"]


def test_a_subclassed_model_is_built_without_a_lookup():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            table = er.TableConfig("t", vocabulary_size=1, dim=4, optimizer=SGD)
            self.tables, self.top = Embedding({"a": er.FeatureConfig(table, invalid_ids="drop")}), keras.layers.Dense(1)

        def call(self, x):
            return self.top(self.tables({"a": x["a"]})["a"])

    assert fitted(Net()).tables.dropped_ids == {"a": np.count_nonzero(X["a"])}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sign(er.optimizers.Optimizer):
    def update(self, row, gradient, step):
        return row.replace(parameters=row.parameters - step.learning_rate * er.risc.sign(gradient))


@pytest.mark.parametrize("optimizer", [ADAM, Sign()], ids=["built in", "our own"])
def test_a_saved_model_goes_on_as_the_original_does(optimizer, tmp_path):
    model = fitted(model_of(layer_of(optimizer)), keras.optimizers.Adam())
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", custom_objects={"Sign": Sign})
    np.testing.assert_equal(*(fitted(each, False).get_weights() for each in (loaded, model)))


def test_early_stopping_restores_the_tables_whole():
    seen, model = [], model_of(layer_of(ADAM))

    def worsen(epoch, logs):
        seen.append(model.get_layer("tables").retrieve("t"))
        logs["made up"] = abs(epoch - 1)

    stopping = keras.callbacks.EarlyStopping("made up", mode="min", patience=2, restore_best_weights=True)
    fitted(model, epochs=9, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=worsen), stopping])
    np.testing.assert_equal(model.get_layer("tables").retrieve("t"), seen[1])
    assert (len(seen), model.get_layer("tables").get_weights()[-1]) == (4, 8)
    model.summary(print_fn=lambda *_, **__: None)


def keyed_layer():
    table = er.TableConfig("t/k", vocabulary_size=8, dim=4, optimizer=SGD, keys=er.DynamicKeys())
    return Embedding({"a": er.FeatureConfig(table)}, name="tables")


def keyed_model(dtype="int64"):
    inputs = {"a": keras.Input((), dtype=dtype)}
    return keras.Model(inputs, keras.layers.Dense(1)(keyed_layer()(inputs)["a"]))


@pytest.mark.skipif(BACKEND == "tensorflow", reason="it always has 64 bits")
def test_raw_keys_need_64_bits():
    with pytest.raises(er.InvalidArgumentError, match="x64"):
        keyed_layer()


@pytest.mark.usefixtures("with_64_bits")
def test_raw_keys_keep_their_64_bits_and_travel_with_the_weights(tmp_path):
    with pytest.raises(er.InvalidArgumentError, match="32 bits"):
        keyed_model("int32")
    x = {"a": X["a"] * 2**32 + 3}
    model, other = fitted(keyed_model(), x=x), fitted(keyed_model(), x={"a": X["a"] % 3})
    assert set(model.get_layer("tables").retrieve("t/k")["keys"]) == set(x["a"])
    other.set_weights(model.get_weights())
    model.save(tmp_path / "model.keras")
    for twin in (other, keras.models.load_model(tmp_path / "model.keras")):
        np.testing.assert_array_equal(twin.predict(x, verbose=0), model.predict(x, verbose=0))


def test_ids_that_keras_would_make_floats_are_refused():
    with pytest.raises(er.InvalidArgumentError, match=r"keras\.Input a dtype"):
        layer_of()({"a": keras.Input(())})


@pytest.mark.skipif(BACKEND != "tensorflow", reason="it is about TensorFlow")
def test_with_tensorflows_own_tools(tmp_path):
    import tensorflow as tf

    layer, optimizer, bags = layer_of(), keras.optimizers.SGD(), tf.ragged.constant([[1, 2], [], [3]])
    np.testing.assert_array_equal(layer({"a": bags})["a"], layer({"a": bags.to_sparse()})["a"])

    def gradients(id):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer({"a": tf.constant([id])})["a"])
        return tape.gradient(loss, layer.trainable_variables)[0]

    _, second, third = map(gradients, range(3))
    optimizer.apply([(second + 3 * third) / 2], layer.trainable_variables)
    assert (ROWS - layer.retrieve("t")["parameters"])[:4, 0].tolist() == pytest.approx([0, 0.05, 0.15, 0])

    other = layer_of()
    tf.train.Checkpoint(layer=other).restore(tf.train.Checkpoint(layer=layer).save(str(tmp_path / "ckpt")))
    np.testing.assert_equal(other.get_weights(), layer.get_weights())
    with pytest.raises(er.InvalidArgumentError, match="SavedModel"):
        fitted(model_of(layer)).export(tmp_path / "saved", verbose=False)


@pytest.mark.skipif(BACKEND != "torch", reason="it is about torch")
def test_an_optimizer_that_is_not_keras_own_is_reported():
    import torch

    model = model_of(layer_of())
    model(X).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(er.InvalidArgumentError, match="Only a Keras optimizer"):
        model(X)


def test_weights_are_matched_to_tables_by_name(tmp_path):
    def model_with(names, seed):
        tables = [er.TableConfig(name, vocabulary_size=8, dim=4, optimizer=SGD) for name in names]
        layer = Embedding({table.name: er.FeatureConfig(table) for table in tables}, seed=seed)
        inputs = {name: keras.Input((), dtype="int32") for name in names}
        return keras.Model(inputs, layer(inputs)), layer

    (model, saved), (other, loaded), path = model_with("ab", 0), model_with("ba", 1), tmp_path / "m.weights.h5"
    model.save_weights(path)
    other.load_weights(path)
    np.testing.assert_equal(*([layer.retrieve(name) for name in "ab"] for layer in (loaded, saved)))
    with pytest.raises(ValueError, match="The file has the tables"):
        model_with("ac", 0)[0].load_weights(path)


def test_a_model_saved_while_accumulating_steps_on_the_mean_of_what_it_has(tmp_path):
    model = fitted(model_of(layer_of()), OPTIMIZERS["accumulating"](), batch_size=16)
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="no longer have"):
        loaded = fitted(keras.models.load_model(tmp_path / "model.keras"), False, batch_size=16)
    np.testing.assert_allclose(rows_of(loaded), rows_of(fitted(model, False, batch_size=16)), atol=1e-6)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="its loop is TensorFlow's")
def test_a_gradient_that_was_more_than_scaled_is_reported():
    import tensorflow as tf

    layer, optimizer = layer_of(), keras.optimizers.SGD()

    def step(change):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer({"a": tf.constant([1])})["a"])
        optimizer.apply(list(map(change, tape.gradient(loss, layer.trainable_variables))), layer.trainable_variables)

    for change in (tf.sign, tf.math.l2_normalize, lambda x: x + 1e-6):
        with pytest.raises(er.InvalidArgumentError, match="cannot follow"):
            step(change)
    with pytest.warns(UserWarning, match="did not train"):
        step(lambda x: tf.cast(tf.cast(x, tf.float16), tf.float32))
    np.testing.assert_array_equal(layer.retrieve("t")["parameters"], ROWS)
