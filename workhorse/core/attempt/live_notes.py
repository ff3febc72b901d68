"""What passes between running jobs and operators: progress and logs one way, and requests to cancel the other."""

from collections.abc import Mapping

from workhorse.core import attempt_rows
from workhorse.core.attempt.attempt import Attempt
from workhorse.db.database import Database
from workhorse.model.errors import JobCancelled


def trade(store: Database, running: Mapping[tuple[int, int], Attempt]) -> None:
    attempts = {key: attempt for key, attempt in list(running.items()) if attempt.outcome is None}
    for key in store.read(attempt_rows.cancel_requests, {id for id, _ in attempts}) if attempts else ():
        if key in attempts:
            attempts[key].stopper.stop(JobCancelled("the job was cancelled"))
    _write_news(store, [attempt for attempt in attempts.values() if attempt.notebook.has_news])


def _write_news(store: Database, attempts: list[Attempt]) -> None:
    for attempt in attempts:
        attempt.notebook.has_news = False
    if notes := {attempt.claim: news for attempt in attempts if (news := attempt.notes())}:
        try:
            store.write(attempt_rows.write_notes, notes, patience=0.1)
        except Exception:
            for attempt in attempts:
                attempt.notebook.has_news = True
            raise
