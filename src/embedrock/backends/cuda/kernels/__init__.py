"""The code that runs on the device.

A program works on a tile of *lanes* by columns, where a lane is a bag, a row or an id. The second axis of a grid is
the route or the table, whose record says where everything is. Parameters in capitals are fixed at compilation.
Loops with a bound known only at run time use `while`: with NumPy 2.4, Triton's interpreter fails on such a `range`.
"""
