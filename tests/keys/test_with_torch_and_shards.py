import numpy as np
import pytest
import torch
from engines import ones
from ranks import on_ranks, restore, sharded_embedding

import embedrock as er
import embedrock.torch

ADAGRAD = er.optimizers.Adagrad(learning_rate=0.1)
USERS = er.TableConfig("users", vocabulary_size=14, dim=4, optimizer=ADAGRAD, keys=er.DynamicKeys(min_count=2))
ITEMS = er.TableConfig("items", vocabulary_size=90, dim=4, optimizer=ADAGRAD, dtype="bfloat16")
FEATURES = {"user": er.FeatureConfig(USERS), "item": er.FeatureConfig(ITEMS)}
EVERYTHING = {"user": [f"user {number}" for number in range(30)], "item": np.arange(0, 90, 3)}


def batch_of(step, rows=slice(None)):
    rng = np.random.default_rng(step)
    return {
        "user": [f"user {number}" for number in rng.integers(30, size=12)][rows],
        "item": rng.permutation(90)[:12][rows],
    }


def trained(engine, steps, rows=slice(None)):
    for step in steps:
        engine.apply_gradients(batch_of(step, rows), ones(12, 8)[rows])
    return engine


def stepped(tables, steps):
    sparse = tables.optimizer()
    for step in steps:
        tables(batch_of(step)).array.sum().backward()
        torch.nn.utils.clip_grad_norm_(tables.parameters(), 1e9)
        sparse.step()
        sparse.zero_grad()
    return tables


def test_the_module_trains_as_the_engine_and_its_state_dict_resumes_exactly(tmp_path):
    engine = trained(er.Embedding(FEATURES), range(10))
    resumed = stepped(embedrock.torch.Embedding(FEATURES, directory=tmp_path / "rows"), [77])
    resumed.load_state_dict(stepped(embedrock.torch.Embedding(FEATURES), range(5)).state_dict())
    stepped(resumed, range(5, 10)).export(tmp_path / "export")
    assert resumed.key_counts == engine.key_counts
    assert engine.key_counts["users"]["evicted"] > 0
    for tables in (resumed, embedrock.torch.Embedding.restore(tmp_path / "export", read_only=True)):
        np.testing.assert_array_equal(tables(EVERYTHING).array.detach(), engine.lookup(EVERYTHING).array)


def test_weights_learn_from_the_rows_of_raw_keys():
    tables = embedrock.torch.Embedding({"user": er.FeatureConfig(USERS)})
    tables.load("users", {"keys": ["a", "b"], "parameters": torch.tensor([[1.0] * 4, [3.0] * 4])})
    tables.freeze("users")
    weights = torch.ones(2, requires_grad=True)
    tables({"user": er.Ragged(["a", "b"], torch.tensor([0, 2]), weights)}).array.sum().backward()
    assert weights.grad.tolist() == [-2, 2]


def test_ranks_train_as_one_process_and_any_number_of_them_restores(tmp_path):
    def share(exchange):
        return slice(12 // exchange.size * exchange.rank, 12 // exchange.size * (exchange.rank + 1))

    def begin(exchange):
        engine = sharded_embedding(FEATURES, exchange, placement={"users": 1}, directory=tmp_path / "rows")
        trained(engine, range(5), share(exchange)).save(tmp_path / "run")

    def finish(exchange):
        engine = trained(restore(tmp_path / "run", exchange), range(5, 10), share(exchange))
        engine.export(tmp_path / "sharded", dtype="int8")
        return engine.lookup(EVERYTHING).array

    on_ranks(2, begin)
    alone = trained(er.Embedding(FEATURES), range(10))
    for found in on_ranks(3, finish):  # gradients of ones sum exactly, in any order
        np.testing.assert_array_equal(found, alone.lookup(EVERYTHING).array)
    alone.export(tmp_path / "alone", dtype="int8")
    exports = [er.Embedding.restore(tmp_path / name, read_only=True) for name in ("sharded", "alone")]
    np.testing.assert_array_equal(*(export.lookup(EVERYTHING).array for export in exports))


def test_every_rank_loads_the_same_keys():
    def work(exchange):
        engine = sharded_embedding(FEATURES, exchange)
        engine.load("users", {"keys": ["a"], "parameters": ones(1, 4)})
        return engine.lookup({"user": ["a", "b"]}).array[:, 0].tolist()

    assert on_ranks(2, work) == [[1, 0], [1, 0]]


def test_a_full_table_on_one_rank_raises_on_all_with_nothing_changed():
    def work(exchange):
        engine = sharded_embedding(FEATURES, exchange)
        before = engine.retrieve("items")
        with pytest.raises(er.InvalidArgumentError, match="needs 30 rows of table 'users'"):
            engine.apply_gradients(EVERYTHING, ones(30, 8))
        np.testing.assert_equal(engine.retrieve("items"), before)

    on_ranks(2, work)


def test_ranks_admit_the_keys_of_a_cut_sequence_as_one_process_does():
    features = {"user": er.FeatureConfig(USERS, max_sequence_length=2)}
    batch = {"user": er.Ragged(["a", "b", "c"], np.array([0, 3]))}

    def work(exchange):
        engine = sharded_embedding(features, exchange, placement={"users": 0})
        engine.apply_gradients(batch, ones(1, 8))
        return engine.retrieve("users")["keys"]

    alone = er.Embedding(features)
    for _ in range(2):
        alone.apply_gradients(batch, ones(1, 8))
    np.testing.assert_array_equal(on_ranks(2, work)[0], alone.retrieve("users")["keys"])
    assert alone.key_counts["users"]["held"] == 2
