"""Our own kernel for a tile of a float32 matrix product.

A model's products are tall, with sides of a few hundred, or tiny and batched. BLAS repacks both operands of every tile.
This kernel reads `a` in place and packs only a narrow panel of `b`, which makes it about 1.3 times as fast.
"""

from embedrock.backends.cpu.dense.tiles import Matrix, Tile
from embedrock.backends.cpu.llvm import CACHE_LINE, Array, Columns, Expr, Kernel, Rows, kernel
from embedrock.backends.cpu.llvm.strided import transpose
from embedrock.backends.cpu.llvm.target import Target
from embedrock.dtypes import float32, int32

PANEL_DEPTH = 1024  # a panel stays in the second-level cache, and each further layer is another pass over c
CROWDED_STRIDE, CROWDED_DEPTH = 1024, 256  # at a stride of 4096 bytes, the full depth is 30% slower
PREFETCH_STEPS = 10  # along the depth; it makes a product with a column-major `a` 10 to 16% faster
PREFETCH_ROWS = 32  # of b while it is packed, where a step is too short to hide a miss
ITEM = float32.itemsize


def suits(target: Target) -> bool:
    """Return whether the kernel has been measured on this kind of processor."""
    return target.has("avx2") and target.has("fma")


def _block_heights(target: Target) -> dict[int, int]:
    """Map each width of a block of c, in vectors, to the height at which the block about fills the registers."""
    return {4: 6, 3: 8, 2: 8, 1: 8} if target.has("avx512f") else {2: 6, 1: 8}


@kernel
def gemm_tile(k: Kernel, context: Expr, task: Expr, thread: Expr, *, is_plain: bool) -> None:
    """Compute one tile. With `is_plain`, `b` is row-major and tiles are whole panels wide, so far less is compiled."""
    tile, lanes, heights = Tile(k, context, task), _lanes(k), _block_heights(k.target)
    if is_plain:
        heights = {max(heights): heights[max(heights)]}
    widest = max(heights) * lanes
    panel = Rows(k, k.stack((PANEL_DEPTH + lanes) * widest * ITEM), widest * ITEM, float32)
    with (
        tile.matrices() as (a, b, c),
        k.loop(0, tile.depth, thickness := _thickness(k, a, tile.depth)) as inner,
        k.loop(0, tile.width, widest) as column,
    ):
        depth, width = k.min(thickness, tile.depth - inner), k.min(widest, tile.width - column)
        _pack(k, b.at(inner, column), depth, width, panel, is_plain)
        for vectors, height in heights.items():
            with k.when((width + lanes - 1) // lanes == vectors), k.loop(0, tile.height, height) as first:
                # Rows past the end repeat the last one, so that a remainder needs no kernel of its own.
                rows = [k.min(first + i, tile.height - 1) for i in range(height)]
                targets = [Array(k, c.at(row, column).address, float32) for row in rows]
                _block(k, [a.at(row, inner) for row in rows], panel, targets, vectors, depth, width, adds=inner != 0)


def _thickness(k: Kernel, a: Matrix, depth: Expr) -> Expr:
    """Cut the depth into equal layers, which are thin if the columns of `a` compete for a few sets of the cache."""
    most = (a.column_stride % CROWDED_STRIDE == 0).where(k.constant(CROWDED_DEPTH), PANEL_DEPTH)
    layers = (depth + most - 1) // most
    return (depth + layers - 1) // layers


def _pack(k: Kernel, b: Matrix, depth: Expr, width: Expr, panel: Rows, is_row_major: bool) -> None:
    """Copy `b[:depth, :width]` into the rows of `panel`."""
    lanes = _lanes(k)
    with k.when(b.column_stride == ITEM), k.loop(0, depth) as row, k.loop(0, width, lanes) as column:
        columns = Columns(column, lanes)
        Array(k, b.at(row + PREFETCH_ROWS, 0).address, float32).prefetch(columns, level=2)
        panel[row][columns] = Array(k, b.at(row, 0).address, float32).load(columns, _first(k, width - column))
    if is_row_major:
        return
    with k.when(b.column_stride != ITEM), k.loop(0, width, lanes) as column, k.loop(0, depth, lanes) as row:
        sources = [Array(k, b.at(0, k.min(column + i, width - 1)).address, float32) for i in range(lanes)]
        for source in sources:
            Array(k, source.address + lanes * b.column_stride, float32).prefetch(Columns(row, 1), level=2)
        inside = _first(k, depth - row)
        for i, vector in enumerate(transpose([source.load(Columns(row, lanes), inside) for source in sources])):
            panel[row + i][Columns(column, lanes)] = vector


def _block(
    k: Kernel, a: list[Matrix], panel: Rows, c: list[Array], vectors: int, depth: Expr, width: Expr, *, adds: Expr
) -> None:
    """Compute a few rows of c in registers. If `adds` is true, add to what c already holds."""
    lanes = _lanes(k)
    columns = [Columns(lanes * j, lanes) for j in range(vectors)]
    masks = [None] * (vectors - 1) + [_first(k, width - lanes * (vectors - 1))]
    totals = [[k.variable(k.constant(0, float32, lanes)) for _ in columns] for _ in c]
    cells = [(row, *cell) for row, own in zip(c, totals, strict=True) for cell in zip(columns, masks, own, strict=True)]
    with k.when(adds):
        for row, where, mask, total in cells:
            total.value = row.load(where, mask)
    for row, where, _, _ in cells:
        row.prefetch(where, write=True)

    # Prefetch the next rows of `a`. They follow these if it is row-major, and are on the next cache line otherwise.
    by_rows = a[0].column_stride == ITEM
    ahead = a[0].address + by_rows.where(len(a) * a[0].row_stride, CACHE_LINE)
    pace = by_rows.where(len(a) * ITEM, a[0].column_stride)
    step = a[0].column_stride >> 2  # in elements
    with k.loop(0, depth) as inner:
        Array(k, ahead + inner * pace, float32).prefetch(Columns(0, 1), level=2)
        Array(k, a[-1].at(0, inner + PREFETCH_STEPS).address, float32).prefetch(Columns(0, 1))
        factors = [panel[inner][where] for where in columns]
        for source, own in zip(a, totals, strict=True):
            element = Array(k, source.address, float32)[inner * step]
            for factor, total in zip(factors, own, strict=True):
                total.value = k.multiply_add(element, factor, total.value)
    for row, where, mask, total in cells:
        row.store(where, total.value, mask)


def _lanes(k: Kernel) -> int:
    return k.target.vector_bytes // ITEM


def _first(k: Kernel, count: Expr) -> Expr:
    """Return a mask of the first `count` lanes."""
    return k.iota(_lanes(k), int32) < count.astype(int32)
