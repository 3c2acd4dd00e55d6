"""Checks the dtypes and shapes of a caller's arrays, and converts them to the forms that back ends take.

Each check takes constant time, and a usual array passes in one test, since a batch may hold hundreds. The ids and
offsets themselves are checked by the kernels. A device's tensors are not read at all, since that would wait for it.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from embedrock import arguments, dtypes
from embedrock.backends.devices import DeviceArray, contiguous, share_memory
from embedrock.backends.protocol import Backend, Bags, Buffer, Format, Host
from embedrock.dtypes import DType, float32, int64
from embedrock.embedding import joining
from embedrock.embedding.batch import AnyBatch, Batch, Ragged, arrays_of
from embedrock.errors import InvalidArgumentError

SIMPLIFIED_IDS = 32768  # a step gains about 6%, and with fewer that does not pay for looking
_FLOAT32 = frozenset({float32})
Signature = tuple[tuple[tuple[str, ...], Format], ...]


class Inputs(NamedTuple):
    """A batch as a back end takes it: one or more `Bags`, each of which holds one or more features."""

    parts: list[Bags]
    signature: Signature
    """The features in each part, and its format. Batches with one signature share their plans."""
    packed: bool = False
    """Whether it came as an `er.Batch`."""
    device: Any = None
    """The `Device` whose tensors the caller may pass, if the engine is on one."""
    from_host: bool = False
    """Whether its ids were all copied to that device from the host."""

    @property
    def size(self) -> int:
        return self.parts[0].size

    def adopt(self, x: Any) -> Any:
        """Wrap any tensors of the device, in gradients or an `out` for this batch, as its buffers."""
        return x if self.device is None else _adopt(x, self.device)

    def take_copies(self) -> None:
        """Replace whichever arrays may be the caller's with copies."""
        for number, (size, ids, offsets, weights) in enumerate(() if self.from_host else self.parts):
            if self.packed or len(self.signature[number][0]) == 1:  # and so not joined
                self.parts[number] = Bags(
                    size,
                    ids.copy(),
                    None if offsets is None else offsets.copy(),
                    None if weights is None else weights.copy(),
                )

    def placed(self) -> "Inputs":
        """Copy to the device whichever arrays are on the host."""
        if np.ndarray not in map(type, itertools.chain(*self.parts)):
            return self
        parts = [
            Bags(size, *(x if x is None else self.device.place(x) for x in arrays)) for size, *arrays in self.parts
        ]
        return self._replace(parts=parts, from_host=not any(type(bags.ids) is DeviceArray for bags in self.parts))


def _adopt(x: Any, device: Any) -> Any:
    adopt = device.adopt
    if isinstance(x, (Batch, Ragged)):
        arrays = adopt(x.values), adopt(x.offsets), adopt(x.weights)
        return Batch(x.keys, *arrays) if isinstance(x, Batch) else Ragged(*arrays)
    if type(x := adopt(x)) is not DeviceArray and isinstance(x, Mapping):
        return {name: _adopt(value, device) for name, value in x.items()}
    return x


def read_batch(batch: AnyBatch, backend: Backend | None = None) -> Inputs:
    """Check the form of a batch. Tensors on `backend`'s device stay there, and all else becomes NumPy arrays."""
    if backend is not None and not backend.on_host:
        read = read_batch(_adopt(batch, backend))
        return Inputs(read.parts, read.signature, read.packed, backend)
    if isinstance(batch, Batch):
        if not isinstance(batch.keys, list | tuple) or not batch.keys:
            raise InvalidArgumentError(f"A Batch's keys must be a list of one or more names, but are {batch.keys!r}.")
        bags = _bags(None, len(batch.keys), batch.values, batch.offsets, batch.weights)
        return Inputs([bags], ((tuple(batch.keys), bags.format),), True)

    arguments.instance("A batch", batch, Mapping, "an er.Batch, or a dict of feature names to ids or er.Ragged")
    if not batch:
        raise InvalidArgumentError("The batch is empty: it must hold at least one feature.")
    parts: dict[tuple[str, ...], Bags] = {}
    for name, x in joining.joined(batch, joining.NUMPY).items():
        if type(x) is Bags:
            parts[name] = x
        else:
            parts[name,] = _bags(name, 1, *arrays_of(x))
    if len(parts) > 1 and len(sizes := {bags.size: names[-1] for names, bags in parts.items()}) > 1:
        listed = " and ".join(f"{name!r} has {size}" for size, name in sizes.items())
        raise InvalidArgumentError(f"All features of a batch need the same number of examples, but {listed}.")
    return Inputs(list(parts.values()), tuple([(names, bags.format) for names, bags in parts.items()]))


def simplified(inputs: Inputs, backend: Host) -> Inputs:
    """Drop the offsets of a large `Batch` in which every bag is one id. The kernels without offsets are faster."""
    size, ids, offsets, weights = inputs.parts[0]
    may_be = inputs.packed and offsets is not None and len(offsets) - 1 == len(ids) >= SIMPLIFIED_IDS
    if not (may_be and backend.counts_up(offsets)):
        return inputs
    bags, ((names, _),) = Bags(size, ids, None, weights), inputs.signature
    return Inputs([bags], ((names, bags.format),), True)


def edges_of(bags: Bags, features: int) -> Buffer:
    """Return where each feature of a Batch starts among its ids, and where the last one ends."""
    return bags.offsets[:: bags.size] if bags.offsets is not None and bags.size else np.arange(features + 1) * bags.size


def owner(feature: str | None) -> str:
    """Name the source of an array in an error message."""
    return "The Batch" if feature is None else f"Feature {feature!r}"


def _bags(feature: str | None, features: int, values: Any, offsets: Any, weights: Any) -> Bags:
    try:
        ids = _vector("ids", values, dtypes.INDICES)
        count = len(ids)
        if weights is not None and len(weights := _vector("weights", weights, _FLOAT32)) != count:
            raise InvalidArgumentError(f"there are {count} ids but {len(weights)} weights.")
        if offsets is not None:
            offsets = _vector("offsets", offsets, dtypes.INDICES)
            on_host = type(offsets) is not DeviceArray
            if len(offsets) == 0 or (on_host and (offsets.item(0) != 0 or offsets.item(-1) != count)):
                raise InvalidArgumentError(wrong_ends(offsets, count))
            count = len(offsets) - 1
        if count % features:
            raise InvalidArgumentError(f"its {count} bags cannot be shared evenly among {features} keys.")
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{owner(feature)}: {error}") from None
    return Bags(count // features, ids, offsets, weights)


def wrong_ends(offsets: np.ndarray, count: int) -> str:
    found = f"run from {offsets[0]} to {offsets[-1]}" if len(offsets) else "are empty"
    return (
        f"offsets must start at 0 and end at the number of ids, {count}, but they {found}. "
        "They have one entry more than there are bags."
    )


def _vector(what: str, x: Any, allowed: frozenset[DType]) -> Buffer:
    if type(x) is np.ndarray and x.dtype in allowed and x.strides == (x.itemsize,):
        return x
    if type(x) is DeviceArray and x.dtype in allowed and len(x.shape) == 1:
        return contiguous(x)
    array = as_array(what, x, allowed)
    if array.ndim != 1:
        advice = " Bags of several ids go in an er.Ragged." if what == "ids" and array.ndim > 1 else ""
        raise InvalidArgumentError(f"{what} must be a vector, but have shape {list(array.shape)}.{advice}")
    return contiguous(array)


def as_array(what: str, x: Any, allowed: frozenset[DType] = _FLOAT32) -> np.ndarray:
    """Return `x` as an array of an allowed dtype. Only Python lists are converted; another dtype is an error."""
    if type(x) is np.ndarray and x.dtype in allowed:
        return x
    if isinstance(x, np.ma.MaskedArray):
        raise InvalidArgumentError(f"{what} is a masked array, whose mask would be ignored.")
    try:
        array: Buffer = x if type(x) is DeviceArray else np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"{what} must be an array, but this {type(x).__name__} is not: {error}") from None
    if isinstance(x, list | tuple) and (array.size == 0 or (allowed == _FLOAT32 and array.dtype.kind in "if")):
        array = array.astype(float32 if allowed == _FLOAT32 else int64)
    if array.dtype not in allowed:
        found = array.dtype if array.dtype != object or isinstance(x, np.ndarray) else type(x).__name__
        raise InvalidArgumentError(f"{what} must be {' or '.join(sorted(map(str, allowed)))}, not {found}.")
    return array  # type: ignore[no-any-return]


def read_floats(what: str, x: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = as_array(what, x)
    if array.shape != shape:
        raise InvalidArgumentError(f"{what} must have shape {list(shape)}, but has shape {list(array.shape)}.")
    return array


def read_gradient(feature: str | None, x: Any, shape: tuple[int, ...]) -> Buffer:
    """Check a gradient, and return it as a matrix with contiguous rows. A slice of a wider matrix is not copied."""
    if type(x) is np.ndarray and x.dtype is float32 and x.shape == shape and x.strides[1:] == (4,):
        return x
    array = read_floats("The gradient" if feature is None else f"The gradient of {feature!r}", x, shape)
    if array.ndim > 2:
        array = array.reshape(shape[0], shape[1] * shape[2])
    return array if array.strides[1] == float32.itemsize else contiguous(array)


def read_out(out: Any, shape: tuple[int, int], batch: AnyBatch, inputs: Inputs) -> Buffer:
    """Check a lookup's `out`. It must overlap neither the caller's `batch` nor the `inputs` that were read from it."""
    out = inputs.adopt(out)
    arguments.instance("out", out, np.ndarray | DeviceArray, "a NumPy array" + " or a tensor" * bool(inputs.device))
    array = read_floats("out", out, shape)
    packed_rows = shape[1] == 1 or array.strides[1] == float32.itemsize
    apart = shape[0] == 1 or abs(array.strides[0]) >= shape[1] * float32.itemsize
    writable = out.is_writable if type(out) is DeviceArray else array.flags.writeable
    if not writable or (array.size and not (packed_rows and apart)):
        raise InvalidArgumentError("out must be writable, with rows that are each contiguous and do not overlap.")
    given = {id(x): x for bags in inputs.parts for x in bags[1:]} | {id(x): x for x in _arrays(inputs.adopt(batch))}
    if any(share_memory(array, x) for x in given.values()):
        raise InvalidArgumentError("out shares memory with the batch, which a lookup never writes.")
    return array


def _arrays(batch: AnyBatch) -> Iterator[Any]:
    for x in [batch] if isinstance(batch, Batch) else batch.values():
        yield from arrays_of(x)
