"""Gradients of per-id weights.

On a CPU, a kernel reads the rows again during the backward pass. Sharded tables, those on a GPU, and those that are
about to change have the rows fetched beforehand instead, and torch's ops do the rest.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch

from embedrock.embedding.batch import Activations, Batch, Ragged
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.step.interface import Prepared
from embedrock.torch import formulas
from embedrock.torch.recorder import TorchRecorder, as_tensor


class Weighing:
    """Differentiates one lookup. Make it before the lookup, so that one wait for a GPU serves both."""

    def __init__(self, recorder: TorchRecorder, prepared: Prepared) -> None:
        self._recorder, self._prepared = recorder, prepared
        self.has_kernel = recorder.on_host and not recorder.is_sharded
        self._cuts = None if self.has_kernel else self._start_cuts()
        self._kept: dict[str, tuple[Ragged, torch.Tensor]] = {}
        """Each weighted feature's bags and rows."""

    def keep_rows(self) -> None:
        """Fetch the row of each weighted id, in one lookup. The ids must be checked already."""
        recorder, features = (
            self._recorder,
            {n: x for cut in self._cuts or self._start_cuts() for n, x in cut().items()},
        )
        ids = [bags.values for bags in features.values()]
        # A bag for each id, and empty ones to make the features' numbers of bags equal.
        bounds = torch.arange(max(map(len, ids)) + 1, device=ids[0].device)
        one_by_one = {name: Ragged(x.values, bounds.clamp(max=len(x.values))) for name, x in features.items()}
        prepared, _ = recorder.read(one_by_one, record=False)
        with recorder.engine.state.backend.without_verdicts():
            found = Activations(recorder.tensor(prepared, again=True), prepared.arrangement.spans)
        self._kept = {name: (bags, found[name][: len(bags.values)]) for name, bags in features.items()}

    def gradients(self, given: Mapping[str | None, torch.Tensor], wanted: Iterable[str | None]) -> list[torch.Tensor]:
        """Compute the gradients of the `wanted` weights. They and `given` are by feature, or under None for all."""
        recorder, (inputs, arrangement, _) = self._recorder, self._prepared
        spans, some = arrangement.spans, next(iter(given.values()))
        if (matrix := given.get(None)) is None:
            matrix = some.new_zeros(inputs.size, arrangement.width)
            for name, gradient in given.items():
                matrix[:, spans[cast(str, name)].columns] = gradient.flatten(1)
        matrix, found = matrix.detach(), {}
        if self._kept:
            with torch.autocast(matrix.device.type, enabled=False):
                for name, (bags, rows) in self._kept.items():
                    found[name] = _formula(recorder.engine.features[name], bags, rows, matrix[:, spans[name].columns])
            return [torch.cat(list(found.values())) if name is None else found[name] for name in wanted]
        vectors = recorder.gradients_of_weights(self._prepared, matrix.numpy())
        return [as_tensor(vectors[name]) for name in wanted]

    def _start_cuts(self) -> list[Callable[[], dict[str, Any]]]:
        inputs, cuts = self._prepared.inputs, []
        for (names, _), (_, ids, *others) in zip(inputs.signature, inputs.parts, strict=True):
            if others[-1] is not None:
                part = Batch(names, *(x if x is None else as_tensor(x) for x in (ids, *others)))
                cuts.append(self._recorder.select(part, names, [0, len(ids)] if len(names) == 1 else None))
        return cuts


def _formula(feature: FeatureConfig, bags: Ragged, rows: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    used, weights = formulas.used(feature, bags.values), cast(torch.Tensor, bags.weights)
    offsets = torch.arange(len(rows) + 1) if bags.offsets is None else torch.as_tensor(bags.offsets)
    offsets = offsets.to(rows.device, torch.int64)
    bag = torch.searchsorted(offsets, torch.arange(len(rows), device=rows.device), right=True) - 1
    slopes = (rows * gradient[bag]).sum(1)
    if (combiner := feature.table.combiner) != "sum":  # the quotient rule
        weights = weights if used is None else weights.where(used, 0)
        by = formulas.divisors(weights, offsets, combiner)[bag]
        share = formulas.totals(slopes * weights, offsets)[bag] / by * (1 if combiner == "mean" else weights / by)
        slopes = ((slopes - share) / by).where(by != 0, 0)
    return slopes if used is None else slopes.where(used, 0)
