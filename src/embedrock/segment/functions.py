"""The segment functions: their argument checks, in the order that makes the first fault the one reported."""

from collections.abc import Callable
from typing import Any

import numpy as np

from embedrock import dtypes
from embedrock.backends import device_of
from embedrock.backends.devices import DeviceArray, stand_in
from embedrock.backends.protocol import Combiner
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.risc.checks import index_tensor, scalar, tensor
from embedrock.risc.graph import Tensor, TensorType, Value
from embedrock.segment.ids import UNBOUNDED, Ids
from embedrock.segment.ops import SegmentOp, SegmentReduce, SegmentSpread


def sparse_segment_sum(data: Tensor, indices: Tensor, segment_ids: Tensor, num_segments: int | None = None) -> Tensor:
    """Row s is the sum of `data[indices[i]]` over the i with `segment_ids[i] == s`, or zeros if there are none.

    `segment_ids` are sorted. Without `num_segments`, the result ends at the last of them.
    """
    return reduce("sum", data, indices, segment_ids, num_segments)


def sparse_segment_mean(data: Tensor, indices: Tensor, segment_ids: Tensor, num_segments: int | None = None) -> Tensor:
    """As `sparse_segment_sum`, over the size of each segment."""
    return reduce("mean", data, indices, segment_ids, num_segments)


def sparse_segment_sqrt_n(
    data: Tensor, indices: Tensor, segment_ids: Tensor, num_segments: int | None = None
) -> Tensor:
    """As `sparse_segment_sum`, over the square root of the size of each segment."""
    return reduce("sqrtn", data, indices, segment_ids, num_segments)


def sparse_segment_sum_grad(grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int) -> Tensor:
    """The gradient of `sparse_segment_sum` for `data` of `output_dim0` rows. `segment_ids` need not be sorted."""
    return spread("sum", grad, indices, segment_ids, output_dim0)


def sparse_segment_mean_grad(grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int) -> Tensor:
    """The gradient of `sparse_segment_mean`, with the arguments of `sparse_segment_sum_grad`."""
    return spread("mean", grad, indices, segment_ids, output_dim0)


def sparse_segment_sqrt_n_grad(grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int) -> Tensor:
    """The gradient of `sparse_segment_sqrt_n`, with the arguments of `sparse_segment_sum_grad`."""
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
    """On a device, the same wait checks the ids."""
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
    """Only the rows of `spread` that `indices` names, ascending, and their numbers."""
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
    """`np.unique` with its inverse. Sorting plain keys is several times faster than the argsort that NumPy uses."""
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
    """If any is a device's tensor, all become buffers of that device."""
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
    """`settled` says that ids on a device have been checked."""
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
