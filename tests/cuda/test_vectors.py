"""The op vectors and random programs, on the device."""

import functools

import ml_dtypes
import numpy as np
import pytest
from conformance import assert_outputs, assert_refused, op_cases, run_op, tensors
from device_tensors import to_device, to_host
from raw_ops.test_risc_vectors import DECIDE_SHAPES, INVALID, VALID
from runtime.test_random_graphs import SIZES, random_function
from segment.test_segment_vectors import shape_deciders
from waits import waiting

import embedrock as er
from embedrock import risc
from embedrock.risc.arithmetic import right_shift
from embedrock.risc.trees import flatten

SEGMENT_VALID, SEGMENT_INVALID = op_cases("segment.jsonl")


def mostly_slow(cases, every):
    return [pytest.param(*c.values, id=c.id, marks=[pytest.mark.slow] * bool(i % every)) for i, c in enumerate(cases)]


def run_on_tensors(program, *arguments):
    """It may wait once, and once more for each branch."""
    leaves, tree = flatten(arguments)
    if not leaves:
        return program(*arguments)
    moved = tree.fill(map(to_device, leaves))
    with waiting(range(2 + str(program).count("= condition("))):
        results, tree = flatten(program(*moved))
    return tree.fill(map(to_host, results))


@pytest.fixture
def _programs_on_the_device(monkeypatch):
    def compile_there(*arguments, real=er.compile):
        program = real(*arguments, device="cuda")
        run = functools.partial(run_on_tensors, program)
        run.key = program.key
        return run

    monkeypatch.setattr(er, "compile", compile_there)


def on_tensors(case):
    inputs = tensors(case["inputs"])
    inputs |= {name: to_device(inputs[name]) for name in inputs.keys() & {"data", "grad", "indices", "segment_ids"}}
    with waiting(range(2)):
        results = getattr(er.raw_ops, case["op"])(**inputs, **case["attrs"])
    return to_host(results if isinstance(results, tuple) else (results,))


@pytest.mark.usefixtures("_programs_on_the_device")
@pytest.mark.parametrize("case", VALID + INVALID)
def test_risc_ops(case):
    if "error" in case:
        assert_refused(case, DECIDE_SHAPES)
    else:
        assert_outputs(run_op(case, DECIDE_SHAPES), case)


@pytest.mark.parametrize("case", mostly_slow(SEGMENT_VALID, 17))
def test_segment_ops(case):
    assert_outputs(on_tensors(case), case)


@pytest.mark.usefixtures("_programs_on_the_device")
@pytest.mark.parametrize("case", mostly_slow(SEGMENT_VALID[::7], 9))
def test_segment_ops_in_programs(case):
    assert_outputs(run_op(case, shape_deciders(case["op"])), case)


@pytest.mark.parametrize("case", mostly_slow(SEGMENT_INVALID, 5))
def test_bad_segment_ids_get_the_error_that_they_get_on_the_cpu(case):
    with pytest.raises(er.InvalidArgumentError) as expected:
        run_op(case)
    with pytest.raises(er.InvalidArgumentError) as caught:
        on_tensors(case)
    assert str(caught.value) == str(expected.value)


def assert_program_agrees(function, *arguments, **tolerance):
    gpu, reference = (er.compile(function, *arguments, device=name) for name in ("cuda", "reference"))
    for actual, expected in zip(run_on_tensors(gpu, *arguments), reference(*arguments), strict=True):
        if tolerance:
            np.testing.assert_allclose(actual, expected, **tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
    er.release(gpu.key)
    er.release(reference.key)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    random, dtype = np.random.default_rng(seed), [np.float32, np.float64, np.float16, ml_dtypes.bfloat16][seed % 4]
    shape = random.choice(SIZES, random.integers(1, 4))
    arguments = [random.integers(-4, 5, size).astype(dtype) for size in (shape, shape, shape[-1:])]
    assert_program_agrees(random_function(seed), *arguments)


@pytest.mark.parametrize("dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
def test_integers_at_their_limits(dtype):
    def everything(x, y):
        pairwise = [x + y, x * y, x // y, x % y, x < y, x <= y, risc.maximum(x, y), risc.minimum(x, y), x @ y]
        single = [-x, abs(x), ~x, risc.sign(x), x.max(1), x.sum(1), risc.sort(x, 1), risc.argmin(x, 1)]
        return [*pairwise, *single, right_shift(x, y), x.astype(np.float64), x.astype(np.int64)]

    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array(
        [3, 0, 1, 7, 64, high, high // 2, high // 2 + 1, high - 1, low, max(low, -1), max(low, -7)], dtype
    )
    assert_program_agrees(everything, *np.meshgrid(values, values))


def test_the_gradients_of_windows():
    def loss(image, filters):
        features = er.raw_ops.RiscConv(image, filters, strides=[1, 2, 1, 1], dilations=[1, 1, 2, 1])
        return risc.sum(
            risc.square(er.raw_ops.RiscPool(features, ksize=[1, 2, 2, 1], strides=[1] * 4, pooling_type="MAX"))
        )

    rng = np.random.default_rng(0)
    arguments = rng.standard_normal((2, 9, 8, 3)), rng.standard_normal((3, 2, 3, 4))
    assert_program_agrees(er.grad(loss, (0, 1)), *arguments, atol=1e-10)  # float64 sums in another order
