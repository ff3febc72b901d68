"""Each check can fail: a sound record is spoiled in one way at a time."""

from collections import Counter

import pytest

from tests.chaos import checker
from tests.chaos.application import COMMAND, SCHEDULES
from tests.chaos.record import Ending, Order, Record, Report, Row, Run
from workhorse.model.times import SECOND

PID = 7


@pytest.fixture
def record(tmp_path):
    """Jobs 1 to 3 ran in turn in one queue, job n from second n to n.5. Each schedule ran twice."""
    record = Record(tmp_path, planned=3, clock_offset=0)
    for id in (1, 2, 3):
        record.rows[id] = Row(id, "succeeded", 1, {"number": id - 1, "batch": 0, "writes": True}, queue="serial-0")
        record.writes.append((id, 1))
    for id, key in enumerate([*SCHEDULES, COMMAND] * 2, 10):
        record.rows[id] = Row(id, "succeeded", 1, {}, schedule=key, occurrence=id // 15 * SECOND, finished_at=id)
    record.runs = [Run(id, 1, PID, id, id + 0.5, True) for id, row in record.rows.items() if row.schedule != COMMAND]
    record.commands = Counter(id for id, row in record.rows.items() if row.schedule == COMMAND)
    return record


def run_again(record, ending):
    """Job 1 is taken from its first attempt, whose thread runs on beside the second and beside job 2."""
    record.runs[0].ended, record.endings[1, 1] = 2.2, ending
    record.runs.insert(1, Run(1, 2, PID + 1, 1.3, 1.4, True))
    record.rows[1].claim, record.writes[0] = 2, (1, 2)


def evict_on_this_host(record):
    record.on_this_host.add(PID)
    record.disconnections.append((PID, 1.0, 1.1))
    run_again(record, Ending("failed", "WorkerLost", PID, 1.2))


def noted(record, *events, ending=None):
    """Job 1 noted these events in its journal."""
    record.runs[0].events = events
    if ending:
        record.endings[1, 1] = ending


def come_back_at_once(record, *events, error_type=None):
    run_again(record, Ending("failed", error_type, PID, 1.2))
    record.runs[0].ended, record.runs[0].events = 1.2, ("raised", *events)
    if not error_type:
        record.endings.clear()


def crowd_a_narrowed_queue(record):
    for id in range(30, 36):
        record.rows[id] = Row(id, "succeeded", 1, {}, queue="wide-0")
        record.runs.append(Run(id, 1, PID, id, id + 1.5, True))
    record.narrowings.append(("wide-0", 29, 40))


def start_a_paused_name(record):
    record.rows[3].started_at = 3
    record.name_pauses.append(("work", 1, 4))


def lose_meta(record):
    record.rows[1].arguments["does"] = "snooze"
    noted(record, "returned")


def talk(line, progress):
    return Ending("succeeded", log=line * 3, progress=progress)


def roll_back_job_1(record):
    record.rows[1].arguments["order"] = 0
    record.orders.append(Order(1, must_exist=False))


def reported(kind, summary="", **subjects):
    return lambda record: record.reports.append(Report(kind, summary, 20, 20.1, **{"since": 18, **subjects}))


def pass_the_rate(record):
    for id in (1, 2):
        record.rows[id].queue, record.rows[id].started_at = "wide-rated", 1


def follow_too_soon(record):
    noted(record, "fanned")
    record.rows[2].arguments["follows"] = 1
    for id in (10, 11, 12, 13, 15):
        record.rows[id].arguments["member_of"] = 1


def overlap_a_debounce_key(record):
    record.rows[10].debounce_key = record.rows[11].debounce_key = "total"
    record.runs[3].ended = 11.1


SPOILS = [
    ("rates_are_kept", pass_the_rate),
    ("then_runs_once_after_the_last_member", lambda record: noted(record, "fanned")),
    ("then_runs_once_after_the_last_member", follow_too_soon),
    ("no_change_missed", lambda record: noted(record, "changed")),
    ("no_overlap", overlap_a_debounce_key),
    ("keys_are_handed_over", lambda record: noted(record, "relayed")),
    ("no_job_lost", lambda record: setattr(record, "planned", 4)),
    ("no_job_lost", lambda record: record.runs.pop(0)),
    ("no_job_lost", lambda record: record.commands.clear()),
    ("no_job_lost", lambda record: setattr(record.rows[10], "phase", "failed")),
    ("writes_commit_with_success", lambda record: record.writes.pop()),
    ("writes_commit_with_success", lambda record: record.writes.append((1, 1))),
    ("writes_commit_with_success", lambda record: record.rows[1].arguments.update(child="-")),
    ("no_run_repeated_without_cause", lambda record: record.runs.append(Run(10, 1, PID, 50, 51, True))),
    ("no_run_repeated_without_cause", lambda record: record.commands.update([14])),
    ("no_run_early", lambda record: record.rows[1].arguments.update(not_before=1.1)),
    ("jobs_steer_their_retries", lambda record: come_back_at_once(record, "snoozed")),
    ("jobs_steer_their_retries", lambda record: come_back_at_once(record, error_type="Retry")),
    ("jobs_steer_their_retries", lambda record: come_back_at_once(record, error_type="Fail")),
    ("results_are_those_of_the_success", lambda record: record.results.update({1: None})),
    ("results_are_those_of_the_success", lambda record: record.answers.update({1: 2})),
    ("meta_reaches_each_attempt", lose_meta),
    ("no_live_worker_evicted", lambda record: run_again(record, Ending("failed", "WorkerLost", PID, 1.2))),
    ("no_live_worker_evicted", evict_on_this_host),
    ("no_overlap", lambda record: setattr(record.runs[0], "ended", 2.1)),
    ("no_disorder", lambda record: setattr(record.rows[3], "priority", -1)),
    ("pauses_hold", lambda record: record.pauses.append(("serial-0", 0, 2.5))),
    ("pauses_hold", crowd_a_narrowed_queue),
    ("pauses_hold", start_a_paused_name),
    ("each_occurrence_once", lambda record: setattr(record.rows[15], "occurrence", 0)),
    ("each_occurrence_once", lambda record: setattr(record.rows[15], "occurrence", 2 * SECOND)),
    ("no_row_left_behind", lambda record: record.leftovers.update(results=[(1, 1, "{}")])),
    ("nothing_left_held", lambda record: setattr(record.rows[10], "phase", "parked")),
    ("nothing_left_held", lambda record: setattr(record.rows[1], "slot", 0)),
    ("workers_stay_well", lambda record: noted(record, "raised", ending=Ending("failed", "OperationalError", PID))),
    ("workers_stay_well", lambda record: noted(record, "raised", ending=Ending("failed", "JobTimeout", PID))),
    ("workers_stay_well", lambda record: noted(record, "raised", ending=Ending("failed", "ProcessFailed", PID))),
    ("writes_commit_with_success", lambda record: noted(record, "enqueued")),
    ("own_writes_commit_only_when_meant", lambda record: record.own_writes.append((1, 1, False))),
    ("own_writes_commit_only_when_meant", lambda record: noted(record, "wrote")),
    ("enqueues_commit_with_their_transaction", lambda record: record.orders.append(Order(4, must_exist=True))),
    ("enqueues_commit_with_their_transaction", roll_back_job_1),
    ("logs_and_progress_are_kept", lambda record: noted(record, "talked")),
    ("logs_and_progress_are_kept", lambda record: noted(record, "talked", ending=talk("job 2, step", progress=3))),
    ("logs_and_progress_are_kept", lambda record: noted(record, "talked", ending=talk("job 1, step", progress=2))),
    ("no_failure_without_raising", lambda record: noted(record, ending=Ending("failed", "PlannedFailure", PID))),
    ("no_worker_waits_for_the_application", lambda record: record.hold_ups.append("this statement waited: DELETE")),
    ("problems_are_true", reported("worker_dead", pid=PID)),
    ("problems_are_true", reported("worker_stalled", pid=PID)),
    ("problems_are_true", reported("stuck", "stalled", pid=PID)),
    ("problems_are_true", reported("not_polling", pid=PID)),
    ("problems_are_true", reported("unserved")),
    ("problems_are_true", reported("overrunning", job_id=1)),
    ("problems_are_true", reported("failures", job_id=1, count=1)),
    ("problems_are_true", reported("expiries", job_id=1, count=1)),
    ("problems_are_true", reported("schedule_late", schedule="latest", since=19.9)),
    ("problems_are_true", reported("schedule_late", schedule="latest", since=0)),
    ("problems_are_true", reported("schedule_paused", schedule="latest")),
]


def test_a_sound_record_passes_checks_that_can_all_fail(record):
    assert checker.violations(record) == {}
    assert {name for name, _ in SPOILS} == {check.__name__ for check in checker.CHECKS}


@pytest.mark.parametrize(("guarantee", "spoil"), SPOILS, ids=[name for name, _ in SPOILS])
def test_a_spoiled_record_fails_the_right_check(record, guarantee, spoil):
    spoil(record)

    assert list(checker.violations(record)) == [guarantee]


@pytest.mark.parametrize("ending", [Ending("reset", None, PID, 1.2), Ending("failed", "WorkerLost", PID, 1.2)])
def test_a_thread_may_run_on_after_a_forced_reset_or_a_lost_connection(record, ending):
    record.disconnections.append((PID, 1.0, 1.1))
    run_again(record, ending)

    assert checker.violations(record) == {}


@pytest.mark.parametrize(("key_taken_at", "is_excused"), [(1.1, True), (0.9, False)])
def test_a_deadlock_at_a_key_is_excused_only_while_the_key_is_new(record, key_taken_at, is_excused):
    error = "Deadlock found when trying to get lock\n[SQL: INSERT INTO workhorse_debounce_keys (name) VALUES (%s)]"
    noted(record, "raised", ending=Ending("failed", "OperationalError", PID, error=error))
    record.rows[3].debounce_key, record.rows[3].created_at = "total", key_taken_at

    assert list(checker.violations(record)) == ([] if is_excused else ["workers_stay_well"])


@pytest.mark.parametrize(("kind", "is_true"), [("worker_stalled", True), ("stuck", True), ("worker_dead", False)])
def test_a_frozen_worker_may_be_called_stalled_but_not_dead(record, kind, is_true):
    record.freezes.append((PID, 18, 20))
    reported(kind, "stalled", pid=PID)(record)

    assert (checker.violations(record) == {}) == is_true


@pytest.mark.parametrize(("slow_look", "is_true"), [((19, 20), True), ((10, 17), False)])
def test_a_worker_may_stop_polling_while_even_plain_reads_are_slow(record, slow_look, is_true):
    record.slow_looks.append(slow_look)
    reported("not_polling", pid=PID)(record)

    assert (checker.violations(record) == {}) == is_true
