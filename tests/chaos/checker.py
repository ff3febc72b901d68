"""The guarantees, as checks on the record of a calm run or a chaos run.

A check is a function with `@check` that yields what it finds wrong. Each needs a spoiled record in test_checker.py.
Those of the jobs that operators meddle with are in mix/checks.py.
"""

import itertools
import math
import re
from collections import Counter, defaultdict

from tests.chaos import truths
from tests.chaos.application import COMMAND, RATE, SCHEDULES, WIDE
from tests.chaos.behaviours import PAUSE
from tests.chaos.mix import checks as mix_checks
from tests.chaos.record import CLOCK_TOLERANCE
from tests.chaos.workload import DOOMED
from workhorse.model.states import EXPIRED, FAILED, FINISHED, SUCCEEDED
from workhorse.model.times import SECOND

_LONGEST_EXCHANGE = 1  # Seconds, on a crowded machine.
_DEADLOCK_AT_A_NEW_KEY = re.compile(r"Deadlock found.*INSERT INTO workhorse_debounce_keys", re.DOTALL)
_FINAL_ERRORS = ("Fail", "PlannedRefusal")


CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def violations(record):
    """By the name of each broken guarantee."""
    evidence = mix_checks.Evidence(record)
    checks = [*((one, record) for one in CHECKS), *((one, evidence) for one in mix_checks.CHECKS)]
    return {one.__name__: found for one, subject in checks if (found := list(one(subject)))}


@check
def no_job_lost(record):
    copies = Counter(row.arguments.get("number") for row in record.rows.values())
    for number in range(record.planned):
        if copies[number] != 1:
            yield f"job number {number} was enqueued once, and has {copies[number]} rows"
    returned = {(run.job_id, run.claim) for run in record.runs if run.has_returned}
    for row in record.rows.values():
        if row.phase == SUCCEEDED:
            if not (row.id in record.commands if row.schedule == COMMAND else (row.id, row.claim) in returned):
                yield f"job {row.id} succeeded, but its last attempt never ran to its end"
        elif row.phase in FINISHED and not _may_end_so(record, row):
            yield f"job {row.id} is {row.phase} without a reason"


def _may_end_so(record, row):
    if row.phase == EXPIRED:
        return row.expires_at is not None
    failures = sum(_ending(record, row.id, claim) == FAILED for claim in range(1, row.claim + 1))
    last = record.endings.get((row.id, row.claim))
    return row.phase == FAILED and (failures > row.retries or (last and last.error_type in _FINAL_ERRORS))


def _ending(record, job_id, claim):
    return ending.outcome if (ending := record.endings.get((job_id, claim))) else None


@check
def writes_commit_with_success(record):
    claims, children = defaultdict(list), Counter(row.arguments.get("parent") for row in record.rows.values())
    for job_id, claim in record.writes:
        claims[job_id].append(claim)
    enqueuers = {(run.job_id, run.claim) for run in record.runs if "enqueued" in run.events}
    for job_id in claims.keys() - record.rows.keys():
        yield f"job {job_id} has written, but does not exist"
    for row in record.rows.values():
        has_succeeded = row.phase == SUCCEEDED and row.arguments.get("failures") != DOOMED
        if claims[row.id] != [row.claim] * (has_succeeded and row.arguments.get("writes", False)):
            yield f"job {row.id} is {row.phase} by claim {row.claim}, and has writes of the claims {claims[row.id]}"
        if children[row.id] != (has_succeeded and ("child" in row.arguments or (row.id, row.claim) in enqueuers)):
            yield f"job {row.id} is {row.phase}, and has {children[row.id]} children"


def _successes(record, event):
    """The runs that noted `event`, and by which their jobs succeeded."""
    for run in record.runs:
        row = record.rows[run.job_id]
        if event in run.events and (row.phase, row.claim) == (SUCCEEDED, run.claim):
            yield run


@check
def own_writes_commit_only_when_meant(record):
    copies = Counter(record.own_writes)
    for job_id, claim, is_meant in copies:
        if not is_meant:
            yield f"claim {claim} of job {job_id} raised before its commit, but its write was committed"
    for run in _successes(record, "wrote"):
        if (count := copies[run.job_id, run.claim, True]) != 1:
            yield f"job {run.job_id} committed one write outside its transaction, and has {count}"


@check
def enqueues_commit_with_their_transaction(record):
    found = defaultdict(list)
    for row in record.rows.values():
        found[row.arguments.get("order")].append(row.id)
    for number, order in enumerate(record.orders):
        if found[number] != [order.job_id] * order.must_exist:
            yield f"{order} has the jobs {found[number]}"


@check
def logs_and_progress_are_kept(record):
    """A worker writes them after the job's own commit, so a kill can lose them."""
    for run in _successes(record, "talked"):
        if run.pid not in record.killed_at and not record.was_cut_off(run.pid, run.ended):
            ending = record.endings.get((run.job_id, run.claim))
            kept = ending and (re.findall(r"job (\d+), step", ending.log or ""), ending.progress)
            if kept != ([str(run.job_id)] * 3, 3):
                yield f"job {run.job_id} logged 3 steps, and its history has {ending}"


@check
def no_failure_without_raising(record):
    raised = {(run.job_id, run.claim) for run in record.runs if "raised" in run.events}
    began = {(run.job_id, run.claim) for run in record.runs}
    for key, ending in record.endings.items():
        if ending.outcome != FAILED or key in raised or ending.error_type == "WorkerLost":
            continue
        timed_out_before_it_began = ending.error_type == "JobTimeout" and key not in began
        if not timed_out_before_it_began and not record.was_cut_off(ending.pid, ending.at):
            yield f"job {key[0]} did not raise, but failed with {ending.error}"


@check
def no_run_repeated_without_cause(record):
    snoozed = {(run.job_id, run.claim) for run in record.runs if "snoozed" in run.events}
    for (job_id, claim), count in Counter((run.job_id, run.claim) for run in record.runs).items():
        if count > 1:
            yield f"claim {claim} of job {job_id} ran {count} times"
        has_cause = (job_id, claim) in snoozed or _ending(record, job_id, claim) in (FAILED, "reset")
        if claim < record.rows[job_id].claim and not has_cause:
            yield f"job {job_id} was claimed again, though claim {claim} neither failed, snoozed nor was reset"
    for job_id, count in record.commands.items():
        causes = sum(_ending(record, job_id, claim) in (FAILED, "reset") for claim in range(record.rows[job_id].claim))
        if count > 1 + causes:
            yield f"the command of job {job_id} ran {count} times, though {causes} attempts failed or were reset"


@check
def no_run_early(record):
    for run in record.runs:
        if (early := record.rows[run.job_id].arguments.get("not_before", 0) - run.began) > CLOCK_TOLERANCE:
            yield f"job {run.job_id} began {early:.3f} s before it was due"


@check
def jobs_steer_their_retries(record):
    began = {(run.job_id, run.claim): run.began for run in record.runs}
    for run in record.runs:
        ending = record.endings.get((run.job_id, run.claim))
        error_type = ending and ending.error_type
        if error_type in _FINAL_ERRORS and record.rows[run.job_id].claim > run.claim:
            yield f"job {run.job_id} gave up, and was claimed again"
        has_paused = error_type == "Retry" or ("snoozed" in run.events and not ending)
        if has_paused and began.get((run.job_id, run.claim + 1), math.inf) < run.ended + PAUSE - CLOCK_TOLERANCE:
            yield f"job {run.job_id} came back before its pause was over"


@check
def results_are_those_of_the_success(record):
    """Each such job returns the number of its claim."""
    for source, values in (("is stored", record.results), ("was waited for", record.answers)):
        for job_id, value in values.items():
            row = record.rows[job_id]
            if value != (row.claim if row.phase == SUCCEEDED else None):
                yield f"job {job_id} is {row.phase} by claim {row.claim}, and the result {value} {source}"


@check
def meta_reaches_each_attempt(record):
    for run in record.runs:
        if run.events and "does" in record.rows[run.job_id].arguments and "carried" not in run.events:
            yield f"claim {run.claim} of job {run.job_id} did not get its own meta"


@check
def no_live_worker_evicted(record):
    for (job_id, _), ending in record.endings.items():
        if ending.error_type == "WorkerLost" and not record.may_be_lost(ending.pid, ending.at):
            yield f"job {job_id} was taken from worker {ending.pid}, which was alive, and on this host or in touch"


def _owned_runs(record):
    """Without the one limit: a thread that runs on after its job was reset, or its live worker replaced."""
    for run in record.runs:
        ending = record.endings.get((run.job_id, run.claim))
        was_taken = ending and (ending.outcome == "reset" or ending.error_type == "WorkerLost")
        if not (was_taken and run.ended > ending.at - CLOCK_TOLERANCE):
            yield run, record.rows[run.job_id]


def _limit(queue):
    return WIDE if queue.startswith("wide-") else 1


@check
def no_overlap(record):
    running = defaultdict(list)
    for run, row in _owned_runs(record):
        limits = {f"job {row.id}": 1}
        if row.queue:
            limits[f"queue {row.queue}"] = _limit(row.queue)
        if row.unique_key:
            limits[f"unique key {row.unique_key}"] = 1
        if row.debounce_key:
            limits[f"debounce key {row.debounce_key}"] = 1
        if row.schedule and SCHEDULES[row.schedule].get("overlap") != "allow":
            limits[f"schedule {row.schedule}"] = 1
        for group, limit in limits.items():
            running[group] = others = [other for other in running[group] if other.ended > run.began]
            if len(others) >= limit:
                yield f"{group}: {run} began beside {others}"
            others.append(run)


@check
def no_disorder(record):
    """A job must come before any that is behind it in line and was not enqueued earlier."""
    furthest = defaultdict(dict)
    for run, row in _owned_runs(record):
        if not row.queue or _limit(row.queue) > 1 or row.is_delayed or row.arguments.keys() & {"parent", "order"}:
            continue
        if run.claim > 1 and not row.queue.startswith("ordered-"):
            continue  # Only an ordered queue waits for a retry.
        batch, begun = row.arguments.get("batch", row.id), furthest[row.queue]
        for priority, (other_batch, other_id) in begun.items():
            if (priority, other_id) > (row.priority, row.id) and other_batch >= batch:
                yield f"queue {row.queue}: job {other_id} began before job {row.id}"
        begun[row.priority] = max(begun.get(row.priority, (batch, row.id)), (batch, row.id))


@check
def pauses_hold(record):
    by_queue = defaultdict(list)
    for run, row in _owned_runs(record):
        by_queue[row.queue].append(run)
    for queue, began, ended in record.pauses:
        # Jobs that were claimed just before may begin just after.
        if len(inside := [run.job_id for run in by_queue[queue] if began < run.began < ended]) > _limit(queue):
            yield f"queue {queue} was paused while the jobs {inside} began"
    for queue, began, ended in record.narrowings:
        inside = [run for run in by_queue[queue] if began < run.began < ended]
        if sum(any(other.began < run.began < other.ended for other in inside) for run in inside) > WIDE:
            yield f"queue {queue} was limited to 1 while these ran together: {inside}"
    for name, began, ended in record.name_pauses:
        # A worker that was held up in the middle of an exchange finishes it with what it knew.
        hold_ups = record.stops + record.disconnections + record.freezes
        known_at = max([began, *(to for _, since, to in hold_ups if since < ended)]) + _LONGEST_EXCHANGE
        if inside := [row.id for row in record.rows.values() if row.name == name and known_at < row.started_at < ended]:
            yield f"the name {name} was paused while the jobs {inside} began"


@check
def rates_are_kept(record):
    """By the database's clock, which has the time of each job's last start. A fast queue may catch up by 80 ms."""
    starts = sorted(row.started_at for row in record.rows.values() if row.queue == "wide-rated")
    for (i, first), (j, later) in itertools.combinations(enumerate(starts), 2):
        if j - i > RATE * (later - first + 0.08 + CLOCK_TOLERANCE):
            yield f"{j - i + 1} jobs of queue wide-rated started within {later - first:.3f} s"


@check
def then_runs_once_after_the_last_member(record):
    members, thens = defaultdict(list), defaultdict(list)
    for row in record.rows.values():
        members[row.arguments.get("member_of")].append(row)
        thens[row.arguments.get("follows")].append(row)
    makers = {run.job_id for run in _successes(record, "fanned")}
    for id in makers | (members.keys() | thens.keys()) - {None}:
        if (len(members[id]), len(thens[id])) != ((5, 1) if id in makers else (0, 0)):
            yield f"the batch of job {id} has {len(members[id])} members, and {len(thens[id])} jobs follow it"
        elif id in makers:
            began = min((run.began for run in record.runs if run.job_id == thens[id][0].id), default=math.inf)
            if late := [row.id for row in members[id] if row.finished_at > began + CLOCK_TOLERANCE]:
                yield f"job {thens[id][0].id} began before the members {late} had ended"


@check
def no_change_missed(record):
    began = [run.began for run in record.runs if record.rows[run.job_id].debounce_key and run.has_returned]
    for run in _successes(record, "changed"):
        if run.ended > max(began, default=-math.inf):
            yield f"no debounced job began after the change of job {run.job_id}"


@check
def keys_are_handed_over(record):
    legs = Counter(row.unique_key for row in record.rows.values())
    for run in _successes(record, "relayed"):
        if (count := legs[f"relay-{run.job_id}"]) != 3:
            yield f"the relay of job {run.job_id} has {count} of its 3 legs"


@check
def each_occurrence_once(record):
    for key in (*SCHEDULES, COMMAND):
        seconds = Counter(row.occurrence / SECOND for row in record.rows.values() if row.schedule == key)
        if not seconds:
            yield f"schedule {key} never fired"
        yield from (f"schedule {key} has {count} jobs for {at}" for at, count in seconds.items() if count > 1)
        if seconds and SCHEDULES.get(key, {}).get("catch_up") == "run":
            missing = set(range(int(min(seconds)), int(max(seconds)))) - seconds.keys()
            yield from (f"schedule {key} has no job for {at}" for at in sorted(missing))


@check
def nothing_left_held(record):
    for row in record.rows.values():
        if row.phase not in FINISHED or row.slot is not None:
            yield f"job {row.id} is left {row.phase} in queue {row.queue}, with slot {row.slot}"
    if record.nudges:
        yield f"{record.nudges} nudges are left"


@check
def no_row_left_behind(record):
    for table, rows in record.leftovers.items():
        yield f"all jobs are deleted, and the table {table} still has {rows!r:.400}"


@check
def no_worker_waits_for_the_application(record):
    yield from record.hold_ups


@check
def problems_are_true(record):
    for report in record.reports:
        if not truths.is_true(record, report):
            yield f"nothing bears out {report}"


@check
def workers_stay_well(record):
    yield from record.complaints
    crashed = {(run.job_id, run.claim) for run in record.runs if "crashed" in run.events}
    # On InnoDB, those who wait for a new key deadlock if its maker rolls back. That ends once a job has the key.
    key_taken_at = min((row.created_at for row in record.rows.values() if row.debounce_key), default=-math.inf)
    early = {(run.job_id, run.claim) for run in record.runs if run.began < key_taken_at}
    for (job_id, claim), ending in record.endings.items():
        if (job_id, claim) in early and _DEADLOCK_AT_A_NEW_KEY.search(ending.error or ""):
            continue
        is_planned = ending.error_type in (None, "PlannedFailure", "WorkerLost", "Retry", *_FINAL_ERRORS)
        is_planned |= ending.error_type == "JobTimeout" and record.rows[job_id].timeout is not None
        is_planned |= ending.error_type == "ProcessFailed" and (job_id, claim) in crashed
        if not is_planned and not record.was_cut_off(ending.pid, ending.at):
            yield f"job {job_id} was charged with an error that no fault explains: {ending.error}"
