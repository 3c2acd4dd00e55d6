"""`LocalEngine`, the engine whose tables are all in this process, on any device."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from embedrock import machine
from embedrock.backends.devices import Device
from embedrock.backends.protocol import Bags, Buffer, NotFinite, Plan, RejectedBags, Scalar
from embedrock.dtypes import float32
from embedrock.embedding.config import FeatureConfig
from embedrock.embedding.inputs import read_gradient
from embedrock.embedding.state.engine_state import EngineState
from embedrock.embedding.step.diagnosis import explain
from embedrock.embedding.step.interface import NO_TABLES, Engine, Prepared, Term
from embedrock.embedding.step.routing import Update, read_gradients
from embedrock.errors import InvalidArgumentError
from embedrock.exchange import ALONE


class LocalEngine(Engine):
    def __init__(self, state: EngineState, features: Mapping[str, FeatureConfig] | None = None) -> None:
        super().__init__(state, ALONE, features)

    def check(self, prepared: Prepared) -> None:
        """Raise now if a lookup would find a bad id or offset."""
        try:
            with self.state.lock:
                self._router.lookup_plan(prepared.arrangement).check(prepared.inputs.parts)
        except RejectedBags:
            raise explain([prepared.inputs], self.features, self.state.backend) from None

    def lookup(self, prepared: Prepared, out: Buffer | None = None, *, again: bool = False) -> Buffer:
        if out is not None and self.state.backend.on_host:  # there, a bad id is found after earlier bags are written
            self.check(prepared)
        array = self._room(prepared) if out is None else out
        self._look_up(self._router.lookup_plan(prepared.arrangement), prepared, [array], again)
        return array

    def lookup_then(self, prepared: Prepared, out: np.ndarray, then: Sequence[int]) -> None:
        """Look up on the CPU, and go on with a native call, as `drivers.drive` does. No table may have keys."""
        self._look_up(self._router.lookup_plan(prepared.arrangement), prepared, [out], False, then)

    def lookup_each(self, prepared: Prepared, outs: Sequence[np.ndarray] | None = None) -> list[np.ndarray]:
        """Look each feature up into a contiguous array of its own shape, on the host."""
        size, spans = prepared.inputs.size, prepared.arrangement.spans.values()
        if outs is None:
            room = self._room(prepared)
            room = room.ravel() if self.state.backend.on_host else np.empty(room.size, float32)
            outs = [room[size * x.columns.start : size * x.columns.stop].reshape(size, *x.shape) for x in spans]
        assert all(len(out) == size for out in outs)
        matrices = [out if out.ndim == 2 else out.reshape(size, math.prod(out.shape[1:])) for out in outs]
        self._look_up(self._router.each_plan(prepared.arrangement), prepared, matrices, False)
        return list(outs)

    def _room(self, prepared: Prepared) -> Buffer:
        machine.check_fits(shape := (prepared.inputs.size, prepared.arrangement.width), float32.itemsize, "The batch")
        return self.state.backend.empty(*shape, float32)

    def _look_up(
        self, plan: Plan, prepared: Prepared, outs: Sequence[Buffer], again: bool, *then: Sequence[int]
    ) -> None:
        try:
            with self._turn:
                if (dropped := plan.lookup(prepared.inputs.parts, outs, *then)) is not None and not again:
                    self.state.count_dropped(prepared.arrangement.spans, dropped)
        except RejectedBags:
            raise explain([prepared.inputs], self.features, self.state.backend) from None

    def update(
        self,
        terms: Sequence[Term],
        rates: np.ndarray,
        *,
        paused: frozenset[str] = NO_TABLES,
        skip_nonfinite: bool = False,
    ) -> bool:
        if not terms:
            return False
        state = self.state
        state.storage.check_writable()
        if state.ledger is not None:
            if skip_nonfinite:
                raise InvalidArgumentError("skip_nonfinite waits for its verdict, so it cannot follow never_wait().")
            if state.rates.tag_count and state.ledger.is_capturing():
                raise InvalidArgumentError(
                    "A CUDA graph would replay this step at the same learning_rates for ever. Give the optimizers "
                    "constant rates, or do not capture the update."
                )
        update, parts, matrices = self._read(terms, paused)
        plan = self._router.update_plan(update)
        state.rates.check(rates, update.steps)
        try:
            if skip_nonfinite and not state.backend.on_host:  # to ask beforehand would be a second wait
                plan = cast(Device, state.backend).finite_only(plan)
            elif skip_nonfinite and not self._are_finite(terms, matrices):
                with state.lock:
                    plan.check(parts)
                return False
            state.step(plan, parts, matrices, rates, update.steps)
        except NotFinite:
            return False
        except RejectedBags:
            raise explain((prepared.inputs for prepared, _, _ in terms), self.features, state.backend) from None
        return True

    def gradient_norm(self, terms: Sequence[Term], order: float, *, paused: frozenset[str] = NO_TABLES) -> Scalar:
        if not terms:
            return 0.0
        update, parts, matrices = self._read(terms, paused)
        return self._router.update_plan(update).gradient_norm(parts, matrices, order)

    def weight_gradients(self, prepared: Prepared, gradient: Buffer) -> list[Buffer | None]:
        """Compute the gradient of each part's weights from that of a lookup's matrix. Only for the host."""
        (inputs, arrangement, _) = prepared
        gradient = read_gradient(None, gradient, (inputs.size, arrangement.width))
        with self.state.lock:
            return self._router.lookup_plan(arrangement).weight_gradients(inputs.parts, gradient)

    def _read(self, terms: Sequence[Term], paused: frozenset[str]) -> tuple[Update, list[Bags], list[Buffer]]:
        """Route the one update for all terms, and list the parts and scaled gradient matrices that its plan takes."""
        sources = []
        parts: list[Bags] = []
        matrices: list[Buffer] = []
        for (inputs, arrangement, _), gradients, factor in terms:
            found, features = read_gradients(inputs.adopt(gradients), arrangement, inputs.size)
            sources.append((arrangement, features))
            parts += inputs.parts
            # Comparing a device's scalar with 1 would wait for the device.
            is_one = isinstance(factor, float) and factor == 1
            matrices += found if is_one else [self.state.backend.scaled(matrix, factor) for matrix in found]
        return self._router.route_update(tuple(sources), paused), parts, matrices
