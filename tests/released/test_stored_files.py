"""What users stored with 0.1.0 opens whole, and goes on as it did there."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import joined, on_ranks, restore, rows_of
from released_scenarios import ENGINES, MODULES, RUNS, encoding_of, new_module, state_of, step_engine, step_module

import embedrock as er
from embedrock.data.columns.kinds.category import CATEGORY
from embedrock.data.columns.kinds.lists import LIST
from embedrock.data.columns.rules import Rules
from embedrock.data.columns.schemas import SchemaFinder

STORED = Path(__file__).with_name("0.1.0")
ROWS = STORED / "files" / "rows.csv"
ENCODINGS = json.loads((STORED / "encodings.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:.*(unseen or rare|has no effect|also a training file|Windows-1252)")


@pytest.fixture
def _as_if_resumed(monkeypatch):
    """Give a new run the schema that 0.1.0 would have stored for it. That release knew no dates."""
    infer, dates = SchemaFinder.infer, {"day": {"kind": CATEGORY}, "seen": {"kind": LIST, "separator": " "}}

    def as_released(finder, warn):
        schema = infer(finder, warn)
        return replace(schema, columns=[replace(x, rules=Rules.FIRST, **dates.get(x.name, {})) for x in schema.columns])

    monkeypatch.setattr(SchemaFinder, "infer", as_released)


def assert_next_state(tables, name):
    np.testing.assert_equal(state_of(tables), dict(np.load(STORED / f"{name}.next.npz")))


def assert_predictions(model, name):
    """Matrix products add in an order that depends on the processor, so this allows for float32 rounding."""
    np.testing.assert_allclose(model.predict(ROWS), np.load(STORED / "predictions.npz")[name], rtol=1e-4, atol=1e-5)


def unpickled(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("kind", ENGINES)
def test_a_pickled_engine_takes_the_same_next_step(kind):
    engine = unpickled(f"engine-{kind}")
    step_engine(engine, 4)
    assert_next_state(engine, f"engine-{kind}")


def test_a_pickled_engine_keeps_its_tpu_configuration():
    with unpickled("engine-tpu").as_default():
        assert er.raw_ops.IsTPUEmbeddingInitialized(STORED.parents[1] / "vectors" / "tpu_config" / "config.pbtxt")


@pytest.mark.parametrize("kind", ENGINES)
def test_a_seeded_engine_takes_the_same_steps(kind):
    engine = ENGINES[kind]()
    for seed in range(5):
        step_engine(engine, seed)
    assert_next_state(engine, f"engine-{kind}")


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("again", [False, True])
def test_a_pickled_module_with_its_optimizer_and_a_frozen_table_takes_the_same_next_step(kind, again):
    pair = torch.load(STORED / f"module-{kind}.pt", weights_only=False)
    tables, sparse = pickle.loads(pickle.dumps(pair)) if again else pair
    step_module(tables, sparse, 4)
    assert_next_state(tables, f"module-{kind}")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it was pickled in Triton's interpreter, with host tensors")
def test_a_module_pickled_on_the_gpu_back_end_takes_the_same_next_step():
    tables, sparse = torch.load(STORED / "module-plain-cuda.pt", weights_only=False)
    step_module(tables, sparse, 4)
    expected, found = dict(np.load(STORED / "module-plain.next.npz")), state_of(tables)
    assert found.pop("counters") == expected.pop("counters")
    torch.testing.assert_close(found, expected)  # the CPU's result, which adds in another order


@pytest.mark.parametrize(("kind", "frozen"), [("plain", "tags"), ("keys", "halves")])
def test_state_dicts_take_the_same_next_step(kind, frozen):
    (tables, sparse), states = new_module(kind, seed=3), torch.load(STORED / f"module-{kind}.state.pt")
    tables.load_state_dict(states[0])
    sparse.load_state_dict(states[1])
    tables.freeze(frozen)
    torch.testing.assert_close(tables.state_dict(), states[0], rtol=0, atol=0)
    step_module(tables, sparse, 4)
    expected, found = dict(np.load(STORED / f"module-{kind}.next.npz")), state_of(tables)
    np.testing.assert_equal(found | {"counters": None}, expected | {"counters": None})  # it holds no dropped ids


def test_a_checkpoint_of_two_ranks_restores_on_one_or_three():
    engine = er.Embedding.restore(STORED / "two-ranks")
    shards = joined(on_ranks(3, lambda exchange: rows_of(restore(STORED / "two-ranks", exchange))))
    np.testing.assert_equal(shards, {name: engine.retrieve(name) for name in shards})
    step_engine(engine, 4)
    assert_next_state(engine, "two-ranks")


@pytest.mark.usefixtures("_as_if_resumed")
@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_predicts_the_same(name):
    assert_predictions(er.train(ROWS, **RUNS[name]), name)


def test_an_unfinished_run_resumes_to_the_same_model(tmp_path):
    shutil.copytree(STORED / "unfinished-run", tmp_path / "run")
    assert_predictions(er.train(ROWS, out=tmp_path / "run", resume=True), "deepfm")


def test_an_export_predicts_the_same():
    assert_predictions(er.Model.load(STORED / "export"), "export")


@pytest.mark.parametrize("name", ["lr", "fm", "deepfm", "dlrm", "dcnv2", "regression", "export"])
def test_a_pickled_model_predicts_the_same_and_can_be_pickled_again(name):
    assert_predictions(unpickled(f"model-{name}"), name)
    assert_predictions(pickle.loads(pickle.dumps(unpickled(f"model-{name}"))), name)


@pytest.mark.usefixtures("_as_if_resumed")
@pytest.mark.parametrize("name", ENCODINGS)
def test_each_format_is_encoded_to_the_same_ids(name, tmp_path):
    assert encoding_of(STORED / "files" / name, tmp_path) == ENCODINGS[name]


def test_a_pickle_that_names_the_train_function_finds_it():
    assert pickle.loads(b"cembedrock.models.training\ntrain\n.") is er.train
