"""Importing TensorFlow 2 checkpoints. All but the first test need the `tensorflow` extra."""

import json
import shutil
import sys

import numpy as np
import pytest
from conformance import VECTORS, tensor
from engines import state_of

import embedrock as er

FOLDER = VECTORS / "tf_checkpoint"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
PREFIX = FOLDER / EXPECTED["prefix"]
ADAGRAD = er.optimizers.Adagrad()


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


def engine_with(sizes=None, optimizer=ADAGRAD):
    """The sample's tables, or those of `sizes`: a (vocabulary_size, dim) by name."""
    sizes = sizes or {name: (table["vocabulary_size"], table["dim"]) for name, table in EXPECTED["tables"].items()}
    tables = [er.TableConfig(name, vocabulary_size=v, dim=dim, optimizer=optimizer) for name, (v, dim) in sizes.items()]
    return er.Embedding({table.name: er.FeatureConfig(table) for table in tables})


def assert_refused(engine, message, prefix=PREFIX, **options):
    before = state_of(engine)
    with pytest.raises(er.InvalidArgumentError, match=message):
        engine.load_tf_checkpoint(prefix, **options)
    np.testing.assert_equal(state_of(engine), before)


def test_without_tensorflow_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(er.Error, match="`tensorflow` extra"):
        engine_with().load_tf_checkpoint(PREFIX)


@pytest.mark.parametrize("prefix", [PREFIX, f"{PREFIX}.index", f"{PREFIX}.data-00000-of-00001", FOLDER])
@pytest.mark.parametrize("object_path", [None, EXPECTED["object_path"]])
def test_tables_and_slots_arrive_exactly(tf, prefix, object_path):
    engine = engine_with()
    engine.load_tf_checkpoint(prefix, object_path=object_path)
    expected = {
        name: {slot: tensor(table[slot]) for slot in table["keys"]} for name, table in EXPECTED["tables"].items()
    }
    np.testing.assert_equal(state_of(engine), expected)


def test_a_frozen_table_takes_the_parameters_alone(tf):
    engine = engine_with({"user": (11, 4)}, optimizer=None)
    engine.load_tf_checkpoint(PREFIX)
    np.testing.assert_equal(engine.retrieve("user"), {"parameters": tensor(EXPECTED["tables"]["user"]["parameters"])})


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "AdagradMomentum", "Adam", "FTRL"])
def test_what_tensorflow_saves_now_is_read_from_the_right_object(tf, tmp_path, name):
    api = tf.tpu.experimental.embedding
    objects = {}
    for path in ("left", "right"):
        tables = [api.TableConfig(5, 2, name=table) for table in ("a.S", "a.S/b", None)]
        objects[path] = api.TPUEmbedding([api.FeatureConfig(table) for table in tables], getattr(api, name)())
        objects[path].build()
    variables = objects["right"]._variables
    for variable in tf.nest.flatten(variables):
        variable.assign(tf.random.uniform((5, 2)))
    prefix = tf.train.Checkpoint(model=tf.train.Checkpoint(**objects)).save(str(tmp_path / "ckpt"))

    engine = engine_with(dict.fromkeys(["a.S", "a.S/b", "table_2"], (5, 2)), getattr(er.optimizers, name)())
    assert_refused(engine, r"one of \['model/left', 'model/right'\]", prefix, object_path=None)
    engine.load_tf_checkpoint(prefix, object_path="model/right")
    np.testing.assert_equal(state_of(engine), tf.nest.map_structure(lambda variable: variable.numpy(), variables))


def test_a_table_saved_in_slices_is_joined(tf, tmp_path):
    """Several TPU hosts each write their own rows."""
    rows, key = np.arange(10, dtype=np.float32).reshape(5, 2), "embedding/t/.ATTRIBUTES/VARIABLE_VALUE"
    slices = ["5 2 0,3:0,2", "5 2 3,2:0,2"]
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "ckpt"), tensor_names=[key, key], shape_and_slices=slices, tensors=[rows[:3], rows[3:]]
    )
    engine = engine_with({"t": (5, 2)}, er.optimizers.SGD())
    engine.load_tf_checkpoint(tmp_path / "ckpt")
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"], rows)


def test_a_table_that_its_configuration_padded_for_many_hosts_is_loaded(tf):
    table = 'name: "user" vocabulary_size: 16 dimension: 4 optimization_parameters { adagrad {} }'
    engine = er.Embedding.from_tpu_config(f"table_descriptor {{ {table} }} num_hosts: 16")
    engine.load_tf_checkpoint(PREFIX)
    np.testing.assert_equal(
        engine.retrieve("user")["parameters"][:11], tensor(EXPECTED["tables"]["user"]["parameters"])
    )


def test_a_mismatch_is_refused_by_name(tf, tmp_path):
    assert_refused(engine_with({"user": (11, 4), "absent": (2, 2)}), "no table 'absent'")
    assert_refused(engine_with({"absent": (2, 2)}), r"none of the tables \['absent'\]")
    assert_refused(engine_with({"user": (12, 4)}), r"float32\[11, 4\] there, but float32\[12, 4\]")
    assert_refused(engine_with(optimizer=er.optimizers.FTRL()), "FTRL keeps.*linears")
    assert_refused(engine_with(optimizer=er.optimizers.SGD()), r"has the slots \['accumulators'\]")
    assert_refused(engine_with(), r"one of \['embedding'\]", object_path="model")
    assert_refused(engine_with(), "absent", tmp_path / "absent")
    assert_refused(engine_with(), "checkpoint", tmp_path)


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing"])
def test_damage_is_refused_with_no_table_changed(tf, tmp_path, suffix, damage):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    file = tmp_path / f"{PREFIX.name}{suffix}"
    data = bytearray(file.read_bytes())
    last_array = tensor(list(EXPECTED["tables"].values())[-1]["accumulators"]).tobytes()
    position = len(data) // 2 if suffix == ".index" else data.index(last_array)
    data[position] ^= 1
    file.unlink()
    if damage != "missing":
        file.write_bytes(data[:position] if damage == "truncated" else data)
    assert_refused(engine_with(), "Cannot load the TensorFlow checkpoint", tmp_path / PREFIX.name)


SPARSE_CORE = VECTORS / "sparsecore_checkpoint"
STACKED = json.loads((SPARSE_CORE / "expected.json").read_text())["tables"]


@pytest.mark.parametrize("names", [list(STACKED), *([name] for name in STACKED)], ids="+".join)
def test_sparse_cores_padded_stacked_and_rotated_rows_arrive_in_their_places(tf, names):
    engine = engine_with({name: (STACKED[name]["vocabulary_size"], STACKED[name]["dim"]) for name in names})
    engine.load_tf_checkpoint(SPARSE_CORE)
    expected = {name: {slot: tensor(STACKED[name][slot]) for slot in STACKED[name]["keys"]} for name in names}
    np.testing.assert_equal(state_of(engine), expected)


def test_sparse_cores_padding_and_stacks_are_no_tables(tf):
    assert_refused(engine_with({"geo": (32, 24)}), r"float32\[11, 20\] there", SPARSE_CORE)
    rows, dim = tf.train.load_variable(str(SPARSE_CORE), STACKED["tag"]["keys"]["parameters"]).shape
    assert_refused(engine_with({"tag_video": (rows, dim)}), "none of the tables", SPARSE_CORE)
