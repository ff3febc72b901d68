"""Everything Workhorse raises on purpose. A message is one line, names the cause and holds no password."""

from typing import Any


class WorkhorseError(Exception):
    """The base of all errors that Workhorse raises on purpose. The CLI shows them without a traceback."""


class InvalidInput(WorkhorseError, ValueError, TypeError):
    """An argument, option, declaration or setting that cannot be used. Nothing was stored."""


class NotFound(WorkhorseError, LookupError):
    """No job, queue, schedule or worker goes by that name or id."""


class Refused(WorkhorseError):
    """The action does not apply to the object as it is now. Nothing was changed."""


class DatabaseError(WorkhorseError):
    """The database cannot be reached, or refused a statement."""


class SchemaError(DatabaseError):
    """The tables are missing or of another version, or the server is unfit."""


class JobCancelled(WorkhorseError):
    """Raised inside a job that was asked to stop."""


class JobTimeout(JobCancelled):
    """The job ran past its `timeout`."""


class ClaimLost(JobCancelled):
    """The job was reset or recovered, or its worker cannot prove that it still owns it."""


class CommandFailed(WorkhorseError):
    """A command ended with a status other than 0."""


class CheckFailed(WorkhorseError):
    """A built-in detector found what it looks for."""


class WorkerLost(WorkhorseError):
    """The attempt ended because its worker died. `on_exception` receives this."""


class ProcessFailed(WorkerLost):
    """The process of a `process=True` job has crashed, or could not start."""


class JobFailed(WorkhorseError):
    """`wait` raises this for a job that has failed, expired or been cancelled."""

    def __init__(self, job: Any) -> None:
        super().__init__(job)
        self.job = job
        """The `Job` as it ended."""

    def __str__(self) -> str:
        job = self.job
        ending = {"cancelled": "was cancelled", "expired": "expired"}.get(job.state) or f"failed: {job.error}"
        return f"job {job.id} {job.name} {ending}"
