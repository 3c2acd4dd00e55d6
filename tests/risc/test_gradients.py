"""Every gradient, and the gradient of that, against central differences in float64."""

import numpy as np
import pytest

import embedrock as er
from embedrock import raw_ops, risc
from embedrock.risc.graph import Op
from embedrock.risc.ops import elementwise
from embedrock.risc.tracing import trace

STEP = 1e-6  # truncation is about STEP² and rounding about 1e-16 / STEP, both far below the tolerance
IMAGE = (2, 5, 6, 2)


def complex_of(x):
    return risc.bitcast(x, np.complex128)


def well_conditioned(a):
    return a + 4 * np.eye(a.shape[-1])


def branch(pred):
    return lambda x, y: raw_ops.RiscCondition(
        pred(x), x, y, lambda a: risc.exp(a) * y.sum(), lambda b: b[1:] * b[:3] * x
    )


UNARY = "abs ceil cos erf exp expm1 floor log log1p negative relu rsqrt sigmoid sign sin softplus sqrt square tanh"
BINARY = "add divide floor_divide fmod maximum minimum multiply power remainder subtract"
CASES = {
    **{name: (getattr(risc, name), (2, 3)) for name in UNARY.split()},
    **{
        f"{name} of negatives": (lambda x, name=name: getattr(risc, name)(-x), (4,))
        for name in ("abs", "relu", "softplus")
    },
    **{name: (getattr(risc, name), (2, 1, 3), (4, 1)) for name in BINARY.split()},
    **{
        name: (lambda x, name=name: getattr(risc, name)(x, (0, 2)), (2, 3, 4)) for name in ("sum", "mean", "max", "min")
    },
    "where": (lambda x, y: risc.where(x > y, x * y, y), (2, 3), (3,)),
    "clip": (lambda x: risc.clip(x, 0.8, 1.2), (9,)),
    "broadcast_to": (lambda x: risc.broadcast_to(x, (2, 3, 4)), (3, 1)),
    "transpose": (lambda x: x.transpose(2, 0, 1).reshape(4, -1), (2, 3, 4)),
    "subscript": (lambda x: x[1, None, ::-2, 1:], (2, 5, 4)),
    "split": (lambda x: (parts := risc.split(x, [1, 3], 1))[0] * parts[1] + parts[2], (2, 5)),
    "overlapping slices": (lambda x: x[:3] * x[2:] + x[1:4], (5,)),
    "concatenate": (lambda x, y: risc.concatenate([x, y, x], 1), (2, 3), (2, 1)),
    "tile": (lambda x: risc.tile(x, (2, 1, 2)), (2, 3)),
    "pad": (lambda x, fill: risc.pad(x, [[1, 0], [2, 1]], constant_values=fill), (2, 3), ()),
    "take": (lambda x: risc.take(x, [[2, 0], [2, 2]], 1), (2, 3, 2)),
    "take in batches": (lambda x: risc.take(x, [[2, 2], [0, 1]], 2, batch_dims=1), (2, 2, 3, 2)),
    "scatter": (lambda x: risc.scatter([[1, 0], [0, 2], [1, 0]], x, (2, 3, 2)), (3, 2)),
    "sort": (lambda x: risc.sort(x, 0), (4, 3)),
    "sort descending": (lambda x: risc.sort(x, descending=True), (2, 5)),
    "matmul": (risc.matmul, (2, 1, 3, 4), (3, 4, 2)),
    "matmul of transposes": (lambda x, y: x.T @ y.T, (3, 2), (4, 3)),
    "matmul of vectors": (lambda x, y, z: x @ y @ z, (3,), (2, 3, 4), (4,)),
    "cholesky": (lambda a: risc.cholesky(well_conditioned(a)), (2, 4, 4)),
    **{
        f"triangular solve {lower=} {adjoint=}": (
            lambda a, b, lower=lower, adjoint=adjoint: raw_ops.RiscTriangularSolve(
                well_conditioned(a), b, lower, adjoint
            ),
            (3, 3),
            (2, 3, 2),
        )
        for lower in (True, False)
        for adjoint in (True, False)
    },
    "fft": (lambda x: risc.real(spectrum := risc.fft(complex_of(x))) * risc.imag(spectrum), (2, 5, 2)),
    "fft of reals": (lambda x: risc.imag(risc.fft(x)), (6,)),
    "conv": (lambda x, f: risc.conv2d(x, f, dilations=(2, 1)), IMAGE, (2, 3, 2, 3)),
    "conv with padding": (lambda x, f: risc.conv2d(x, f, strides=(2, 3), padding="SAME"), IMAGE, (3, 4, 2, 1)),
    "max pool": (lambda x: risc.max_pool(x, (2, 3), strides=(1, 2), padding="SAME"), IMAGE),
    "avg pool": (lambda x: risc.avg_pool(x, 3, strides=2, padding="SAME"), IMAGE),
    "pool in NCHW": (lambda x: raw_ops.RiscPool(x, [1, 1, 5, 2], [1, 1, 1, 1], "AVG", "NCHW"), IMAGE),
    "condition that holds": (branch(lambda x: x.sum() > 0), (3,), (4,)),
    "condition that fails": (branch(lambda x: x.sum() < 0), (3,), (4,)),
    "condition with two results": (
        lambda x: risc.multiply(*risc.cond(x[0] > 0, lambda: (x * x, risc.sin(x)), lambda: (x, x))),
        (3,),
    ),
}


def assert_gradient_matches_differences(function, arrays, gradient):
    for array, claimed in zip(arrays, gradient, strict=True):
        differences = np.empty_like(array)
        for i in np.ndindex(array.shape):
            middle, values = array[i], []
            for offset in (STEP, -STEP):
                array[i] = middle + offset
                values.append(function(arrays))
            array[i] = middle
            differences[i] = (values[0] - values[1]) / (2 * STEP)
        np.testing.assert_allclose(
            claimed, differences, rtol=1e-5, atol=1e-6 * max(abs(function(arrays)), 1), strict=True
        )


def scalar_case(name):
    """A scalar that depends, not linearly, on every element of the case's result."""
    function, *shapes = CASES[name]
    random = np.random.default_rng(0)
    arrays = [random.uniform(0.5, 1.5, shape) for shape in shapes]
    phases = random.normal(size=function(*arrays).shape)
    return lambda arrays: risc.sin(function(*arrays) + phases).sum(), arrays


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    loss, arrays = scalar_case(name)
    gradient = er.grad(loss)(arrays)
    assert_gradient_matches_differences(loss, arrays, gradient)
    for compiled, direct in zip(er.compile(er.grad(loss), arrays)(arrays), gradient, strict=True):
        np.testing.assert_allclose(compiled, direct, rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_gradients_of_gradients_match_finite_differences(name):
    loss, arrays = scalar_case(name)

    def slope(arrays):
        return sum(risc.sin(part).sum() for part in er.grad(loss)(arrays))

    fast_slope = er.compile(slope, arrays, device="reference")
    assert_gradient_matches_differences(fast_slope, arrays, er.grad(slope)(arrays))


def test_the_cases_reach_every_op_that_has_a_gradient():
    def descendants(kind):
        return {kind}.union(*map(descendants, kind.__subclasses__()))

    ops = set()
    for loss, arrays in map(scalar_case, CASES):
        graph = trace(lambda *xs, f=loss: [f(xs), *er.grad(f)(xs)], *map(risc.graph.TensorType.of, arrays))
        ops |= {op if isinstance(op, elementwise.Elementwise) else type(op) for _, op in graph.nodes}
    kinds = {
        kind for kind in descendants(Op) if kind.__module__.startswith("embedrock.risc") and kind.vjp is not Op.vjp
    }
    table = {op for op in vars(elementwise).values() if isinstance(op, elementwise.Elementwise) and op.partials}
    assert (kinds | table) - ops == {elementwise.Elementwise, risc.ops.layout.StopGradient}


def test_gradients_have_the_nesting_and_dtypes_of_their_arguments():
    parameters = {"layers": [(np.ones(2, np.float16), np.float32(3))], "unused": np.ones((2, 2))}

    def loss(scale, parameters):
        ((w, b),) = parameters["layers"]
        return scale * (w.sum() * b), {"b": b}

    (value, aux), (by_scale, gradients) = er.value_and_grad(loss, (0, 1), has_aux=True)(2.0, parameters)
    assert (value, aux, by_scale) == (12, {"b": 3}, 6)
    np.testing.assert_equal(gradients, {"layers": [([6, 6], 4)], "unused": np.zeros((2, 2))})
    assert [part.dtype for part in gradients["layers"][0]] == [np.float16, np.float32]


def test_an_inner_gradient_treats_what_it_closes_over_as_constant():
    assert er.grad(lambda x: x * er.grad(lambda y: x + y)(x))(3.0) == 1
    assert er.grad(lambda x: er.grad(lambda y: x * y * y)(x))(3.0) == 12


def test_stop_gradient_cuts_the_path():
    assert er.grad(lambda x: x * risc.stop_gradient(x))(3.0) == 3


def test_the_unchosen_side_of_a_branch_gives_no_nan():
    assert er.grad(lambda x: risc.cond(x > 0, risc.sqrt, risc.negative, x))(-4.0) == -1


def test_softplus_has_slope_one_half_at_zero():
    assert er.grad(risc.softplus)(0.0) == 0.5


def doubled_until_large(x):
    return risc.while_loop(lambda x: x < 100, lambda x: 2 * x, x)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (doubled_until_large, 1.0, "while has no gradient"),
        (lambda x: risc.bitcast(risc.bitcast(x, np.int64), np.float64), 1.0, "bitcast from int64 to float64 has no"),
        (lambda x: x, np.ones(2), r"float scalar, but returned float64\[2\]"),
        (lambda x: (x, x), 1.0, "has_aux"),
        (lambda x: x * 1.0, 1, "only floats have gradients"),
    ],
)
def test_what_has_no_gradient_is_a_clear_error(function, argument, message):
    with pytest.raises(er.InvalidArgumentError, match=message):
        er.grad(function)(argument)


def test_a_branch_may_hold_a_loop_that_is_off_the_differentiated_path():
    gradient = er.grad(lambda x, y: risc.cond(x > 0, lambda: x * doubled_until_large(y), lambda: x))
    assert er.compile(gradient, *np.ones(2))(*np.ones(2)) == 128


def test_equal_gradients_are_separate_arrays():
    gradients = er.grad(lambda xs: risc.exp(xs[0] + xs[1] + xs[2].T).sum())([np.zeros((2, 2))] * 3)
    gradients[0] += 1
    gradients[1] += 2
    assert [gradient[0, 1] for gradient in gradients] == [2, 3, 1]


def test_a_loop_off_the_differentiated_path_is_no_obstacle():
    assert er.grad(lambda x: x * doubled_until_large(risc.stop_gradient(x)))(1.0) == 128
