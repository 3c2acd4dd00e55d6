"""Our schema and op signatures beside TensorFlow's own. These need the `tensorflow` extra."""

import inspect

import pytest

import embedrock as er
from embedrock.tpu_config import schema

tf = pytest.importorskip("tensorflow")


@pytest.fixture
def message():
    from tensorflow.core.protobuf.tpu import tpu_embedding_configuration_pb2

    return tpu_embedding_configuration_pb2.TPUEmbeddingConfiguration()


def layout_of(descriptor):
    return {
        field.name: (
            field.number,
            field.type,
            field.is_repeated,
            field.containing_oneof is not None,
            field.enum_type and {value.name: value.number for value in field.enum_type.values},
            field.message_type and is_supported(field.name) and layout_of(field.message_type),
        )
        for field in descriptor.fields
    }


def is_supported(field):
    return field not in schema.OPTIMIZERS or schema.OPTIMIZERS[field].name is not None


def test_the_schema_has_every_field_of_tensorflows(message):
    assert layout_of(schema.TPUEmbeddingConfiguration.DESCRIPTOR) == layout_of(message.DESCRIPTOR)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("SGD", {"clipvalue": (None, 2.0), "clip_weight_min": -1.0}),
        ("Adagrad", {"weight_decay_factor": 0.1, "multiply_weight_decay_factor_by_learning_rate": True}),
        ("AdagradMomentum", {"momentum": 0.3, "use_gradient_accumulation": False}),
        ("Adam", {}),
        ("Adam", {"lazy_adam": False, "sum_inside_sqrt": False}),
        ("FTRL", {"l1_regularization_strength": 0.1, "beta": 0.2, "multiply_linear_by_learning_rate": True}),
    ],
)
def test_the_same_keywords_give_the_same_optimizer_through_tensorflows_message(message, name, keywords):
    api = tf.tpu.experimental.embedding
    theirs = getattr(api, name)(**keywords, low_dimensional_packing_status=0)  # protobuf 7 refuses its default, False
    table = api.TableConfig(5, 2, name="t", optimizer=theirs)
    table._set_table_descriptor(message.table_descriptor.add(), 1, {})
    for source in (message, message.SerializeToString(), str(message)):
        optimizer = er.Embedding.from_tpu_config(source, device="reference").features["t"].table.optimizer
        assert optimizer == getattr(er.optimizers, name)(**keywords)


@pytest.mark.parametrize("name", [name for name in er.raw_ops.__all__ if "TPUEmbedding" in name and "All" not in name])
def test_ops_take_tensorflows_arguments_in_its_order(name):
    """TensorFlow has no Python function for the two ops that load and retrieve all tables."""

    def arguments(op):
        parameters = inspect.signature(op).parameters.values()
        return [(each.name, [] if each.default == () else each.default) for each in parameters if each.name != "name"]

    assert arguments(getattr(er.raw_ops, name)) == arguments(getattr(tf.raw_ops, name))
