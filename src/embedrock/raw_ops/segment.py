"""The 12 sparse segment ops: four forms for each of three combiners."""

from collections.abc import Callable
from typing import Any

from embedrock.arguments import flag
from embedrock.backends.protocol import Combiner
from embedrock.raw_ops.checks import raw_op
from embedrock.risc.checks import scalar
from embedrock.risc.graph import Tensor
from embedrock.risc.templates import named
from embedrock.segment.functions import reduce, spread, spread_sparsely


def _family(kind: str, combiner: Combiner, summary: str, total: int) -> list[Callable[..., Any]]:
    """Make a combiner's four ops. `total` is the result in their docstrings' examples, where the plain sum is 8."""

    def plain(data: Tensor, indices: Tensor, segment_ids: Tensor, sparse_gradient: bool = False) -> Tensor:
        """{summary}.

        Segment s holds the rows `data[indices[i]]` for which `segment_ids[i]` is s. An empty segment gives zeros.

        Args:
            data: Floats, `[rows, ...]`. A plain sum also takes integers.
            indices: An int32 or int64 vector of rows of `data`.
            segment_ids: A sorted int32 or int64 vector, with the segment of each index. It cannot be traced.
            sparse_gradient: Has no effect, because `er.grad` returns dense arrays.
        Returns:
            A new array in the dtype of `data`, with a row for each segment up to the last id.
        Raises:
            InvalidArgumentError: An id is out of range, `segment_ids` is not sorted, or the vectors differ in length.
        Example:
            >>> er.raw_ops.{name}([1.0, 2.0, 4.0], [0, 0, 1, 2], [0, 0, 0, 0])
            array([{total}.])
        """
        flag("sparse_gradient", sparse_gradient)
        return reduce(combiner, data, indices, segment_ids, None)

    def sized(
        data: Tensor, indices: Tensor, segment_ids: Tensor, num_segments: int, sparse_gradient: bool = False
    ) -> Tensor:
        """Compute `SparseSegment{kind}` with `num_segments` rows in the result. An empty segment gives zeros.

        Args:
            data, indices, sparse_gradient: As for `SparseSegment{kind}`.
            segment_ids: A sorted int32 or int64 vector, with the segment of each index.
            num_segments: The number of segments, a constant.
        Returns:
            A new array, `[num_segments, ...]`, in the dtype of `data`.
        Raises:
            InvalidArgumentError: An id is out of range, `segment_ids` is not sorted, or the vectors differ in length.
        Example:
            >>> er.raw_ops.{name}([1.0, 2.0, 4.0], [0, 0, 1, 2], [0, 0, 0, 0], 2)
            array([{total}., 0.])
        """
        flag("sparse_gradient", sparse_gradient)
        return reduce(combiner, data, indices, segment_ids, scalar("num_segments", num_segments))

    def gradient(grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int) -> Tensor:
        """Compute the gradient of `SparseSegment{kind}` with respect to `data`, which has `output_dim0` rows.

        The segment ids need not be sorted.

        Args:
            grad: The gradient of its result: floats, `[segments, ...]`.
            indices, segment_ids: Its int32 or int64 vectors.
            output_dim0: The number of rows of `data`, a constant.
        Returns:
            A new array, `[output_dim0, ...]`, in the dtype of `grad`. A row that no index names is zeros.
        Raises:
            InvalidArgumentError: An id is out of range, or the vectors differ in length.
        Example:
            >>> er.raw_ops.{name}([4.0], [0, 0, 2, 2], [0, 0, 0, 0], 3)
            array([{total}., 0., {total}.])
        """
        return spread(combiner, grad, indices, segment_ids, output_dim0)

    def sparse(grad: Tensor, indices: Tensor, segment_ids: Tensor, dense_output_dim0: int) -> tuple[Tensor, Tensor]:
        """Compute only the rows of `SparseSegment{kind}Grad` that `indices` names, and their numbers, ascending.

        Args:
            grad, segment_ids: As for `SparseSegment{kind}Grad`.
            indices: An int32 or int64 vector of rows of `data`. It cannot be traced.
            dense_output_dim0: The number of rows of `data`, a constant.
        Returns:
            The pair (the rows of the gradient, the distinct indices).
        Raises:
            InvalidArgumentError: An id is out of range, or the vectors differ in length.
        Example:
            >>> er.raw_ops.{name}([4.0], [2, 2, 0, 0], [0, 0, 0, 0], 3)
            (array([{total}., {total}.]), array([0, 2]))
        """
        return spread_sparsely(combiner, grad, indices, segment_ids, dense_output_dim0)

    forms: dict[str, Callable[..., Any]] = {"": plain, "WithNumSegments": sized, "Grad": gradient, "GradV2": sparse}
    fields = {"kind": kind, "summary": summary, "total": total}
    return [named(op, f"SparseSegment{kind}{form}", **fields) for form, op in forms.items()]


_OPS = [
    *_family("Sum", "sum", "Sum selected rows of `data` by segment", total=8),
    *_family("Mean", "mean", "Average selected rows of `data` by segment", total=2),
    *_family("SqrtN", "sqrtn", "Sum selected rows by segment, over the square root of each segment's size", total=4),
]
globals().update({op.__name__: raw_op(op) for op in _OPS})
__all__ = [op.__name__ for op in _OPS]
