"""The Triton kernels.

A Triton program works on a tile of *lanes* by columns, where a lane is a bag, a row or an id. The second axis of a grid
picks the route or the table, whose record holds its addresses. Parameters in capitals are compile-time constants. A
kernel's other parameters are integers, mostly addresses, so that one compiled form serves every call. Loops with a
run-time bound use `while`, because with NumPy 2.4, Triton's interpreter fails on such a `range`.
"""
