"""The kernel that scans gradients and weights for NaN and infinity."""

import triton
import triton.language as tl

from embedrock.backends.cuda.kernels.records import (
    BAD_BAGS,
    DIM,
    MATRIX_WORDS,
    NOT_FINITE,
    ROWS,
    VALUES,
    VALUES_STRIDE,
    pointer,
)


@triton.jit
def check_finite(matrices, status, LANES: tl.constexpr):
    """Set `status` if an element is not finite, unless `check_bags` has already set it."""
    matrix, status = pointer(matrices) + tl.program_id(1) * MATRIX_WORDS, pointer(status)
    values, dim = pointer(tl.load(matrix + VALUES), tl.float32), tl.load(matrix + DIM)
    count, gap = tl.load(matrix + ROWS) * dim, tl.load(matrix + VALUES_STRIDE) - dim
    first, faults = tl.program_id(0).to(tl.int64) * LANES, tl.full((LANES,), 0, tl.int32)
    while first < count:
        elements = first + tl.arange(0, LANES)
        places = elements
        if gap != 0:
            places += elements // dim * gap
        x = tl.load(values + places, mask=elements < count, other=0)
        faults |= tl.where(tl.abs(x) < float("inf"), 0, 1)
        first += tl.num_programs(0) * LANES
    if (tl.max(faults) != 0) & (tl.load(status) != BAD_BAGS):
        tl.store(status, NOT_FINITE)
