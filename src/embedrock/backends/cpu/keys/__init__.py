"""The native map from raw keys to rows: one stage in front of the ordinary kernels.

A row's key and usage lie side by side in the map's `entries`. Three structures stand around them: the `index` finds
a key's row, `victims` finds the row to evict, and `waiting` counts the keys that have none yet.
"""
