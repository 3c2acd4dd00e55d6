"""Reorders ragged data, which is stored as runs of values end to end, beside the length of each run."""

import numpy as np


def take_runs(values: np.ndarray, lengths: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Return the runs at the positions `runs`, end to end."""
    starts, taken = (np.cumsum(lengths) - lengths)[runs], lengths[runs]
    return np.asarray(values[np.repeat(starts - (np.cumsum(taken) - taken), taken) + np.arange(taken.sum())])


def transpose_runs(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Reorder runs that follow the matrix `lengths` row by row, so that they follow it column by column."""
    return take_runs(values, lengths.ravel(), np.arange(lengths.size).reshape(lengths.shape).T.ravel())
