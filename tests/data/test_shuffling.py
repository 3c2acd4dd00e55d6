import numpy as np
import pytest
from click_logs import make_rows
from hypothesis import given
from hypothesis import strategies as st

from embedrock.data.dataset import storage
from embedrock.data.dataset.examples import Examples, in_batches
from embedrock.exchange import ALONE


def numbered(start, stop):
    """Example `i` has the label `i`, the id `i`, and lists of `i % 3` times `i` and `i % 2` times `-i`."""
    rows = np.arange(start, stop, dtype=np.int32)
    lengths = np.stack([rows % 3, rows % 2], axis=1)
    items = np.repeat(np.stack([rows, -rows], axis=1).ravel(), lengths.ravel())
    return Examples(
        rows[:, None].astype(np.float32), rows[:, None], lengths, items, np.empty((len(rows), 0), np.float32)
    )


def check_bags(examples):
    rows = examples.labels[:, 0].astype(int)
    values, lengths = examples.bags()
    assert values.tolist() == [*rows, *np.repeat(rows, rows % 3), *np.repeat(-rows, rows % 2)]
    assert lengths.tolist() == [*np.ones_like(rows), *(rows % 3), *(rows % 2)]


@given(sizes=st.lists(st.integers(0, 30), min_size=1, max_size=8), size=st.integers(1, 40))
def test_batches_keep_every_example_whole_and_in_order(sizes, size):
    bounds = np.cumsum([0, *sizes])
    batches = list(in_batches(map(numbered, bounds, bounds[1:]), size))
    assert [label for batch in batches for label in batch.labels[:, 0]] == list(range(sum(sizes)))
    assert all(len(batch) == size for batch in batches[:-1])
    for batch in batches:
        check_bags(batch)


def test_an_epoch_mixes_a_sorted_file_a_small_pile_at_a_time(monkeypatch):
    monkeypatch.setattr(storage, "PILE_BYTES", 20_000)
    store = storage.ShuffledStore(expected_bytes=400_000, seed=0, exchange=ALONE)
    for start in range(0, 20_000, 500):
        store.add(store.deal(numbered(start, start + 500), start))
    store.finish()

    assert max(map(len, store.epoch(0))) < 1200
    first, again, second = (Examples.join(list(store.epoch(number))) for number in (0, 0, 1))
    check_bags(first)
    assert sorted(first.labels[:, 0]) == sorted(second.labels[:, 0]) == list(range(20_000))
    assert first.labels[:, 0].tolist() == again.labels[:, 0].tolist() != second.labels[:, 0].tolist()
    # The mean of 200 uniform draws has a standard deviation of 410.
    assert first.labels[:, 0].reshape(-1, 200).mean(axis=1) == pytest.approx(10_000, abs=1800)


def test_a_seeded_tenth_is_held_out(load):
    first, again, other = (load(make_rows(605), seed=seed) for seed in (0, 0, 1))
    assert (len(first.train), sum(map(len, first.valid))) == (545, 60)
    assert first.fingerprint == again.fingerprint != other.fingerprint
