"""The cache of programs, and running them by key."""

import uuid
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from embedrock.backends.dense import Executable
from embedrock.backends.devices import DeviceArray, share_memory
from embedrock.backends.protocol import Buffer
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.locks import Lock
from embedrock.risc.static import integers
from embedrock.runtime.compiled import Compiled

Key: TypeAlias = Sequence[str]
"""TensorFlow's vector of two or three strings. Only the first matters: the others are for transfers to a host."""

_programs: dict[str, Compiled] = {}
_variables_lock = Lock()  # one for all variables: arrays have no identity to lock, since views share memory


def register(compiled: Compiled) -> tuple[str, str, str]:
    name = uuid.uuid4().hex  # never a count, which another process would give to another program
    _programs[name] = compiled
    return name, "", ""


def find(key: Key) -> Compiled:
    name = _name(key)
    if (compiled := _programs.get(name)) is None:
        raise _unknown(name)
    return compiled


def release(key: Key) -> None:
    """Forget the program that `key` stands for."""
    name = _name(key)
    if _programs.pop(name, None) is None:
        raise _unknown(name)


def execute(key: Key, args: Sequence[Any]) -> list[np.ndarray]:
    """Run a program on a flat list of arrays of the compiled dtypes and shapes. The results are new arrays."""
    compiled = find(key)
    return compiled.executable(compiled.check(args))


def execute_and_update_variables(
    key: Key, args: Sequence[Any], reads_indices: Sequence[int], updates_indices: Sequence[int]
) -> list[np.ndarray]:
    """Like `execute`, but output `updates_indices[i]` overwrites the array `args[reads_indices[i]]`.

    A negative entry of `updates_indices` leaves that variable as it is. The outputs that overwrite nothing are
    returned, in order. The program sees only old values, and an error leaves every variable unchanged.
    """
    compiled = find(key)
    arrays = compiled.check(args)
    executable, variables = _bind(compiled, reads_indices, updates_indices)
    for number in variables.values():
        if type(array := arrays[number]) is DeviceArray:
            if not array.is_writable:
                raise InvalidArgumentError(f"args[{number}] is a variable to update, but this tensor is not writable.")
        elif not isinstance(args[number], np.ndarray) or not array.flags.writeable:
            raise InvalidArgumentError(f"args[{number}] is a variable to update, so it must be a writable NumPy array.")
    with _variables_lock:
        return executable(_apart(arrays, list(variables.values())))


def result_dtypes(key: Key, reads_indices: Sequence[int] = (), updates_indices: Sequence[int] = ()) -> list[DType]:
    """The dtypes of the outputs that overwrite no variable."""
    compiled = find(key)
    _, variables = _bind(compiled, reads_indices, updates_indices)
    return [value.dtype for number, value in enumerate(compiled.graph.outputs) if number not in variables]


def _bind(compiled: Compiled, reads: Any, updates: Any) -> tuple[Executable, dict[int, int]]:
    return compiled.bind(_index_list("reads_indices", reads), _index_list("updates_indices", updates))


def _apart(arrays: list[Buffer], variables: list[int]) -> list[Buffer]:
    """The arguments, with a copy in place of any that an update would change under the program."""
    borrowed = _may_be_shared(arrays)
    separate = list(arrays)
    for variable in variables:
        for other in range(len(arrays)) if variable in borrowed else borrowed:
            if other != variable and share_memory(arrays[variable], arrays[other]):
                if other in variables:
                    raise InvalidArgumentError(f"args[{variable}] and args[{other}] are both updated, but overlap.")
                separate[other] = arrays[other].copy()
    return separate


def _may_be_shared(arrays: list[Buffer]) -> list[int]:
    """The numbers of some arrays, so that of any two which share memory, one at least is among them."""
    if len(set(map(id, arrays))) < len(arrays):
        return list(range(len(arrays)))
    numbers = [i for i, array in enumerate(arrays) if type(array) is not DeviceArray and not array.flags.owndata]
    reached = 0
    for (start, end), i in sorted((array.extent, i) for i, array in enumerate(arrays) if type(array) is DeviceArray):
        if start < reached:
            numbers.append(i)
        reached = max(reached, end)
    return numbers


def _index_list(name: str, indices: Any) -> tuple[int, ...]:
    if isinstance(indices, list | tuple | range) and all(type(index) is int for index in indices):
        return tuple(indices)
    if not isinstance(indices, list | tuple) and np.ndim(indices) != 1:
        raise InvalidArgumentError(f"{name} must be a list of integers, but is {indices!r}.")
    return integers(f"Each of {name}", indices)


def _name(key: Any) -> str:
    parts = key.tolist() if isinstance(key, np.ndarray) else key
    if not (
        isinstance(parts, list | tuple) and len(parts) in (2, 3) and all(isinstance(x, str | bytes) for x in parts)
    ):
        raise InvalidArgumentError(f"A key is a vector of 2 or 3 strings, such as program.key, but this is {key!r}.")
    return str(parts[0], errors="replace") if isinstance(parts[0], bytes) else str(parts[0])


def _unknown(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"No program has the key {name!r}: it was released, or compiled in another process.")
