"""Jobs that have crashed a worker, each with the jobs that it took along."""

from collections import defaultdict
from collections.abc import Sequence

from workhorse.core import job_queries
from workhorse.core.liveness import crash_log, deaths
from workhorse.core.liveness.crash_log import Crash
from workhorse.model.errors import WorkerLost
from workhorse.model.filters import JobFilter
from workhorse.model.records import Job
from workhorse.model.states import CANCELLED, FAILED, SUCCEEDED
from workhorse.model.text import counted
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import command, command_for, some
from workhorse.problems.view import SystemView

_MOST_VICTIMS_NAMED = 10


def find(view: SystemView, within: float) -> tuple[list[Problem], set[int]]:
    """Returns the problems, and the ids of the jobs that they cover.

    A problem lasts while the culprit may crash again or has failed, or one of its victims has failed.
    """
    crashes = crash_log.latest(view.conn, within)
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
    return [_problem(alike) for alike in by_name.values()], covered


def _is_unsettled(culprit: Job) -> bool:
    return culprit.state not in (SUCCEEDED, CANCELLED) and deaths.is_culprit(culprit.error)


def _has_failed_by_it(victim: Job) -> bool:
    return victim.state == FAILED and victim.error_type == WorkerLost.__name__


def _problem(alike: Sequence[tuple[Crash, Job, list[Job]]]) -> Problem:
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
        again, dismiss = command("jobs reset {}", culprit.id), command("jobs cancel {}", culprit.id)
        remedy += f" Then run it with {again}, or dismiss it with {dismiss}."
    # Where the culprit was found only later, the victims' errors do not name it.
    message = f"victim of #{culprit.id} {culprit.name}" if all(one.culprit for one, _, _ in alike) else None
    members = JobFilter(states=(FAILED,), error_type=WorkerLost.__name__, message=message) if failed else None
    if members:
        run, dismiss = command_for("reset", members), command_for("cancel", members)
        remedy += f" Victims with no retries have failed: run them with {run}, or dismiss them with {dismiss}."
        keys += " `r` runs its failed victims again; `x` dismisses them."
    elif culprit.state == FAILED:
        keys += " Then `r` runs it again; `x` dismisses it."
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
