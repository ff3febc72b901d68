"""How many cores and how much memory this process and its children may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# For each version of cgroups: the files with the limit and the usage, and the line of memory.stat that counts
# cached files which nobody uses. The usage includes those, but the kernel drops them when it needs room.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class Memory(NamedTuple):
    total: int
    available: int


def cores() -> int:
    """Counts whole cores only: with a quota of 1.5, a second worker would get both of them throttled."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # A group with no limit says "max" or -1, or has no such file.
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    limits.append(quota // period)
    return max(min(limits), 1)


def memory() -> list[Memory]:
    """Returns the machine's memory, and that of each cgroup which limits ours."""
    machine = psutil.virtual_memory()
    found = [Memory(machine.total, machine.available)]
    for folder in _cgroups("memory"):
        for limit_file, usage_file, unused in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                found.append(Memory(limit, limit - usage + int(counts.get(unused, 0))))
    return found


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and those above it, since the limits of all of them apply."""
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            # Version 2 has one tree and names no controller. Version 1 has a tree for each.
            if not controllers or controller in controllers.split(","):
                top, own = CGROUPS / controller if controllers else CGROUPS, Path(path.lstrip("/"))
                yield from (top / folder for folder in (own, *own.parents))
