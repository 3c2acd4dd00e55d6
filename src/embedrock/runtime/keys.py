"""The cache of programs, and running them by key."""

import uuid
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from embedrock.backends.devices import DeviceArray, share_memory
from embedrock.backends.protocol import Buffer, Executable
from embedrock.dtypes import DType
from embedrock.errors import InvalidArgumentError
from embedrock.locks import Lock
from embedrock.risc.static import integers
from embedrock.runtime.compiled import Compiled

Key: TypeAlias = Sequence[str]
"""TensorFlow's vector of two or three strings. Only the first matters: the others are for transfers to a host."""

_programs: dict[str, Compiled] = {}
_variables_lock = Lock()  # one lock for all variables, because different arrays may be views of the same memory


def register(compiled: Compiled) -> tuple[str, str, str]:
    name = uuid.uuid4().hex  # not a counter: another process would give the same key to another program
    _programs[name] = compiled
    return name, "", ""


def find(key: Key) -> Compiled:
    name = _name(key)
    if (compiled := _programs.get(name)) is None:
        raise _unknown(name)
    return compiled


def release(key: Key) -> None:
    """Forget a program's key, so that its memory can be freed. The `Program` itself can still be called.

    Args:
        key: The `key` of a program.
    Raises:
        InvalidArgumentError: The key is unknown, or was already released.
    Example:
        >>> program = er.compile(lambda x: x + 1, np.zeros(2))
        >>> er.release(program.key)
        >>> er.execute(program.key, [np.zeros(2)])
        Traceback (most recent call last):
        embedrock.errors.InvalidArgumentError: No program has the key ...
    """
    name = _name(key)
    if _programs.pop(name, None) is None:
        raise _unknown(name)


def execute(key: Key, args: Sequence[Any]) -> list[np.ndarray]:
    """Run a program by its key.

    Args:
        key: The `key` of a program that was compiled in this process.
        args: A flat list of arrays, of exactly the dtypes and shapes that were compiled.
    Returns:
        A flat list of the outputs, as new arrays.
    Raises:
        InvalidArgumentError: The key is unknown, an argument does not match, or a function is being traced.
    Example:
        >>> program = er.compile(lambda x, y: (x + y, x * y), np.zeros(2), np.zeros(2))
        >>> er.execute(program.key, [np.array([1.0, 2.0]), np.array([3.0, 4.0])])
        [array([4., 6.]), array([3., 8.])]
    """
    compiled = find(key)
    return compiled.executable(compiled.check(args))


def execute_and_update_variables(
    key: Key, args: Sequence[Any], reads_indices: Sequence[int], updates_indices: Sequence[int]
) -> list[np.ndarray]:
    """Run a program by its key, and write some of its outputs over its arguments, in place.

    Output `updates_indices[i]` overwrites the array `args[reads_indices[i]]`. The program sees only old values, and an
    error leaves every variable unchanged.

    Args:
        key, args: As for `execute`.
        reads_indices: The position in `args` of each variable.
        updates_indices: For each variable, the output that overwrites it. A negative entry leaves it as it is.
    Returns:
        The outputs that overwrite nothing, in order.
    Raises:
        InvalidArgumentError: As for `execute`, or an index is out of range or repeated, an output's type is not its
            variable's, or the updated arrays overlap or are not writable.
    Example:
        >>> total = np.zeros(2)
        >>> program = er.compile(lambda total, x: (total + x, x.sum()), total, np.zeros(2))
        >>> er.execute_and_update_variables(program.key, [total, np.array([1.0, 2.0])], [0], [0])
        [array(3.)]
        >>> total
        array([1., 2.])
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
        return executable(_without_overlap(arrays, list(variables.values())))


def result_dtypes(key: Key, reads_indices: Sequence[int] = (), updates_indices: Sequence[int] = ()) -> list[DType]:
    """Return the dtypes of the outputs that overwrite no variable."""
    compiled = find(key)
    _, variables = _bind(compiled, reads_indices, updates_indices)
    return [value.dtype for number, value in enumerate(compiled.graph.outputs) if number not in variables]


def _bind(compiled: Compiled, reads: Any, updates: Any) -> tuple[Executable, dict[int, int]]:
    return compiled.bind(_index_list("reads_indices", reads), _index_list("updates_indices", updates))


def _without_overlap(arrays: list[Buffer], variables: list[int]) -> list[Buffer]:
    """Return the arguments, copying any that shares memory with a variable that the program overwrites."""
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
    """Return the positions of arrays that may share memory. Of any two that do, at least one is listed."""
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
    are_strings = isinstance(parts, list | tuple) and all(isinstance(x, str | bytes) for x in parts)
    if not are_strings or len(parts) not in (2, 3):
        raise InvalidArgumentError(f"A key is a vector of 2 or 3 strings, such as program.key, but this is {key!r}.")
    return str(parts[0], errors="replace") if isinstance(parts[0], bytes) else str(parts[0])


def _unknown(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"No program has the key {name!r}: it was released, or compiled in another process.")
