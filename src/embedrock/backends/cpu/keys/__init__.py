"""The native map from raw keys to rows, which runs before the ordinary lookup and update kernels.

The map's `entries` hold each row's key and usage side by side. `index` finds a key's row, `victims` finds the row to
evict, and `waiting` counts the sightings of keys that have no row yet.
"""
