"""Kernel functions that find a route's bags and ids, and check them."""

import triton
import triton.language as tl

from embedrock.backends.cuda.kernels.records import (
    BAD_BAGS,
    BAG_COUNT,
    DROP,
    FIRST_BAG,
    ID_COUNT,
    IDS,
    INVALID_IDS,
    OFFSETS,
    RAISE,
    ROUTE_WORDS,
    ROWS,
    SIZE,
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
def start_of(route, bags, OFFSET: tl.constexpr):
    """Return the position in their part where the ids of these bags start. Bags past the route's last are empty."""
    address = tl.load(route + OFFSETS)
    bags = tl.load(route + FIRST_BAG) + tl.minimum(bags, tl.load(route + SIZE))
    stored = tl.load(address.to(tl.pointer_type(OFFSET)) + bags, mask=address != 0, other=0)
    return tl.where(address != 0, stored.to(tl.int64), bags)


@triton.jit
def bag_of(route, positions, OFFSET: tl.constexpr):
    address, first = tl.load(route + OFFSETS), tl.load(route + FIRST_BAG)
    ends = address.to(tl.pointer_type(OFFSET)) + first + 1
    found = search(ends, tl.where(address != 0, tl.load(route + SIZE), 0), positions + 1)
    return tl.where(address != 0, found, positions - first)


@triton.jit
def pass_valid(route, begin, end, limit, ID: tl.constexpr):
    """Advance from `begin` toward `end`, past at most `limit` ids that take a place. Return their count and the end."""
    ids, rows = tl.load(route + IDS).to(tl.pointer_type(ID)), tl.load(route + ROWS)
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
def check_bags(routes, status, ID: tl.constexpr, OFFSET: tl.constexpr, LANES: tl.constexpr):
    """Set `status[0]` if an offset or id is invalid, and count in `status[1 + r]` the ids that route `r` drops.

    Every later kernel returns at once if `status[0]` is set. So they can trust the offsets, and a bad batch changes
    nothing.
    """
    route = routes + tl.program_id(1) * ROUTE_WORDS
    first, stride = tl.program_id(0).to(tl.int64) * LANES, tl.num_programs(0) * LANES
    lanes, size, count = tl.arange(0, LANES), tl.load(route + SIZE), tl.load(route + ID_COUNT)
    faults, invalid = tl.full((LANES,), 0, tl.int64), tl.full((LANES,), 0, tl.int64)

    if tl.load(route + OFFSETS) != 0:
        offsets = tl.load(route + OFFSETS).to(tl.pointer_type(OFFSET))
        faults += ((tl.load(offsets) != 0) | (tl.load(offsets + tl.load(route + BAG_COUNT)) != count)).to(tl.int64)
        bag = first
        while bag < size:
            faults += (start_of(route, bag + lanes + 1, OFFSET) < start_of(route, bag + lanes, OFFSET)).to(tl.int64)
            bag += stride

    ids, rows = tl.load(route + IDS).to(tl.pointer_type(ID)), tl.load(route + ROWS)
    position = tl.minimum(tl.maximum(start_of(route, 0, OFFSET), 0), count) + first
    end = tl.minimum(start_of(route, size, OFFSET), count)
    while position < end:
        live = position + lanes < end
        id = tl.load(ids + position + lanes, mask=live, other=0)
        invalid += (live & ((id < 0) | (id >= rows))).to(tl.int64)
        position += stride

    dropped = tl.sum(invalid)
    if (tl.sum(faults) != 0) | ((dropped != 0) & (tl.load(route + INVALID_IDS) == RAISE)):
        tl.store(status, BAD_BAGS)
    if dropped != 0:
        tl.atomic_add(status + 1 + tl.program_id(1), dropped)
