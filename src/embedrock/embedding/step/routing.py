"""Works out, once for each kind of batch, where every feature's ids, activations and gradients are."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from embedrock.backends.protocol import NO_PADDING, Buffer, Plan, Route
from embedrock.embedding.batch import Span
from embedrock.embedding.config import FeatureConfig, activation_shape
from embedrock.embedding.inputs import Signature, read_gradient
from embedrock.embedding.state.engine_state import EngineState
from embedrock.errors import InvalidArgumentError

remember = functools.lru_cache(128)
"""Caches what is worked out for a kind of batch. Give it a partial: a bound method would make a reference cycle,
which keeps a dropped engine's tables in memory until the next garbage collection."""


@dataclass(frozen=True, eq=False)
class Arrangement:
    """The lookup of one kind of batch. Its routes and spans are in the engine's order of features."""

    routes: list[Route]
    spans: dict[str, Span]
    width: int
    parts: int
    """The number of `Bags` in the batch."""


@dataclass(frozen=True, eq=False)
class Update:
    """The update from one or more kinds of batch."""

    routes: list[Route]
    steps: np.ndarray
    """For each of the engine's tables, 1 if this update advances its step count."""


GradientNames: TypeAlias = tuple[str, ...] | None
"""The feature of each gradient matrix, or None if there is one matrix for all features."""


class Router:
    def __init__(self, features: Mapping[str, FeatureConfig], state: EngineState) -> None:
        self._arrange = remember(functools.partial(_arrange, features, state))
        self.route_update = remember(functools.partial(_route_update, features, state))
        self.lookup_plan = remember(functools.partial(_plan, state))
        self.each_plan = remember(functools.partial(_each_plan, state))
        self.update_plan = remember(functools.partial(_plan, state))

    def arrange(self, signature: Signature, only: frozenset[str] | None = None) -> Arrangement:
        try:
            return self._arrange(signature, only)
        except TypeError:  # a key that cannot be hashed is no feature's name, which the uncached call will say
            return self._arrange.__wrapped__(signature, only)


def read_gradients(gradients: Any, arrangement: Arrangement, size: int) -> tuple[list[Buffer], GradientNames]:
    if type(gradients) is np.ndarray or not isinstance(gradients, Mapping):
        return [read_gradient(None, gradients, (size, arrangement.width))], None
    matrices = []
    for name, gradient in gradients.items():
        if (span := arrangement.spans.get(name)) is None:
            raise InvalidArgumentError(f"There is a gradient for {name!r}, but the batch has no such feature.")
        matrices.append(read_gradient(name, gradient, (size, *span.shape)))
    return matrices, tuple(gradients)


def _arrange(
    features: Mapping[str, FeatureConfig], state: EngineState, signature: Signature, only: frozenset[str] | None
) -> Arrangement:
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

    routes, spans, width, numbers = [], {}, 0, {name: number for number, name in enumerate(features)}
    for name in filter((found if only is None else only).__contains__, features):
        feature, (part, position) = features[name], found[name]
        table, shape = state.tables[feature.table.name].for_lookup, activation_shape(feature)
        padding = NO_PADDING if feature.padding_id is None else feature.padding_id
        how = feature.table.combiner, feature.max_sequence_length, feature.invalid_ids, padding
        routes.append(Route(table, signature[part][1], *how, part, position, column=width, feature=numbers[name]))
        spans[name] = Span(routes[-1].columns, shape)
        width += math.prod(shape)
    return Arrangement(routes, spans, width, len(signature))


def _route_update(
    features: Mapping[str, FeatureConfig],
    state: EngineState,
    sources: tuple[tuple[Arrangement, GradientNames], ...],
    paused: frozenset[str],
) -> Update:
    """Route one update from several batches. A feature of a frozen or `paused` table only has its ids checked."""
    routes, trained, first_part, first_matrix = [], set(), 0, 0
    for arrangement, with_gradient in sources:
        for name, route in zip(arrangement.spans, arrangement.routes, strict=True):
            table = state.tables[features[name].table.name]
            if table.config.optimizer is None or table.config.name in paused:
                where: dict[str, Any] = {"table": table.for_lookup, "column": 0}
            elif with_gradient is None:
                where = {"table": table.for_update, "matrix": first_matrix}
            elif name in with_gradient:
                where = {"table": table.for_update, "matrix": first_matrix + with_gradient.index(name), "column": 0}
            else:
                raise InvalidArgumentError(f"Feature {name!r} is in the batch, but has no gradient.")
            routes.append(dataclasses.replace(route, part=first_part + route.part, **where))
            if "matrix" in where:
                trained.add(table.config.name)
        first_part += arrangement.parts
        first_matrix += 1 if with_gradient is None else len(with_gradient)
    if not trained:
        raise InvalidArgumentError(
            "Every table that this batch reads is frozen, so there is nothing to update. "
            "Give a table an optimizer: TableConfig(..., optimizer=er.optimizers.Adagrad())."
        )
    return Update(routes, state.steps(trained, paused))


def _plan(state: EngineState, routed: Arrangement | Update) -> Plan:
    return state.plan(routed.routes, update=isinstance(routed, Update))


def _each_plan(state: EngineState, arrangement: Arrangement) -> Plan:
    """Plan a lookup in which each feature has a matrix of its own."""
    routes = [dataclasses.replace(route, matrix=i, column=0) for i, route in enumerate(arrangement.routes)]
    return state.plan(routes, update=False)
