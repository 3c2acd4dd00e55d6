"""A table of raw keys that is split over ranks."""

import numpy as np
import pytest
from engines import ones
from ranks import on_ranks, outcomes, restore, sharded_embedding

import embedrock as er
from embedrock.embedding.engine import engine_of
from embedrock.embedding.formats import flat

SPLIT = {"users": "rows"}
KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, 400)
KEYS[:3] = -1, 0, 2**63 - 1


def features(capacity=2000, **keys):
    optimizer = er.optimizers.Adagrad(learning_rate=0.1)
    table = er.TableConfig("users", vocabulary_size=capacity, dim=3, optimizer=optimizer, keys=er.DynamicKeys(**keys))
    return {"user": er.FeatureConfig(table)}


def train(engine, steps, exchange=None, bag=1):
    """Gradients of ones, over a power of two, sum exactly in any order."""
    for step in steps:
        keys = np.random.default_rng(step).choice(KEYS, (24, bag))
        keys = keys[exchange.rank :: exchange.size] if exchange else keys
        engine.apply_gradients({"user": er.Ragged(keys.ravel(), np.arange(0, keys.size + 1, bag))}, ones(len(keys), 3))
    return engine


def by_key(*states):
    arrays = {name: np.concatenate([state[name] for state in states]) for name in states[0]}
    return {name: array[np.argsort(arrays["keys"])] for name, array in arrays.items()}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("keys", "bag"), [({}, 1), ({"min_count": 3}, 1), ({"min_count": 2, "evict": "lfu"}, 16)])
def test_ranks_admit_and_train_the_keys_of_one_process(backend, keys, bag):
    def work(exchange):
        engine = sharded_embedding(features(**keys), exchange, placement=SPLIT, device=backend)
        return train(engine, range(20), exchange, bag).retrieve("users"), engine.lookup({"user": KEYS}).array

    states, found = zip(*on_ranks(3, work), strict=True)
    alone = train(er.Embedding(features(**keys), device=backend), range(20), bag=bag)
    assert min(len(state["keys"]) for state in states) > 5
    np.testing.assert_equal(by_key(*states), by_key(alone.retrieve("users")))
    np.testing.assert_array_equal(found[1], alone.lookup({"user": KEYS}).array)


@pytest.mark.parametrize("sizes", [(2, 3, 1), (1, 4, 4), (3, 2, 5)])
def test_any_number_of_ranks_continues_with_every_key_and_every_sighting(sizes, tmp_path):
    er.Embedding(features(min_count=2)).save(tmp_path)
    for number, size in enumerate(sizes):

        def work(exchange, steps=range(6 * number, 6 * number + 6)):
            train(engine := restore(tmp_path, exchange, placement=SPLIT), steps, exchange).save(tmp_path)
            return engine.key_counts["users"]["held"]

        assert min(on_ranks(size, work)) > 0
    alone, restored = train(er.Embedding(features(min_count=2)), range(18)), er.Embedding.restore(tmp_path)
    np.testing.assert_equal(by_key(restored.retrieve("users")), by_key(alone.retrieve("users")))
    assert restored.key_counts == alone.key_counts


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_full_table_evicts_on_each_rank_and_fits_any_other_number(evict, tmp_path):
    def begin(exchange):
        engine = train(sharded_embedding(features(120, evict=evict), exchange, placement=SPLIT), range(20), exchange)
        engine.save(tmp_path)
        return (
            engine.retrieve("users"),
            engine.key_counts["users"],
            train(engine, range(20, 30), exchange).retrieve("users"),
        )

    saved, counts, continued = zip(*on_ranks(2, begin), strict=True)
    assert [(own["held"], own["evicted"] > 0) for own in counts] == [(60, True)] * 2
    resumed = on_ranks(2, lambda x: train(restore(tmp_path, x), range(20, 30), x).retrieve("users"))
    np.testing.assert_equal(resumed, continued)

    def move(exchange):
        (engine := restore(tmp_path, exchange)).save(tmp_path)
        state = engine.retrieve("users")
        return state, train(engine, [40], exchange).key_counts["users"]["held"]

    for size in 3, 5, 2:
        states, held = zip(*on_ranks(size, move), strict=True)
        np.testing.assert_equal(by_key(*states), by_key(*saved))
        assert sum(held) == 120 > max(held)
    assert er.Embedding.restore(tmp_path).key_counts["users"]["evicted"] == sum(own["evicted"] for own in counts)


@pytest.mark.parametrize("steps", [0, 9])
def test_an_export_of_split_keys_serves_in_one_process(steps, tmp_path):
    def work(exchange):
        engine = train(sharded_embedding(features(), exchange, placement=SPLIT), range(steps), exchange)
        engine.export(tmp_path / "export")
        engine.save(tmp_path / "run")
        return engine.lookup({"user": KEYS}).array

    expected, *_ = on_ranks(3, work)
    for name in "export", "run":
        served = er.Embedding.restore(tmp_path / name, read_only=True)
        np.testing.assert_array_equal(served.lookup({"user": KEYS}).array, expected)


def test_a_rank_loads_its_own_state_or_a_whole_one_but_not_anothers():
    alone = train(er.Embedding(features(min_count=2)), range(9))

    def state_dict(engine):
        return {".".join(key): array for key, array in flat.write(engine_of(engine).state).items()}

    def loaded(exchange, entries):
        engine = sharded_embedding(features(min_count=2), exchange, placement=SPLIT)
        flat.load(engine_of(engine).state, entries, "", np.asarray)
        return engine

    own = on_ranks(2, lambda x, whole=state_dict(alone): state_dict(loaded(x, whole)))  # noqa: B008
    states = on_ranks(2, lambda x: train(loaded(x, own[x.rank]), range(9, 18), x).retrieve("users"))
    np.testing.assert_equal(by_key(*states), by_key(train(alone, range(9, 18)).retrieve("users")))
    for error in outcomes(2, lambda x: loaded(x, own[1 - x.rank])):
        assert "use save() and restore()" in str(error)


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_keys_that_another_seed_sends_elsewhere_are_refused_and_not_lost(as_state_dict):
    def work(exchange):
        old, new = (sharded_embedding(features(), exchange, seed, placement=SPLIT) for seed in (0, 1))
        entries = {".".join(key): x for key, x in flat.write(engine_of(train(old, range(9), exchange)).state).items()}
        if as_state_dict:
            flat.load(engine_of(new).state, entries, "", np.asarray)
        new.load("users", old.retrieve("users"))

    for error in outcomes(2, work):
        assert isinstance(error, er.InvalidArgumentError)
        assert ("under this seed" if as_state_dict else "depends on the seed") in str(error)


def test_load_takes_a_whole_table_on_every_rank_or_each_ranks_own_keys():
    whole = train(er.Embedding(features()), range(9)).retrieve("users")

    def work(exchange):
        (engine := sharded_embedding(features(), exchange, placement=SPLIT)).load("users", whole)
        engine.load("users", engine.retrieve("users"))
        return engine.retrieve("users")

    np.testing.assert_equal(by_key(*on_ranks(3, work)), by_key(whole))


def test_a_rank_that_is_full_is_named_on_all():
    def work(exchange):
        sharded_embedding(features(100, evict=None), exchange, placement=SPLIT).apply_gradients(
            {"user": KEYS}, ones(400, 3)
        )

    for error in outcomes(2, work):
        assert isinstance(error, er.InvalidArgumentError)
        assert "Table 'users' on rank" in str(error)
