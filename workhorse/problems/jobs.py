"""Problems with jobs that have ended: failures, expiries, crashes and slowdowns."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

import msgspec
from sqlalchemy import select

from workhorse.core import job_queries
from workhorse.core.job_queries import in_phase
from workhorse.core.liveness import crash_log, deaths
from workhorse.core.liveness.crash_log import Crash
from workhorse.core.liveness.deaths import LOSSES
from workhorse.db.connection import Connection
from workhorse.history import summaries
from workhorse.history.records import Slowdown
from workhorse.model import messages
from workhorse.model.errors import WorkerLost
from workhorse.model.filters import JobFilter
from workhorse.model.messages import WHOLE
from workhorse.model.records import Count, Job
from workhorse.model.states import CANCELLED, EXPIRED, FAILED, SUCCEEDED
from workhorse.model.text import counted
from workhorse.model.times import clock, from_micros
from workhorse.ops.words import precise
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import command, command_for, some
from workhorse.problems.view import SystemView
from workhorse.tables import schema

row = schema.jobs.c

RECENT = 24 * 3_600.0

_MOST_GROUPED = 20_000
_MOST_GROUPS = 50
# If one error has more different messages than this, they contain a value that folding does not recognise, such as a
# customer's name. They then make one problem, or each would send an alert.
_MOST_MESSAGES = 10
_LONGEST_MESSAGE = 80

_MOST_VICTIMS_NAMED = 10


class FailureGroup(NamedTuple):
    name: str
    error_type: str | None
    message: str | None  # None if it has jobs with any message.
    size: Count
    since: datetime
    latest_id: int


def find(view: SystemView) -> Iterator[Problem]:
    crashed, explained = _crashes(view)
    yield from crashed
    holds_batch = False if view.held_batches else None  # A job that holds up a batch is reported with it.
    for state in (FAILED, EXPIRED):
        # A schedule's runs are reported with their schedule, so that one passing failure bothers nobody.
        recent = JobFilter(
            states=(state,), scheduled=False, since="24h", finished_before=view.now, holds_batch=holds_batch
        )
        groups = _chosen(latest_groups(view.conn, recent, state, _MOST_GROUPED))
        groups = [one for one in groups if one.error_type not in LOSSES or one.latest_id not in explained]
        latest = {job.id: job for job in job_queries.get(view.conn, [group.latest_id for group in groups])}
        for group in groups:
            about = _failures if state == FAILED else _expiries
            yield about(group, recent, latest.get(group.latest_id), clock(group.since, view.now))
    for slowdown in summaries.slowdowns(view.conn)[:_MOST_GROUPS]:
        yield _slower(slowdown, view)


def _chosen(groups: Sequence[FailureGroup]) -> list[FailureGroup]:
    """Returns the biggest groups."""
    by_type: dict[tuple[str, str | None], list[FailureGroup]] = defaultdict(list)
    for group in groups:
        by_type[group.name, group.error_type].append(group)
    alike = ([_merged(some)] if len(some) > _MOST_MESSAGES else some for some in by_type.values())
    return sorted((group for some in alike for group in some), key=lambda one: (-one.size, one.name))[:_MOST_GROUPS]


def _failures(group: FailureGroup, recent: JobFilter, latest: Job | None, since: str) -> Problem:
    message = None if group.message is None else WHOLE + group.message
    members = msgspec.structs.replace(recent, name=group.name, error_type=group.error_type, message=message)
    said = "with many different messages" if group.message is None else group.message
    said = said if len(said) <= _LONGEST_MESSAGE else f"{said[:_LONGEST_MESSAGE]}..."
    summary = f"{group.size} x {group.error_type} in {group.name} since {since}" + (f": {said}" if said else "")
    cause = (latest and latest.error) or "The jobs raised, and have no retries left."
    subject = f"{group.name}:{group.error_type}" + (f":{group.message}" if group.message else "")
    return _ended_badly(group, members, latest)("failures", subject, summary, cause)


def _expiries(group: FailureGroup, recent: JobFilter, latest: Job | None, since: str) -> Problem:
    summary, cause = f"{group.size} x {group.name} expired since {since}", "No worker started them before they expired."
    members = msgspec.structs.replace(recent, name=group.name)
    return _ended_badly(group, members, latest)("expiries", f"{group.name}:", summary, cause)


def _ended_badly(group: FailureGroup, members: JobFilter, latest: Job | None) -> partial[Problem]:
    them, which = ("it", "this job") if group.size == 1 else ("them", "the latest")
    run, cancel = command_for("reset", members), command_for("cancel", members)
    return partial(
        Problem.of,
        remedy=f"Run {them} with {run}, or cancel {them} with {cancel}.",
        console_remedy=f"`r` retries {them}; `x` cancels {them}; `e` edits the arguments of {which}.",
        job=latest,
        jobs=members,
        name=group.name,
        count=group.size,
        since=group.since,
    )


def _slower(slowdown: Slowdown, view: SystemView) -> Problem:
    name, deploy, since = slowdown.name, slowdown.deploy, clock(slowdown.since, view.now)
    if deploy:
        release = f" of {deploy.release}" if deploy.release else ""
        cause = f"It began with the deploy{release} at {clock(deploy.at, view.now)} UTC."
    else:
        cause = "There was no deploy at that time."
    advice = "Take the deploy back, or mend the job." if deploy else "Look at what it calls, and at its data."
    slow = JobFilter(name=name, since="24h", took=(f">{2 * slowdown.before:.3f}s",))
    see, pause = command_for("list", slow), command("types pause {}", name)
    return Problem.of(
        "slowdown",
        name,
        f"{name} takes {precise(slowdown.after)} instead of {precise(slowdown.before)} since {since}",
        f"That is {slowdown.factor:.0f} times as long. {cause}",
        f"{advice} See its slow runs with {see}, or pause it: {pause}.",
        console_remedy=f"{advice} The Types screen has its slowest runs, and `p` pauses it.",
        since=slowdown.since,
        name=name,
    )


# --- Jobs that failed or expired, grouped by name, type of error and folded message


def latest_groups(conn: Connection, where: JobFilter, phase: str, cap: int) -> list[FailureGroup]:
    """Returns the groups among the last `cap` jobs of a phase. An expired job's earlier error does not count."""
    rows = in_phase(conn.sql, select(row.id, row.name, row.error_type, row.error, row.sort_key), where, phase)
    assert rows is not None
    # A GROUP BY with so wide a key would make MariaDB write a temporary file.
    found = conn.execute(rows.order_by(row.sort_key.desc(), row.id.desc()).limit(cap)).all()
    is_cut, group_of = len(found) == cap, functools.cache(messages.group_of)
    parts: dict[tuple[str, str | None, str], list[tuple[int, int]]] = defaultdict(list)
    for id, name, kind, error, ended_at in found:
        parts[(name, kind, group_of(kind, error)) if phase == FAILED else (name, None, "")].append((ended_at, id))
    groups = []
    for key, members in parts.items():
        times, ids = zip(*members, strict=True)
        groups.append(FailureGroup(*key, Count.up_to(len(ids) + is_cut, len(ids)), from_micros(min(times)), max(ids)))
    return groups


def _merged(groups: Sequence[FailureGroup]) -> FailureGroup:
    """Returns one group for several that differ only in their message."""
    size, first = sum(group.size for group in groups), groups[0]
    since, latest_id = min(group.since for group in groups), max(group.latest_id for group in groups)
    return FailureGroup(
        first.name, first.error_type, None, Count.up_to(size + first.size.capped, size), since, latest_id
    )


# --- Jobs that have crashed a worker, each with the jobs that it took along


def _crashes(view: SystemView) -> tuple[list[Problem], set[int]]:
    """Returns the problems, and the ids of the jobs that they cover.

    A problem lasts while the culprit may crash again or has failed, or one of its victims has failed.
    """
    crashes = crash_log.latest(view.conn, RECENT)
    ids = {id for crash in crashes for id in crash.jobs}
    jobs = {job.id: job for job in job_queries.get(view.conn, ids)} if ids else {}
    by_name: dict[str, list[tuple[Crash, Job, list[Job]]]] = defaultdict(list)
    for crash in crashes:
        lost = [jobs[id] for id in crash.jobs if id in jobs]
        culprit = next((job for job in lost if job.id == crash.culprit), None)
        culprit = culprit or next((job for job in lost if not crash.culprit and deaths.is_culprit(job.error)), None)
        victims = [job for job in lost if job is not culprit]
        if culprit and (_is_unsettled(culprit) or any(map(_has_failed_by_it, victims))):
            by_name[culprit.name].append((crash, culprit, victims))
    covered = {job.id for alike in by_name.values() for _, one, victims in alike for job in (one, *victims)}
    return [_crash(alike) for alike in by_name.values()], covered


def _is_unsettled(culprit: Job) -> bool:
    return culprit.state not in (SUCCEEDED, CANCELLED) and deaths.is_culprit(culprit.error)


def _has_failed_by_it(victim: Job) -> bool:
    return victim.state == FAILED and victim.error_type == WorkerLost.__name__


def _crash(alike: Sequence[tuple[Crash, Job, list[Job]]]) -> Problem:
    """`alike` are the crashes by jobs of one name, the latest first."""
    crash, culprit, _ = alike[0]
    victims = list({job.id: job for _, _, theirs in alike for job in theirs}.values())
    failed = list(filter(_has_failed_by_it, victims))
    summary = f"#{culprit.id} {culprit.name} crashed a worker, which {crash.how}"
    summary += f"; {len(alike):,} crashes in all" if alike[1:] else ""
    summary += f"; {counted(len(victims), 'victim')}" if victims else ""
    remedy = f"See where it crashed with {command('jobs show {}', culprit.id)}. Mend it, or give it process=True."
    keys = "Mend it, or give it process=True."
    if culprit.state == FAILED:
        again, cancel = command("jobs reset {}", culprit.id), command("jobs cancel {}", culprit.id)
        remedy += f" Then run it with {again}, or cancel it with {cancel}."
    # Where the culprit was found only later, the victims' errors do not name it.
    message = f"victim of #{culprit.id} {culprit.name}" if all(one.culprit for one, _, _ in alike) else None
    members = JobFilter(states=(FAILED,), error_type=WorkerLost.__name__, message=message) if failed else None
    if members:
        run, cancel = command_for("reset", members), command_for("cancel", members)
        remedy += f" Victims with no retries have failed: run them with {run}, or cancel them with {cancel}."
        keys += " `r` retries its failed victims, and not the culprit; `x` cancels them."
    elif culprit.state == FAILED:
        keys += " Then `r` retries it; `x` cancels it."
    named = some([f"#{job.id} {job.name} ({job.state})" for job in victims], _MOST_VICTIMS_NAMED)
    return Problem.of(
        "crash",
        culprit.name,
        summary,
        f"It took {crash.worker} down, with every job that ran there.",
        remedy,
        console_remedy=keys,
        job=culprit,
        jobs=members,
        name=culprit.name,
        count=len(failed) or None,
        since=alike[-1][0].at,
        details=(f"culprit: #{culprit.id} {culprit.name} ({culprit.state})", *[f"victims: {named}"] * bool(victims)),
    )
