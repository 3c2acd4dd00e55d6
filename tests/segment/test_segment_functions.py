import numpy as np
import pytest
import torch

import embedrock as er
from embedrock.backends import get_backend
from embedrock.segment.ops import SegmentReduce, SegmentSpread

KINDS = ["sum", "mean", "sqrt_n"]


def large_case(ids=70_000, rows=30_000, segments=9000, dim=24):
    """Enough ids for several blocks and jobs, with empty segments at both ends."""
    rng = np.random.default_rng(0)
    data = rng.standard_normal((rows, dim), np.float32)
    return data, rng.integers(rows, size=ids), np.sort(rng.integers(3, segments - 3, size=ids)), segments


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_large_reduction_and_its_gradient_match_torch(mode):
    data, indices, segment_ids, segments = large_case()
    weight = torch.tensor(data, requires_grad=True)
    offsets = torch.tensor(np.searchsorted(segment_ids, np.arange(segments)))
    expected = torch.nn.functional.embedding_bag(torch.tensor(indices), weight, offsets, mode=mode)
    expected.backward(expected.detach())

    result = getattr(er, f"sparse_segment_{mode}")(data, indices, segment_ids, segments)
    gradient = getattr(er, f"sparse_segment_{mode}_grad")(result, indices, segment_ids, len(data))

    np.testing.assert_allclose(result, expected.detach(), atol=1e-5)  # a few float32 roundings of values near 10
    np.testing.assert_allclose(gradient, weight.grad, atol=2e-5)


@pytest.mark.parametrize("op", [SegmentReduce("sqrtn", 9000, True), SegmentSpread("sqrtn", 30_000, False)])
def test_the_back_ends_agree(op):
    data, indices, segment_ids, _ = large_case()
    cpu, reference = (op.run(get_backend(name), data, indices, segment_ids) for name in ("cpu", "reference"))
    np.testing.assert_allclose(cpu, reference, atol=1e-5)


@pytest.mark.parametrize("position", [1, 16_383, 16_384, 16_385, 69_999])
def test_disorder_is_found_wherever_it_is(position):
    data, indices, segment_ids, segments = large_case()
    segment_ids[position] = segment_ids[position - 1] - 1
    with pytest.raises(er.InvalidArgumentError, match=rf"segment_ids\[{position}\]"):
        er.sparse_segment_sum(data, indices, segment_ids, segments)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gradient", [False, True])
def test_gradients_match_finite_differences(kind, gradient):
    function = getattr(er, f"sparse_segment_{kind}" + "_grad" * gradient)
    segment_ids = [3, 0, 3, 1, 0] if gradient else [0, 0, 1, 3, 3]
    x = np.random.default_rng(0).standard_normal((4, 3))

    def loss(x):
        return er.risc.sum(er.risc.sin(function(x, [2, 0, 2, 1, 2], segment_ids, 5)))

    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    expected = np.reshape([(loss(x + step) - loss(x - step)) / 2e-6 for step in steps], x.shape)
    np.testing.assert_allclose(er.grad(loss)(x), expected, atol=1e-8)
    np.testing.assert_allclose(er.compile(er.grad(loss), x)(x), expected, atol=1e-8)


def test_a_program_checks_its_ids_on_every_run():
    data, ids = np.ones((3, 2), np.float32), np.array([0, 1])
    program = er.compile(lambda *args: er.sparse_segment_sum(*args, num_segments=2), data, ids, ids)
    with pytest.raises(er.InvalidArgumentError, match=r"indices\[1\] = 3 is not in \[0, 3\)"):
        program(data, np.array([0, 3]), ids)
    with pytest.raises(er.InvalidArgumentError, match="pass num_segments"):
        er.compile(er.sparse_segment_sum, data, ids, ids)


@pytest.mark.parametrize("view", [np.s_[::2, :], np.s_[::-1, :], np.s_[:, ::2], np.s_[:, 1:4]])
def test_strided_and_read_only_inputs_give_the_same_result(view):
    data = np.arange(60, dtype=np.float32).reshape(10, 6)[view]
    data.flags.writeable = False
    ids = np.array([0, 9, 2, 9, 2, 9, 4, 9])[::2]
    np.testing.assert_array_equal(er.sparse_segment_sum(data, ids, [0, 0, 1, 1]), data[ids].reshape(2, 2, -1).sum(1))


def test_empty_segments_and_a_huge_bound_cost_nothing():
    result = er.sparse_segment_sum(np.int8([5, 7]), [0, 1], [3, 2**31 + 1])
    assert (result.shape, result[3], result[-1], result[-2]) == ((2**31 + 2,), 5, 7, 0)
    rows, indices = er.raw_ops.SparseSegmentSumGradV2(np.float32([1, 2]), [2**62, 5, 2**62], [0, 0, 1], 2**63 - 1)
    assert (rows.tolist(), indices.tolist()) == ([1, 3], [5, 2**62])


@pytest.mark.parametrize("kind", KINDS)
def test_sparse_gradient_is_accepted_and_changes_nothing(kind):
    function, arguments = getattr(er, f"sparse_segment_{kind}"), large_case(ids=20, rows=9, segments=9, dim=2)
    np.testing.assert_array_equal(function(*arguments, sparse_gradient=True), function(*arguments))
    with pytest.raises(er.InvalidArgumentError, match="sparse_gradient"):
        function(*arguments, sparse_gradient="yes")
