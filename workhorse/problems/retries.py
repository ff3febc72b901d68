"""Job names whose attempts keep failing. Their jobs still have retries, so none of them counts as failed yet."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import select

from workhorse.core import job_queries
from workhorse.core.expressions import indexed_phase, job, most
from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model.filters import JobFilter
from workhorse.model.records import Count
from workhorse.model.retries import LONGEST_BACK_OFF, SNOOZE
from workhorse.model.states import FAILED, LATER, PARKED, READY, STARTED, SUCCEEDED
from workhorse.model.text import counted
from workhorse.model.times import SECOND, brief, from_micros, to_micros
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import command, command_for
from workhorse.problems.trends import SAMPLE
from workhorse.problems.view import SystemView
from workhorse.tables.schema import attempts, by_phase, const

_FAILING_FOR = 60.0  # Seconds
_ENOUGH = 3  # Fewer attempts than this show neither that a name keeps failing, nor that it works again.
_MOST_NAMES = 20
_MOST_HISTORIES = 50
_DOUBLES_FROM = 1.3  # Pauses that double are spread by a fifth, so each is at least a third longer than the last.


class Retried(NamedTuple):
    """An unfinished job with a failed attempt. Times are in microseconds."""

    id: int
    name: str
    queue: str | None
    phase: str
    claim: int
    attempt: int
    retries: int
    perform_at: int
    started_at: int | None

    @property
    def failures(self) -> int:
        return self.attempt - (self.phase == STARTED)


def _retried(sql: Dialect, phase: str) -> Any:
    columns = [job[name] for name in (*Retried._fields, "error_type")]
    line = sql.using(select(*columns), by_phase).where(indexed_phase(phase)).order_by(job.sort_key, job.id)
    front = line.limit(most()).subquery().c
    has_failed = front.attempt > const(int(phase == STARTED))
    return select(*(front[name] for name in Retried._fields)).where(has_failed, front.error_type != const(SNOOZE))


def retried(conn: Connection, phase: str) -> list[Retried]:
    """Returns those among the first jobs of a phase that have failed before."""
    return list(map(Retried._make, conn.rows((_retried, phase), most=SAMPLE)))


def failed_attempts(conn: Connection, jobs: Sequence[Retried]) -> dict[int, list[tuple[int, int]]]:
    """Returns, by job id, when each failed attempt since its last reset began and ended, oldest first."""
    row, found = attempts.c, defaultdict(list)
    query = select(row.job_id, row.started_at, row.finished_at).order_by(row.job_id, row.claim)
    for id, began, ended in conn.execute(query.where(row.job_id.in_([one.id for one in jobs]), row.outcome == FAILED)):
        found[id].append((began or ended, ended))
    return {one.id: found[one.id][-one.failures :] for one in jobs if found[one.id]}


def find(view: SystemView) -> Iterator[Problem]:
    by_name: dict[str, dict[int, Retried]] = defaultdict(dict)
    is_cut = False
    for phase in (STARTED, READY, PARKED, LATER):
        jobs = retried(view.conn, phase)
        is_cut |= len(jobs) == SAMPLE
        for one in jobs:
            if one.name not in view.paused_names and one.queue not in view.paused_queues:
                by_name[one.name][one.id] = one
    for name in sorted(by_name, key=lambda name: -len(by_name[name]))[:_MOST_NAMES]:
        if problem := _problem(view, name, list(by_name[name].values()), is_cut):
            yield problem


def _problem(view: SystemView, name: str, jobs: list[Retried], is_cut: bool) -> Problem | None:
    now, patience = to_micros(view.now), round(view.patience(_FAILING_FOR) * SECOND)
    last_try = max(one.started_at or 0 for one in jobs)
    if now - last_try > patience and not any(one.phase == LATER and one.perform_at > now for one in jobs):
        return None  # They are all due and nobody tries them, which is another problem or the end of a pause.
    most_tried = sorted(jobs, key=lambda one: (-one.failures, one.id))[:_MOST_HISTORIES]
    if not (histories := failed_attempts(view.conn, most_tried)):
        return None
    since = _failing_since(view, name, jobs, min(history[0][1] for history in histories.values()), last_try)
    if since is None or now - since < patience:
        return None
    latest_id = max(jobs, key=lambda one: (one.phase != STARTED, one.started_at or 0)).id
    latest = next(iter(job_queries.get(view.conn, [latest_id])), None)
    if latest is None or not latest.error:
        return None  # It has just succeeded, or was deleted.
    left = min(_last_try_at(one, histories[one.id]) for one in most_tried if one.id in histories) - now
    count = Count.up_to(len(jobs) + is_cut, len(jobs))
    waiting = f"{count} jobs wait" if count > 1 else "1 job waits"
    these = command_for("list", JobFilter(states=("waiting",), name=name))
    pause = command("types pause {} --for 30m", name)
    return Problem.of(
        "retrying",
        name,
        f"{name} has been failing for {brief((now - since) / SECOND)}, and {waiting} to retry: {latest.error}",
        f"Most of its attempts fail. The first job runs out of retries in about {brief(max(left / SECOND, 1))}.",
        f"Save their retries while you mend the cause: {pause}. See them with {these}.",
        console_remedy="`p` pauses them, which saves their retries while you mend the cause.",
        since=from_micros(since),
        job=latest,
        name=name,
        count=count,
        details=(f"they have failed {counted(sum(one.failures for one in jobs), 'time')} so far",),
    )


def _failing_since(
    view: SystemView, name: str, jobs: Sequence[Retried], first_failure: int, last_try: int
) -> int | None:
    """Returns since when most attempts of this name have failed, or None if they do not."""
    now, sample = to_micros(view.now), view.meter.latest(SUCCEEDED)
    own = [(one.finished_at or 0, one.attempt - 1) for one in sample if one.name == name]
    if sum(ended > last_try for ended, _ in own) >= _ENOUGH:
        return None
    # Each job may succeed after a few quick failures, so that those that wait now are all young.
    look_back = now - 2 * round(view.patience(_FAILING_FOR) * SECOND)
    since = min([first_failure, *(ended for ended, failures in own if failures and ended > look_back)])
    # A full sample may not reach back so far. Its successes then stand for those of the whole time.
    sampled_from = max(since, sample[-1].finished_at or 0) if len(sample) == SAMPLE else since
    recent = [failures for ended, failures in own if ended >= sampled_from]
    scale = (now - since) / max(now - sampled_from, 1)
    failed = sum(one.failures for one in jobs) + scale * sum(recent)
    return since if failed >= _ENOUGH and failed > scale * len(recent) else None


def _last_try_at(one: Retried, history: Sequence[tuple[int, int]]) -> int:
    """Estimates when a job's last attempt begins. Its `retry_delay` is not stored, so its pauses so far must tell."""
    starts = [*(began for began, _ in history[1:]), one.perform_at]
    pauses = [max(start - ended, 0) for start, (_, ended) in zip(starts, history, strict=True)]
    doubles = not pauses[1:] or pauses[-1] > _DOUBLES_FROM * min(pauses[:-1])  # A stall may have stretched some.
    longest, to_come = max(LONGEST_BACK_OFF * SECOND, pauses[-1]), max(one.retries - one.failures, 0)
    growing = [min(pauses[-1] << step, longest) for step in range(1, min(to_come, 40) + 1)] if doubles else []
    return one.perform_at + sum(growing) + (to_come - len(growing)) * (growing or pauses)[-1]
