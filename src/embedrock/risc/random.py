"""Random numbers as pure functions of a key and a counter, so that no order of work can change them.

Tables are initialized from these numbers, so the arithmetic must never change.
"""

import numpy as np

from embedrock import dtypes
from embedrock.errors import InvalidArgumentError
from embedrock.risc.arithmetic import add, astype, bitwise_xor, multiply, right_shift
from embedrock.risc.graph import Tensor, TensorType, Value, as_tensor
from embedrock.risc.ops.layout import Iota
from embedrock.risc.static import Ints, dimensions

BLOCK = 1 << 16  # on NumPy, the 64-bit temporaries of a whole array would be several times its size


def random_bits(key: Tensor, counter: Tensor) -> Tensor:
    """Return uint64 number `counter` of the SplitMix64 stream seeded with `key` (Steele, Lea and Flood, 2014)."""
    bits = add(astype(key, dtypes.uint64), multiply(add(astype(counter, dtypes.uint64), 1), 0x9E3779B97F4A7C15))
    bits = multiply(bitwise_xor(bits, right_shift(bits, 30)), 0xBF58476D1CE4E5B9)
    bits = multiply(bitwise_xor(bits, right_shift(bits, 27)), 0x94D049BB133111EB)
    return bitwise_xor(bits, right_shift(bits, 31))


def unit_interval(bits: Tensor) -> Tensor:
    """Make a float32 in [0, 1) from the top 24 of 64 random bits."""
    return multiply(astype(astype(right_shift(bits, 40), dtypes.int32), dtypes.float32), 2.0**-24)


def random_uniform(shape: Ints, key: Tensor) -> Tensor:
    """Draw float32 numbers in [0, 1) that depend only on `key`, an integer scalar, and on their row-major position.

    The key may be traced, so a step count gives a program new numbers at each step.

    Args:
        shape: The result's shape, a constant.
        key: The seed.
    Returns:
        A float32 array of that shape.
    Raises:
        InvalidArgumentError: `key` is not an integer scalar, or a size is negative.
    Example:
        >>> er.risc.random_uniform([3], key=7)
        array([0.72150815, 0.6497043 , 0.5493743 ], dtype=float32)
    """
    key = as_tensor(key)
    if key.dtype not in dtypes.INTEGERS or key.ndim:
        raise InvalidArgumentError(f"random_uniform: the key must be an integer scalar, but is {TensorType.of(key)}.")
    iota = Iota(dimensions("random_uniform: shape", shape))
    TensorType(dtypes.float32, iota.shape).check_fits(f"random_uniform: shape = {list(iota.shape)}")
    stream = random_bits(key, 0)  # the key is hashed first, so that the streams of two keys do not overlap
    if isinstance(key, Value):
        return unit_interval(random_bits(stream, Value(iota.infer(), iota)))
    result = np.empty(iota.shape, dtypes.float32)
    for start in range(0, result.size, BLOCK):
        block = result.reshape(-1)[start : start + BLOCK]
        block[:] = unit_interval(random_bits(stream, np.arange(start, start + len(block))))
    return result
