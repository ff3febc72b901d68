"""Retries the jobs that may have crashed a worker, so that they do not crash this one with all its jobs.

They run one at a time, each in a child process of its own. A job that no child can import runs in the worker, but
still as the only suspect there, so a second crash has a culprit.
"""

import logging
import random
import time
from collections.abc import Callable

from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.context import Context
from workhorse.core.liveness import deaths
from workhorse.model.attempts import Failure, Outcome
from workhorse.model.errors import ProcessFailed, WorkerLost
from workhorse.model.states import SNOOZED
from workhorse.runners.process.pool import CodeChanged, Pool
from workhorse.runners.process.runner import run_in_child

log = logging.getLogger("workhorse.worker")

_SHORTEST_WAIT, _LONGEST_WAIT = 0.5, 10.0  # Seconds until a suspect asks for its turn again.


class Suspects:
    def __init__(self, context: Context, presence: Callable[[], int | None]) -> None:
        self._context, self._presence = context, presence
        self._current: Attempt | None = None
        self._in_worker: set[str] = set()  # The names of the jobs that no child can run.

    def runner_for(self, attempt: Attempt) -> Callable[[Attempt], Outcome] | None:
        """Returns what the attempt is to be delegated to, or None if it runs as usual. Only the poller calls this."""
        if not (attempt.definition and deaths.is_suspect(attempt.claim.loss)) or attempt.definition.in_process:
            return None
        if self._current and self._current.outcome is None:
            return self._wait_for_turn
        self._current, in_worker = attempt, attempt.name in self._in_worker
        self._context.crash_record.note_suspect(attempt.id if in_worker else None)
        return None if in_worker else self._run_apart

    def _wait_for_turn(self, attempt: Attempt) -> Outcome:
        """Puts a suspect off while another one runs. In the database it fills no slot, and no crash can hit it."""
        so_far = time.monotonic() - (self._current or attempt).began_at
        return _put_off(attempt, min(max(so_far / 4, _SHORTEST_WAIT), _LONGEST_WAIT) * random.uniform(0.5, 1.5))

    def _run_apart(self, attempt: Attempt) -> Outcome:
        pool = Pool(self._context, self._presence, also=attempt.name)
        try:
            return run_in_child(attempt, pool, self._presence)
        except (ProcessFailed, CodeChanged) as error:
            if attempt.child_pid is not None:
                raise ProcessFailed(deaths.of_caught_suspect(str(error))) from None
            log.warning(
                "job %s %s may have crashed a worker, but cannot run apart: %s", attempt.id, attempt.name, error
            )
            self._in_worker.add(attempt.name)
            return _put_off(attempt, 0)
        finally:
            pool.close()


def _put_off(attempt: Attempt, pause: float) -> Outcome:
    """The attempt does not count, and the job keeps the error that makes it a suspect."""
    return Outcome(attempt.claim, SNOOZED, Failure(WorkerLost.__name__, str(attempt.claim.loss)), pause=pause)
