"""Looks up or updates all tables in one native call.

A *driver* cuts each route's bags into *chunks* and hands them to `parallel_for`. Drivers and the sort are compiled
once. The kernels that they call are specialised on the format of the bags, on a table's shape and on its rule. Kernels
check each id and offset when they use it, so even arrays that change during a call cannot cause an access outside a
table.
"""
