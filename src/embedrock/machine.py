"""How many cores and how much memory this process may use, container limits included."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from embedrock.errors import InvalidArgumentError

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


@functools.cache
def total_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return min(limits)


def available_memory() -> int:
    """Return the bytes that can still be filled without swapping or being killed. The file cache counts as free."""
    limits = [total_memory()]
    if (kilobytes := _fields(Path("/proc/meminfo")).get("MemAvailable:")) is not None:
        limits.append(kilobytes * 1024)
    for group in _control_groups("memory"):
        used = _fields(group / "memory.stat")
        for limit in _numbers(group / "memory.max", group / "memory.limit_in_bytes"):
            limits.append(limit - used.get("anon", used.get("total_rss", 0)))
    return max(min(limits), 0)


def check_fits(shape: tuple[int, ...], itemsize: int, cause: str) -> None:
    """Refuse an array larger than the whole memory. `cause` names the argument that sized it, with its value."""
    size = math.prod(shape) * itemsize
    if size > total_memory():
        raise InvalidArgumentError(
            f"{cause} asks for a result of shape {list(shape)}, which needs {size:,} bytes; "
            f"this machine has {total_memory():,}."
        )
    if size == 0 and math.prod(filter(None, shape)) * itemsize >= 2**63:
        raise InvalidArgumentError(f"{cause} asks for a result of shape {list(shape)}, whose size overflows 64 bits.")


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield this process's control group (version 1 or 2) and its ancestors. Any of them may hold the limit."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / level for level in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """Read the numbers in these files. "max" and -1, which mean no limit, are left out."""
    return [int(word) for file in files for word in _read(file).split() if word.isdigit()]


def _fields(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(file).splitlines())}


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
