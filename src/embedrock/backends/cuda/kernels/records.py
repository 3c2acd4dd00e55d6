"""The field offsets of the int64 records that describe routes, tables and matrices to kernels.

An address is 0 where there is no array. Strides count elements.
"""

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
IDS = tl.constexpr(9)  # the fields from here to FIRST_ID describe its part, which other routes may share
OFFSETS = tl.constexpr(10)
WEIGHTS = tl.constexpr(11)
ID_COUNT = tl.constexpr(12)
BAG_COUNT = tl.constexpr(13)
SIZE = tl.constexpr(14)
FIRST_ID = tl.constexpr(15)  # the position of the part's first id among the ids of all parts
FIRST_BAG = tl.constexpr(16)  # the route's first bag within its part
MATRIX = tl.constexpr(17)  # the address of the route's first column
MATRIX_STRIDE = tl.constexpr(18)
FIRST_DIVISOR = tl.constexpr(19)
ROUTE_WORDS = tl.constexpr(20)

# The rest of the record of a table that a rule is applied to.
RATE = tl.constexpr(3)  # the bits of a float32
STEP_COUNT = tl.constexpr(4)
RANDOM_KEY = tl.constexpr(5)
CONSTANTS = tl.constexpr(6)
ARRAYS = tl.constexpr(7)  # from here on: the address and the stride of the parameters and of each slot

# The record of a float32 matrix to scan, which starts with ROWS and DIM.
VALUES = tl.constexpr(2)
VALUES_STRIDE = tl.constexpr(3)
MATRIX_WORDS = tl.constexpr(4)

# The error codes in the first word of a call's status. 0 means no error.
BAD_BAGS = tl.constexpr(1)
NOT_FINITE = tl.constexpr(2)

COMBINERS = ("sum", "mean", "sqrtn")
SUM, MEAN, SQRTN = map(tl.constexpr, range(3))
TREATMENTS = ("raise", "drop", "zero")
RAISE, DROP, ZERO = map(tl.constexpr, range(3))
