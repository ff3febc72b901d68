"""A job engine that lives in your SQL database."""

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workhorse.app import Workhorse
    from workhorse.core.attempt.current_job import CurrentJob, current_job
    from workhorse.model.errors import (
        DatabaseError,
        InvalidInput,
        JobCancelled,
        JobFailed,
        JobTimeout,
        NotFound,
        ProcessFailed,
        Refused,
        WorkerLost,
        WorkhorseError,
    )
    from workhorse.model.filters import JobFilter
    from workhorse.model.meta import Enqueuing
    from workhorse.model.records import Enqueued, Job
    from workhorse.model.retries import Fail, Retry, Snooze
    from workhorse.model.states import JobState
    from workhorse.notifiers import Notifier
    from workhorse.problems.kinds import Problem
    from workhorse.worker.worker import Worker

__all__ = [
    "CurrentJob",
    "DatabaseError",
    "Enqueued",
    "Enqueuing",
    "Fail",
    "InvalidInput",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobFilter",
    "JobState",
    "JobTimeout",
    "NotFound",
    "Notifier",
    "Problem",
    "ProcessFailed",
    "Refused",
    "Retry",
    "Snooze",
    "Worker",
    "WorkerLost",
    "Workhorse",
    "WorkhorseError",
    "current_job",
]

_HOMES = (
    "model.errors",
    "model.retries",
    "model.states",
    "model.meta",
    "model.filters",
    "model.records",
    "problems.kinds",
    "core.attempt.current_job",
    "app",
    "worker.worker",
)


def unsupported_system() -> str | None:
    """Why Workhorse cannot run on this system, if it cannot."""
    is_windows = sys.platform.startswith("win")
    return "Workhorse runs on Linux and macOS, not on Windows: use WSL or a Linux container" if is_windows else None


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, so that `workhorse --help` does not load SQLAlchemy."""
        if not name.startswith("_") and (reason := unsupported_system()):
            raise ImportError(reason)
        for home in _HOMES if name in __all__ else ():
            if value := getattr(importlib.import_module(f"workhorse.{home}"), name, None):
                globals()[name] = value
                return value
        raise AttributeError(f"module 'workhorse' has no attribute {name!r}")
