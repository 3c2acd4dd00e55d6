"""Where the fields lie in the records, rows of int64, that tell kernels about routes, tables and matrices.

An address is 0 where there is no array. Strides count elements.
"""

import triton.language as tl

# A route's record and a table's start alike.
ROWS = tl.constexpr(0)
DIM = tl.constexpr(1)
FIRST_KEY = tl.constexpr(2)  # an update numbers the rows of all its tables in one sequence; -1 if frozen

# A route.
PARAMETERS = tl.constexpr(3)
STRIDE = tl.constexpr(4)
COMBINER = tl.constexpr(5)
LENGTH = tl.constexpr(6)  # of a sequence, or 0
DROPS = tl.constexpr(7)
IDS = tl.constexpr(8)  # from here to FIRST_ID: its part, which other routes may share
OFFSETS = tl.constexpr(9)
WEIGHTS = tl.constexpr(10)
ID_COUNT = tl.constexpr(11)
BAG_COUNT = tl.constexpr(12)
SIZE = tl.constexpr(13)
FIRST_ID = tl.constexpr(14)  # among the ids of all parts
FIRST_BAG = tl.constexpr(15)  # within its part
MATRIX = tl.constexpr(16)  # the first of its columns
MATRIX_STRIDE = tl.constexpr(17)
FIRST_DIVISOR = tl.constexpr(18)
ROUTE_WORDS = tl.constexpr(19)

# A table that a rule is applied to.
RATE = tl.constexpr(3)  # the bits of a float32
STEP_COUNT = tl.constexpr(4)
RANDOM_KEY = tl.constexpr(5)
CONSTANTS = tl.constexpr(6)
ARRAYS = tl.constexpr(7)  # then the address and the stride of the parameters and of each slot

# A float32 matrix to scan, whose record starts with its ROWS and its DIM.
VALUES = tl.constexpr(2)
VALUES_STRIDE = tl.constexpr(3)
MATRIX_WORDS = tl.constexpr(4)

# The first word of a call's status, if it is not 0.
BAD_BAGS = tl.constexpr(1)
NOT_FINITE = tl.constexpr(2)

COMBINERS = ("sum", "mean", "sqrtn")
SUM, MEAN, SQRTN = map(tl.constexpr, range(3))
