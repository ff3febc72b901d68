"""What the daemon commands do. A command that returns False found a worker in an unexpected state."""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sqlalchemy import make_url

from workhorse.app import Workhorse
from workhorse.config import Config, has_password
from workhorse.model import private_files
from workhorse.model.errors import InvalidInput, WorkhorseError
from workhorse.model.text import counted
from workhorse.model.times import brief
from workhorse.schedules import command_warnings
from workhorse.supervisor import daemon, state_folder
from workhorse.supervisor.deployment import Deployment
from workhorse.supervisor.main_loop import REOPEN_LOG, SOFT_RESTART, STOP
from workhorse.supervisor.plan import LastStart, RunOptions
from workhorse.supervisor.state_folder import ProcessStatus, StateFolder

# Seconds. On SQLite a job may hold the write lock for long, and a command that only sends a signal must be quick.
_QUICK_RECORD = 5.0
_MOST_NAMED = 10


def older_file(config: Config) -> str | None:
    """Returns a sentence if a daemon on this host runs an older version of the file."""
    with contextlib.suppress(WorkhorseError, OSError):  # A monitor may have no access to the daemon's folder.
        return StateFolder(config.state_dir).older_file()
    return None


class Control:
    """`sources` are the keywords of `Config.find`. `say` and `warn` show a line to the operator."""

    def __init__(
        self, sources: dict[str, Any], say: Callable[[str], None], warn: Callable[[str], None], *, needs_file: bool
    ) -> None:
        self._sources, self._say, self._warn = sources, say, warn
        config = Config.unread(sources.get("config"))
        try:
            self._state = StateFolder(config.read_state_dir())
        except InvalidInput as error:  # A broken file must not keep its daemon from being stopped.
            self._state = StateFolder(config.state_dir)
            if needs_file or not (config.path and daemon.was_started_with(self._state, config.path)):
                raise
            warn(f"warning: {error}; going on with the daemon in {self._state.path}")

    def start(self, options: RunOptions) -> bool:
        config = Config.find(**self._sources)
        deployment = Deployment(config, options, self._state)
        with state_folder.holding(self._state.command_lock, wait=True):
            if supervisor := self._state.supervisor():
                self._warn(f"already running (pid {supervisor.pid})")
                return False
            if config.folder.is_symlink() and self._state.path.is_relative_to(config.folder.resolve()):
                self._warn(f"{config.folder} is a link: if deploys switch it, set state_dir to a folder that stays")
            command_warnings.show(config, config.check(), self._warn)
            return self._start("start", deployment)

    def restart(self) -> bool:
        deployment = self._as_last_time()  # This comes first, so that a mistake in the file stops no worker.
        command_warnings.show(deployment.config, deployment.config.check(), self._warn)
        with state_folder.holding(self._state.command_lock, wait=True):
            self._stop(STOP)
            return self._start("restart", deployment)

    def watch(self) -> bool:
        if not self._state.path.exists():
            # This raises if there is nothing to run. It comes before the lock, which would create the state folder for
            # nothing.
            self._as_last_time()
        with state_folder.holding(self._state.command_lock):
            if self._state.supervisor():
                return self._report_failures(daemon.status(self._state))
            return self._state.stopped_mark.exists() or self._start("watch", self._as_last_time())

    def stop(self, *, kill: bool) -> bool:
        if not self._state.path.exists():
            return self.report_not_running()
        with state_folder.holding(self._state.command_lock, wait=not kill):
            with contextlib.suppress(OSError):  # A daemon must stop even when the disk is full.
                private_files.touch(self._state.stopped_mark)
            if not self._stop(signal.SIGKILL if kill else STOP):
                return self.report_not_running()
            if not self._state.stopped_mark.exists():
                self._warn(f"warning: {self._state.stopped_mark} cannot be written, so `watch` will start it again")
        self._say("killed" if kill else "stopped")
        self._record("kill" if kill else "stop")
        return True

    def soft_restart(self) -> bool:
        config = self._last_config(needs_database=False)
        if config.path:  # The supervisor would only log a mistake in the file, so it is looked for here.
            Deployment(config, LastStart.read(self._state).options, self._state)
            command_warnings.show(config, config.check(), self._warn)
        return self._send("soft-restart", SOFT_RESTART, "fresh workers are starting, and take over once booted")

    def restart_logging(self) -> bool:
        return self._send("restart-logging", REOPEN_LOG)  # It prints nothing, or cron would mail each rotation.

    def status(self) -> list[ProcessStatus]:
        """Lists the supervisor, if one runs, and then the workers."""
        supervisor, workers = self._state.supervisor(), daemon.status(self._state)
        if supervisor is None:
            return workers
        return [ProcessStatus("supervisor", supervisor.pid, "running", self._state.older_file()), *workers]

    def report_not_running(self) -> bool:
        self._warn(
            f"the daemon is not running (no supervisor holds {self._state.supervisor_lock}). "
            "`workhorse run` is no daemon: send it USR1 for a soft restart, or TERM to stop it"
        )
        return False

    def _start(self, action: str, deployment: Deployment) -> bool:
        given = deployment.config.given_database
        is_secret = given is not None and has_password(make_url(given))
        last_start = LastStart(deployment.options, deployment.config.given_app, None if is_secret else given, is_secret)
        state_folder.write(self._state.start_options, last_start)
        workers = daemon.start(self._state, deployment.program, Path(deployment.log["path"]))
        is_well, supervisor = self._report_failures(workers), self._state.supervisor()
        if supervisor is None:
            return False
        running = counted(sum(one.state == "running" for one in workers), "worker")
        self._say(f"started {running} under pid {supervisor.pid}; the log is {deployment.log['path']}")
        self._record(action, running)
        return is_well

    def _stop(self, number: signal.Signals) -> bool:
        pids = {process.pid for process in daemon.processes_of(self._state)}

        def say_what_runs() -> None:
            try:
                app = self._last_config().operator_app()
            except (WorkhorseError, OSError):
                return self._warn("waiting for the workers to finish their jobs")
            # The database may not answer, and a stop must not wait for it.
            threading.Thread(target=self._name_running_jobs, args=(app, pids), daemon=True).start()

        return daemon.stop(self._state, number, on_delay=say_what_runs)

    def _name_running_jobs(self, app: Workhorse, pids: set[int]) -> None:
        owners = {f"{socket.gethostname()}:{pid}" for pid in pids}
        try:
            with contextlib.closing(app):
                jobs = [job for job in app.jobs.list(state="started", limit=None) if job.owner in owners]
                now = app.reports.now()
        except (WorkhorseError, OSError):
            return self._warn("waiting for the workers to finish their jobs, which the database cannot list")
        names = [f"#{job.id} {job.name} (running {brief(job.duration(now) or 0)})" for job in jobs[:_MOST_NAMED]]
        if jobs:
            self._warn(
                f"waiting for {counted(len(jobs), 'job')}, up to shutdown_timeout: {', '.join(names)}"
                f"{', ...' * (len(jobs) > len(names))}; `workhorse jobs cancel ID` ends one, `workhorse kill` all"
            )

    def _send(self, action: str, number: signal.Signals, message: str | None = None) -> bool:
        if not self._state.path.exists():
            return self.report_not_running()
        with state_folder.holding(self._state.command_lock, wait=True):
            if not ((supervisor := self._state.supervisor()) and daemon.send(supervisor, number)):
                return self.report_not_running()
        if message:
            self._say(message)
        self._record(action, timeout=_QUICK_RECORD)
        return True

    def _as_last_time(self) -> Deployment:
        return Deployment(self._last_config(), LastStart.read(self._state).options, self._state)

    def _last_config(self, *, needs_database: bool = True) -> Config:
        last, config = LastStart.read(self._state), Config.find(**self._sources)
        if needs_database and last.needs_password and not config.given_database:
            raise InvalidInput("it was started with a password in its URL: give --db or WORKHORSE_DATABASE_URL again")
        return Config.find(
            database=config.given_database or last.database, app=config.given_app or last.app, config=config.path
        )

    def _report_failures(self, workers: list[ProcessStatus]) -> bool:
        """Warns once for each error. Returns True if there is none."""
        failing = [one for one in workers if one.state in ("failing", "stalled")]
        for error in dict.fromkeys(one.error for one in failing):
            self._warn(f"{', '.join(one.slot for one in failing if one.error == error)}: {error}")
        return not failing

    def _record(self, action: str, detail: str | None = None, *, timeout: float | None = None) -> None:
        """Adds to the action log. A failure is only a warning, since a daemon must stop while its database is down."""

        def record() -> None:
            try:
                with contextlib.closing(app):
                    app.reports.record_action(action, f"daemon {self._state.path}", detail)
            except (WorkhorseError, OSError) as error:
                self._warn(f"this is not in the action log: {error}")

        try:
            app = self._last_config().operator_app()  # An application expects to be imported in the main thread.
        except (WorkhorseError, OSError) as error:
            return self._warn(f"this is not in the action log: {error}")
        recorder = threading.Thread(target=record, daemon=True)
        recorder.start()
        recorder.join(timeout)
        if recorder.is_alive():
            self._warn("this is not in the action log: the database is busy, or does not answer")
