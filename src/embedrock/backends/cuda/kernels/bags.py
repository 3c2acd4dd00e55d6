"""Kernel functions that find a route's bags and ids, and check them."""

import triton
import triton.language as tl

from embedrock.backends.cuda.kernels.records import (
    BAD_BAGS,
    BAD_OFFSETS,
    BAG_COUNT,
    DROP,
    FEATURE,
    ID_COUNT,
    IDS,
    INVALID,
    INVALID_IDS,
    OFFSETS,
    PADDING,
    POSITION,
    RAISE,
    ROWS,
    SIZE,
    TALLY_WORDS,
    WEIGHTS,
    pointer,
    route_of,
)


@triton.jit
def search(values, count, targets):
    """Count, for each target, how many of `count` ascending values are below it, by binary search."""
    found, span = tl.full(targets.shape, 0, tl.int64), count + 1
    while span > 1:
        half = span // 2
        found += tl.where(tl.load(values + found + half - 1) < targets, half, 0)
        span -= half
    return found


@triton.jit
def offset_of(route, bags, OFFSET: tl.constexpr):
    address, size = tl.load(route + OFFSETS), tl.load(route + SIZE)
    bags = tl.load(route + POSITION) * size + tl.minimum(bags, size)
    stored = tl.load(pointer(address, OFFSET) + bags, mask=address != 0, other=0)
    return tl.where(address != 0, stored.to(tl.int64), bags)


@triton.jit
def start_of(route, bags, OFFSET: tl.constexpr):
    """Return the position in their part where the ids of these bags start. Bags past the route's last are empty.

    It stays within the ids whatever the offsets are, so a kernel may read ids while they are being checked.
    """
    return tl.minimum(tl.maximum(offset_of(route, bags, OFFSET), 0), tl.load(route + ID_COUNT))


@triton.jit
def bag_of(route, positions, OFFSET: tl.constexpr):
    address, size = tl.load(route + OFFSETS), tl.load(route + SIZE)
    first = tl.load(route + POSITION) * size
    found = search(pointer(address, OFFSET) + first + 1, tl.where(address != 0, size, 0), positions + 1)
    return tl.where(address != 0, found, positions - first)


@triton.jit
def source_of(route, ID: tl.constexpr):
    """Return what `read_ids` needs to know of a route, so that a loop does not load it again."""
    ids, weights = pointer(tl.load(route + IDS), ID), tl.load(route + WEIGHTS)
    return ids, weights, tl.load(route + ROWS), tl.load(route + PADDING)


@triton.jit
def read_ids(source, positions, live):
    """Return the ids at some positions, whether each names a row to use, and their weights, which are 0 if not."""
    ids, weights, rows, padding = source
    id = tl.load(ids + positions, mask=live, other=-1).to(tl.int64)
    weight = tl.load(pointer(weights, tl.float32) + positions, mask=live & (weights != 0), other=1)
    valid = (id >= 0) & (id < rows) & (id != padding)
    return id, valid, tl.where(valid, weight, 0)


@triton.jit
def pass_valid(route, begin, end, limit, ID: tl.constexpr):
    """Advance from `begin` toward `end`, past at most `limit` ids that take a place. Return their count and the end."""
    ids, rows = pointer(tl.load(route + IDS), ID), tl.load(route + ROWS)
    passed = tl.where(tl.load(route + INVALID_IDS) == DROP, 0, tl.minimum(end - begin, limit))
    position = begin + passed
    going = (passed < limit) & (position < end)
    while tl.max(going.to(tl.int32)) != 0:
        id = tl.load(ids + position, mask=going, other=-1)
        passed += ((id >= 0) & (id < rows)).to(tl.int64)
        position += going.to(tl.int64)
        going = (passed < limit) & (position < end)
    return passed, position


@triton.jit
def check_bags(
    routes, status, tallies, ID: tl.constexpr, OFFSET: tl.constexpr, COUNTS_DROPS: tl.constexpr, LANES: tl.constexpr
):
    """Set `status` if an offset or id is invalid, and add what was wrong to the feature's tally.

    It is launched alone, or starts a kernel that writes only to scratch memory. Such a kernel must not read `status`:
    the warps of one program could then disagree about it. Later kernels do, and so a bad batch changes nothing.
    """
    route, lanes = route_of(routes), tl.arange(0, LANES)
    first, stride = tl.program_id(0).to(tl.int64) * LANES, tl.num_programs(0).to(tl.int64) * LANES
    size, count = tl.load(route + SIZE), tl.load(route + ID_COUNT)
    faults, invalid = tl.full((LANES,), 0, tl.int64), tl.full((LANES,), 0, tl.int64)

    if tl.load(route + OFFSETS) != 0:
        offsets = pointer(tl.load(route + OFFSETS), OFFSET)
        faults += ((tl.load(offsets) != 0) | (tl.load(offsets + tl.load(route + BAG_COUNT)) != count)).to(tl.int64)
        bag = first
        while bag < size:
            begin, end = offset_of(route, bag + lanes, OFFSET), offset_of(route, bag + lanes + 1, OFFSET)
            faults += ((begin < 0) | (end < begin) | (end > count)).to(tl.int64)
            bag += stride

    ids, rows = pointer(tl.load(route + IDS), ID), tl.load(route + ROWS)
    position, last = start_of(route, 0, OFFSET) + first, start_of(route, size, OFFSET)
    while position < last:
        live = position + lanes < last
        id = tl.load(ids + position + lanes, mask=live, other=0)
        invalid += (live & ((id < 0) | (id >= rows))).to(tl.int64)
        position += stride

    tally, outside = pointer(tallies) + tl.load(route + FEATURE) * TALLY_WORDS, tl.sum(invalid)
    raises = tl.load(route + INVALID_IDS) == RAISE
    if tl.sum(faults) != 0:
        tl.store(pointer(status), BAD_BAGS)
        tl.atomic_add(tally + BAD_OFFSETS, 1)
    if (outside != 0) & raises:
        tl.store(pointer(status), BAD_BAGS)
    if (outside != 0) & (raises | COUNTS_DROPS):
        tl.atomic_add(tally + INVALID, outside)
