"""Ranks for tests, as threads of this process, and batches to share among them."""

import concurrent.futures
import threading

import numpy as np

import embedrock as er
from embedrock.backends.devices import concatenate
from embedrock.embedding.engine import embedding_of
from embedrock.embedding.formats import checkpoints
from embedrock.embedding.site import Site
from embedrock.embedding.state.snapshot import EngineSpec
from embedrock.exchange import ExchangeError


class InProcess:
    """An exchange between threads."""

    def __init__(self, rank, posted, barrier):
        self.rank, self.size, self._posted, self._barrier = rank, len(posted), posted, barrier

    @staticmethod
    def group(size, timeout):
        posted, barrier = [[] for _ in range(size)], threading.Barrier(size, timeout=timeout)
        return [InProcess(rank, posted, barrier) for rank in range(size)]

    def start(self, sent, received):
        self._posted[self.rank] = sent
        self._wait()
        arrived = [messages[self.rank] for messages in self._posted]
        assert [len(message) for message in arrived] == list(received)
        result = concatenate(arrived)
        self._wait()  # nobody may post again, or reuse its data, until all have read
        return lambda: result

    def _wait(self):
        try:
            self._barrier.wait()
        except threading.BrokenBarrierError:
            raise ExchangeError("Another rank has not answered in time.") from None


def sharded_embedding(features, exchange, seed=0, device="cpu", placement=None, directory=None):
    """This rank's part of a sharded engine, behind the interface of `er.Embedding`."""
    return embedding_of(Site(device, directory, exchange, placement).create(EngineSpec(features, seed)))


def restore(path, exchange, device="cpu", placement=None):
    return embedding_of(checkpoints.restore(path, Site(device, None, exchange, placement)))


def outcomes(size, work):
    """What `work(exchange)` returns or raises on each rank. A rank left waiting gets an error after a minute."""
    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(work, exchange) for exchange in InProcess.group(size, timeout=60)]
    return [future.exception() or future.result() for future in futures]


def on_ranks(size, work):
    results = outcomes(size, work)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def mixed_features(optimizer):
    """Every combiner, three dims, a shared table, a sequence, padding, a frozen table, and a table of two rows."""

    def table(name, rows, dim, combiner, optimizer=optimizer):
        return er.TableConfig(name, vocabulary_size=rows, dim=dim, combiner=combiner, optimizer=optimizer)

    items = table("items", 101, 4, "mean")
    return {
        "history": er.FeatureConfig(items, invalid_ids="drop"),
        "tags": er.FeatureConfig(table("tags", 7, 3, "sqrtn")),
        "recent": er.FeatureConfig(items, max_sequence_length=2, invalid_ids="drop"),
        "flag": er.FeatureConfig(table("flag", 2, 4, "sum")),
        "fixed": er.FeatureConfig(table("fixed", 20, 1, "mean", None)),
        "target": er.FeatureConfig(items),
    }


MIXED_PLACEMENT = {"tags": "rows", "flag": "rows"}


def mixed_batch(seed, size):
    rng = np.random.default_rng(seed)

    def bags(low, high, weighted):
        offsets = np.cumsum([0, *rng.integers(5, size=size)])
        weights = rng.choice(np.float32([0, 0.5, 1, 2]), offsets[-1]) if weighted else None
        return er.Ragged(rng.integers(low, high, offsets[-1]), offsets, weights)

    return {
        "history": bags(-9, 110, True),
        "tags": bags(0, 7, seed % 2),
        "recent": bags(-20, 101, False),
        "flag": bags(0, 2, True),
        "fixed": bags(0, 20, False),
        "target": rng.integers(101, size=size, dtype=np.int32),
    }


def mixed_gradient(seed, size):
    return np.random.default_rng(seed).standard_normal((size, 24), np.float32)


def share_of(size, rank, ranks):
    """Uneven runs of a batch's examples. Rank 1 gets none."""
    bounds = np.cumsum([0, *(0 if r == 1 else 1 + r % 3 for r in range(ranks))])
    return slice(*(int(size * bounds[r] // bounds[-1]) for r in (rank, rank + 1)))


def examples(batch, run):
    def cut(x):
        ids = slice(x.offsets[run.start], x.offsets[run.stop])
        weights = None if x.weights is None else x.weights[ids]
        return er.Ragged(x.values[ids], x.offsets[run.start : run.stop + 1] - ids.start, weights)

    return {name: cut(x) if isinstance(x, er.Ragged) else x[run] for name, x in batch.items()}


def rows_of(engine):
    return {feature.table.name: engine.retrieve(feature.table.name) for feature in engine.features.values()}


def joined(states):
    """Whole tables, from each rank's `rows_of`."""
    return {
        name: {slot: np.concatenate([state[name][slot] for state in states]) for slot in slots}
        for name, slots in states[0].items()
    }


def assert_close(found, expected):
    """To the rounding of float32 sums taken in another order."""
    assert {name: set(slots) for name, slots in found.items()} == {name: set(s) for name, s in expected.items()}
    for name, slots in expected.items():
        for slot, values in slots.items():
            np.testing.assert_allclose(found[name][slot], values, rtol=1e-5, atol=1e-5, err_msg=f"{name} {slot}")
