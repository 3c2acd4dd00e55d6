"""`er.risc` against NumPy, on plain arrays and compiled."""

import operator

import ml_dtypes
import numpy as np
import pytest

import embedrock as er
from embedrock import risc

X = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)
INTEGERS = np.array([np.iinfo(np.int32).min, -7, -1, 0, 1, 3, 7], np.int32)
LARGE = np.array([-(2**63), -(2**60) - 1, -7, -1, 0, 3, 2**60, 2**60 + 1, 2**63 - 1])  # float64 would round them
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


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floor_division_keeps_large_odd_quotients(dtype):
    x = (np.array([1, 3, -1]) + np.array([1, 1, 2]) * 2 ** np.finfo(dtype).nmant).astype(dtype)
    y = np.array([[1], [-1]], dtype)
    np.testing.assert_array_equal(er.compile(risc.floor_divide, x, y)(x, y), x * y, strict=True)


EXACT = {
    "fmod": lambda m, x: m.fmod(x[:, None], x),
    "unsigned fmod": lambda m, x: m.fmod(x.astype(np.uint64), 10),
    "rounding": lambda m, x: m.floor(x) + m.ceil(x),
    "power": lambda m, x: m.stack([x**0, x**3, x**6, x**13]),
    "sum": lambda m, x: m.tile(x.astype(np.int8), 300).sum(),
    "unsigned sum": lambda m, x: x.astype(np.uint8).sum(),
    "less than unsigned": lambda m, x: x[:, None] < x.astype(np.uint64),
    "unsigned at most": lambda m, x: x.astype(np.uint64) <= x[:, None],
    "equal to unsigned": lambda m, x: x[:, None] == x.astype(np.uint64),
    "pad of bools": lambda m, x: m.pad(x > 0, 1),
    "pad with a float": lambda m, x: m.pad(x, 1, constant_values=np.float64(2)),
}


@pytest.mark.parametrize("name", EXACT)
def test_integers_neither_wrap_nor_pass_through_floats_where_numpy_keeps_them(name):
    with np.errstate(all="ignore"):
        want = EXACT[name](np, LARGE)
    np.testing.assert_array_equal(er.compile(lambda x: EXACT[name](risc, x), LARGE)(LARGE), want, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_reciprocal_square_root_is_rounded_once(dtype):
    x = np.arange(1, 200).astype(dtype)
    np.testing.assert_array_equal(risc.rsqrt(x), (1 / np.sqrt(x.astype(np.float32))).astype(dtype), strict=True)


@pytest.mark.parametrize("left", [np.int32([3, 5]), np.int32(3), np.float64(3), ml_dtypes.bfloat16(3)], ids=repr)
def test_an_array_may_stand_left_of_a_traced_value(left):
    names = ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
    names += ["and_", "or_", "xor"] if left.dtype == np.int32 else ["pow"]
    names += ["matmul"] * left.ndim

    def apply_all(x):
        return [getattr(operator, name)(left, +x) for name in names]

    x = np.array([2, 3], left.dtype)
    for got, want in zip(er.compile(apply_all, x)(x), apply_all(x), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_python_number_widens_nothing_in_a_branch():
    def scaled(x):
        return risc.cond(x.max() > 0, risc.multiply, risc.maximum, x, 2.0)

    for got in (scaled(X), er.compile(scaled, X)(X)):
        np.testing.assert_array_equal(got, 2 * X, strict=True)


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
        (lambda x: risc.argmax(x, np.array([0, 1])), "axis must be an integer"),
        (lambda x: risc.take(x, [0], 0.0), "axis must be an integer"),
        (lambda x: risc.logical_not(risc.fft(x)), "complex64"),
        (lambda x: risc.split(x, 2), "2 equal parts"),
        (lambda x: risc.concatenate([x, x.T]), "array 1 is"),
        (lambda x: risc.pad(x, 2**40), "bytes"),
        (lambda x: risc.broadcast_to(x[0, 0, 0], (2**22, 1)) + np.ones(2**22, np.float32), "bytes"),
        (lambda x: risc.random_uniform(3, x), "integer scalar"),
        (lambda x: x if x.sum() > 0 else -x, "er.risc.where"),
        (np.sort, "being traced"),
        (np.exp, "er.risc, not NumPy"),
        (np.sum, "er.risc, not NumPy"),
        (lambda x: operator.iadd(X.copy(), x), "er.risc, not NumPy"),
        (lambda x: risc.take(np.broadcast_to(1.0, 2**42), risc.argmax(x), 0), "Copying a constant"),
    ],
)
def test_a_wrong_program_fails_when_it_is_traced(function, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        er.compile(function, X)


@pytest.mark.parametrize(
    "function",
    [risc.sum, er.raw_ops.RiscAbs, er.grad(risc.sum), lambda x: er.compile(risc.sum, X)(x)],
    ids=["risc", "raw_ops", "grad", "program"],
)
def test_a_masked_array_is_refused_rather_than_unmasked(function):
    with pytest.raises(er.InvalidArgumentError, match="mask"):
        function(np.ma.masked_less(X, 0))


def test_random_numbers_depend_only_on_the_key_and_the_position():
    program = er.compile(lambda key: risc.random_uniform((300, 401), key), np.int64(0))
    first, second = program(np.int64(1)), program(np.int64(2))
    np.testing.assert_array_equal(first.ravel(), risc.random_uniform(first.size, 1), strict=True)
    assert 0 <= first.min() <= first.max() < 1
    counts, _ = np.histogram(first, 10, (0, 1))
    assert abs(counts - first.size / 10).max() < 500  # five standard deviations
    for shift in (-1, 0, 1):
        assert abs(np.corrcoef(first.ravel(), np.roll(second, shift).ravel())[0, 1]) < 0.015  # likewise
