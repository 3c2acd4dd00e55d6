"""The gradient of a lookup with respect to its per-id weights. It walks the rows as the lookup did."""

import operator

from embedrock.backends.cpu.drivers import data_of
from embedrock.backends.cpu.llvm import Array, Expr, Kernel, Rows, cold_kernel, kernel
from embedrock.backends.cpu.pool import parallel_for
from embedrock.backends.cpu.sparse.bags import BagWalk, Divisor
from embedrock.backends.cpu.sparse.chunks import Call, split_or_return
from embedrock.backends.cpu.sparse.lookup import gatherer
from embedrock.backends.cpu.sparse.records import Chunk, Layout, RouteRecord
from embedrock.backends.protocol import Combiner, Format
from embedrock.backends.rule import Rule
from embedrock.dtypes import DType


@cold_kernel
def drive(k: Kernel, address: Expr) -> None:
    """The call's first matrix is the gradient. After it comes a vector of zeros for each part, to be filled."""
    call = Call(k, address)
    split_or_return(k, call)
    parallel_for(k, call.pool, _run_chunk(), call.address, call.chunk_count)


@cold_kernel
def _run_chunk(k: Kernel, address: Expr, number: Expr, thread: Expr) -> None:
    call = Call(k, address)
    chunk = call.chunk(number)
    route = RouteRecord(k, chunk.route)
    k.call(route.combine, chunk.address, data_of(k, call.matrix(1 + route.part).array))


@kernel
def differentiate(
    k: Kernel,
    address: Expr,
    out: Expr,
    *,
    layout: Layout,
    format: Format,
    combiner: Combiner,
    transform: Rule | None,
    dtype: DType,
) -> None:
    """Write the gradient of each weight of a chunk. For a sum, it is the product of the row with the bag's gradient."""
    chunk = Chunk(k, address)
    walk, gradients = BagWalk(k, chunk, format), Rows(k, chunk.matrix, chunk.stride, dtype)
    gather, slopes, weights = gatherer(k, chunk, walk, layout, transform), Array(k, out, dtype), walk.weights
    assert weights is not None
    divisor = None if combiner == "sum" else Divisor(k, combiner, dtype, weights)
    with walk.bags() as (bag, first, last):
        total = k.variable(k.constant(0, dtype))
        if divisor:
            divisor.reset()
        with walk.positions(first, last) as i, walk.if_used(i) as id:
            product = k.variable(k.constant(0, dtype))
            for columns in k.tiles(layout.dim, dtype):
                product.value += (gather(i, id, columns) * gradients[bag][columns]).reduce(operator.add)
            slopes[i] = product.value
            if divisor:
                divisor.add(i)
                total.value += product.value * weights[i]
        if divisor:  # the quotient rule
            by = divisor.value
            with walk.positions(first, last) as i, walk.if_used(i):
                share = total.value / by if combiner == "mean" else total.value / by * (weights[i] / by)
                slopes[i] = (by == 0).where(0, (slopes[i] - share) / by)
