"""Makes offsets from sorted segment ids, and recognises offsets that give every bag one id."""

import array
import operator

import numpy as np

from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Expr, Field, Function, Kernel, Record, kernel
from embedrock.backends.cpu.pool import current_pool
from embedrock.backends.protocol import RejectedBags
from embedrock.dtypes import DType, int64

BLOCK_IDS = 16384


class _Job(Record):
    rejected = Field()
    ids = Field()
    id_count = Field()
    offsets = Field()
    bags = Field()


def _passes(function: Function, ids: int, id_count: int, offsets: np.ndarray) -> bool:
    """Run a kernel on each block of `id_count` positions, and say whether none rejected its block."""
    job = array.array("q", (0, ids, id_count, address_of(offsets), len(offsets) - 1))
    current_pool().run(function, job.buffer_info()[0], id_count // BLOCK_IDS + 1)
    return not job[0]


def counts_up(offsets: np.ndarray) -> bool:
    return _passes(_compare(dtype=offsets.dtype), 0, len(offsets), offsets)


@kernel
def _compare(k: Kernel, address: Expr, block: Expr, thread: Expr, *, dtype: DType) -> None:
    job, lanes = _Job(k, address), k.target.vector_bytes // 8
    offsets, differences = Array(k, job.offsets, dtype), k.variable(k.constant(0, lanes=lanes))
    for columns, mask in k.strips(block * BLOCK_IDS, k.min((block + 1) * BLOCK_IDS, job.id_count), lanes):
        difference = k.word(offsets.load(columns, mask)) ^ k.iota(lanes) + columns.start
        differences.value |= difference if mask is None else mask.where(difference, 0)
    with k.when(differences.value.reduce(operator.or_) != 0):
        job.rejected = 1


def offsets_of(segment_ids: np.ndarray, count: int) -> np.ndarray:
    offsets = buffers.empty((count + 1,), int64)
    if not _passes(_fill(dtype=segment_ids.dtype), address_of(segment_ids), len(segment_ids), offsets):
        raise RejectedBags
    return offsets


@kernel
def _fill(k: Kernel, address: Expr, block: Expr, thread: Expr, *, dtype: DType) -> None:
    job = _Job(k, address)
    ids, offsets, bags = Array(k, job.ids, dtype), Array(k, job.offsets), job.bags
    begin, end = block * BLOCK_IDS, k.min((block + 1) * BLOCK_IDS, job.id_count)

    def read(i: Expr, least: Expr | int) -> Expr:
        id = k.word(ids[i])
        with k.when(~id.below(bags) | (id < least) | (job.rejected != 0), likely=False):
            job.rejected = 1
            k.return_()
        return id

    previous = k.variable(-1)
    with k.when(begin > 0):
        previous.value = read(begin - 1, 0)
    with k.loop(begin, end) as i, k.when((k.word(ids[i]) != previous.value) | (i == begin)):
        id = read(i, previous.value)
        with k.loop(previous.value, id) as bag:
            offsets[bag + 1] = i
        previous.value = id
    with k.when(end - begin < BLOCK_IDS), k.loop(previous.value, bags) as bag:  # the last block
        offsets[bag + 1] = end
