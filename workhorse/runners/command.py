"""Running a command job under its guard."""

import signal
from collections.abc import Callable
from typing import Any

from workhorse.core import finish
from workhorse.core.attempt.attempt import Attempt, NeverBegan
from workhorse.core.attempt.context import Context
from workhorse.model.errors import ClaimLost, CommandFailed, DatabaseError, JobTimeout
from workhorse.model.times import from_micros
from workhorse.runners.programs import guard, shells
from workhorse.runners.programs.guarded import MARK, GuardProcess
from workhorse.schedules.commands import Command

GRACE = guard.GRACE


class CommandRunner:
    def __init__(self, context: Context, presence: Callable[[], int | None]) -> None:
        self.context = context
        self.presence = presence
        self._stopping = context.stopping
        self._folder = guard.current_folder()  # Commands begin here, even after a job has changed the folder.
        self._hurried_grace = guard.hurried_grace(context.settings.dead_after)

    def run(self, attempt: Attempt) -> None:
        command, presence = self.context.registry.commands[attempt.name], self.presence()
        request = self._request(attempt, command)
        with GuardProcess(presence, attempt.notebook.add_to_log) as process:
            while not process.has_message():
                self._raise_if_unwanted(attempt)
            if process.is_ready():
                self._mark_started(attempt)
                if attempt.claim.is_late:
                    self.context.callbacks.check_lateness(attempt.id)
                process.channel.send(request | {"env": request["env"] | {MARK: process.mark}})
                attempt.stopper.on_stop(lambda: process.channel.send(self._grace_for(attempt)))
            try:
                while not process.has_message():
                    if attempt.stopper.reason is None:
                        process.set_suspended(attempt.stopper.suspended_at is not None)
                    # We have lost the presence lock, so another worker may soon start this job again. The job has been
                    # told to stop already, and its `Stopper` ignores a second request, so the guard gets the shorter
                    # grace from here.
                    if attempt.stopper.reason and presence is not None and self.presence() is None:
                        process.channel.send(self._hurried_grace)
            finally:
                attempt.stopper.interrupt = None
            process.finish()
            report = process.channel.receive() if request.get("epilogue") else None
        _conclude(attempt, command, process.return_code, report or "", process.last_line)

    def _raise_if_unwanted(self, attempt: Attempt) -> None:
        if isinstance(attempt.stopper.reason, JobTimeout):
            # A timeout fails the job even though it has not begun. If it were put back, it could be claimed and time
            # out again without end.
            raise attempt.stopper.reason
        if attempt.stopper.reason or self._stopping.is_set():
            raise NeverBegan

    def _mark_started(self, attempt: Attempt) -> None:
        while True:
            self._raise_if_unwanted(attempt)
            try:
                if not self.context.store.write(finish.start, attempt.claim):
                    raise NeverBegan
                return
            except DatabaseError:
                self._stopping.wait(0.2)

    def _grace_for(self, attempt: Attempt) -> float:
        if not isinstance(attempt.stopper.reason, ClaimLost):
            return GRACE
        # The successor of a suspended command may be running already, so this one must not wake up.
        return self._hurried_grace if attempt.stopper.suspended_at is None else 0

    def _request(self, attempt: Attempt, command: Command) -> dict[str, Any]:
        env = command.environment() | {"WORKHORSE_JOB_ID": str(attempt.id)}
        if attempt.claim.occurrence is not None:
            env["WORKHORSE_OCCURRENCE"] = from_micros(attempt.claim.occurrence).isoformat()
        credentials = command.credentials()
        place = {"cwd": command.cwd or self._folder, "env": env, "credentials": credentials}
        return {
            **shells.invocation(command, credentials),
            **place,
            "stdin": command.stdin,
            "grace": self._hurried_grace,
        }


def _conclude(attempt: Attempt, command: Command, return_code: int | None, report: str, last_line: str) -> None:
    if return_code is None:
        verdict = "its guard ended early, and no command runs without one"
    else:
        status = 128 - return_code if return_code < 0 else return_code  # A shell reports a signal this way.
        verdict = f"exit status {status}" + (f" ({signal.strsignal(-return_code)})" if return_code < 0 else "")
        if stage := shells.failed_stage(command, status, report):
            status, verdict = stage.status, f"exit status {stage.status} ({stage.name})"
        elif status in command.success_codes:
            verdict = ""
        attempt.notebook.note(exit_status=status)
    attempt.raise_if_cancelled()
    if verdict:
        raise CommandFailed(f"{verdict}: {last_line}" if last_line else verdict)
