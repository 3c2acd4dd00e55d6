"""Programs as torch calls on the device."""

from embedrock.backends.cuda.dense.executable import Dense

__all__ = ["Dense"]
