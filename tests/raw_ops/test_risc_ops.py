"""What the conformance vectors leave out: control flow, random numbers, and the rules that hold for every op."""

import tracemalloc

import numpy as np
import pytest

import embedrock as er
from embedrock import raw_ops as ops

X = np.arange(6, dtype=np.float32).reshape(2, 3)
IMAGE = np.ones((1, 4, 4, 1), np.float32)


@pytest.fixture(params=["directly", "cpu", "reference"])
def run(request):
    if request.param == "directly":
        return lambda function, *args: function(*args)
    return lambda function, *args: er.compile(function, *args, device=request.param)(*args)


def test_there_are_49():
    assert sum(name.startswith("Risc") for name in ops.__all__) == 49


@pytest.mark.parametrize("pred", [True, False])
def test_a_condition_runs_only_the_chosen_branch(run, pred):
    def function(pred, x, index):
        return ops.RiscCondition(
            pred=pred, input_true=x, input_false=x[0], func_true=lambda x: x[index], func_false=abs
        )

    np.testing.assert_array_equal(run(function, np.bool_(pred), X, np.int32(1 if pred else 99)), X[int(pred)])


def test_a_loop_carries_its_state_and_sees_outer_values(run):
    def power(x, n):
        def body(i, total):
            return i + 1, er.risc.cond(i % 2 == 0, lambda: total * x, lambda: total + 1)

        return ops.RiscWhile(input=[np.int32(0), x], cond=lambda i, _: i < n, body=body, output_shapes=[[], [2, 3]])

    np.testing.assert_equal(run(power, X, np.int32(3)), [3, (X * X + 1) * X])
    _, untouched = run(power, X, np.int32(0))
    np.testing.assert_array_equal(untouched, X)
    assert not np.shares_memory(untouched, X)


def test_a_loop_may_have_no_state_or_one_array(run):
    assert run(lambda: ops.RiscWhile([], lambda: np.False_, list)) == []
    assert run(lambda x: ops.RiscWhile([x], lambda x: x < 10, lambda x: 2 * x), np.float32(1)) == [16]


def test_a_loop_on_constants_does_not_run_while_it_is_traced():
    assert "while" in str(er.compile(lambda: ops.RiscWhile([X], lambda x: np.True_, lambda x: [x])))


def test_random_numbers_are_the_same_everywhere(run):
    numbers = run(lambda: ops.RiscRandomUniform(shape=[2, 3], seed=-5))
    np.testing.assert_array_equal(numbers.ravel(), ops.RiscRandomUniform([8], seed=-5)[:6], strict=True)
    assert not np.isin(numbers, ops.RiscRandomUniform([6])).any()


def test_a_shape_may_decide_another(run):
    assert run(lambda x: ops.RiscBroadcast(input=x[0, 1], shape=ops.RiscShape(input=x)), X).tolist() == [[1] * 3] * 2


def test_inputs_may_be_strided_misaligned_and_read_only(run):
    odd = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    product = run(lambda a, b: ops.RiscDot(a=ops.RiscNeg(a), b=b, transpose_b=True, name="ignored"), odd, X[::-1])
    np.testing.assert_array_equal(product, -X @ X[::-1].T)


def test_python_lists_serve_as_integer_inputs(run):
    assert run(lambda x: ops.RiscGather(x, [], -1), X).shape == (2, 0)
    assert run(lambda x: ops.RiscPad(x, [], x), np.float32(2)) == 2
    assert run(lambda x: ops.RiscReduce(x, [], "MEAN"), X).tolist() == X.tolist()
    assert run(lambda x: ops.RiscSlice(x, [1, 1], np.array([1, -1], np.int32)), X).tolist() == [[4, 5]]


def test_one_matrix_that_is_not_positive_definite_spoils_only_itself():
    matrices = np.tile(4 * np.eye(2), (7, 1, 1))
    matrices[4] *= -1
    factors = ops.RiscCholesky(matrices)
    np.testing.assert_array_equal(factors[4], [[np.nan, 0], [np.nan, np.nan]])
    np.testing.assert_array_equal(np.delete(factors, 4, 0), np.tile(2 * np.eye(2), (6, 1, 1)))


@pytest.mark.parametrize(("kind", "function"), [("AVG", np.mean), ("MAX", np.max)])
def test_a_pooling_window_may_dwarf_the_image(run, kind, function):
    image = np.arange(20.0).reshape(1, 4, 5, 1)
    got = run(lambda x: ops.RiscPool(x, [1, 2**40, 2**40 + 1, 1], [1, 1, 2, 1], kind, padding="SAME"), image)
    np.testing.assert_array_equal(got, np.full((1, 4, 3, 1), function(image)), strict=True)


def test_an_empty_batch_of_huge_images_costs_nothing():
    images, filters = np.zeros((0, 2**20, 2**20, 1)), np.broadcast_to(1.0, (2**19, 2**19, 1, 1))
    pooled = ops.RiscPool(images, [1, 2**19, 2**19, 1], [1] * 4, "AVG")
    assert pooled.shape == ops.RiscConv(images, filters, [1] * 4).shape == (0, 2**19 + 1, 2**19 + 1, 1)


def test_random_numbers_take_little_more_memory_than_their_result():
    tracemalloc.start()
    result = ops.RiscRandomUniform([4_000_000])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * result.nbytes


def test_a_convolution_larger_than_one_block_of_patches_is_whole():
    image = np.random.default_rng(0).integers(-3, 4, (2, 300, 300, 8)).astype(np.float32)
    result = ops.RiscConv(image, np.ones((3, 3, 8, 1), np.float32), [1, 1, 1, 1])
    want = sum(image[:, i : 298 + i, j : 298 + j] for i in range(3) for j in range(3)).sum(3, keepdims=True)
    np.testing.assert_array_equal(result, want)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.RiscAdd(x=x), "RiscAdd: missing a required argument: 'y'"),
        (lambda x: ops.RiscAbs(x=x, T="float32"), "unexpected keyword"),
        (lambda x: ops.RiscAbs(x="text"), "x: Expected an array"),
        (lambda x: ops.RiscCast(x, "float7"), "float7"),
        (lambda x: ops.RiscUnary(x, ["ABS"]), "op_type"),
        (lambda x: ops.RiscDot(x, x, transpose_a="yes"), "True or False"),
        (lambda x: ops.RiscBroadcast(x, [2**40, 2, 3]), r"shape = \[1099511627776, 2, 3\]"),
        (lambda x: ops.RiscBroadcast(x, [1] * 70 + [2, 3]), "72 axes"),
        (lambda x: ops.RiscReshape(x[:0], [0, 2**62, 2**62]), "overflows"),
        (lambda x: ops.RiscReshape(x, [2**70]), "shape"),
        (lambda x: ops.RiscPad(x, [[2**62, 2**62], [0, 0]], x[0, 0]), "paddings"),
        (lambda x: ops.RiscScatter([[0], [1]], x, [2**50, 3]), "shape = "),
        (lambda x: ops.RiscRandomUniform([2**50]), "shape = "),
        (lambda x: ops.RiscRandomUniform([2], seed=0.5), "seed"),
        (lambda x: ops.RiscConv(IMAGE, IMAGE[0, :2, :2, None], [1] * 4, "NHWC", [1, 2**60, 1, 1], "SAME"), "bytes"),
        (lambda x: ops.RiscCondition(np.int32(1), x, x, abs, abs), "bool scalar"),
        (lambda x: ops.RiscCondition(True, x, x, abs, None), "func_false must be a function"),
        (lambda x: ops.RiscCondition(True, x, x, abs, abs, DstT="float64"), "func_true is float32"),
        (lambda x: ops.RiscCondition(True, x, x, lambda x: (x, x), abs), "func_true must return one array"),
        (lambda x: ops.RiscWhile([x], lambda x: x > 0, abs), "bool scalar"),
        (lambda x: ops.RiscWhile([x], lambda x: x.sum() > 0, lambda x: x[0]), r"float32\[3\]"),
        (lambda x: ops.RiscWhile([x], lambda x: x.sum() > 0, lambda x: [x, x]), "must return what it takes"),
        (lambda x: ops.RiscWhile([x], np.any, abs, output_shapes=[[3, 2]]), "output_shapes"),
        (lambda x: ops.RiscWhile([x], np.any, abs, parallel_iterations=0), "parallel_iterations"),
    ],
)
def test_bad_input_is_named(run, function, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        run(function, X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: ops.RiscReshape(x, n), "shape decides a shape"),
        (lambda x, n: ops.RiscReshape(x, [n[0], -1]), "shape"),
        (lambda x, n: ops.RiscCondition(True, x, x[0], abs, abs), "branches must return the same"),
        (lambda x, n: ops.RiscScatter([[2]], x[:1], [2, 3]), r"indices\[0, 0\] = 2"),
    ],
)
def test_tracing_refuses_what_could_never_run(function, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        er.compile(function, X, np.array([3, 2]))
