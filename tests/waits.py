"""Counts the times that the host would wait for a GPU, whether or not there is one."""

import contextlib
import itertools
import traceback

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from embedrock.backends import get_backend
from embedrock.torch import lookups

aten = torch.ops.aten


def waits_on_a_gpu(op, arguments, options):
    """Whether torch needs a tensor's values on the host for this op, or copies some there from ordinary memory."""
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    if op.overloadpacket is aten.repeat_interleave:
        return options.get("output_size") is None
    return op.overloadpacket is aten.lift_fresh or bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    )


class Waits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.places, self._exempt = [], False
        self._fetches, self._arrived = itertools.count(1), 0

    def note(self, what):
        if not self._exempt:
            frames = [frame for frame in traceback.extract_stack() if "embedrock" in frame.filename]
            self.places.append(f"{what} in {' > '.join(frame.name for frame in frames)}")

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if waits_on_a_gpu(op, arguments, options or {}):
            self.note(op)
        return op(*arguments, **options or {})

    def noted(self, method):
        def run(*arguments, **options):
            self.note(method.__name__)
            return self.exempt(method)(*arguments, **options)

        return run

    def exempt(self, function):
        def run(*arguments, **options):
            before, self._exempt = self._exempt, True
            try:
                with _disable_current_modes():
                    return function(*arguments, **options)
            finally:
                self._exempt = before

        return run

    def fetching(self, fetch):
        """A copy that was queued before one which has arrived has arrived too."""

        def start(*arguments):
            number, finish = next(self._fetches), self.exempt(fetch)(*arguments)

            def wait():
                if number > self._arrived:
                    self._arrived = number
                    self.note("fetch")
                return self.exempt(finish)()

            return wait

        return start


@contextlib.contextmanager
def waiting(times):
    """The block must wait so many `times`, a number or a range. A tensor made without a `device` fails in it."""
    waits, gpu = Waits(), get_backend("cuda").gpu
    with pytest.MonkeyPatch.context() as patch:
        for name in ("numpy", "tolist", "cpu"):  # which the dispatcher does not see
            patch.setattr(torch.Tensor, name, waits.noted(getattr(torch.Tensor, name)))
        for name in ("launch", "staging", "tensor"):  # the interpreter, and copies in from pinned memory
            patch.setattr(gpu, name, waits.exempt(getattr(gpu, name)))
        patch.setattr(gpu, "fetch", waits.fetching(gpu.fetch))
        patch.setattr(lookups, "is_watched", lambda: False)  # or custom ops would hide what the module does
        with torch.device("meta"), waits:
            yield
    assert len(waits.places) in ([times] if isinstance(times, int) else times), "\n".join(waits.places)
