"""Problems with jobs that have ended: failures, expiries and slowdowns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec

from workhorse.core import job_queries
from workhorse.core.liveness.deaths import LOSSES
from workhorse.history import summaries
from workhorse.history.records import Slowdown
from workhorse.model.filters import JobFilter
from workhorse.model.messages import WHOLE
from workhorse.model.records import Job
from workhorse.model.states import EXPIRED, FAILED
from workhorse.model.times import clock
from workhorse.model.words import precise
from workhorse.problems import crashes, failure_groups
from workhorse.problems.failure_groups import Group
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import command, command_for
from workhorse.problems.view import SystemView

RECENT = 24 * 3_600.0

_MOST_GROUPED = 20_000
_MOST_GROUPS = 50
# With more different messages, they hold something that folding does not know, and would each alert.
_MOST_MESSAGES = 10
_LONGEST_MESSAGE = 80


def find(view: SystemView) -> Iterator[Problem]:
    crashed, explained = crashes.find(view, RECENT)
    yield from crashed
    holds_batch = False if view.held_batches else None  # Those that hold one are reported with it.
    for state in (FAILED, EXPIRED):
        # A schedule's runs are reported with their schedule, so that one passing failure bothers nobody.
        recent = JobFilter(
            states=(state,), scheduled=False, since="24h", finished_before=view.now, holds_batch=holds_batch
        )
        groups = _chosen(failure_groups.latest(view.conn, recent, state, _MOST_GROUPED))
        groups = [one for one in groups if one.error_type not in LOSSES or one.latest_id not in explained]
        latest = {job.id: job for job in job_queries.get(view.conn, [group.latest_id for group in groups])}
        for group in groups:
            about = _failures if state == FAILED else _expiries
            yield about(group, recent, latest.get(group.latest_id), clock(group.since, view.now))
    for slowdown in summaries.slowdowns(view.conn)[:_MOST_GROUPS]:
        yield _slower(slowdown, view)


def _chosen(groups: Sequence[Group]) -> list[Group]:
    """Returns the biggest groups."""
    by_type: dict[tuple[str, str | None], list[Group]] = defaultdict(list)
    for group in groups:
        by_type[group.name, group.error_type].append(group)
    alike = ([failure_groups.merged(some)] if len(some) > _MOST_MESSAGES else some for some in by_type.values())
    return sorted((group for some in alike for group in some), key=lambda one: (-one.size, one.name))[:_MOST_GROUPS]


def _failures(group: Group, recent: JobFilter, latest: Job | None, since: str) -> Problem:
    message = None if group.message is None else WHOLE + group.message
    members = msgspec.structs.replace(recent, name=group.name, error_type=group.error_type, message=message)
    said = "with many different messages" if group.message is None else group.message
    said = said if len(said) <= _LONGEST_MESSAGE else f"{said[:_LONGEST_MESSAGE]}..."
    summary = f"{group.size} x {group.error_type} in {group.name} since {since}" + (f": {said}" if said else "")
    cause = (latest and latest.error) or "The jobs raised, and have no retries left."
    subject = f"{group.name}:{group.error_type}" + (f":{group.message}" if group.message else "")
    return _ended_badly(group, members, latest)("failures", subject, summary, cause)


def _expiries(group: Group, recent: JobFilter, latest: Job | None, since: str) -> Problem:
    summary, cause = f"{group.size} x {group.name} expired since {since}", "No worker started them before they expired."
    members = msgspec.structs.replace(recent, name=group.name)
    return _ended_badly(group, members, latest)("expiries", f"{group.name}:", summary, cause)


def _ended_badly(group: Group, members: JobFilter, latest: Job | None) -> partial[Problem]:
    them, which = ("it", "it") if group.size == 1 else ("them", "the latest")
    run, dismiss = command_for("reset", members), command_for("cancel", members)
    return partial(
        Problem.of,
        remedy=f"Run {them} with {run}, or dismiss {them} with {dismiss}.",
        console_remedy=f"`r` runs {them} again; `x` dismisses {them}; `e` reruns {which} with other arguments.",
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
        f"{advice} See its slow runs with {see}, or hold it back: {pause}.",
        console_remedy=f"{advice} The Types screen has its slowest runs, and `p` pauses it.",
        since=slowdown.since,
        name=name,
    )
