"""The reference back end, which defines the right answers in plain NumPy. It is slow, and never the default."""
