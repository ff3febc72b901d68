"""Whether the record bears out a problem that was reported in a calm run. A kind that is not listed is never true."""

from statistics import median

from tests.chaos.application import DEAD_AFTER
from tests.chaos.mix import jobs as mixed_jobs
from workhorse.model.states import EXPIRED, FAILED, SUCCEEDED

# A worker that could not run for this share of its silence has a reason to be silent.
_HELD_UP_SHARE = 0.25


def is_true(record, report):
    is_of_the_mix = report.name in mixed_jobs.NAMES or report.queue in mixed_jobs.QUEUES or report.batch
    is_of_the_mix = is_of_the_mix or report.schedule == mixed_jobs.SCHEDULE
    truths = _TRUTHS | _TRUTHS_OF_THE_MIX if is_of_the_mix else _TRUTHS
    return report.kind in truths and truths[report.kind](record, report)


def _cover(spans, began, ended):
    return sum(max(0, min(to, ended) - max(since, began)) for since, to in spans) >= _HELD_UP_SHARE * (ended - began)


def _freezes(record, pid=None):
    return [(began, ended) for frozen, began, ended in record.freezes if pid in (None, frozen)]


def _is_silent(record, report):
    return _cover(_freezes(record, report.pid), report.since, report.began)


def _has_silent_worker(record, report, pid):
    return _cover(_freezes(record, pid), report.began - DEAD_AFTER, report.ended)


def _is_stuck(record, report):
    return "stalled" in report.summary and _has_silent_worker(record, report, report.pid)


def _is_unserved(record, report):
    """Two workers can run anything, so both must be silent."""
    return sum(_has_silent_worker(record, report, pid) for pid in {pid for pid, _, _ in record.freezes}) >= 2


def _is_not_polling(record, report):
    """Any frozen worker may be inside an exchange, and hold a lock that this one needs. On SQLite, so may a job."""
    writes = record.writes + record.own_writes + record.mix.writes if record.write_locks else ()
    writers = {(job_id, claim) for job_id, claim, *_ in writes}
    writing = [(run.began, run.ended) for run in record.runs + record.mix.runs if (run.job_id, run.claim) in writers]
    is_overloaded = _cover(record.slow_looks, report.since, report.ended)
    return is_overloaded or _cover(record.write_locks + _freezes(record) + writing, report.since, report.began)


def _has_held_the_write_lock(record, report):
    """The job that is named was running, in a worker that a neighbour had frozen."""
    runs = [(run.began, run.ended) for run in record.runs + record.mix.runs if run.job_id == report.job_id]
    return _cover(runs, report.since, report.began) and _is_silent(record, report)


def _is_overrunning(record, report):
    """The job has not ended before the report, whether it is its code that goes on or its result that waits."""
    row = record.rows[report.job_id]
    return row.timeout is not None and row.finished_at >= report.began - DEAD_AFTER


def _have_ended_as(phase):
    def have_ended(record, report):
        ended = [row for row in record.rows.values() if row.phase == phase and row.finished_at <= report.ended]
        return sum(row.name == record.rows[report.job_id].name for row in ended) >= report.count

    return have_ended


def _is_late(record, report):
    """The occurrence is a second old or had to wait for an earlier one, and its job has not ended long before."""
    jobs = [row for row in record.rows.values() if row.schedule == report.schedule]
    ends = [(round(record.monotonic(row.occurrence) - report.since), row.finished_at) for row in jobs]
    had_to_wait = any(offset < 0 and ended > report.since for offset, ended in ends)
    is_past = any(offset == 0 and ended < report.began - DEAD_AFTER for offset, ended in ends)
    return (had_to_wait or report.ended - report.since >= 1) and not is_past


def _was_missed(record, report):
    """One of the schedules, which all fire each second, has no job for the first occurrence that is named."""
    fired = {(row.schedule, round(record.monotonic(row.occurrence) - report.since)) for row in _runs(record)}
    return any((schedule, 0) not in fired for schedule, _ in fired)


def _runs(record):
    return [row for row in record.rows.values() if row.occurrence is not None]


def _has_slowed(record, report):
    """A crowded host can make ten runs in a row take twice as long as ten earlier ones."""
    rows = [
        row
        for row in (record.rows | record.mix.rows).values()
        if row.phase == SUCCEEDED and row.name == report.summary.split()[0]
    ]
    ends = sorted((row.finished_at, row.finished_at - row.started_at) for row in rows if row.finished_at < report.ended)
    stretches = [(ends[n][0], median(took for _, took in ends[n - 9 : n + 1])) for n in range(9, len(ends))]
    # Durations are summed up every few seconds, so `since` is only that exact.
    before = [took for at, took in stretches if at < report.since + 5]
    after = [took for at, took in stretches if at >= report.since]
    return bool(before and after) and max(after) >= max(2 * min(before), 0.1)


def _has_a_mixed_job_failed(record, report):
    """Its row may have been reset or deleted since, so the journals and the operators' acts must tell."""
    mix = record.mix
    has_raised = any(
        not run.has_returned and run.began < report.ended and report.job_id in (None, run.job_id) for run in mix.runs
    )
    return has_raised or any(act.verb == "fail" and act.began < report.ended for act in mix.acts)


def _had_a_deadline(record, report):
    return any(
        one.began < report.ended and one.options & {"expires_at", "expires_after"}
        for one in (*record.mix.receipts, *record.mix.batches)
    )


def _is_the_mixed_schedule_late(record, report):
    """The occurrence is a second old, or another run, which an operator may have asked for, was under way."""
    mix = record.mix
    runs = [run for run in mix.runs if mix.facts[run.job_id, run.claim]["lot"] == mixed_jobs.SCHEDULES_LOT]
    had_to_wait = any(run.began < report.ended + DEAD_AFTER and run.ended > report.since - 1 for run in runs)
    return had_to_wait or report.ended - report.since >= 1


def _was_cancelled(record, report):
    acts = [act for act in record.mix.acts if act.job_id in (None, report.job_id) and act.began < report.ended]
    return any("cancel" in act.verb for act in acts)


def _was_paused(record, report):
    name = report.queue or report.schedule or report.name
    acts = [act for act in record.mix.acts if (act.verb, act.lot) == ("pause", name)]
    is_closed = report.schedule and report.ended >= record.closing_at
    return is_closed or any(act.began < report.ended and report.began < act.ended for act in acts)


_TRUTHS_OF_THE_MIX = {
    **dict.fromkeys(("failures", "held", "schedule_failing"), _has_a_mixed_job_failed),
    **dict.fromkeys(("queue_paused", "name_paused", "schedule_paused"), _was_paused),
    "schedule_late": _is_the_mixed_schedule_late,
    "schedule_cancelled": _was_cancelled,
    "expiries": _had_a_deadline,
    "batch_held": lambda record, report: _has_a_mixed_job_failed(record, report) or _had_a_deadline(record, report),
}
_TRUTHS = {
    "slowdown": _has_slowed,
    "worker_stalled": _is_silent,
    "stuck": _is_stuck,
    "unserved": _is_unserved,
    "no_worker": _is_unserved,
    "not_polling": _is_not_polling,
    "write_lock": _has_held_the_write_lock,
    "overrunning": _is_overrunning,
    "failures": _have_ended_as(FAILED),
    "expiries": _have_ended_as(EXPIRED),
    "schedule_late": _is_late,
    "schedule_missed": _was_missed,
    "schedule_paused": lambda record, report: report.ended >= record.closing_at,
}
