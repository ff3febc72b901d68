"""Tells whether a worker's thread still exists, for one that runs on this host.

Host names and process ids repeat in containers and after a reboot, so neither is used.
"""

import os
import threading
from functools import cache
from pathlib import Path

import msgspec


class HostThread(msgspec.Struct, frozen=True):
    """Identifies one thread on one host.

    It is a thread and not a process, because an application's process can live on after the worker in it has ended.
    """

    boot_id: str
    pid_namespace: str
    id: int
    started_at: int  # Clock ticks since the boot.

    @classmethod
    def current(cls) -> "HostThread | None":
        """Returns None where the system has no /proc."""
        return _find(threading.get_native_id())

    def is_seen(self) -> bool:
        return _find(self.id) == self


def _find(thread_id: int) -> HostThread | None:
    try:
        # The program's name comes before these fields, in brackets, and may hold anything.
        state, *fields = Path(f"/proc/{thread_id}/stat").read_bytes().rpartition(b")")[2].split()
        return None if state in b"ZX" else HostThread(boot_id(), _pid_namespace(), thread_id, int(fields[18]))
    except (OSError, ValueError):
        return None


@cache
def boot_id() -> str:
    """Returns the id that Linux gives each boot. Other systems raise OSError."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _pid_namespace() -> str:
    return os.readlink("/proc/self/ns/pid")
