"""Runs programs on the GPU, as torch calls."""

from embedrock.backends.cuda.dense.executable import Dense

__all__ = ["Dense"]
