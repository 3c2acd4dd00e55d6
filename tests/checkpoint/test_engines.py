"""A restored engine is the engine that was saved."""

import dataclasses
import enum
import json
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from engines import BUILT_IN, dim_for, engine_of, ones, ragged, state_of
from safetensors.numpy import load_file

import embedrock as er
from embedrock import checkpoint

FORMAT_1 = Path(__file__).parent / "format-1"


@dataclass(frozen=True, kw_only=True)
class Scaled(er.optimizers.Optimizer):
    scale: float = 1.0
    notes: Any = None

    def slots(self):
        return {"total": er.optimizers.Slot(width=1)}

    def update(self, row, gradient, step):
        return row.replace(parameters=row.parameters - self.scale * gradient / step.count, total=row.total + 1)


def train(engine, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        batch = {name: ragged(*rng.integers(0, 7, (3, 2))) for name in engine.features}
        gradient = rng.standard_normal(engine.lookup(batch).array.shape, np.float32)
        engine.apply_gradients(batch, gradient, learning_rates=[0.1 + step / 64] * engine.num_learning_rate_tags)


def bits_of(engine):
    return {
        (table, slot): array.tobytes() for table, state in state_of(engine).items() for slot, array in state.items()
    }


def seeded_engine(optimizer, device="cpu"):
    table = er.TableConfig("t", vocabulary_size=7, dim=dim_for(type(optimizer), 3), optimizer=optimizer)
    return er.Embedding({"x": er.FeatureConfig(table)}, seed=5, device=device)


def rewrite(source, target, change):
    """Copy a checkpoint as another writer might, after `change(section, arrays)`."""
    with checkpoint.reading(source) as reader:
        section, arrays = reader.section("embedding"), {name: reader.read(name) for name in reader.arrays}
    change(section, arrays)
    with checkpoint.writing(target) as writer:
        writer.add_section("embedding", section)
        writer.add_arrays(arrays)


@pytest.mark.parametrize(
    "optimizer",
    [
        *(kind() for kind in BUILT_IN),
        er.optimizers.Adam(bias_correction=True, lazy_adam=False),
        er.optimizers.ProximalYogi(bias_correction=True),
        er.optimizers.FTRL(learning_rate=er.DynamicLearningRate(tag=0)),
        Scaled(scale=0.5),
    ],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_stopping_and_restoring_gives_the_same_bits_as_not_stopping(optimizer, device, tmp_path):
    engine = seeded_engine(optimizer, device)
    train(engine, range(5))
    engine.save(tmp_path)
    restored = er.Embedding.restore(tmp_path, optimizers=[Scaled], device=device)
    for each in (engine, restored):
        train(each, range(5, 10))
    assert bits_of(restored) == bits_of(engine)
    assert (restored.features, restored.device) == (engine.features, device)


def test_the_latest_rate_is_restored_for_a_later_load_of_parameters(tmp_path):
    engine = seeded_engine(er.optimizers.FrequencyEstimator(learning_rate=er.DynamicLearningRate(tag=0)))
    engine.apply_gradients({"x": np.array([1])}, ones(1, 1), learning_rates=[40.0])
    engine.save(tmp_path)
    restored = er.Embedding.restore(tmp_path)
    restored.load("t", {"parameters": ones(7, 1)})
    np.testing.assert_array_equal(restored.retrieve("t")["last_hit_step"], 40 * ones(7, 1))


def varied_engine():
    """It sets every kind of field. It is also the engine in format-1, so leave it as it is."""
    adam = er.optimizers.Adam(
        learning_rate=er.DynamicLearningRate(tag=0), bias_correction=True, clipvalue=(None, 0.5), clip_weight_min=-2
    )
    items = er.TableConfig("items", vocabulary_size=7, dim=3, combiner="sqrtn", optimizer=adam)
    users = er.TableConfig(
        "items/momenta",
        vocabulary_size=9,
        dim=2,
        optimizer=er.optimizers.RowWiseAdagrad(),
        initializer=er.initializers.Uniform(minval=-1, maxval=1),
        quantization_config=er.QuantizationConfig(num_buckets=16, lower=-1, upper=1),
    )
    frozen = er.TableConfig("../gelé", vocabulary_size=7, dim=1, initializer=er.initializers.Constant(2))
    own = er.TableConfig("own", vocabulary_size=7, dim=2, combiner="sum", optimizer=Scaled(scale=0.5))
    features = {
        "user": er.FeatureConfig(users, invalid_ids="drop"),
        "history": er.FeatureConfig(items, max_sequence_length=2),
        "frozen": er.FeatureConfig(frozen),
        "item": er.FeatureConfig(items),
        "own": er.FeatureConfig(own),
    }
    engine = er.Embedding(features, seed=-(2**40))
    engine.lookup({"user": np.array([-1, 3, 9])})
    train(engine, range(3))
    return engine


def test_every_field_and_count_is_restored_in_order(tmp_path):
    engine = varied_engine()
    engine.save(tmp_path / "first")
    restored = er.Embedding.restore(tmp_path / "first", optimizers=[Scaled])
    assert list(restored.features.items()) == list(engine.features.items())
    assert (restored.dropped_ids, bits_of(restored)) == ({"user": 2}, bits_of(engine))

    restored.save(tmp_path / "second")
    with checkpoint.reading(tmp_path / "first") as first, checkpoint.reading(tmp_path / "second") as second:
        assert first.sections == second.sections
        assert second.section("embedding")["seed"] == -(2**40)


def test_format_1_opens_and_trains_on():
    """Never regenerate that folder: it stands for the checkpoints that users hold."""
    engine, restored = varied_engine(), er.Embedding.restore(FORMAT_1, optimizers=[Scaled])
    assert list(restored.features.items()) == list(engine.features.items())
    assert restored.dropped_ids == {"user": 2}
    stored = load_file(next(FORMAT_1.glob("*.safetensors")))
    assert {f"tables/{table}/{slot}": bits for (table, slot), bits in bits_of(restored).items()} == {
        name: array.tobytes() for name, array in stored.items()
    }
    for each in (engine, restored):
        train(each, [3])
    for table, state in state_of(engine).items():
        for slot, array in state.items():  # a later release may round differently
            np.testing.assert_allclose(restored.retrieve(table)[slot], array, rtol=1e-5, atol=1e-6)


def test_nan_and_negative_zero_keep_their_bits(tmp_path):
    engine = engine_of(np.array([[0x7FC01234, 0x80000000, 0xFF800000, 1]], np.uint32).view(np.float32))
    engine.save(tmp_path)
    assert bits_of(er.Embedding.restore(tmp_path)) == bits_of(engine)


def test_a_table_of_many_blocks_is_restored(tmp_path):
    engine = engine_of(np.arange(3_500_000, dtype=np.float32).reshape(-1, 7))
    engine.save(tmp_path)
    assert bits_of(er.Embedding.restore(tmp_path)) == bits_of(engine)


def test_names_may_be_string_enums(tmp_path):
    name = enum.Enum("Names", {"ITEMS": "items"}, type=str).ITEMS
    engine = er.Embedding({name: er.FeatureConfig(er.TableConfig(name, vocabulary_size=2, dim=2))})
    engine.save(tmp_path)
    assert bits_of(er.Embedding.restore(tmp_path)) == bits_of(engine)


@pytest.mark.parametrize("num_shards", [1, 3, 8])
def test_pieces_from_two_shards_serve_any_number(tmp_path, num_shards):
    engine = seeded_engine(er.optimizers.Adam())
    train(engine, range(3))
    engine.save(tmp_path / "whole")
    with checkpoint.reading(tmp_path / "whole") as whole, checkpoint.writing(tmp_path / "split") as split:
        split.add_section("embedding", whole.section("embedding"))
        for rows in (range(4), range(4, 7)):
            for name, array in whole.arrays.items():
                piece = checkpoint.Stream(array.dtype, array.shape, lambda *ends, n=name: whole.read(n, *ends), rows)
                split.add_arrays({name: piece})

    restored, target = er.Embedding.restore(tmp_path / "split"), seeded_engine(er.optimizers.Adam())
    for shard_id in range(num_shards):
        shard = {"num_shards": num_shards, "shard_id": shard_id}
        target.load("t", restored.retrieve("t", **shard), **shard)
    for each in (engine, target):
        train(each, [3])
    assert bits_of(target) == bits_of(engine)


def test_a_checkpoint_saved_during_training_is_of_one_step(tmp_path):
    start = er.initializers.Constant(0)
    sgd = er.optimizers.SGD(learning_rate=1)
    tables = [er.TableConfig(n, vocabulary_size=40_000, dim=32, optimizer=sgd, initializer=start) for n in "ab"]
    engine = er.Embedding({table.name: er.FeatureConfig(table) for table in tables})
    ids, done, stepped = np.arange(0, 40_000, 1000), threading.Event(), threading.Event()

    def keep_training():
        while not done.wait(0.0005):
            engine.apply_gradients({"a": ids, "b": ids}, -ones(40, 64))
            stepped.set()

    thread = threading.Thread(target=keep_training)
    thread.start()
    try:
        for _ in range(4):
            stepped.clear()
            assert stepped.wait(60)
            engine.save(tmp_path)
            section = json.loads((tmp_path / "manifest.json").read_text())["sections"]["embedding"]
            rows = er.Embedding.restore(tmp_path).lookup({"a": ids, "b": ids}).array
            assert set(rows.flat) == {table["step_count"] for table in section["tables"]} != {0}
            assert rows.min() == rows.max()
    finally:
        done.set()
        thread.join()


def test_an_optimizers_fields_keep_their_types(tmp_path):
    notes = (1, 1.0, True, "a", [float("-inf"), (None,)], {"class": 1, 2: [3]}, np.float32([[1.5, np.inf]]))
    seeded_engine(Scaled(notes=notes)).save(tmp_path)
    assert repr(er.Embedding.restore(tmp_path, optimizers=[Scaled]).features["x"].table.optimizer.notes) == repr(notes)


def test_your_own_optimizer_must_be_passed_even_if_it_has_a_built_in_name(tmp_path):
    own = type("SGD", (er.optimizers.SGD,), {})
    seeded_engine(own()).save(tmp_path / "own")
    seeded_engine(er.optimizers.SGD()).save(tmp_path / "ours")
    with pytest.raises(er.InvalidArgumentError, match=r"restore\(path, optimizers=\[SGD\]\)"):
        er.Embedding.restore(tmp_path / "own")
    for folder, kind in [("own", own), ("ours", er.optimizers.SGD)]:
        assert type(er.Embedding.restore(tmp_path / folder, optimizers=[own]).features["x"].table.optimizer) is kind


@pytest.mark.parametrize(
    ("optimizers", "message"),
    [
        (Scaled, "a list of classes"),
        ([Scaled()], "subclasses of Optimizer"),
        ([Scaled, type("Scaled", (Scaled,), {})], "Two optimizer classes are named Scaled"),
        ([type("Scaled", (er.optimizers.SGD,), {})], "Scaled does not take the fields.*scale"),
        (
            [type("Scaled", (Scaled,), {"slots": lambda _: {}, "update": er.optimizers.SGD.update})],
            r"needs the arrays \['parameters'\], but was saved with \['parameters', 'total'\]",
        ),
    ],
)
def test_a_class_that_is_not_the_one_saved_is_refused(tmp_path, optimizers, message):
    seeded_engine(Scaled()).save(tmp_path)
    with pytest.raises(er.InvalidArgumentError, match=message):
        er.Embedding.restore(tmp_path, optimizers=optimizers)


class Hidden(Scaled):
    def __init__(self):
        super().__init__()
        self.secret = 2


@pytest.mark.parametrize(
    ("optimizers", "message"),
    [
        ([Scaled(notes=np.sign)], "Table '0': optimizer.notes is of type ufunc"),
        ([Scaled(notes=enum.StrEnum("Mode", "FAST").FAST)], "notes is of type Mode"),
        ([Hidden()], "Make Hidden a frozen dataclass"),
        ([Scaled(), type("Scaled", (Scaled,), {})()], "Two optimizer classes are named Scaled"),
    ],
)
def test_what_could_not_be_restored_is_not_saved(tmp_path, optimizers, message):
    old = engine_of()
    old.save(tmp_path)
    table = old.features["x"].table
    tables = [dataclasses.replace(table, name=str(i), optimizer=each) for i, each in enumerate(optimizers)]
    with pytest.raises(er.InvalidArgumentError, match=message):
        er.Embedding({table.name: er.FeatureConfig(table) for table in tables}).save(tmp_path)
    assert bits_of(er.Embedding.restore(tmp_path)) == bits_of(old)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, arrays: arrays.pop("tables/t/velocities"), "table 't' needs the arrays.*velocities"),
        (lambda _, arrays: arrays.update({"tables/t/momenta": ones(6, 3)}), r"'momenta'.*saved as float32\[6, 3\]"),
        (lambda _, arrays: arrays.update({"tables/t/momenta": np.ones((7, 3))}), "saved as float64"),
        (lambda section, _: section.update(novelty=1), "newer release.*novelty"),
        (lambda section, _: section["tables"][0].update(novelty=1), "newer release.*novelty"),
        (lambda section, _: section["features"][0]["config"].update(novelty=1), "newer release.*novelty"),
        (lambda section, _: section["tables"][0]["config"]["optimizer"].update({"class": "os.abort"}), "os.abort"),
        (lambda section, _: section["tables"][0]["config"].update(dim=0), "dim must be at least 1"),
        (lambda section, _: section["features"][0].update(table="u"), "malformed"),
    ],
)
def test_an_engine_that_does_not_add_up_is_refused(tmp_path, change, message):
    seeded_engine(er.optimizers.Adam()).save(tmp_path)
    rewrite(tmp_path, tmp_path, change)
    with pytest.raises(er.InvalidArgumentError, match=message):
        er.Embedding.restore(tmp_path)
