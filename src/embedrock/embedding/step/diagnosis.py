"""Finds out why a back end rejected a batch. Only a failing call pays for this search."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from embedrock.backends.protocol import Backend
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.inputs import Inputs, owner, wrong_ends
from embedrock.errors import InvalidArgumentError


def explain(batches: Iterable[Inputs], features: Mapping[str, FeatureConfig], backend: Backend) -> InvalidArgumentError:
    """Build the error that names the first bad offset or id in these batches."""
    for inputs in batches:
        for bags, (names, _) in zip(inputs.parts, inputs.signature, strict=True):
            ids = backend.download(bags.ids)
            offsets = np.arange(len(ids) + 1) if bags.offsets is None else backend.download(bags.offsets)
            if offsets[0] != 0 or offsets[-1] != len(ids):  # on a device, the kernels are the first to look
                feature = None if inputs.packed else names[0]
                return InvalidArgumentError(f"{owner(feature)}: {wrong_ends(offsets, len(ids))}")
            if (decreases := offsets[1:] < offsets[:-1]).any():
                i = decreases.argmax()
                first = 0 if inputs.packed else i - i % bags.size  # a dict's features may have been joined
                before, after = offsets[i : i + 2] - offsets[first]
                return InvalidArgumentError(
                    f"{owner(names[i // bags.size])}: offsets must never decrease, "
                    f"but offsets[{i - first}] = {before} and offsets[{i - first + 1}] = {after}."
                )
            for position, name in enumerate(names):
                begin, end = offsets[position * bags.size], offsets[(position + 1) * bags.size]
                if error := _explain_ids(name, features[name], ids[begin:end], begin if inputs.packed else 0):
                    return error
    return InvalidArgumentError("The batch's ids or offsets were changed by another thread during the call.")


def explain_late(faults: Iterable[tuple[str, bool]], features: Mapping[str, FeatureConfig]) -> InvalidArgumentError:
    """Build the error for faults that a ledger counted. The batches may be gone, so it cannot name a position."""
    causes = dict.fromkeys(
        f"feature {name!r} had offsets that decrease, or do not run from 0 to the number of ids"
        if bad_offsets
        else f"feature {name!r} had ids outside 0 to {features[name].table.vocabulary_size - 1}"
        for name, bad_offsets in faults
    )
    return InvalidArgumentError(
        f"An earlier call had a bad batch: {', and '.join(itertools.islice(causes, 3))}. Its lookup gave zeros and its "
        "update changed no table. This call has done nothing. Without never_wait(), the error names the position."
    )


def _explain_ids(name: str, feature: FeatureConfig, ids: np.ndarray, begin: int) -> InvalidArgumentError | None:
    table = feature.table
    bad = np.flatnonzero((ids < 0) | (ids >= table.vocabulary_size))
    if table.keys is not None or feature.invalid_ids != "raise" or bad.size == 0:
        return None
    in_batch = f", which is values[{begin + bad[0]}] of the Batch" if begin else ""
    return InvalidArgumentError(
        f"Feature {name!r} has id {ids[bad[0]]} at position {bad[0]}{in_batch} ({bad.size} of {ids.size} ids are out "
        f"of range), but table {table.name!r} holds ids 0 to {table.vocabulary_size - 1}. Raise vocabulary_size, or "
        'leave such ids out with FeatureConfig(..., invalid_ids="drop").'
    )
