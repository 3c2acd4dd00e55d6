"""Programs in which the CPU back end saves a pass over memory, and near misses in which it must not."""

import numpy as np
import pytest

import embedrock as er
from embedrock import risc

RANDOM = np.random.default_rng(0)


def whole_numbers(*shape):
    """Small enough that sums of their products are exact."""
    return RANDOM.integers(-3, 4, shape).astype(np.float32)


def assert_like_reference(function, *arguments):
    """The first result has the type of the first argument, and also replaces it as a variable."""
    cpu, reference = (er.compile(function, *arguments, device=name) for name in ("cpu", "reference"))
    want, got = reference(*arguments), cpu(*arguments)
    variable, *others = (x.copy() for x in arguments)
    results = er.execute_and_update_variables(cpu.key, [variable, *others], [0], [0])
    er.release(cpu.key)
    for actual, updated, expected in zip(got, [variable, *results], want, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        np.testing.assert_array_equal(updated, expected, strict=True)


def repeated(v, times):
    return risc.broadcast_to(v[:, None], (v.shape[0], times, v.shape[1])).reshape(v.shape[0], -1)


RESHAPES = {
    "alone": lambda x, v, r: [x + r],
    "with broadcasts": lambda x, v, r: [x * v[:, :1] + r * x[0] + 2],
    "also returned": lambda x, v, r: [x + r, r],
    "also reduced": lambda x, v, r: [x + r, (x + r).sum(0), (x * r).sum(1)],
    "also multiplied": lambda x, v, r: [x + r, r @ x.T],
    "in a concatenation": lambda x, v, r: [x, risc.concatenate([v, x - r, r], 1)],
    "split two ways": lambda x, v, r: [x + r + repeated(x[:, :3], v.shape[1])],
    "of the variable": lambda x, v, r: [x + repeated(x[:, : v.shape[1]], 3)],
    "transposed": lambda x, v, r: [x + r + x.T.reshape(x.shape)],
    "beside random numbers": lambda x, v, r: [x + r * (risc.random_uniform(x.shape, 1) < 0.5).astype(x.dtype)],
}


@pytest.mark.parametrize("name", RESHAPES)
@pytest.mark.parametrize(("rows", "dim"), [(1, 16), (9, 3), (301, 19)])
def test_loops_read_through_reshapes(name, rows, dim):
    x, v = whole_numbers(rows, 3 * dim), whole_numbers(rows, dim)
    assert_like_reference(lambda x, v: RESHAPES[name](x, v, repeated(v, 3)), x, v)


PRODUCTS = {
    "updates the variable": lambda x, p: [x - 2 * p],
    "is returned in place": lambda x, p: [x, risc.relu(p + x[0]), risc.relu(p + x[0]).sum(0)],
    "in a concatenation": lambda x, p: [x + 1, risc.concatenate([x[:, :3], p * x + p, x], 1)],
    "in the variable's concatenation": lambda x, p: [risc.concatenate([(p * x)[:, 1:], x[:, :1]], 1)],
    "has two results": lambda x, p: [x, p + x, p * x],
    "is read again": lambda x, p: [x, p + x, (p + x).sum() * p],
    "is returned too": lambda x, p: [x, p + x, p],
    "is read transposed": lambda x, p: [x, p + x, p.T + 1],
    "is read out of order": lambda x, p: [x, p[:, np.arange(p.shape[1])[::-1]] + p],
    "is interleaved": lambda x, p: [x, risc.stack([p + x, x], -1)],
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(("m", "k", "n"), [(7, 3, 17), (601, 70, 131), (35, 2500, 21)])
def test_a_product_may_wait_in_the_result_of_its_loop(name, m, k, n):
    x, a, b = whole_numbers(m, n), whole_numbers(m, k), whole_numbers(k, n)
    assert_like_reference(lambda x, a, b: PRODUCTS[name](x, a @ b), x, a, b)


def test_a_repeated_row_takes_no_scratch_memory():
    x, v = whole_numbers(100, 48), whole_numbers(100, 16)
    assert "# 0 bytes of scratch" in str(er.compile(lambda x, v: x + repeated(v, 3), x, v))


@pytest.mark.parametrize("width", [2, 8, 16, 17, 32])
def test_short_rows_are_reduced(width):
    x = whole_numbers(5, 3, 700, width)
    assert_like_reference(lambda x: [x, x.sum(2), x.max((0, 2)), x.astype(np.int32).min(2), x[:, :, :9].sum((0, 2))], x)


@pytest.mark.parametrize(("m", "k", "n"), [(1030, 601, 321), (256, 1024, 130), (777, 1100, 65)])
def test_strips_of_a_product_have_the_same_bits_at_any_thread_count(m, k, n):
    random, results = np.random.default_rng(0), []
    a, b = random.standard_normal((m, k), np.float32), random.standard_normal((k, n), np.float32)
    for threads in (1, 2, 7):
        er.set_num_threads(threads)
        results.append(er.compile(lambda a, b: a @ b, a, b)(a, b))
        results.append(er.compile(lambda a, b: a.T @ b.T, a.T.copy(), b.T.copy())(a.T.copy(), b.T.copy()))
    np.testing.assert_equal(results[1:], results[:-1])
    np.testing.assert_allclose(results[0], a.astype(float) @ b, atol=1e-3)
