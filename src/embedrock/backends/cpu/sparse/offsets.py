"""Turns sorted segment ids into the offsets of bags, checking them on the way."""

import numpy as np

from embedrock.backends.cpu import buffers
from embedrock.backends.cpu.buffers import address_of
from embedrock.backends.cpu.llvm import Array, Expr, Field, Kernel, Record, kernel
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


def offsets_of(segment_ids: np.ndarray, count: int) -> np.ndarray:
    offsets = buffers.empty((count + 1,), int64)
    job = np.array(
        _Job.pack(ids=address_of(segment_ids), id_count=len(segment_ids), offsets=address_of(offsets), bags=count)
    )
    current_pool().run(_fill(dtype=segment_ids.dtype), address_of(job), len(segment_ids) // BLOCK_IDS + 1)
    if job[0]:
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
