"""The back end that defines the right answers, in plain NumPy. It is slow, and never chosen for you."""
