"""The segment functions and their argument checks, which run in the order in which faults are reported."""

from collections.abc import Callable
from typing import Any

import numpy as np

from embedrock import arguments, dtypes
from embedrock.backends import device_of
from embedrock.backends.devices import DeviceArray, stand_in
from embedrock.backends.protocol import Combiner
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.risc.checks import index_tensor, scalar, tensor
from embedrock.risc.graph import Tensor, TensorType, Value
from embedrock.segment.ids import UNBOUNDED, Ids
from embedrock.segment.ops import SegmentOp, SegmentReduce, SegmentSpread


def sparse_segment_sum(
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    *,
    sparse_gradient: bool = False,
) -> Tensor:
    """Sum selected rows of `data` by segment.

    Row s of the result is the sum of `data[indices[i]]` over the i with `segment_ids[i] == s`, or zeros if there are
    none.

    Args:
        data: Integers or floats, `[rows, ...]`.
        indices: An int32 or int64 vector of rows of `data`.
        segment_ids: A sorted int32 or int64 vector, with the segment of each index.
        num_segments: The result's number of rows. By default, it ends at the last segment id.
        sparse_gradient: Has no effect, because `er.grad` returns dense arrays.
    Returns:
        A new array, `[num_segments, ...]`, in the dtype of `data`.
    Raises:
        InvalidArgumentError: An id is out of range, `segment_ids` is not sorted, or the two vectors differ in length.
            Traced `segment_ids` need `num_segments`.
    Example:
        >>> er.sparse_segment_sum(np.array([1.0, 2.0, 4.0]), [0, 2, 1], [0, 0, 2])
        array([5., 0., 2.])
    """
    arguments.flag("sparse_gradient", sparse_gradient)
    return reduce("sum", data, indices, segment_ids, num_segments)


def sparse_segment_mean(
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    *,
    sparse_gradient: bool = False,
) -> Tensor:
    """Average selected rows of `data` by segment: `sparse_segment_sum`, divided by the size of each segment.

    Args:
        data: Floats, `[rows, ...]`.
        indices, segment_ids, num_segments, sparse_gradient: As for `sparse_segment_sum`.
    Returns:
        A new array, `[num_segments, ...]`, in the dtype of `data`. An empty segment is zeros.
    Raises:
        InvalidArgumentError: As for `sparse_segment_sum`.
    Example:
        >>> er.sparse_segment_mean(np.array([1.0, 2.0, 4.0]), [0, 2, 1], [0, 0, 2])
        array([2.5, 0. , 2. ])
    """
    arguments.flag("sparse_gradient", sparse_gradient)
    return reduce("mean", data, indices, segment_ids, num_segments)


def sparse_segment_sqrt_n(
    data: Tensor,
    indices: Tensor,
    segment_ids: Tensor,
    num_segments: int | None = None,
    *,
    sparse_gradient: bool = False,
) -> Tensor:
    """Sum selected rows of `data` by segment, and divide by the square root of the size of each segment.

    Args:
        data: Floats, `[rows, ...]`.
        indices, segment_ids, num_segments, sparse_gradient: As for `sparse_segment_sum`.
    Returns:
        A new array, `[num_segments, ...]`, in the dtype of `data`. An empty segment is zeros.
    Raises:
        InvalidArgumentError: As for `sparse_segment_sum`.
    Example:
        >>> er.sparse_segment_sqrt_n(np.array([1.0, 2.0, 4.0]), [0, 0, 1, 2], [0, 0, 0, 0])
        array([4.])
    """
    arguments.flag("sparse_gradient", sparse_gradient)
    return reduce("sqrtn", data, indices, segment_ids, num_segments)


def sparse_segment_sum_grad(grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int) -> Tensor:
    """Compute the gradient of `sparse_segment_sum` with respect to `data`.

    Args:
        grad: The gradient of its result: floats, `[segments, ...]`.
        indices, segment_ids: Its int32 or int64 vectors. Here `segment_ids` need not be sorted.
        output_dim0: The number of rows of `data`.
    Returns:
        A new array, `[output_dim0, ...]`, in the dtype of `grad`. A row that no index names is zeros.
    Raises:
        InvalidArgumentError: An id is out of range, or the two vectors differ in length.
    Example:
        >>> er.sparse_segment_sum_grad(np.array([1.0, 10.0]), [0, 2, 2], [0, 0, 1], 3)
        array([ 1.,  0., 11.])
    """
    return spread("sum", grad, indices, segment_ids, output_dim0)


def sparse_segment_mean_grad(grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int) -> Tensor:
    """Compute the gradient of `sparse_segment_mean` with respect to `data`.

    Args:
        grad, indices, segment_ids, output_dim0: As for `sparse_segment_sum_grad`.
    Returns:
        A new array, `[output_dim0, ...]`, in the dtype of `grad`.
    Raises:
        InvalidArgumentError: As for `sparse_segment_sum_grad`.
    Example:
        >>> er.sparse_segment_mean_grad(np.array([1.0, 10.0]), [0, 2, 2], [0, 0, 1], 3)
        array([ 0.5,  0. , 10.5])
    """
    return spread("mean", grad, indices, segment_ids, output_dim0)


def sparse_segment_sqrt_n_grad(grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int) -> Tensor:
    """Compute the gradient of `sparse_segment_sqrt_n` with respect to `data`.

    Args:
        grad, indices, segment_ids, output_dim0: As for `sparse_segment_sum_grad`.
    Returns:
        A new array, `[output_dim0, ...]`, in the dtype of `grad`.
    Raises:
        InvalidArgumentError: As for `sparse_segment_sum_grad`.
    Example:
        >>> er.sparse_segment_sqrt_n_grad(np.array([1.0]), [0, 0, 1, 2], [0, 0, 0, 0], 3)
        array([1. , 0.5, 0.5])
    """
    return spread("sqrtn", grad, indices, segment_ids, output_dim0)


def reduce(combiner: Combiner, data: Any, indices: Any, segment_ids: Any, num_segments: Any) -> Tensor:
    allowed = dtypes.REAL if combiner == "sum" else dtypes.FLOATS
    data, indices, segment_ids = _operands("data", data, allowed, indices, segment_ids)
    if num_segments is not None:
        rows = _size("num_segments", num_segments)
        cause = f"num_segments = {rows}"
    else:
        rows = _count_segments(data, indices, segment_ids)
        cause = f"segment_ids[{segment_ids.size - 1}] = {rows - 1}"
    op = SegmentReduce(combiner, rows, must_ascend=True)
    return _call(op, cause, data, indices, segment_ids, settled=num_segments is None)


def _count_segments(data: Tensor, indices: Tensor, segment_ids: Tensor) -> int:
    """Return the last segment id plus one. On a device, the wait for that id also checks all the ids."""
    if isinstance(segment_ids, Value):
        raise InvalidArgumentError(
            "segment_ids decide the result's shape, so pass them as a constant, or pass num_segments."
        )
    if not len(segment_ids):
        return 0
    last = segment_ids[-1]
    if device := device_of(data):
        ids = Ids(indices, len(data), segment_ids, UNBOUNDED, must_ascend=True)
        (last,) = device.settle(ids.doubts(device), last)
    return max(int(last) + 1, 0)


def spread(combiner: Combiner, grad: Any, indices: Any, segment_ids: Any, output_dim0: Any) -> Tensor:
    operands, rows = _operands("grad", grad, dtypes.FLOATS, indices, segment_ids), _size("output_dim0", output_dim0)
    return _call(SegmentSpread(combiner, rows, must_ascend=False), f"output_dim0 = {rows}", *operands)


def spread_sparsely(combiner: Combiner, grad: Any, indices: Any, segment_ids: Any, bound: Any) -> tuple[Tensor, Tensor]:
    """Compute only the rows of the gradient that `indices` names. Return them and their row numbers, ascending."""
    grad, indices, segment_ids = _operands("grad", grad, dtypes.FLOATS, indices, segment_ids)
    bound = _size("dense_output_dim0", bound)
    if isinstance(indices, Value):
        raise InvalidArgumentError("indices decide the result's shape, so they must be a constant.")
    ids = Ids(indices, bound, segment_ids, grad.shape[0], must_ascend=False)
    if device := device_of(grad):
        padded, places, count = device.unique(indices)
        (rows,) = device.settle(ids.doubts(device)[::-1], count)  # here a fault in `indices` is named first
        unique = padded[:rows].copy().tensor
    else:
        ids.check_indices()
        unique, places = _unique(indices)
    op = SegmentSpread(combiner, len(unique), must_ascend=False)
    return _call(op, "indices", grad, places, segment_ids, settled=True), unique


def _unique(indices: np.ndarray) -> tuple[Tensor, Tensor]:
    """Compute `np.unique` with its inverse. Sorting packed keys is several times faster than NumPy's argsort."""
    shift = len(indices).bit_length()
    if not indices.size or int(indices.max()) >> 63 - shift:
        return np.unique(indices, return_inverse=True)
    keys = indices.astype(np.int64) << shift | np.arange(len(indices))
    keys.sort()
    ordered = keys >> shift
    is_new = np.append(True, ordered[1:] != ordered[:-1])
    places = np.empty(len(indices), np.int64)
    places[keys & (1 << shift) - 1] = np.cumsum(is_new) - 1
    return ordered[is_new].astype(indices.dtype), places


def _operands(name: str, x: Any, allowed: frozenset[DType], indices: Any, segment_ids: Any) -> tuple[Tensor, ...]:
    """Check the three array arguments. If any is a device's tensor, all become buffers of that device."""
    x = _checked(tensor, name, x, allowed)
    indices = _checked(index_tensor, "indices", indices, 1)
    segment_ids = _checked(index_tensor, "segment_ids", segment_ids, 1)
    if x.ndim == 0:
        raise InvalidArgumentError(f"{name} is {TensorType.of(x)}, but must have rank 1 or more.")
    if indices.shape != segment_ids.shape:
        raise InvalidArgumentError(f"There are {indices.size} indices but {segment_ids.size} segment_ids.")
    operands = x, indices, segment_ids
    if DeviceArray not in (kinds := set(map(type, operands))):
        return operands
    if any(issubclass(kind, Value) for kind in kinds):
        raise InvalidArgumentError("A traced function cannot hold a device's tensor. Pass it as an argument.")
    return tuple(map(next(filter(None, map(device_of, operands))).place, operands))


def _checked(check: Callable[..., Tensor], name: str, x: Any, expected: Any) -> Tensor:
    if type(x) is np.ndarray or (device := device_of(x)) is None or type(x := device.adopt(x)) is not DeviceArray:
        return check(name, x, expected)
    check(name, stand_in(x), expected)
    return x


def _size(name: str, x: Any) -> int:
    if (size := scalar(name, x)) < 0:
        raise InvalidArgumentError(f"{name} = {size} is negative.")
    return size


def _call(
    op: SegmentOp, cause: str, x: Tensor, indices: Tensor, segment_ids: Tensor, *, settled: bool = False
) -> Tensor:
    """Run or trace `op`.

    `cause` names what sized the result. `settled` means that ids on a device are already checked.
    """
    try:
        TensorType(x.dtype, (op.rows, *x.shape[1:])).check_fits(cause)
    except InvalidArgumentError:
        if not isinstance(indices, Value) and not isinstance(segment_ids, Value):
            op.ids(x.shape[0], indices, segment_ids).check()  # a bad id is the likelier cause
        raise
    if (device := device_of(x)) is None:
        return op(x, indices, segment_ids)
    if not settled:
        device.settle(op.doubts(device, x, indices, segment_ids))
    return op.queue(device, x, indices, segment_ids).tensor
