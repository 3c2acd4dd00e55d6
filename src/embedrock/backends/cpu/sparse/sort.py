"""A stable radix sort of int64 keys by a range of their bits."""

from embedrock.backends.cpu.llvm import Array, Columns, Expr, Kernel, kernel
from embedrock.dtypes import int32

MAX_DIGIT_BITS = 11  # 8 KB of counters, which leaves most of the first-level cache to the keys


@kernel
def distribute(k: Kernel, source: Expr, target: Expr, count: Expr, shift: Expr, bits: Expr, counters: Expr) -> None:
    """Do one radix pass on the `bits` bits above `shift`. Leave in `counters` where each digit's keys end."""
    keys, ordered, places = Array(k, source), Array(k, target), Array(k, counters, int32)
    digits = 1 << bits
    with k.loop(0, digits) as digit:
        places[digit] = 0
    with k.loop(0, count) as i:
        places[keys[i] >> shift & digits - 1] += 1
    total = k.variable(k.constant(0, int32))
    with k.loop(0, digits) as digit:
        places[digit], total.value = total.value, total.value + places[digit]
    with k.loop(0, count) as i:
        key = keys[i]
        digit = key >> shift & digits - 1
        place = places[digit]
        ordered[place], places[digit] = key, place + 1
        ordered.prefetch(Columns(k.word(place) + 1, 1), write=True)  # or each store would stall on its cache line


def sort(k: Kernel, keys: Expr, spare: Expr, count: Expr, shift: Expr, bits: Expr) -> tuple[Expr, Expr]:
    """Sort by the `bits` bits above `shift`, moving between two buffers. Return the sorted one, then the other."""
    widest = k.min(k.max(k.bit_length(count) - 1, 4), MAX_DIGIT_BITS)  # no more counters than keys
    passes = (bits + widest - 1) // widest
    source, target, counters = k.variable(keys), k.variable(spare), k.stack(4 << MAX_DIGIT_BITS)
    with k.loop(0, passes) as number:
        low, high = bits * number // passes, bits * (number + 1) // passes
        k.call(distribute(), source.value, target.value, count, shift + low, high - low, counters)
        source.value, target.value = target.value, source.value
    return source.value, target.value
