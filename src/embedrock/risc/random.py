"""Random numbers as pure functions of a key and a counter, so that no order of work can change them.

Tables start from these numbers: the arithmetic must never change.
"""

from embedrock import dtypes
from embedrock.risc.arithmetic import add, astype, bitwise_xor, multiply, right_shift
from embedrock.risc.graph import Tensor


def random_bits(key: Tensor, counter: Tensor) -> Tensor:
    """Number `counter` of the SplitMix64 stream that starts at `key` (Steele, Lea and Flood, 2014), as uint64."""
    bits = add(astype(key, dtypes.uint64), multiply(add(astype(counter, dtypes.uint64), 1), 0x9E3779B97F4A7C15))
    bits = multiply(bitwise_xor(bits, right_shift(bits, 30)), 0xBF58476D1CE4E5B9)
    bits = multiply(bitwise_xor(bits, right_shift(bits, 27)), 0x94D049BB133111EB)
    return bitwise_xor(bits, right_shift(bits, 31))


def unit_interval(bits: Tensor) -> Tensor:
    """A float32 in [0, 1) from the top 24 of 64 random bits."""
    return multiply(astype(astype(right_shift(bits, 40), dtypes.int32), dtypes.float32), 2.0**-24)
