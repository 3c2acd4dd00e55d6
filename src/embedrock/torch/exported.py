"""A forward under `torch.export`: torch's own ops over a copy of the rows, so a program needs nothing of ours."""

import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.functional import embedding
from torch.utils._python_dispatch import _disable_current_modes

from embedrock.embedding.batch import Activations, Batch, arrays_of
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.keys import KEYS
from embedrock.embedding.step.local import LocalEngine
from embedrock.errors import InvalidArgumentError
from embedrock.torch import batches, formulas
from embedrock.torch.recorder import to_host
from embedrock.torch.steps import BY_NUMBER, Steps

_constants: "weakref.WeakValueDictionary[tuple[int, str, bool], torch.Tensor]" = weakref.WeakValueDictionary()


class Exported(Activations):
    def __init__(self, features: dict[str, torch.Tensor]) -> None:
        self._features = features

    @property
    def array(self) -> torch.Tensor:
        return torch.cat([x.flatten(1) for x in self._features.values()], 1)

    def __getitem__(self, feature: str) -> torch.Tensor:
        return self._features[feature]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        return f"Activations({self._features})"


def look_up(steps: Steps, batch: Any) -> Activations:
    given, features, handle = batches.recognize(batch), steps.recorder.engine.features, steps.handle
    if steps.recorder.is_sharded:
        raise InvalidArgumentError("Sharded tables cannot be exported. Save them, and restore them without a group.")
    names = given.keys if isinstance(given, Batch) else given if isinstance(given, Mapping) else []
    known = [name for name in features if name in names]
    if not known or (len(known) < len(names) and not isinstance(given, batches.KeyedJagged)):
        raise InvalidArgumentError(f"A batch must hold features out of {list(features)}, but has {list(names)}.")
    found = {}
    for name in known:
        arrays = _cut(given, name) if isinstance(given, Batch) else arrays_of(given[name])
        ids, offsets, weights = (_placed(x, handle.device) for x in arrays)
        if ids.dim() != 1 or ids.is_floating_point():
            raise InvalidArgumentError(f"Feature {name!r}: ids must be a vector of integers.")
        feature, table = features[name], features[name].table
        if table.keys is not None:
            keys = _constant(steps.number, table.name, True)
            place = torch.searchsorted(keys[:-1], ids.long())
            ids = place.where(keys[place] == ids, keys.shape[0] - 1)
        arrays = ids.long(), offsets if offsets is None else offsets.long(), weights
        found[name] = _activations(feature, _constant(steps.number, table.name, False), *arrays).to(handle.dtype)
    return Exported(found)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant(number: int, name: str, of_keys: bool) -> torch.Tensor:
    """Copy a table's rows as a lookup sees them, or its keys. Keys are sorted, and end with one that is unknown."""
    steps = BY_NUMBER[number]
    state = steps.recorder.engine.state
    config = dataclasses.replace(state.tables[name].config, combiner="sum")
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        ids = np.arange(config.vocabulary_size)
        if config.keys is not None:
            with state.snapshot() as snapshot:
                ids = np.sort(snapshot.tables[state.tables[name].number].keys[KEYS])
            ids = np.append(ids, np.setdiff1d(np.arange(len(ids) + 1), ids)[0])
        engine = LocalEngine(state, {name: FeatureConfig(config)})
        array = ids if of_keys else np.asarray(engine.lookup(engine.prepare({name: ids})))
        # A module that is called several times should put one copy in the program.
        if (found := _constants.get((number, name, of_keys))) is None or not np.array_equal(to_host(found), array):
            found = _constants[number, name, of_keys] = torch.from_numpy(array).to(steps.handle.device)
    return found


def _placed(x: Any, device: torch.device) -> Any:
    return None if x is None else torch.as_tensor(x, device=device)


def _cut(batch: Batch, name: str) -> tuple[Any, Any, Any]:
    """Take one feature's ids, offsets and weights out of a batch."""
    position, count = list(batch.keys).index(name), len(batch.keys)
    values, weights = torch.as_tensor(batch.values), None if batch.weights is None else torch.as_tensor(batch.weights)
    if batch.offsets is None:
        ids = values.reshape(count, -1)[position]
        return ids, None, None if weights is None else weights.reshape(count, -1)[position]
    offsets = torch.as_tensor(batch.offsets)
    starts, ends = offsets[:-1].reshape(count, -1)[position], offsets[1:].reshape(count, -1)[position]
    own = torch.cat([starts[:1], ends]) - starts[0]
    length: Any = own[-1].item()
    torch._check(length >= 0)  # type: ignore[no-untyped-call]
    taken = torch.arange(length, device=values.device) + starts[0]
    return values[taken], own, None if weights is None else weights[taken]


def _activations(
    feature: FeatureConfig, rows: torch.Tensor, ids: torch.Tensor, offsets: Any, weights: Any
) -> torch.Tensor:
    if feature.max_sequence_length and (offsets is None or weights is not None):
        raise InvalidArgumentError("A feature that is a sequence needs offsets, and takes no weights.")
    if feature.invalid_ids == "raise":  # ONNX would count a negative id from the end
        ids = ids.where(ids >= 0, rows.shape[0])
    if feature.max_sequence_length:
        return _sequences(feature, rows, ids, offsets)
    used, combiner = formulas.used(feature, ids), feature.table.combiner
    if offsets is None and weights is None and used is None:
        return embedding(ids, rows)
    weights = torch.ones_like(ids, dtype=torch.float32) if weights is None else weights.float()
    if used is not None:
        ids, weights = ids.where(used, 0), weights.where(used, 0)
    if offsets is None:
        offsets = torch.arange(ids.shape[0] + 1, device=ids.device)
    sums = formulas.bag_sums(rows, ids, offsets, weights)
    if combiner == "sum":
        return sums
    by = formulas.divisors(weights, offsets, combiner)[:, None]
    return (sums / by).where(by != 0, 0)


def _sequences(feature: FeatureConfig, rows: torch.Tensor, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    ids, spare = torch.cat([ids, ids.new_zeros(1)]), ids.shape[0]  # places past a bag's end read the spare id
    if feature.invalid_ids == "drop":  # close the gaps
        valid = formulas.in_table(feature, ids)
        earlier = valid.long().cumsum(0) - valid.long()
        ids, offsets = torch.zeros_like(ids).scatter(0, earlier.where(valid, spare), ids), earlier[offsets]
    positions = offsets[:-1, None] + torch.arange(feature.max_sequence_length, device=ids.device)
    filled = positions < offsets[1:, None]
    ids = ids[positions.where(filled, spare)]
    if (used := formulas.used(feature, ids)) is not None:
        filled = filled & used
    return embedding(ids.where(filled, 0), rows).where(filled[..., None], 0)
