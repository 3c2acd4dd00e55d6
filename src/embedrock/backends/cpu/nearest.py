"""Finds the items with the highest dot products, exactly. Scores stay in registers, unless they are among the best."""

import functools
import operator
from typing import Any

import numpy as np

from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.llvm import Array, Columns, Expr, Field, Kernel, Record, jit, kernel
from embedrock.backends.cpu.llvm.lanes import bit_mask, lowest_bit
from embedrock.backends.cpu.pool import current_pool
from embedrock.dtypes import float32, int32, int64

NO_ITEM = -1
_HEIGHT = 6  # items that are scored at once
_BLOCK_BYTES = 128 << 10  # of items, which stay in the cache while all the queries pass
_LEAST_TASK = 1 << 22  # multiply-adds
_EMPTY = -(2**63)


class _Search(Record):
    items, count, dim, queries, panels, top, tasks = (Field() for _ in range(7))
    heaps, limits, barred, bounds = (Field() for _ in range(4))


def nearest(
    queries: np.ndarray, items: np.ndarray, top: int, barred: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers and the scores of each query's `top` items, best first. Of equals, the first wins.

    `barred` is item numbers, and for each query the start and the stop of the ascending ones that it leaves out.
    Where items run out, there are `NO_ITEM` and NaN.
    """
    (rows, dim), items, pool, target = queries.shape, np.ascontiguousarray(items, float32), current_pool(), jit.host()
    lanes = target.vector_bytes // 4
    lanes *= 1 if rows <= lanes else 4 if target.has("avx512f") else 2
    padded = buffers.zeros((rows + -rows % lanes, dim), float32)
    padded[:rows] = queries
    panels = buffers.empty((len(padded) // lanes, dim, lanes), float32)
    panels[:] = padded.reshape(-1, lanes, dim).mT
    tasks = min(pool.threads, len(padded) * items.size // _LEAST_TASK + 1)
    heaps, limits = np.full((tasks, rows, top), _EMPTY), np.full((tasks, len(padded)), np.inf, float32)
    limits[:, :rows] = -np.inf
    numbers, bounds = (np.ascontiguousarray(x, int64) for x in barred or (np.empty(0), np.zeros((rows, 2))))
    arrays = {"items": items, "panels": panels, "heaps": heaps, "limits": limits, "barred": numbers, "bounds": bounds}
    addresses = {name: buffers.address_of(array) for name, array in arrays.items()}
    search = np.array(_Search.pack(count=len(items), dim=dim, queries=rows, top=top, tasks=tasks, **addresses))
    pool.run(_scan(lanes=lanes), buffers.address_of(search), tasks)

    keys = np.sort(np.hstack(list(heaps)))[:, : -top - 1 : -1]
    scores = _ordered((keys >> 32).astype(int32)).view(float32)
    return np.where(keys == _EMPTY, NO_ITEM, ~keys & 0xFFFFFFFF), np.where(keys == _EMPTY, np.nan, scores)


def _ordered(bits: Any) -> Any:
    """Convert a float's bits to an int32 that has the same order, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@kernel
def _scan(k: Kernel, address: Expr, task: Expr, thread: Expr, *, lanes: int) -> None:
    """Score one share of the items. A vector holds the scores of one item for many queries."""
    search = _Search(k, address)
    dim, items, padded = search.dim, Array(k, search.items, float32), (search.queries + lanes - 1) // lanes * lanes
    start, stop = (search.count * x // search.tasks for x in (task, task + 1))
    limits, scores = Array(k, search.limits, float32) + task * padded, Array(k, k.stack(4 * lanes * _HEIGHT), float32)
    block = (_BLOCK_BYTES // (4 * dim * _HEIGHT) + 1) * _HEIGHT
    with k.loop(start, stop, block) as first, k.loop(0, padded, lanes) as query:
        panel = Array(k, search.panels, float32) + query * dim
        with k.loop(first, k.min(first + block, stop), _HEIGHT) as item:
            sources = [items + k.min(item + i, stop - 1) * dim for i in range(_HEIGHT)]
            totals = [k.variable(k.constant(0, float32, lanes)) for _ in sources]
            with k.loop(0, dim) as inner:
                (sources[0] + _HEIGHT * (2 * dim + inner)).prefetch(Columns(0, 1))
                factors = panel[Columns(inner * lanes, lanes)]
                for source, total in zip(sources, totals, strict=True):
                    total.value = k.multiply_add(source[inner], factors, total.value)
            passes = [total.value > limits[Columns(query, lanes)] for total in totals]
            with k.when(bit_mask(functools.reduce(operator.or_, passes)) != 0, likely=False):
                for place, total in enumerate(totals):
                    scores[Columns(place * lanes, lanes)] = total.value
                with k.loop(0, k.min(stop - item, _HEIGHT)) as i:
                    left = k.variable(bit_mask(scores[Columns(i * lanes, lanes)] > limits[Columns(query, lanes)]))
                    with k.while_(lambda: left.value != 0):
                        lane = lowest_bit(left.value)
                        _offer(k, search, task, query + lane, item + i, scores[i * lanes + lane], limits)
                        left.value &= left.value - 1


def _offer(k: Kernel, search: _Search, task: Expr, query: Expr, item: Expr, score: Expr, limits: Array) -> None:
    """Put an item in the place of the worst in a query's heap, unless it is barred."""
    barred, bounds = Array(k, search.barred), Array(k, search.bounds) + 2 * query
    low, high = k.variable(bounds[0]), k.variable(bounds[1])
    with k.while_(lambda: low.value < high.value):
        middle = (low.value + high.value) >> 1
        with k.when(barred[middle] == item):
            low.value = high.value = -1
            k.break_()
        is_before = barred[middle] < item
        low.value, high.value = is_before.where(middle + 1, low.value), is_before.where(high.value, middle)
    with k.when(low.value >= 0):
        top, key = search.top, k.word(_ordered(score.view(int32))) << 32 | ~item & 0xFFFFFFFF
        heap, at = Array(k, search.heaps) + (task * search.queries + query) * top, k.variable(0)
        with k.while_(lambda: 2 * at.value + 1 < top):
            left, right = 2 * at.value + 1, k.min(2 * at.value + 2, top - 1)
            child = (heap[right] < heap[left]).where(right, left)
            with k.when(heap[child] >= key):
                k.break_()
            heap[at.value], at.value = heap[child], child
        heap[at.value] = key
        with k.when(heap[0] != _EMPTY):
            limits[query] = _ordered((heap[0] >> 32).astype(int32)).view(float32)
