"""What the CPU back end promises of programs beyond their values."""

import re

import numpy as np
import pytest
import threadpoolctl

import embedrock as er
from embedrock import risc
from embedrock.backends.cpu.dense import gemm
from embedrock.backends.cpu.llvm import jit
from embedrock.runtime import keys

RANDOM = np.random.default_rng(0)


def whole_numbers(*shape, dtype=np.float32):
    """Small enough that sums of their products are exact."""
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def training_step(w, b, x, y):
    def loss(w, b):
        logits = risc.tanh(x @ w + b).sum(1)
        return (risc.softplus(logits) - y * logits).mean()

    value, (dw, db) = er.value_and_grad(loss, (0, 1))(w, b)
    return w - 0.1 * dw, b - 0.1 * db, value


def training_args(batch):
    return [RANDOM.normal(size=shape).astype(np.float32) for shape in ((40, 24), 24, (batch, 40), batch)]


def test_printing_shows_one_loop_with_nothing_dead_or_done_twice():
    def chain(x, y):
        risc.log(x)
        return (risc.exp(x + y) * (x + y)).sum(0)

    assert str(er.compile(chain, whole_numbers(4, 3), whole_numbers(3))).splitlines() == [
        "program chain(x0: float32[4, 3], x1: float32[3]):",
        "    loop over [4, 3]:",
        "        v0: float32[4, 3] = add(x0, x1)",
        "        v1: float32[4, 3] = exp(v0)",
        "        v2: float32[4, 3] = multiply(v1, v0)",
        "        v3: float32[3] = reduce(v2, kind=sum, axes=[0])",
        "    return v3  # 0 bytes of scratch memory",
    ]


def test_a_new_batch_size_compiles_no_kernel(monkeypatch):
    program = er.compile(training_step, *training_args(8))
    program(*training_args(8))
    monkeypatch.setattr(jit.kernel, "compile", lambda *args, **statics: pytest.fail(f"compiled {statics}"))
    for batch in (3, 24, 40, 1000, 50_000):
        args = training_args(batch)
        np.testing.assert_allclose(program(*args)[0], training_step(*args)[0], atol=1e-5)


def test_results_have_the_same_bits_at_any_thread_count():
    args, results = training_args(20_000), []
    for threads in (1, 2, 5):
        er.set_num_threads(threads)
        results.append(er.compile(training_step, *args)(*args))
    np.testing.assert_equal(results[1:], results[:-1])


def test_a_strided_argument_too_large_to_copy_is_refused():
    huge = np.broadcast_to(np.float32(1), 2**42)
    with pytest.raises(er.InvalidArgumentError, match="bytes"):
        er.compile(lambda x: x[:2], huge)(huge)


def scratch_bytes(program):
    return int(re.search(r"# ([\d,]+) bytes of scratch", str(program))[1].replace(",", ""))


def test_temporaries_share_memory():
    def centred_again_and_again(x):
        for _ in range(20):
            x = x - x.mean()
        return x.max()

    x = whole_numbers(100_000)
    assert x.nbytes <= scratch_bytes(er.compile(centred_again_and_again, x)) < 1.1 * x.nbytes


def test_a_variable_is_updated_where_it_lies():
    x = whole_numbers(100_000)
    executable, _ = keys.find(er.compile(lambda x: 2 * x - x.sum(), x).key).bind((0,), (0,))
    assert scratch_bytes(executable.describe()) < x.nbytes / 100


@pytest.mark.parametrize("way", ["own kernel", "BLAS", "float64"])
@pytest.mark.parametrize(
    ("batch", "m", "k", "n"),
    [(1, 1, 2, 2), (1, 7, 3, 17), (70, 27, 16, 27), (3, 13, 300, 47), (1, 601, 33, 1100), (2, 50, 2500, 65)],
)
def test_products_are_exact_for_every_layout(monkeypatch, way, batch, m, k, n):
    if way == "BLAS":
        monkeypatch.setattr(gemm, "suits", lambda target: False)

    def layouts(x):
        return [x, risc.concatenate([x.mT, x.mT], 2)[..., : x.shape[1]].mT, x[:1], x[::-1, ::-1], x[:, :1] + 0 * x]

    def products(a, b):
        return [left @ right for left in layouts(a) for right in layouts(b)]

    a, b = (whole_numbers(batch, *sides, dtype=float if way == "float64" else np.float32) for sides in ((m, k), (k, n)))
    for got, want in zip(er.compile(products, a, b)(a, b), products(a, b), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_nan_in_a_product_reaches_only_its_row_and_column():
    a, b = whole_numbers(9, 5), whole_numbers(19, 5)
    a[8, 4] = b[18, 4] = np.nan
    np.testing.assert_array_equal(er.compile(lambda a, b: a @ b.T, a, b)(a, b), a @ b.T)


def test_running_leaves_the_threads_of_blas_and_the_rounding_mode_alone():
    x = whole_numbers(64, 64, dtype=float)
    program = er.compile(risc.matmul, x, x)
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        program(x, x)
        assert threadpoolctl.threadpool_info() == before
    assert np.float32(2e-38) / np.float32(4) > 0


@pytest.mark.parametrize(("shape", "axis"), [((3_000_000,), 0), ((2, 1_500_000), 1), ((1_000_000, 3), 0)])
def test_long_sums_stay_accurate(shape, axis):
    x = np.full(shape, 0.1, np.float32)  # added one at a time in float32, they would be off by 1% or more
    np.testing.assert_allclose(er.compile(lambda x: x.mean(axis), x)(x), 0.1, rtol=1e-4)
