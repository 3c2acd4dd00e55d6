"""`er.risc` against NumPy, on plain arrays and compiled."""

import numpy as np
import pytest

import embedrock as er
from embedrock import risc

X = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)
INTEGERS = np.array([np.iinfo(np.int32).min, -7, -1, 0, 1, 3, 7], np.int32)
FLOATS = np.array([-np.inf, -7.5, -1, 0, 0.1, 1, 3, np.inf, np.nan])

LIKE_NUMPY = {
    "subscript": lambda m, x: x[-1, ..., None, 3:0:-2],
    "empty slice": lambda m, x: x[:, 7:, -9::-1],
    "index array": lambda m, x: x[1:, [[3, 0], [0, 0]], None],
    "unpacking": lambda m, x: m.stack([*x][::-1], -1),
    "reshape": lambda m, x: m.reshape(x.T, (-1, 6)).reshape(2, 5, 6),
    "expand_dims": lambda m, x: m.squeeze(m.expand_dims(x, (0, -1)), 0),
    "swapaxes": lambda m, x: m.swapaxes(x, 0, -1).mT,
    "flip": lambda m, x: m.flip(x, (0, 2)) + m.flip(x),
    "split": lambda m, x: m.concatenate([*m.split(x, 2, 1)[::-1], *m.split(x, [1, 9], 1)], 1),
    "tile": lambda m, x: m.tile(m.tile(x, 2), (2, 1, 3, 1)),
    "pad": lambda m, x: m.pad(m.pad(x, 1), (0, 2), constant_values=7),
    "take": lambda m, x: m.take(x, [59, 3]),
    "sort": lambda m, x: m.sort(x, 1),
    "argsort": lambda m, x: m.argsort(x, 0),
    "argmax": lambda m, x: m.argmax(x, 1) + m.argmin(x),
    "count": lambda m, x: m.sum(x > 0, 1),
    "mean": lambda m, x: m.mean(x, (0, -1), keepdims=True),
    "logic": lambda m, x: m.logical_or(m.logical_and(x > 0, x < 1), m.logical_not(m.floor(x))),
    "like": lambda m, x: m.zeros_like(x) - m.ones_like(x[0]),
    "vector products": lambda m, x: x[0, :, 0] @ x @ x[0, 0],
    "broadcast product": lambda m, x: x[0].T @ x,
    "integer product": lambda m, x: (x > 0).astype(np.int32) @ (x.mT < 0).astype(np.int32),
    "promotion": lambda m, x: (x.astype(np.int32) + 1) * 0.5 + x,
}


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_functions_mean_what_they_do_in_numpy(name):
    want = LIKE_NUMPY[name](np, X)
    for got in (LIKE_NUMPY[name](risc, X), er.compile(lambda x: LIKE_NUMPY[name](risc, x), X)(X)):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("numbers", [INTEGERS, INTEGERS.astype(np.uint8), FLOATS], ids=lambda x: x.dtype.name)
def test_floor_division_follows_numpy_even_by_zero(numbers):
    got = er.compile(lambda x: (x[:, None] // x, x[:, None] % x), numbers)(numbers)
    with np.errstate(all="ignore"):
        np.testing.assert_equal(got, np.divmod(numbers[:, None], numbers))


@pytest.mark.parametrize(
    "function",
    [
        risc.stop_gradient,
        risc.transpose,
        risc.flip,
        risc.real,
        risc.clip,
        lambda x: risc.broadcast_to(x, (2, *x.shape)),
    ],
)
def test_results_on_plain_arrays_are_new_and_writable(function):
    result = function(X)
    assert result.flags.writeable
    assert not np.shares_memory(result, X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[3], r"3 is not in \[-3, 3\)"),
        (lambda x: x[0, 0, 0, 0], "too many entries"),
        (lambda x: x[::0], "step cannot be zero"),
        (lambda x: x[1.5], "must be an integer"),
        (lambda x: x[x > 0], "int32, int64"),
        (lambda x: x[[0], :, 1], "one axis at a time"),
        (lambda x: risc.take(x, [0, -1], 1), r"indices\[1\] = -1 is not in \[0, 4\)"),
        (lambda x: x.reshape(risc.argmax(x), -1), "must be a constant"),
        (lambda x: x.reshape(7, -1), "does not have the elements"),
        (lambda x: x @ x, r"columns of float32\[3, 4, 5\]"),
        (lambda x: x.sum((1, -2)), "twice"),
        (lambda x: risc.split(x, 2), "2 equal parts"),
        (lambda x: risc.concatenate([x, x.T]), "array 1 is"),
        (lambda x: risc.pad(x, 2**40), "bytes"),
        (lambda x: risc.broadcast_to(x[0, 0, 0], (2**22, 1)) + np.ones(2**22, np.float32), "bytes"),
        (lambda x: risc.random_uniform(3, x), "integer scalar"),
        (lambda x: x if x.sum() > 0 else -x, "er.risc.where"),
        (np.sort, "being traced"),
    ],
)
def test_a_wrong_program_fails_when_it_is_traced(function, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        er.compile(function, X)


def test_random_numbers_depend_only_on_the_key_and_the_position():
    program = er.compile(lambda key: risc.random_uniform((300, 401), key), np.int64(0))
    first, second = program(np.int64(1)), program(np.int64(2))
    np.testing.assert_array_equal(first.ravel(), risc.random_uniform(first.size, 1), strict=True)
    assert 0 <= first.min() <= first.max() < 1
    counts, _ = np.histogram(first, 10, (0, 1))
    assert abs(counts - first.size / 10).max() < 500  # five standard deviations
    for shift in (-1, 0, 1):
        assert abs(np.corrcoef(first.ravel(), np.roll(second, shift).ravel())[0, 1]) < 0.015  # likewise
