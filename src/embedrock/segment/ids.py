"""The two id vectors of a segment op, and what they must satisfy."""

from dataclasses import dataclass

import numpy as np

from embedrock.backends.devices import Device, Doubt
from embedrock.backends.protocol import Bags, Buffer, Host, RejectedBags
from embedrock.errors import InvalidArgumentError

UNBOUNDED = 2**63


@dataclass(frozen=True)
class Ids:
    indices: Buffer
    rows: int
    segment_ids: Buffer
    segments: int
    must_ascend: bool

    def check(self) -> None:
        """Raise for the first bad id, if there is one. Kernels detect bad ids faster, so this is off the usual path."""
        ids = np.asarray(self.segment_ids)
        _check_range("segment_ids", ids, UNBOUNDED)
        if self.must_ascend and (decreases := ids[1:] < ids[:-1]).any():
            i = decreases.argmax() + 1
            raise InvalidArgumentError(
                f"segment_ids[{i}] = {ids[i]} is below segment_ids[{i - 1}] = {ids[i - 1]}: they must be sorted."
            )
        _check_range("segment_ids", ids, self.segments)
        self.check_indices()

    def check_indices(self) -> None:
        _check_range("indices", np.asarray(self.indices), self.rows)

    def doubts(self, device: Device) -> list[Doubt]:
        """Queue the tests of `check` on a device, and return their pending results."""
        flags = [device.outside(self.segment_ids, self.segments)]
        if self.must_ascend:
            flags.append(device.unsorted(self.segment_ids))
        of_indices = Doubt(device.outside(self.indices, self.rows), self.check_indices)
        return [*(Doubt(flag, self.check) for flag in flags), of_indices]

    def bags(self, backend: Host) -> tuple[Bags, np.ndarray | None]:
        """Group the indices into a bag for each segment, and return the bags and None.

        If most segments are empty, or the ids are unsorted, return bags for the nonempty segments only, and those
        segments' numbers.
        """
        indices, ids = np.ascontiguousarray(self.indices), np.ascontiguousarray(self.segment_ids)
        if self.segments <= 8 * len(ids):
            try:
                return Bags(self.segments, indices, backend.offsets_of(ids, self.segments), None), None
            except RejectedBags:
                pass  # unsorted ids may be allowed: `check` decides
        self.check()
        order = np.argsort(ids, kind="stable")
        used, starts = np.unique(ids[order], return_index=True)
        return Bags(len(used), indices[order], np.append(starts, len(ids)), None), used


def _check_range(name: str, ids: np.ndarray, bound: int) -> None:
    if ids.size and (ids.min() < 0 or int(ids.max()) >= bound):
        i = np.argmax((ids < 0) | (ids > min(bound - 1, np.iinfo(ids.dtype).max)))
        raise InvalidArgumentError(
            f"{name}[{i}] = {ids[i]} is {'negative' if bound == UNBOUNDED else f'not in [0, {bound})'}."
        )
