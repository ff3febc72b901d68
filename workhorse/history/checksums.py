"""Tells one version of an application's job code from another."""

import contextlib
import inspect
import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from workhorse.history.deploys import Code
from workhorse.registry import Registry


def code_of(registry: Registry) -> Code:
    """A job's checksum covers its whole module, since the functions that it calls are mostly there."""
    of_module = cache(_of_module)
    checksums = {name: zlib.crc32(repr(one.argv).encode()) for name, one in registry.shared_commands().items()}
    for name in registry.application().job_names & registry.jobs.keys():
        target = inspect.unwrap(registry.jobs[name].target)
        checksums[name] = zlib.crc32(_own_code(target), of_module(target.__module__))
    return Code(registry.name, registry.release, checksums)


def _of_module(name: str) -> int:
    with contextlib.suppress(OSError):
        if path := getattr(sys.modules.get(name), "__file__", None):
            return zlib.crc32(Path(path).read_bytes())
    return 0


def _own_code(target: Callable[..., Any]) -> bytes:
    """This tells apart the functions of one module, and those that have no file."""
    code = getattr(getattr(target, "perform", target), "__code__", None)
    constants = code and [one for one in code.co_consts if isinstance(one, str | int | float)]
    return ascii(code and (code.co_name, code.co_firstlineno, code.co_names, constants)).encode()
