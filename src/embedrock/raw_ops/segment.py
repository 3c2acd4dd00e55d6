"""The 12 sparse segment ops: four forms for each of three combiners."""

from collections.abc import Callable
from typing import Any

from embedrock.arguments import flag
from embedrock.backends.protocol import Combiner
from embedrock.raw_ops.checks import raw_op
from embedrock.risc.checks import scalar
from embedrock.risc.graph import Tensor
from embedrock.segment.functions import reduce, spread, spread_sparsely

__all__ = [
    f"SparseSegment{kind}{form}"
    for kind in ("Sum", "Mean", "SqrtN")
    for form in ("", "WithNumSegments", "Grad", "GradV2")
]


def _family(combiner: Combiner, meaning: str) -> list[Callable[..., Any]]:
    def plain(data: Tensor, indices: Tensor, segment_ids: Tensor, sparse_gradient: bool = False) -> Tensor:
        flag("sparse_gradient", sparse_gradient)  # er.grad returns dense arrays, so it changes nothing
        return reduce(combiner, data, indices, segment_ids, None)

    def sized(
        data: Tensor, indices: Tensor, segment_ids: Tensor, num_segments: int, sparse_gradient: bool = False
    ) -> Tensor:
        """The reduction with `num_segments` rows. A segment without members is zeros."""
        flag("sparse_gradient", sparse_gradient)
        return reduce(combiner, data, indices, segment_ids, scalar("num_segments", num_segments))

    def gradient(grad: Tensor, indices: Tensor, segment_ids: Tensor, output_dim0: int) -> Tensor:
        """The reduction's gradient, for `data` of `output_dim0` rows. The segment ids need not be sorted."""
        return spread(combiner, grad, indices, segment_ids, output_dim0)

    def sparse(grad: Tensor, indices: Tensor, segment_ids: Tensor, dense_output_dim0: int) -> tuple[Tensor, Tensor]:
        """The rows of the gradient that `indices` names, ascending, and those indices."""
        return spread_sparsely(combiner, grad, indices, segment_ids, dense_output_dim0)

    plain.__doc__ = f"Row s is {meaning}. Its members are `data[indices[i]]` where the sorted `segment_ids[i]` is s."
    return [plain, sized, gradient, sparse]


_OPS = [
    *_family("sum", "a segment's sum"),
    *_family("mean", "a segment's mean"),
    *_family("sqrtn", "a segment's sum over the square root of its size"),
]
for _name, _op in zip(__all__, _OPS, strict=True):
    _op.__name__ = _op.__qualname__ = _name
    globals()[_name] = raw_op(_op)
