"""The compiled CPU path against the reference, on programs drawn at random."""

import ml_dtypes
import numpy as np
import pytest

import embedrock as er
from embedrock import risc

SIZES = [1, 2, 3, 16, 17, 40]


def some_axis(random, x):
    return int(random.integers(x.ndim))


def partner(random, x, pool):
    """An earlier value that broadcasts to `x`, which may be `x`."""
    fitting = [
        y
        for y in pool
        if y.ndim <= x.ndim and all(m in (1, n) for m, n in zip(y.shape[::-1], x.shape[::-1], strict=False))
    ]
    return fitting[random.integers(len(fitting))]


def sliced(random, x):
    steps = random.choice([1, 1, 2, -1], x.ndim).tolist()
    return x[tuple(slice(int(random.integers(n // 2 + 1)), None, step) for n, step in zip(x.shape, steps, strict=True))]


def bounded(x):
    """Small whole numbers, on which every order of float32 arithmetic is exact."""
    return risc.fmod(x, 5)


MOVES = [
    lambda random, x, y: bounded(x + y),
    lambda random, x, y: bounded(x * y - 2),
    lambda random, x, y: risc.where(x > y, -x, y),
    lambda random, x, y: risc.maximum(x, y),
    lambda random, x, y: risc.relu(x),
    lambda random, x, y: ((x.astype(np.int32) + 3) // 2).astype(x.dtype),
    lambda random, x, y: x + risc.floor(3 * risc.random_uniform(x.shape, y.max().astype(np.int64))).astype(x.dtype),
    lambda random, x, y: bounded(x.sum(some_axis(random, x), keepdims=True)),
    lambda random, x, y: bounded(x.sum())[None],
    lambda random, x, y: x.max(tuple(random.permutation(x.ndim)[:2]), keepdims=True),
    lambda random, x, y: x.min(some_axis(random, x), keepdims=True),
    lambda random, x, y: x.transpose(random.permutation(x.ndim)),
    lambda random, x, y: x.reshape(random.permutation(x.shape)),
    lambda random, x, y: x.reshape(x.shape[0], -1),
    lambda random, x, y: sliced(random, x),
    lambda random, x, y: risc.broadcast_to(y, x.shape),
    lambda random, x, y: risc.concatenate([x, risc.broadcast_to(y, x.shape), -x], some_axis(random, x)),
    lambda random, x, y: risc.stack([x, x + 1], -1),
    lambda random, x, y: risc.pad(x, random.integers(3, size=(x.ndim, 2)), constant_values=y.min()),
    lambda random, x, y: bounded(x[..., None, :] @ x[..., None]),
    lambda random, x, y: bounded(risc.expand_dims(x, 0) @ risc.expand_dims(x, 0).mT)[0] if x.size < 2000 else x,
    lambda random, x, y: bounded(x @ random.integers(-2, 3, (x.shape[-1], random.choice(SIZES))).astype(x.dtype)),
    lambda random, x, y: risc.take(x, random.integers(min(x.shape), size=19), some_axis(random, x)),
    lambda random, x, y: risc.take(x, (abs(x.reshape(-1)[:5]) % x.shape[0]).astype(np.int32), 0),
    lambda random, x, y: risc.sort(x, some_axis(random, x)),
    lambda random, x, y: risc.cond(y.max() > 2, lambda a: a + y, lambda a: -a, x),
    lambda random, x, y: bounded(er.grad(lambda a: risc.square(sliced(random, a)).sum())(x)),
    lambda random, x, y: bounded(er.grad(lambda a: risc.square(a[..., random.integers(x.shape[-1], size=7)]).sum())(x)),
]


def random_function(seed):
    """It returns a replacement for each argument, and then some other values."""

    def function(*arguments):
        random, pool = np.random.default_rng(seed), list(arguments)
        while len(pool) < 18:
            x = pool[-1 - int(random.integers(min(len(pool), 5)))]
            result = MOVES[random.integers(len(MOVES))](random, x, partner(random, x, pool))
            pool += [result] * (result.size <= 100_000 and result.ndim <= 5)
        replacements = [risc.broadcast_to(partner(random, x, pool), x.shape) for x in arguments]
        return [*replacements, *pool[-4:], pool[random.integers(len(pool))]]

    return function


@pytest.mark.parametrize("seed", range(60))
def test_compiled_results_and_variables_equal_the_references(seed):
    random = np.random.default_rng(seed)
    dtype = [np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16][seed % 5]
    shape = random.choice(SIZES, random.integers(1, 4))
    shape[0] *= 30 if seed % 3 == 0 and dtype in (np.float32, np.float64) and shape.prod() < 3000 else 1
    arguments = [random.integers(-4, 5, size).astype(dtype) for size in (shape, shape, shape[-1:])]
    cpu, reference = (er.compile(random_function(seed), *arguments, device=name) for name in ("cpu", "reference"))
    want = reference(*arguments)

    got = cpu(*arguments)
    results = er.execute_and_update_variables(cpu.key, arguments, [0, 1, 2], [0, 1, 2])

    for actual, updated, expected in zip(got, arguments + results, want, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        np.testing.assert_array_equal(updated, expected, strict=True)
    er.release(cpu.key)
