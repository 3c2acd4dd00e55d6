"""The key map against a plain dict, which knows nothing of rows, hashes or trees."""

import collections
import pickle

import numpy as np
import pytest
from engines import UNIT_SGD, ones

import embedrock as er


class Full(Exception):
    pass


def keyed_engine(capacity, device="cpu", **policy):
    """Each sighting of a held key takes 1 from its row, which starts at 100."""
    options = {"optimizer": UNIT_SGD, "initializer": er.initializers.Constant(100), "keys": er.DynamicKeys(**policy)}
    table = er.TableConfig("t", vocabulary_size=capacity, dim=1, **options)
    return er.Embedding({"a": er.FeatureConfig(table), "b": er.FeatureConfig(table)}, device=device)


class Model:
    def __init__(self, capacity, min_count, evict):
        self.capacity, self.min_count, self.evict = capacity, min_count, evict
        self.values, self.usage, self.waiting = {}, {}, collections.Counter()
        self.admitted = self.evicted = self.now = 0

    def step(self, keys, survivors):
        """Among keys of equal usage any may go, so the engine's `survivors` settle ties, and nothing else."""
        seen = collections.Counter(keys)
        new = [key for key in seen if key not in self.values and self.waiting[key] + seen[key] >= self.min_count]
        idle = self.values.keys() - seen.keys()
        excess = max(len(self.values) + len(new) - self.capacity, 0)
        if excess > (len(idle) if self.evict else 0):
            raise Full
        for key in sorted(idle, key=lambda key: (self.usage[key], key in survivors))[:excess]:
            del self.values[key], self.usage[key]
        for key in new:
            self.values[key], self.usage[key] = 100, (self.waiting.pop(key, 0), 0)
        self.now, self.admitted, self.evicted = self.now + 1, self.admitted + len(new), self.evicted + excess
        for key, count in seen.items():
            if key in self.values:
                self.values[key] -= count
                self.usage[key] = (self.usage[key][0] + count if self.evict == "lfu" else 0, self.now)
            else:
                self.waiting[key] += count


def contents(engine):
    state = engine.retrieve("t")
    return dict(zip(state["keys"].tolist(), state["parameters"][:, 0].tolist(), strict=True))


@pytest.mark.parametrize("evict", ["lru", "lfu", None])
@pytest.mark.parametrize("min_count", [1, 3])
@pytest.mark.parametrize(("capacity", "largest_batch"), [(1, 2), (13, 12), (300, 90)])
def test_a_table_behaves_as_a_dict_through_admission_eviction_and_restoring(
    capacity, largest_batch, min_count, evict, device, tmp_path
):
    rng = np.random.default_rng(capacity + min_count)
    awkward = [0, -1, 2**63 - 1, -(2**63), *(np.arange(1, capacity + 1) << 48)]
    universe = rng.permutation(np.array([*awkward, *rng.integers(-(2**63), 2**63 - 1, 3 * capacity)], np.int64))
    engine, model = keyed_engine(capacity, device, min_count=min_count, evict=evict), Model(capacity, min_count, evict)
    for step in range(120 if device == "cpu" else 30):
        size = rng.integers(largest_batch + 1)
        keys = np.roll(universe, step // 10)[(len(universe) * rng.random(2 * size) ** 2).astype(int)]
        batch, message = er.Batch(["a", "b"], keys, None), None
        expected = np.reshape([model.values.get(key, 0) for key in keys.tolist()], (2, size)).T
        np.testing.assert_array_equal(engine.lookup(batch).array, expected)
        try:
            engine.apply_gradients(batch, ones(size, 2))
        except er.InvalidArgumentError as error:
            message = str(error)
        if step % 40 == 15:
            engine.save(tmp_path)
            engine = er.Embedding.restore(tmp_path, device=device)
        elif step % 40 == 25:
            engine = pickle.loads(pickle.dumps(engine))

        found = contents(engine)
        if message is None:
            model.step(keys.tolist(), found)
        else:
            assert "capacity" in message
            with pytest.raises(Full):
                model.step(keys.tolist(), found)
        assert found == model.values
        assert engine.key_counts == {"t": {"held": len(found), "admitted": model.admitted, "evicted": model.evicted}}
    assert model.admitted
    assert model.evicted or evict is None or device != "cpu"


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_back_ends_and_thread_counts_agree_bit_for_bit_while_the_waiting_room_overflows(evict):
    batches = np.random.default_rng(0).integers(0, 30_000, (4, 8000))
    states = []
    for device, threads in [("reference", 1), ("cpu", 1), ("cpu", 3)]:
        er.set_num_threads(threads)
        engine = keyed_engine(4500, device, min_count=2, evict=evict)
        for keys in batches:
            engine.apply_gradients({"a": keys}, ones(len(keys), 1))
        states.append(engine.__getstate__()["tables"]["t"])
    assert engine.key_counts["t"]["evicted"] > 0
    assert states[0]["keys.waiting"].all(axis=1).any()
    np.testing.assert_equal(states[1], states[0])
    np.testing.assert_equal(states[2], states[0])
