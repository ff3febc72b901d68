"""The manual's promises about the mixed jobs. Each holds unless an operator's act explains the exception."""

import itertools
import math
from collections import Counter, defaultdict

from tests.chaos.mix.jobs import ANSWER, QUEUES, RATE
from tests.chaos.record import CLOCK_TOLERANCE
from workhorse.model.states import CANCELLED, EXPIRED, FAILED, FINISHED, SUCCEEDED

_DELETES, _CANCELS, _REPEATS = ("delete", "clean up"), ("cancel", "cancel batch", "rerun"), ("reset", "rerun")
# A member that is reset after its batch has ended is refused when it adds another.
_PLANNED_ERRORS = (None, "PlannedFailure", "Refused", "MarkedFailed", "JobCancelled", "WorkerLost")


class Evidence:
    """A record's mixed jobs, with the look-ups that several checks need."""

    def __init__(self, record):
        self.record, self.mix = record, record.mix
        self._acts, self.runs_of, self.lots = defaultdict(list), defaultdict(list), {}
        for act in self.mix.acts:
            self._acts[act.job_id or act.lot].append(act)
        for run in self.mix.runs:
            self.runs_of[run.job_id].append(run)
            self.lots[run.job_id] = self.facts(run)["lot"]
        self.lots |= {one.job_id: one.lot for one in self.mix.receipts}
        self.lots |= {row.id: row.arguments["lot"] for row in self.mix.rows.values()}

    def facts(self, run):
        return self.mix.facts[run.job_id, run.claim]

    def acts_on(self, job_id, *verbs):
        lot = self.lots[job_id]
        return [act for scope in (job_id, lot, lot[:-2]) for act in self._acts[scope] if act.verb in verbs]

    def was_taken(self, run):
        """Whether the job may have been taken from this run, whose thread then goes on beside others."""
        is_forced = any(act.is_forced and act.began < run.ended for act in self.acts_on(run.job_id, "reset", "fail"))
        return is_forced or self.record.was_cut_off(run.pid, run.ended)

    def owned_runs(self):
        return [(run, self.facts(run)) for run in self.mix.runs if not self.was_taken(run)]


def no_mixed_job_lost(evidence):
    mix = evidence.mix
    for id in evidence.lots.keys() - mix.rows.keys():
        if not evidence.acts_on(id, *_DELETES):
            yield f"job {id} is gone, though nobody deleted it"
    for row in mix.rows.values():
        if row.phase not in FINISHED or row.slot is not None:
            yield f"job {row.id} is left {row.phase} in queue {row.queue}, with slot {row.slot}"
        elif not _may_end_so(evidence, row):
            yield f"job {row.id} is {row.phase} by claim {row.claim} without a reason"


def _may_end_so(evidence, row):
    if row.phase == SUCCEEDED:
        return any(run.claim == row.claim and run.has_returned for run in evidence.runs_of[row.id])
    if row.phase == CANCELLED:
        return bool(evidence.acts_on(row.id, *_CANCELS))
    if row.phase == EXPIRED:
        return row.expires_at and evidence.record.monotonic(row.expires_at) <= row.finished_at + CLOCK_TOLERANCE
    last = evidence.mix.endings.get((row.id, row.claim))
    if last and last.error_type == "MarkedFailed":
        return bool(evidence.acts_on(row.id, "fail"))
    return last and last.outcome == FAILED and row.attempt > row.retries


def mixed_writes_commit_with_success(evidence):
    mix, claims = evidence.mix, defaultdict(list)
    for id, claim in mix.writes:
        claims[id].append(claim)
    for id, runs in evidence.runs_of.items():
        row, written = mix.rows.get(id), claims[id]
        success = row.claim if row and row.phase == SUCCEEDED else None
        if success and written.count(success) != mix.facts.get((id, success), {}).get("writes", False):
            yield f"job {id} succeeded by claim {success}, and has writes of the claims {written}"
        elif not {run.claim for run in runs if run.has_returned}.issuperset(written):
            yield f"job {id} has writes of the claims {written}, of which one did not run to its end"
        # Each other write is that of a success which a reset has undone, or which was deleted.
        elif len(written) - written.count(success) > len(evidence.acts_on(id, "reset")) + (row is None):
            yield f"job {id} has writes of the claims {written}, which no reset explains"


def mixed_results_are_those_of_the_success(evidence):
    for row in evidence.mix.rows.values():
        expected = row.claim if (row.name, row.phase) == (ANSWER, SUCCEEDED) else None
        if (result := evidence.mix.results.get(row.id)) != expected:
            yield f"job {row.id} is {row.phase} by claim {row.claim}, and has the result {result}"


def mixed_attempts_are_within_their_retries(evidence):
    for id, runs in evidence.runs_of.items():
        retries, resets = evidence.facts(runs[0])["retries"], len(evidence.acts_on(id, "reset"))
        # An attempt that was lost with its worker may be given back, but never to a job without retries.
        killed_at = evidence.record.killed_at
        lost = sum(killed_at.get(run.pid, math.inf) < after.began for run, after in itertools.pairwise(runs))
        most = (retries + 1) * (resets + 1) + (lost if retries else 0)
        if len({run.claim for run in runs}) < len(runs) or len(runs) > most:
            yield f"job {id} has {retries} retries and was reset {resets} times, but its runs are {runs}"


def mixed_jobs_keep_their_times(evidence):
    for run in evidence.mix.runs:
        if (early := evidence.facts(run).get("not_before", 0) - run.began) > CLOCK_TOLERANCE:
            yield f"job {run.job_id} began {early:.3f} s before it was due"
    for row in evidence.mix.rows.values():
        if row.expires_at and (late := row.started_at - evidence.record.monotonic(row.expires_at)) > CLOCK_TOLERANCE:
            yield f"job {row.id} started {late:.3f} s after its deadline"


def no_mixed_overlap(evidence):
    """The keys are those that the job was enqueued with, whatever its row has by now."""
    running = defaultdict(list)
    for run, facts in evidence.owned_runs():
        limits = {f"job {run.job_id}": 1}
        if facts["queue"]:
            limits[f"queue {facts['queue']}"] = QUEUES[facts["queue"]].get("concurrency", 1)
        if facts.get("key"):
            limits[f"{facts['key']} of {facts['lot']}"] = 1
        for group, limit in limits.items():
            running[group] = others = [other for other in running[group] if other.ended > run.began]
            if len(others) >= limit:
                yield f"{group}: {run} began beside {others}"
            others.append(run)


def mixed_queues_keep_their_rules(evidence):
    furthest, starts = {}, defaultdict(list)
    for run, facts in evidence.owned_runs():
        queue, row = facts["queue"], evidence.mix.rows.get(run.job_id)
        starts[queue].append(run)
        if not (queue and row and "turn" in facts) or "concurrency" in QUEUES[queue] or row.rerun_of:
            continue
        was_handled = evidence.acts_on(row.id, "reset", "move")
        is_in_line = not (facts["is_timed"] or facts["key"] or "follows" in facts or was_handled)
        if is_in_line and (run.claim == 1 or QUEUES[queue].get("ordered")):
            if (ahead := furthest.setdefault((queue, row.priority), row.id)) > row.id:
                yield f"queue {queue}: job {ahead} began before job {row.id}"
            furthest[queue, row.priority] = max(ahead, row.id)
    for name, began, ended in evidence.mix.pauses:
        inside = [run.job_id for run in starts[name] if began < run.began < ended]
        if name in QUEUES and len(inside) > QUEUES[name].get("concurrency", 1):  # These may have been claimed before.
            yield f"queue {name} was paused while the jobs {inside} began"
    for queue in (name for name, rule in QUEUES.items() if "rate" in rule):
        times = sorted(row.started_at for row in evidence.mix.rows.values() if row.queue == queue)
        for (i, first), (j, later) in itertools.combinations(enumerate(filter(math.isfinite, times)), 2):
            if j - i > RATE * (later - first + 0.08 + CLOCK_TOLERANCE):
                yield f"{j - i + 1} jobs of queue {queue} started within {later - first:.3f} s"


def mixed_batches_end_once_after_their_members(evidence):
    mix, thens, members = evidence.mix, defaultdict(list), defaultdict(list)
    for row in mix.rows.values():
        if not row.rerun_of:
            thens[row.arguments.get("follows")].append(row)
    for run, facts in evidence.owned_runs():
        members[facts.get("member_of")].append(run)
    verbs, repeated_at = defaultdict(set), defaultdict(lambda: -math.inf)
    for act in mix.acts:
        verbs[act.lot].add(act.verb)
        if act.verb in _REPEATS:
            repeated_at[act.lot] = max(repeated_at[act.lot], act.ended)
    for batch in mix.batches:
        found, scopes = thens[batch.token], (batch.lot, batch.lot[:-2])
        may_lack_it = any(verbs[scope] & {"cancel batch", *_DELETES} for scope in scopes)
        if not batch.has_then - may_lack_it <= len(found) <= batch.has_then:
            yield f"batch {batch.id} is followed by the jobs {[row.id for row in found]}"
        for then, run in itertools.product(found, members[batch.token]):
            ended_at, row = then.created_at + CLOCK_TOLERANCE, mix.rows.get(run.job_id)
            is_revived = any(act.ended > then.created_at for act in evidence.acts_on(run.job_id, "reset"))
            is_revived |= (
                row.created_at > then.created_at if row else any(repeated_at[one] > then.created_at for one in scopes)
            )
            if run.ended > ended_at and not is_revived:
                yield f"batch {batch.id} ended before its member {run}"


def no_mixed_change_missed(evidence):
    """The job that stands for a debounced enqueue runs after it, and does not expire unless that enqueue could."""
    for receipt in evidence.mix.receipts:
        row = evidence.mix.rows.get(receipt.job_id)
        if "debounce_key" not in receipt.options or not row:
            continue
        if (
            row.phase == SUCCEEDED
            and any(evidence.runs_of[row.id])
            and evidence.runs_of[row.id][-1].began < receipt.began
        ):
            yield f"job {row.id} took a change, and did not run after it"
        if row.phase == EXPIRED and not receipt.options & {"expires_at", "expires_after"}:
            yield f"job {row.id} took a change that had no deadline, and expired"


def a_rerun_keeps_what_the_job_was(evidence):
    for expected, kept in evidence.mix.reruns:
        if kept != expected:
            yield f"a rerun has lost {dict(expected.items() - kept.items())}"


def mixed_occurrences_come_once(evidence):
    rows = evidence.mix.rows.values()
    for at, count in Counter(row.occurrence for row in rows if row.occurrence and not row.rerun_of).items():
        if count > 1:
            yield f"the occurrence {at} has {count} jobs"


def mixed_failures_have_a_cause(evidence):
    record = evidence.record
    for (id, _), ending in evidence.mix.endings.items():
        if ending.error_type == "WorkerLost" and not record.may_be_lost(ending.pid, ending.at):
            yield f"job {id} was taken from worker {ending.pid}, which was alive and in touch"
        if ending.error_type not in _PLANNED_ERRORS and not record.was_cut_off(ending.pid, ending.at):
            yield f"job {id} was charged with an error that no fault explains: {ending.error}"


CHECKS = [
    no_mixed_job_lost,
    mixed_writes_commit_with_success,
    mixed_results_are_those_of_the_success,
    mixed_attempts_are_within_their_retries,
    mixed_jobs_keep_their_times,
    no_mixed_overlap,
    mixed_queues_keep_their_rules,
    mixed_batches_end_once_after_their_members,
    no_mixed_change_missed,
    a_rerun_keeps_what_the_job_was,
    mixed_occurrences_come_once,
    mixed_failures_have_a_cause,
]
