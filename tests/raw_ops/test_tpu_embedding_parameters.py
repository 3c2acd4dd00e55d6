"""The Load and Retrieve ops, and which engine they reach."""

import inspect
import os
import pickle
import pydoc
import subprocess
import sys

import numpy as np
import pytest
from conformance import VECTORS
from engines import BUILT_IN, counting_rows, dim_for, engine_of, ones, state_of
from hypothesis import given
from hypothesis import strategies as st

import embedrock as er
from embedrock import raw_ops

SPELLINGS = {"SGD": "StochasticGradientDescent", "Adam": "ADAM"}
ON_A_TPU = [kind for kind in BUILT_IN if kind is not er.optimizers.RowWiseAdagrad]


def ops_for(kind):
    suffix = f"TPUEmbedding{SPELLINGS.get(kind.__name__, kind.__name__)}Parameters"
    return getattr(raw_ops, f"Load{suffix}"), getattr(raw_ops, f"Retrieve{suffix}")


def config_of(strategy="DIV_DEFAULT", rows=10):
    """Table "b" has id 1, but is the first that a feature uses."""
    return (
        'table_descriptor { name: "a" vocabulary_size: 3 dimension: 1 optimization_parameters { momentum {} } }'
        f'table_descriptor {{ name: "b" vocabulary_size: {rows} dimension: 2'
        "  optimization_parameters { adagrad {} } }"
        f"feature_descriptor {{ table_id: 1 }} feature_descriptor {{}} sharding_strategy: {strategy}"
    )


def engine_for(strategy="DIV_DEFAULT"):
    return er.Embedding.from_tpu_config(config_of(strategy), device="reference")


@pytest.mark.parametrize("kind", ON_A_TPU)
def test_each_optimizer_has_two_ops_that_carry_its_slots_in_order(kind, device):
    load, retrieve = ops_for(kind)
    dim = dim_for(kind, 3)
    engine = engine_of(counting_rows(7, dim), optimizer=kind(), device=device)
    names = list(engine.retrieve("t"))
    arrays = [np.full((3, dim), 10 + i, np.float32) for i in range(len(names))]
    with engine.as_default():
        assert load(*arrays, num_shards=2, shard_id=1, table_name="t") is None
        result = retrieve(num_shards=2, shard_id=1, table_id=0, name="ignored")

    state = dict(zip(names, arrays, strict=True))
    np.testing.assert_equal({"parameters": result} if kind is er.optimizers.SGD else result._asdict(), state)
    np.testing.assert_equal(engine.retrieve("t", num_shards=2, shard_id=1), state)
    np.testing.assert_array_equal(engine.retrieve("t")["parameters"][:4], counting_rows(4, dim))

    attributes = "num_shards, shard_id, table_id=-1, table_name='', config=''"
    assert str(inspect.signature(retrieve)) == f"({attributes})"
    assert str(inspect.signature(load)) == f"({', '.join(names)}, {attributes})"
    assert f"{load.__name__}(" in pydoc.plain(pydoc.render_doc(load))
    assert {load.__name__, retrieve.__name__} <= set(dir(raw_ops)) & set(raw_ops.__all__)


@pytest.mark.parametrize(
    ("strategy", "shards"),
    [("DIV_DEFAULT", [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]), ("MOD", [[0, 4, 8], [1, 5, 9], [2, 6], [3, 7]])],
)
def test_shards_follow_the_configurations_strategy_and_ids_its_order(strategy, shards):
    engine = engine_for(strategy)
    engine.load("b", {"parameters": counting_rows(10, 2) - 1})
    with engine.as_default():
        for shard_id, ids in enumerate(shards):
            shard = raw_ops.RetrieveTPUEmbeddingAdagradParameters(4, shard_id, table_id=1, config=config_of(strategy))
            assert shard.parameters[:, 0].tolist() == ids


@given(counts=st.tuples(st.integers(1, 10), st.integers(1, 10)), strategies=st.permutations(["DIV_DEFAULT", "MOD"]))
def test_a_table_passes_exactly_through_any_shards(counts, strategies):
    load, retrieve = ops_for(er.optimizers.Adagrad)
    state = {"parameters": counting_rows(10, 2) / 7, "accumulators": counting_rows(10, 2) / 3}
    for num_shards, strategy in zip(counts, strategies, strict=True):
        source, target = engine_for(strategy), engine_for(strategy)
        source.load("b", state)
        for shard_id in range(num_shards):
            with source.as_default():
                shard = retrieve(num_shards, shard_id, table_name="b")
            with target.as_default():
                load(*shard, num_shards, shard_id, table_name=b"b")
        np.testing.assert_equal(target.retrieve("b"), state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table_id": 1}, "exactly one of table_id and table_name"),
        ({"table_name": ""}, "exactly one of table_id and table_name"),
        ({"table_name": "", "table_id": 2}, "table_id must be below 2"),
        ({"table_name": "", "table_id": 1.0}, "table_id must be an integer"),
        ({"table_name": "c"}, "table_name must be one of 'b', 'a', but is 'c'"),
        ({"table_name": None}, "table_name must be a string"),
        ({"num_shards": 0}, "num_shards"),
        ({"num_shards": -1}, "num_shards"),
        ({"shard_id": 2}, "shard_id"),
        ({"shard_id": -1}, "shard_id"),
        ({"num_shards": 11, "shard_id": 10}, "Shard 10 of 11 has no rows"),
        ({"table_name": "a"}, "'a' uses the optimizer Momentum, not Adagrad. Use the Momentum ops"),
        ({"config": b"\x0a\x7f\x10"}, "do not parse"),
        ({"config": config_of(rows=11)}, "differs from the one in force, first in table 'b'"),
        ({"config": config_of("MOD")}, "differs from the one in force"),
        ({"config": config_of() + " num_hosts: 2"}, "differs from the one in force"),
        ({"momenta": ones(5, 2)}, "unexpected keyword argument 'momenta'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_attributes_are_refused_with_nothing_changed(change, message):
    engine, (load, retrieve) = engine_for(), ops_for(er.optimizers.Adagrad)
    before, attributes = state_of(engine), {"num_shards": 2, "shard_id": 0, "table_name": "b"} | change
    with engine.as_default():
        with pytest.raises(er.InvalidArgumentError, match=f"^{load.__name__}: .*{message}"):
            load(ones(5, 2), ones(5, 2), **attributes)
        with pytest.raises(er.InvalidArgumentError, match=f"^{retrieve.__name__}: .*{message}"):
            retrieve(**attributes)
    np.testing.assert_equal(state_of(engine), before)


@pytest.mark.parametrize("bad", [np.ones((5, 2)), np.ones((5, 2), np.int32), ones(10), ones(5, 2, 1), ones(4, 2), None])
@pytest.mark.parametrize("name", ["parameters", "accumulators"])
def test_a_bad_tensor_is_refused_with_nothing_changed(bad, name):
    engine = engine_for()
    before, arrays = state_of(engine), {"parameters": ones(5, 2), "accumulators": ones(5, 2), name: bad}
    with engine.as_default(), pytest.raises(er.InvalidArgumentError, match=f"'{name}' of table 'b' must"):
        raw_ops.LoadTPUEmbeddingAdagradParameters(**arrays, num_shards=2, shard_id=0, table_name="b")
    np.testing.assert_equal(state_of(engine), before)


@pytest.mark.parametrize("optimizer", [er.optimizers.ProximalAdagrad(), er.optimizers.RowWiseAdagrad(), None])
def test_the_same_slot_names_do_not_make_the_same_optimizer(optimizer):
    with engine_of(optimizer=optimizer).as_default(), pytest.raises(er.InvalidArgumentError, match="not Adagrad"):
        raw_ops.RetrieveTPUEmbeddingAdagradParameters(1, 0, table_id=0)


def test_a_table_with_raw_keys_is_refused():
    table = er.TableConfig("t", vocabulary_size=4, dim=2, optimizer=er.optimizers.Adagrad(), keys=er.DynamicKeys())
    engine = er.Embedding({"x": er.FeatureConfig(table)})
    with engine.as_default(), pytest.raises(er.InvalidArgumentError, match="DynamicKeys"):
        er.raw_ops.RetrieveTPUEmbeddingAdagradParameters(table_id=0, num_shards=1, shard_id=0)


def test_what_is_retrieved_can_be_pickled():
    with engine_for().as_default():
        shard = raw_ops.RetrieveTPUEmbeddingAdagradParameters(table_name="b", num_shards=1, shard_id=0)
    np.testing.assert_equal(pickle.loads(pickle.dumps(shard))._asdict(), shard._asdict())


def test_an_engine_of_table_configs_has_no_serialized_config():
    with engine_of().as_default():
        assert raw_ops.IsTPUEmbeddingInitialized()
        assert not raw_ops.IsTPUEmbeddingInitialized(config_of())
        with pytest.raises(er.InvalidArgumentError, match="Leave config empty"):
            raw_ops.RetrieveTPUEmbeddingStochasticGradientDescentParameters(1, 0, table_id=0, config=config_of())


def test_ops_with_state_cannot_be_traced():
    def program(x):
        return x + raw_ops.RetrieveTPUEmbeddingStochasticGradientDescentParameters(1, 0, table_id=0)

    with engine_of().as_default(), pytest.raises(er.InvalidArgumentError, match="has state"):
        er.compile(program, ones(8, 4))


def test_configure_inside_as_default_only_checks():
    with engine_for().as_default() as engine:
        assert raw_ops.ConfigureTPUEmbedding(config_of()) is engine
        with pytest.raises(er.InvalidArgumentError, match="differs"):
            raw_ops.ConfigureTPUEmbedding(config_of("MOD"))


def test_configure_sets_the_engine_of_the_whole_process():
    subprocess.run([sys.executable, __file__], check=True, env=os.environ | {"PYTHONPATH": str(VECTORS.parent)})


if __name__ == "__main__":  # a process of its own, since nothing undoes ConfigureTPUEmbedding
    from concurrent.futures import ThreadPoolExecutor

    def retrieve_b():
        return raw_ops.RetrieveTPUEmbeddingAdagradParameters(1, 0, table_name="b").parameters

    assert raw_ops.IsTPUEmbeddingInitialized() is False
    with pytest.raises(er.InvalidArgumentError, match="No TPU embedding configuration is in force"):
        retrieve_b()
    configured = raw_ops.ConfigureTPUEmbedding(config=config_of())
    configured.load("b", {"parameters": ones(10, 2)})
    with pytest.raises(er.InvalidArgumentError, match="parse"):
        raw_ops.ConfigureTPUEmbedding(b"\x0a\x7f\x10")
    assert raw_ops.IsTPUEmbeddingInitialized(config_of()) is True
    assert raw_ops.IsTPUEmbeddingInitialized(config_of("MOD")) is False
    assert (ThreadPoolExecutor().submit(retrieve_b).result() == 1).all()
    with engine_for().as_default():
        assert (retrieve_b() != 1).all()
