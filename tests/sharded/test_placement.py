"""The planner."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import embedrock as er
from embedrock.embedding.sharded.placement import Placement


def features_of(sizes, optimizer=None):
    configs = [er.TableConfig(f"t{i}", vocabulary_size=n, dim=16, optimizer=optimizer) for i, n in enumerate(sizes)]
    return {config.name: er.FeatureConfig(config) for config in configs}


@given(sizes=st.lists(st.integers(1, 10**12) | st.integers(1, 99), min_size=1, max_size=40), ranks=st.integers(1, 64))
def test_each_row_has_one_rank_and_no_rank_has_much_more_than_its_share(sizes, ranks):
    placement = Placement(features_of(sizes), ranks, None)
    for name, size in zip(placement, sizes, strict=True):
        runs = [run for rank in range(ranks) if (run := placement.rows(name, rank))]
        assert [run.start for run in runs] + [size] == [0] + [run.stop for run in runs]
    odd_rows = len(sizes)
    assert max(map(placement.bytes_on, range(ranks))) <= 64 * (1.25 * sum(sizes) / ranks + odd_rows)


def test_large_tables_are_split_and_small_ones_share_the_traffic():
    placement = Placement(features_of([10**6, 10**4, *[10] * 7]), 2, None)
    assert placement["t0"] == "rows"
    assert sorted(list(placement.values())[1:]) == [0] * 4 + [1] * 4


def test_a_choice_is_kept_and_the_rest_is_balanced_around_it():
    placement = Placement(features_of([10**6, 10**4, 10**4, 5], er.optimizers.Adagrad()), 2, {"t0": 0, "t3": "rows"})
    assert str(placement).splitlines() == [
        "table           rows           MB  place",
        "t0         1,000,000        128.0  rank 0",
        "t1            10,000          1.3  rank 1",
        "t2            10,000          1.3  rank 1",
        "t3                 5          0.0  split, 3 rows a rank",
        "MB on each rank: 128.0, 2.6",
    ]


@pytest.mark.parametrize(
    ("chosen", "message"), [({"t9": 0}, "'t9'"), ({"t0": 2}, "below 2"), ({"t0": "cols"}, "'cols'"), ([0], "a dict")]
)
def test_a_bad_choice_is_refused(chosen, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        Placement(features_of([8]), 2, chosen)
