"""Lookups and updates of all tables in one native call.

A *driver* cuts each route's bags into *chunks* and hands them to `parallel_for`. Drivers and the sort are compiled
once; the kernels they call are specialised on the format of the bags, on a table's shape and on its rule.

Kernels check each id and offset at the moment they use it, so even arrays that change during a call cannot lead
them outside a table.
"""
