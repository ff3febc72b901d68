"""What `run` and `start` are to run: their options laid over the settings."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec

from workhorse.config import Config, Group
from workhorse.model.errors import InvalidInput, WorkhorseError
from workhorse.model.settings import WorkerSettings
from workhorse.model.settings_files import DJANGO_PATH, working_folder
from workhorse.model.text import refuse_unknown
from workhorse.runners.programs.line import Line
from workhorse.schedules import command_warnings
from workhorse.supervisor.plan import PlanRequest, RunOptions, RunPlan, Setup, program_for
from workhorse.supervisor.state_folder import StateFolder
from workhorse.supervisor.workers import Program

_DEFAULT_GROUP = "worker"


def answer_request(find_config: Callable[[], Config], line: Line) -> None:
    """Makes a plan for the supervisor at the other end of the line."""
    if not (message := line.receive()):
        return
    request = msgspec.convert(message, PlanRequest)
    state = StateFolder(Path(request.daemon_state)) if request.daemon_state else None
    try:
        line.send(msgspec.to_builtins(Deployment(find_config(), request.options, state).plan()))
    except (WorkhorseError, OSError) as error:
        line.send(str(error))


class Deployment:
    def __init__(self, config: Config, options: RunOptions, daemon_state: StateFolder | None = None) -> None:
        if daemon_state:  # Nobody watches a daemon start, so mistakes are found before that.
            config.check()
        WorkerSettings().updated(options.worker)  # This raises for a bad value.
        self.config, self.options, self.daemon_state = config, options, daemon_state
        self.file = msgspec.structs.replace(config.file, **options.file)
        self.groups = self._groups(config)
        if len(self.groups) > 1 and self.grows != "never":
            raise InvalidInput('processes = "auto" gives one group the whole machine: give each group a number')
        self.program = self._program()

    @property
    def state(self) -> StateFolder | None:
        """Where heartbeat files go. In the foreground nothing is written unless the file names a folder."""
        return self.daemon_state or (StateFolder(self.config.state_dir) if self.file.state_dir else None)

    @property
    def log(self) -> dict[str, Any]:
        """The keywords of `logs.set_up`."""
        default = self.daemon_state.default_log if self.daemon_state else None
        in_file = self.config.file.log_file
        path = self.options.file.get("log_file") or (self.config.resolved(in_file) if in_file else default)
        return {
            "path": path and str(path),
            "format": self.file.log_format,
            "level": self.file.log_level,
            "take_output": self.daemon_state is not None,
        }

    def plan(self) -> RunPlan:
        config, file = self.config, self.file
        warnings = command_warnings.find(config, config.check())
        database = config.database or (None if config.app else config.operator_app().engine.url)
        setup = Setup(
            self.program,
            str(config.folder),
            database.render_as_string(hide_password=False) if database else None,
            str(self.state.path) if self.state else None,
            self.log,
            file.metrics_host,
            file.metrics_port,
            warnings,
            needs_first_boot=not (self.daemon_state or self.options.processes or file.processes or config.groups),
        )
        seats = {
            f"{group.name}.{number + 1}": group.options
            for group in self.groups
            for number in range(1 if group.processes == "auto" else group.processes)
        }
        return RunPlan(seats, config.boot_timeout, setup, self.grows)

    @property
    def grows(self) -> Literal["never", "by_default", "as_asked"]:
        if all(group.processes != "auto" for group in self.groups):
            return "never"
        return "by_default" if self._is_auto_by_default else "as_asked"

    @property
    def _is_auto_by_default(self) -> bool:
        uses_groups = self.config.groups and "queues" not in self.options.worker
        return not (self.options.processes or self.file.processes or uses_groups)

    def _groups(self, config: Config) -> list[Group]:
        options, groups = self.options, config.groups
        refuse_unknown("group", options.groups, [group.name for group in groups])
        if "queues" in options.worker and options.groups:
            raise InvalidInput("give --queue or --group, not both")
        if "queues" in options.worker or not groups:
            groups = [Group(_DEFAULT_GROUP, config.file.processes or "auto", {})]
        return [
            Group(group.name, options.processes or group.processes, group.options | options.worker)
            for group in groups
            if not options.groups or group.name in options.groups
        ]

    def _program(self) -> Program:
        config = self.config
        python = self._through_link(Path(sys.executable))
        folders = [self._through_link(one) for one in (working_folder(), config.folder) if one.is_absolute()]
        program = program_for(python, folders, database=config.given_database, config=config.path, app=config.given_app)
        if search_path := os.environ.get(DJANGO_PATH):  # Python has resolved the link in the folder of `manage.py`.
            entries = (self._through_link(Path(one)) for one in search_path.split(os.pathsep))
            program.env[DJANGO_PATH] = os.pathsep.join(entries)
        return program

    def _through_link(self, path: Path) -> str:
        """Spells a path inside a release through the link to that release, so that it follows a later deploy."""
        folder = self.config.folder
        release = os.path.realpath(folder) if folder.is_absolute() else folder
        return str(folder / path.relative_to(release) if path.is_relative_to(release) else path)
