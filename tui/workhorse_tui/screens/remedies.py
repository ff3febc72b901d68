"""The keys that mend a problem."""

import re

from workhorse.model.options import NO_QUEUE
from workhorse.model.states import FINISHED, WAITING
from workhorse.problems.kinds import Problem
from workhorse_tui.actions.bulk import matching_key
from workhorse_tui.actions.confirmed import cancel_batch_key, make_up_key, replace_key, run_now_key, worker_actions
from workhorse_tui.actions.limits import limit_keys
from workhorse_tui.actions.moving import move_key, rename_key
from workhorse_tui.actions.pausing import name_pause_key, queue_pause_key, schedule_pause_key
from workhorse_tui.actions.rerun import rerun_key
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.screens.stack import keys_of, stack_key

_MENDED_BY_A_RESTART = ("schedule_conflict", "schedule_damaged")
_PAUSES = {"queue_paused": queue_pause_key, "schedule_paused": schedule_pause_key, "name_paused": name_pause_key}


def remedy_keys(console: Console, problem: Problem) -> list[Key]:
    """Returns the keys that apply to a problem. Those that its remedy names come first, in that order."""
    if problem.kind in _PAUSES:
        return [_PAUSES[problem.kind](console, {problem.name or problem.schedule or problem.queue or "": True})]
    named = re.findall("`(.)`", problem.console_remedy)
    keys = {key.name: key for key in reversed(_all_keys(console, problem))}
    shown = [
        key._replace(in_bar=key.name in named) if key.name in ("+", "-", "%") else key
        for key in reversed(keys.values())
    ]
    return sorted(shown, key=lambda key: named.index(key.name) if key.name in named else len(named))


def cure(console: Console, problem: Problem) -> list[Key]:
    """Returns the one key to show beside a problem, or none if its remedy lies outside the console."""
    keys = [key for key in remedy_keys(console, problem) if key.in_bar]
    if problem.kind == "slowdown":  # Pausing slow jobs does not make them faster, so offer only to look.
        return [key for key in keys if not key.writes][:1]
    text = problem.console_remedy
    named = [key for key in keys if not text or f"`{key.name}`" in text or f"{key.label} screen" in text]
    return (
        [key for key in named if key.writes and not console.session.read_only]
        or [key for key in named if not key.writes]
    )[:1]


def _all_keys(console: Console, problem: Problem) -> list[Key]:
    keys = [*_schedule_keys(console, problem), *_job_keys(console, problem), *_worker_keys(console, problem)]
    if problem.kind == "batch_held":
        keys = [key._replace(label="cancel failed", alias=None) if key.name == "x" else key for key in keys]
        keys += [cancel_batch_key(console, problem.batch)] if problem.batch else []
        keys.append(console.key_to("Batches", problem.batch))
    if problem.queue and problem.queue != NO_QUEUE:
        keys += limit_keys(console, problem.queue)
    if problem.name and problem.kind in ("slowdown", "backlog", "retrying", "deadlock"):
        keys.append(console.key_to("Types", problem.name))
        keys.append(name_pause_key(console, {problem.name: False}))
    return keys


def _schedule_keys(console: Console, problem: Problem) -> list[Key]:
    key, job = problem.schedule, problem.job
    if key and problem.kind == "schedule_missed":
        return [make_up_key(console, key), console.key_to("Timeline", key)]
    can_run = problem.kind not in _MENDED_BY_A_RESTART and not (job and job.finished_at is None)
    return [run_now_key(console, key)] if key and can_run else []


def _job_keys(console: Console, problem: Problem) -> list[Key]:
    job, jobs = problem.job, problem.jobs
    if problem.kind == "retrying":  # Its job is only an example, and a key for that one would mend nothing.
        return []
    if problem.kind == "abandoned":
        return [stack_key(console, job.id)] if job else []
    if problem.kind == "schedule_late" and job and job.phase in WAITING:
        # The waiting run is not at fault, so the keys act on the pause that holds it up, if there is one.
        pauses = (one for one in console.vitals.problems if one.kind in _PAUSES and not one.schedule)
        return [
            remedy_keys(console, one)[0]
            for one in pauses
            if one.name == job.name or (one.queue and one.queue == job.queue)
        ]
    if problem.kind == "backlog" and jobs:
        return [move_key(console, "move aside", jobs)]
    if not jobs:
        return keys_of(console, job) if job else []
    cancel = matching_key(console, "x", "cancel all", "cancel", jobs)
    if job and job.phase in WAITING:
        return [cancel, rename_key(console, jobs) if jobs.name else move_key(console, "move all", jobs)]
    if problem.kind == "crash":  # Its job is the culprit, and its `jobs` are the victims.
        return [matching_key(console, "r", "retry victims", "reset", jobs), cancel._replace(label="cancel victims")]
    edit = [rerun_key(console, job)._replace(label=f"edit #{job.id}")] if job and job.phase in FINISHED else []
    return [matching_key(console, "r", "retry all", "reset", jobs), cancel, *edit]


def _worker_keys(console: Console, problem: Problem) -> list[Key]:
    job = problem.job
    for worker in console.vitals.workers:
        if worker.id == (problem.worker_id or (job and job.worker_id)):
            if job is None:
                return worker_actions(console, worker)
            return [replace_key(console, worker)] if worker.alive or worker.state == "stalled" else []
    return []
