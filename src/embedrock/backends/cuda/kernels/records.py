"""The field offsets of the int64 records that describe routes, tables and matrices to kernels.

An address is 0 where there is no array. Strides count elements.
"""

import triton
import triton.language as tl

# The records of a route and of a table both start with these.
ROWS = tl.constexpr(0)
DIM = tl.constexpr(1)
FIRST_KEY = tl.constexpr(2)  # an update numbers the rows of all its tables in one sequence; -1 if frozen

# The rest of a route's record.
PARAMETERS = tl.constexpr(3)
STRIDE = tl.constexpr(4)
COMBINER = tl.constexpr(5)
LENGTH = tl.constexpr(6)  # the sequence length, or 0
INVALID_IDS = tl.constexpr(7)
PADDING = tl.constexpr(8)
FEATURE = tl.constexpr(9)  # which tally counts its faults
POSITION = tl.constexpr(10)  # which of its part's features it is
NUMBER = tl.constexpr(11)  # its place among the routes of a call
COLUMN = tl.constexpr(12)  # how many bytes into a row of its matrix its columns start
IDS = tl.constexpr(13)  # the fields from here to FIRST_ID describe its part, which other routes may share
OFFSETS = tl.constexpr(14)
WEIGHTS = tl.constexpr(15)
ID_COUNT = tl.constexpr(16)
BAG_COUNT = tl.constexpr(17)
SIZE = tl.constexpr(18)
FIRST_ID = tl.constexpr(19)  # the position of the part's first id among the ids of all parts
MATRIX = tl.constexpr(20)
MATRIX_STRIDE = tl.constexpr(21)
ROUTE_WORDS = tl.constexpr(22)

# The rest of the record of a table that a rule is applied to.
TABLE = tl.constexpr(3)  # its index in the learning rates and step counts
RANDOM_KEY = tl.constexpr(4)
CONSTANTS = tl.constexpr(5)
ARRAYS = tl.constexpr(6)  # from here on: the address and the stride of the parameters and of each slot

# A feature's tally.
INVALID = tl.constexpr(0)  # the ids that were out of range
BAD_OFFSETS = tl.constexpr(1)  # grows whenever a batch has bad offsets
TALLY_WORDS = tl.constexpr(2)

# The record of a float32 matrix to scan, which starts with ROWS and DIM.
VALUES = tl.constexpr(2)
VALUES_STRIDE = tl.constexpr(3)
MATRIX_WORDS = tl.constexpr(4)

# The error codes in a call's status. 0 means no error.
BAD_BAGS = tl.constexpr(1)
NOT_FINITE = tl.constexpr(2)

COMBINERS = ("sum", "mean", "sqrtn")
SUM, MEAN, SQRTN = map(tl.constexpr, range(3))
TREATMENTS = ("raise", "drop", "zero")
RAISE, DROP, ZERO = map(tl.constexpr, range(3))


@triton.jit
def pointer(address, TYPE: tl.constexpr = tl.int64):
    return address.to(tl.int64).to(tl.pointer_type(TYPE))


@triton.jit
def aligned(address, TYPE: tl.constexpr = tl.int64, VECTOR: tl.constexpr = 4):
    """Return a pointer from which `VECTOR` elements may move at once, as they may in a call's scratch memory."""
    # The hint would be lost on the result of a call, such as one to `pointer`.
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(TYPE)), VECTOR * TYPE.primitive_bitwidth // 8)


@triton.jit
def route_of(routes):
    """Return the record of the route that this program works on."""
    return pointer(routes) + tl.program_id(1) * ROUTE_WORDS
