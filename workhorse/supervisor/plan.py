"""What a supervisor is to run, and how it finds that out.

Checking the settings takes most of Workhorse and SQLAlchemy, which would double the supervisor's memory for good.
So a short-lived process reads them, at the start and at each soft restart, and answers with a plan.
"""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any, Literal, Self

import msgspec

from workhorse.model.errors import InvalidInput
from workhorse.model.settings import Processes, WorkerOptions, checked_processes
from workhorse.model.settings_files import working_folder
from workhorse.model.values import read_log_level, read_path
from workhorse.supervisor import state_folder
from workhorse.supervisor.state_folder import StateFolder
from workhorse.supervisor.workers import Program

_FILE_KEYS = ("log_file", "log_format", "log_level", "metrics_port", "metrics_host")
_LONGEST_WAIT = 60  # Seconds


class RunOptions(msgspec.Struct, frozen=True):
    """What the command line gave."""

    worker: dict[str, Any] = {}
    file: dict[str, Any] = {}
    processes: Processes | None = None
    groups: list[str] = []
    drain: bool = False
    reload: bool = False

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> Self:
        given = {name: value for name, value in parameters.items() if value not in (None, (), [])}
        if "log_file" in given:
            given["log_file"] = str(working_folder() / read_path(given["log_file"]))
        if "log_level" in given:
            given["log_level"] = read_log_level(given["log_level"])
        return cls(
            {name: given[name] for name in WorkerOptions.__annotations__ if name in given},
            {name: given[name] for name in _FILE_KEYS if name in given},
            checked_processes(given["processes"]) if "processes" in given else None,
            list(given.get("groups", ())),
            given.get("drain", False),
            given.get("reload", False),
        )


class LastStart(msgspec.Struct, frozen=True):
    """What `restart` and `watch` need to bring back the same daemon. It never holds a password."""

    options: RunOptions = RunOptions()
    app: str | None = None
    database: str | None = None
    needs_password: bool = False

    @classmethod
    def read(cls, state: StateFolder) -> "LastStart":
        return state_folder.read(state.start_options, cls) or cls()


class Setup(msgspec.Struct, frozen=True):
    """The part of a plan that a soft restart does not change."""

    program: Program
    folder: str  # That of the settings file.
    database: str | None  # Its URL, unless only the application knows that.
    state_dir: str | None
    log: dict[str, Any]  # The keywords of `logs.set_up`.
    metrics_host: str
    metrics_port: int | None
    warnings: list[str]
    needs_first_boot: bool  # Whether `run` ends with the error of its first worker, instead of trying another.


class RunPlan(msgspec.Struct, frozen=True):
    seats: dict[str, dict[str, Any]]  # Each has its options for `app.worker()`.
    boot_timeout: float
    setup: Setup
    # Whether extra workers may join the only seat. By default they do not if the application gives a `pool_size`.
    grows: Literal["never", "by_default", "as_asked"] = "never"


class PlanRequest(msgspec.Struct, frozen=True):
    """The one message to the process that plans. It answers with a plan, or with the text of an error."""

    options: RunOptions
    daemon_state: str | None = None

    def ask(self, program: Program) -> RunPlan:
        process, line = program.start_with_line("plan")
        with contextlib.closing(line), process:
            line.send(msgspec.to_builtins(self))
            answer = line.receive_within(_LONGEST_WAIT)
            process.kill()
        if not isinstance(answer, dict):
            raise InvalidInput(answer or "the process that reads the settings gave no answer")
        return msgspec.convert(answer, RunPlan)


def program_for(python: str, folders: list[str], *, database: str | None = None, **sources: object) -> Program:
    """Returns the program that runs `workhorse` with the given `database`, `app` and `config`."""
    argv = [python, "-P", *["-O"] * sys.flags.optimize, "-m", "workhorse"]
    argv += [word for name, value in sources.items() if value for word in (f"--{name}", str(value))]
    return Program(argv, folders, {"WORKHORSE_DATABASE_URL": database} if database else {})
