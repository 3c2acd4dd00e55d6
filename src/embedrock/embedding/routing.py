"""Works out, once for each kind of batch, where every feature's ids and columns are."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from embedrock.backends.protocol import Bags, Buffer, Plan, Route, Table
from embedrock.embedding.batch import Span
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.inputs import Inputs, Signature, read_gradient
from embedrock.embedding.tables import Tables
from embedrock.errors import InvalidArgumentError

REMEMBERED_PLANS = 128


@dataclass(frozen=True, eq=False)
class Arrangement:
    """The features of a kind of batch, in the engine's order."""

    signature: Signature
    sources: dict[str, tuple[int, int]]
    """Each feature's part, and its position there."""
    spans: dict[str, Span]
    width: int


class Update(NamedTuple):
    plan: Plan
    steps: np.ndarray
    """For each of the engine's tables, 1 if this update advances its step count."""


class Gradients(NamedTuple):
    matrices: list[Buffer]
    features: tuple[str, ...] | None
    """The feature of each matrix, or None if there is one matrix for all."""


Sources = tuple[tuple[Arrangement, tuple[str, ...] | None], ...]


class Router:
    def __init__(self, features: Mapping[str, FeatureConfig], tables: Tables) -> None:
        # Caches of partials, not of methods: a cycle through `self` would keep dropped tables until a collection.
        remember = functools.lru_cache(REMEMBERED_PLANS)
        self._features = features
        self._arrange = remember(functools.partial(_arrange, features))
        self.lookup_plan = remember(functools.partial(_plan_lookup, features, tables))
        self.update_plan = remember(functools.partial(_plan_update, features, tables))

    def arrange(self, inputs: Inputs) -> Arrangement:
        try:
            return self._arrange(inputs.signature)
        except TypeError:  # a key that cannot be hashed is no feature's name, which this will say
            return _arrange(self._features, inputs.signature)

    def read_update(
        self, pairs: Sequence[tuple[Inputs, Any]], paused: frozenset[str]
    ) -> tuple[Update, list[Bags], list[Buffer]]:
        """The one update for several batches and their gradients, and the parts and matrices that its plan takes."""
        sources = []
        parts: list[Bags] = []
        matrices: list[Buffer] = []
        for inputs, gradients in pairs:
            arrangement = self.arrange(inputs)
            found, features = read_gradients(inputs.adopt(gradients), arrangement, inputs.size)
            sources.append((arrangement, features))
            parts += inputs.parts
            matrices += found
        return self.update_plan(tuple(sources), paused), parts, matrices


def read_gradients(gradients: Any, arrangement: Arrangement, size: int) -> Gradients:
    if not isinstance(gradients, Mapping):
        return Gradients([read_gradient(None, gradients, (size, arrangement.width))], None)
    matrices = []
    for name, gradient in gradients.items():
        if (span := arrangement.spans.get(name)) is None:
            raise InvalidArgumentError(f"There is a gradient for {name!r}, but the batch has no such feature.")
        matrices.append(read_gradient(name, gradient, (size, *span.shape)))
    return Gradients(matrices, tuple(gradients))


def _arrange(features: Mapping[str, FeatureConfig], signature: Signature) -> Arrangement:
    found: dict[str, tuple[int, int]] = {}
    for part, (names, format) in enumerate(signature):
        for position, name in enumerate(names):
            if not isinstance(name, str) or name not in features:
                raise InvalidArgumentError(
                    f"The batch has a feature {name!r}, but the engine has only {list(features)}."
                )
            if name in found:
                raise InvalidArgumentError(f"The Batch's keys name {name!r} twice.")
            if features[name].max_sequence_length and (format.offsets is None or format.weighted):
                raise InvalidArgumentError(f"Feature {name!r} is a sequence, so it needs offsets and takes no weights.")
            found[name] = part, position

    sources, spans, width = {name: found[name] for name in features if name in found}, {}, 0
    for name in sources:
        shape = features[name]._shape
        spans[name] = Span(slice(width, width + math.prod(shape)), shape)
        width += math.prod(shape)
    return Arrangement(signature, sources, spans, width)


def _route(
    feature: FeatureConfig, table: Table, arrangement: Arrangement, name: str, first_part: int, matrix: int, column: int
) -> Route:
    part, position = arrangement.sources[name]
    return Route(
        table=table,
        format=arrangement.signature[part][1],
        combiner=feature.table.combiner,
        sequence_length=feature.max_sequence_length,
        drop_invalid=feature.invalid_ids == "drop",
        part=first_part + part,
        position=position,
        matrix=matrix,
        column=column,
    )


def _plan_lookup(features: Mapping[str, FeatureConfig], tables: Tables, arrangement: Arrangement) -> Plan:
    routes = [
        _route(features[name], tables[features[name].table.name].frozen, arrangement, name, 0, 0, span.columns.start)
        for name, span in arrangement.spans.items()
    ]
    return tables.plan(routes, update=False)


def _plan_update(
    features: Mapping[str, FeatureConfig], tables: Tables, sources: Sources, paused: frozenset[str]
) -> Update:
    """One update from several batches. Tables named in `paused` are treated as frozen."""
    routes, trained, first_part, first_matrix = [], set(), 0, 0
    for arrangement, with_gradient in sources:
        matrices = {name: first_matrix + i for i, name in enumerate(with_gradient or ())}
        for name, span in arrangement.spans.items():
            table = tables[features[name].table.name]
            if table.stored.rule is None or table.config.name in paused:
                routes.append(_route(features[name], table.frozen, arrangement, name, first_part, 0, 0))
                continue
            if with_gradient is not None and name not in matrices:
                raise InvalidArgumentError(f"Feature {name!r} is in the batch, but has no gradient.")
            where = (first_matrix, span.columns.start) if with_gradient is None else (matrices[name], 0)
            routes.append(_route(features[name], table.stored, arrangement, name, first_part, *where))
            trained.add(table.config.name)
        first_part += len(arrangement.signature)
        first_matrix += 1 if with_gradient is None else len(with_gradient)
    if not trained:
        raise InvalidArgumentError(
            "Every table that this batch reads is frozen, so there is nothing to update. "
            "Give a table an optimizer: TableConfig(..., optimizer=er.optimizers.Adagrad())."
        )
    return Update(tables.plan(routes, update=True), tables.steps(trained, paused))
