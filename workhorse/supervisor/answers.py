"""What a worker, or a deputy, answers when its supervisor asks. See questions.py for the other side."""

import logging
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from workhorse.app import Workhorse
from workhorse.config import Config
from workhorse.core.liveness.deaths import Death
from workhorse.core.survey import Surveyor
from workhorse.model import settings_files
from workhorse.model.errors import WorkhorseError
from workhorse.runners.process.recipe import Sources
from workhorse.runners.programs.line import Line
from workhorse.supervisor.workers import Answer, Ask

log = logging.getLogger("workhorse.supervisor")

_OWN_CONNECTIONS = 4  # A worker has about this many besides those of its jobs.
_CONNECTIONS_KEPT_FREE = 0.1


class Answers:
    """Each public method but `answer` is a question. Its arguments and its result are JSON values."""

    def __init__(self, app: Callable[[], Workhorse]) -> None:
        self._app = app

    def answer(self, asked: Ask) -> Answer:
        try:
            return Answer(asked.number, getattr(self, asked.question)(*asked.arguments))
        except Exception as error:
            if not isinstance(error, WorkhorseError):
                log.exception("cannot answer the supervisor's question %r", asked.question)
            return Answer(asked.number, error=str(error))

    def metrics(self) -> str:
        # It is imported here, so that a worker that serves no metrics does not spend memory on it.
        from workhorse.problems.metrics import Scrape

        return Scrape(self._app).as_answer()

    def boot_failure(self, seat: str, reason: str, pid: int | None) -> None:
        self._app().workers.report_boot_failure(seat, reason, pid)

    def replacements(self) -> list[Any]:
        return self._app().workers.to_replace(socket.gethostname())

    def overdue_jobs(self, worker_id: int) -> list[int]:
        return sorted(self._app().workers.overdue_jobs(worker_id))

    def note_death(self, worker_id: int, pid: int, death: object) -> None:
        self._app().workers.note_death(worker_id, pid, msgspec.convert(death, Death))

    def confirm_death(self, worker_id: int, pid: int, death: object) -> bool:
        return self._app().workers.confirm_death(worker_id, pid, msgspec.convert(death, Death))


class AnswersOfFirstWorker(Answers):
    """The worker that always stays also says how many like itself may join it."""

    def __init__(self, app: Workhorse, config: Config) -> None:
        super().__init__(lambda: app)
        self._settings, self._sources = config.version, Sources()
        # A deploy may point a symbolic link at a new release. That changes none of the files that this process has
        # imported, so the links' targets are compared too.
        folders = (config.folder, settings_files.working_folder(), sys.prefix)
        self._links = {str(folder): os.path.realpath(folder) for folder in folders}

    def room(self, wanted: int) -> tuple[int, str | None]:
        """Returns how many of the wanted workers should start, and what keeps them from it if none does."""
        app, label = self._app(), f"{socket.gethostname()}:{os.getpid()}"
        store, me = app._connect().store, next((one for one in app.workers.list() if one.label == label), None)
        if me is None:  # It is leaving.
            return 0, None
        ready = store.read(Surveyor(me.job_names.difference(app.types.paused()), me.queues, app.registry.fits).survey)
        if not (ready.whole or ready.heads):
            return 0, None
        if changed := self._changed_file():
            return 0, f"{changed} has changed, so it would run other code until a soft restart"
        each = me.pool_size + _OWN_CONNECTIONS
        for limit, used in store.read(store.sql.connection_limits):
            wanted = min(wanted, int((limit * (1 - _CONNECTIONS_KEPT_FREE) - used) // each))
        return (wanted, None) if wanted > 0 else (0, "the database server has too few connections left")

    def _changed_file(self) -> str | None:
        if self._settings and settings_files.has_changed(Path(self._settings[0]), self._settings[1]):
            return self._settings[0]
        switched = (link for link, target in self._links.items() if os.path.realpath(link) != target)
        return next(switched, None) or self._sources.changed()


def be_deputy(find_config: Callable[[], Config], line: Line) -> None:
    """Answers until the supervisor hangs up. Its first message is the database's URL."""
    if not (url := line.receive()):
        return
    app, is_users = Workhorse(url), False

    def reach() -> Workhorse:
        """Imports the application only if the URL is not enough: its import may be what keeps workers from booting."""
        nonlocal app, is_users
        try:
            app.reports.now()
        except WorkhorseError as error:
            if not is_users and (config := find_config()).app:
                try:
                    app, is_users = config.full_app(), True
                except WorkhorseError:
                    raise error from None
        return app

    answers = Answers(reach)
    for message in iter(line.receive, None):
        line.send(msgspec.to_builtins(answers.answer(msgspec.convert(message, Ask))))
