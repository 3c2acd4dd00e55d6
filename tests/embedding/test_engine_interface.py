"""What every `Engine` promises. Each test runs on a local engine, and on sharded ones of one rank and of three."""

import numpy as np
import pytest
from engines import UNIT_SGD
from ranks import examples, on_ranks, share_of

import embedrock as er
from embedrock.embedding.site import Site
from embedrock.embedding.state.snapshot import EngineSpec
from embedrock.exchange import ALONE, Call

ROWS, DIM, SIZE = 12, 2, 6
BATCH = {
    "bag": er.Ragged(np.array([0, 11, 11, 3, 7, 0, 5]), np.array([0, 2, 2, 3, 5, 6, 7])),
    "one": np.array([1, 1, 9, 4, 0, 11]),
}
GRADIENT = np.random.default_rng(0).standard_normal((SIZE, 2 * DIM), np.float32)
START = np.arange(ROWS * DIM, dtype=np.float32).reshape(ROWS, DIM)


def matrix(ids, offsets):
    """The combiner "mean", as a matrix from rows to bags."""
    counts = np.array([np.bincount(bag, minlength=ROWS) for bag in np.split(ids, offsets[1:-1])])
    return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


MEANS = {"a": matrix(BATCH["bag"].values, BATCH["bag"].offsets), "b": matrix(BATCH["one"], np.arange(SIZE + 1))}
ROW_GRADIENTS = {"a": MEANS["a"].T @ GRADIENT[:, :DIM], "b": MEANS["b"].T @ GRADIENT[:, DIM:]}


class Rank:
    def __init__(self, device, exchange):
        tables = [er.TableConfig(n, vocabulary_size=ROWS, dim=DIM, combiner="mean", optimizer=UNIT_SGD) for n in "ab"]
        features = dict(zip(BATCH, map(er.FeatureConfig, tables), strict=True))
        self.engine = Site(device, exchange=exchange, places={"a": "rows"}).create(EngineSpec(features, 0))
        for table in self.engine.state.tables.values():
            table.write("parameters", table.held, START[table.held.start : table.held.stop])
        run = share_of(SIZE, exchange.rank, exchange.size)
        self.prepared, self.gradient = self.engine.prepare(examples(BATCH, run)), GRADIENT[run].copy()
        self.is_last = exchange.rank == exchange.size - 1

    def update(self, *terms, **options):
        return self.engine.update(terms, self.engine.state.rates.resolve(None), **options)


@pytest.fixture(params=[(device, ranks) for device in ("cpu", "reference") for ranks in (None, 1, 3)], ids=str)
def run(request):
    """Run `work` on every rank. Return its results, how far it moved each table, and the tables' step counts."""
    device, ranks = request.param

    def run(work):
        def on_rank(exchange):
            rank = Rank(device, exchange)
            return work(rank), rank.engine.state

        results, states = zip(*(on_ranks(ranks, on_rank) if ranks else [on_rank(ALONE)]), strict=True)
        moved = {n: START - np.concatenate([state.retrieve(n)["parameters"] for state in states]) for n in "ab"}
        (counts,) = {(state.step_count("a"), state.step_count("b")) for state in states}
        return list(results), moved, counts

    return run


def assert_moved(moved, **factors):
    for name, factor in factors.items():
        np.testing.assert_allclose(moved[name], factor * ROW_GRADIENTS[name], atol=1e-5)


def test_a_lookup_combines_each_bag_and_changes_nothing(run):
    found, moved, counts = run(lambda rank: rank.engine.lookup(rank.prepared))
    np.testing.assert_allclose(np.concatenate(found), np.hstack([MEANS["a"] @ START, MEANS["b"] @ START]), rtol=1e-6)
    assert_moved(moved, a=0, b=0)
    assert counts == (0, 0)


def test_a_lookup_fills_the_buffer_that_it_is_given(run):
    def work(rank):
        out = np.empty_like(rank.gradient)
        assert rank.engine.lookup(rank.prepared, out) is out
        return out

    np.testing.assert_allclose(np.concatenate(run(work)[0])[:, DIM:], MEANS["b"] @ START)


def test_terms_are_scaled_and_summed_into_one_step(run):
    applied, moved, counts = run(lambda r: r.update((r.prepared, r.gradient, 0.5), (r.prepared, r.gradient, 2.0)))
    assert all(applied)
    assert_moved(moved, a=2.5, b=2.5)
    assert counts == (1, 1)


def test_an_update_without_terms_is_no_step(run):
    applied, _, counts = run(Rank.update)
    assert not any(applied)
    assert counts == (0, 0)


def test_a_paused_table_stays(run):
    _, moved, counts = run(lambda r: r.update((r.prepared, r.gradient, 1.0), paused=frozenset("a")))
    assert_moved(moved, a=0, b=1)
    assert counts == (0, 1)


def test_a_selection_updates_its_features_alone(run):
    _, moved, counts = run(
        lambda r: r.update((r.engine.select(r.prepared, ["bag"]), {"bag": r.gradient[:, :DIM]}, 1.0))
    )
    assert_moved(moved, a=1, b=0)
    assert counts == (1, 0)


@pytest.mark.parametrize("order", [1, 2, np.inf])
@pytest.mark.parametrize("paused", ["", "b"])
def test_the_gradient_norm_is_that_of_all_summed_rows(run, order, paused):
    terms = np.concatenate([3 * ROW_GRADIENTS[name] for name in "ab" if name not in paused], axis=None)
    norms, moved, _ = run(
        lambda r: r.engine.gradient_norm([(r.prepared, r.gradient, 3.0)], order, paused=frozenset(paused))
    )
    np.testing.assert_allclose(norms, np.linalg.norm(terms, order), rtol=1e-5)
    assert_moved(moved, a=0, b=0)


def test_a_nan_on_one_rank_skips_the_step_on_all(run):
    def work(rank):
        if rank.is_last:
            rank.gradient[-1, -1] = np.nan
        return rank.update((rank.prepared, rank.gradient, 1.0), skip_nonfinite=True)

    applied, moved, counts = run(work)
    assert not any(applied)
    assert_moved(moved, a=0, b=0)
    assert counts == (0, 0)


def test_a_bad_id_on_one_rank_is_an_error_on_all_and_the_next_step_works(run):
    def work(rank):
        def look_up(ids):
            try:
                prepared = rank.engine.prepare({"one": np.array(ids)})
            except er.InvalidArgumentError as error:
                rank.engine.abort(Call.LOOKUP, error)
            rank.engine.lookup(prepared)

        with pytest.raises(er.InvalidArgumentError, match=r"'one'.* 99"):
            look_up([99 if rank.is_last else 0])
        rank.update((rank.prepared, rank.gradient, 1.0))

    assert_moved(run(work)[1], a=1, b=1)


def test_a_bad_gradient_on_one_rank_changes_no_table(run):
    def work(rank):
        with pytest.raises(er.InvalidArgumentError, match="shape"):
            rank.update((rank.prepared, rank.gradient[:, 1:] if rank.is_last else rank.gradient, 1.0))

    _, moved, counts = run(work)
    assert_moved(moved, a=0, b=0)
    assert counts == (0, 0)
