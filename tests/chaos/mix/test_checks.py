"""Each check of the mixed jobs can fail, and the act that explains a finding takes it away."""

import pytest

from tests.chaos import checker
from tests.chaos.mix import checks, feeder, operators
from tests.chaos.mix.jobs import ANSWER, PLAIN, RATED, SERIAL
from tests.chaos.mix.record import Act, NewBatch, Receipt
from tests.chaos.record import Ending, Record, Report, Row, Run
from workhorse.model.options import EnqueueOptions
from workhorse.model.times import SECOND
from workhorse.ops.jobs import Jobs

LOT, PID = feeder.lot_name(1), 7


@pytest.fixture
def record(tmp_path):
    """Job n ran from second n to n.5, and wrote. Jobs 1 and 2 are a batch in one queue, and job 3 follows it."""
    record = Record(tmp_path, clock_offset=0)
    mix = record.mix
    mix.batches.append(NewBatch(1, "b", LOT))
    for id in (1, 2, 3):
        arguments = {"lot": LOT, "turn": id, "key": None, "is_timed": False, "writes": True}
        arguments["follows" if id == 3 else "member_of"] = "b"
        times = {"created_at": 2.6 if id == 3 else 0, "started_at": id, "finished_at": id + 0.5}
        mix.rows[id] = Row(id, "succeeded", 1, arguments, PLAIN, SERIAL if id < 3 else None, **times)
        mix.facts[id, 1] = arguments | {"queue": mix.rows[id].queue, "retries": 0}
        mix.runs.append(Run(id, 1, PID, id, id + 0.5, True))
        mix.writes.append((id, 1))
        mix.receipts += [Receipt(id, LOT, 0)] * (id < 3)
    return record


def broken(record):
    return [name for name in checker.violations(record) if name != "each_occurrence_once"]  # It has no schedules.


def change(id, **values):
    def spoil(mix):
        for name, value in values.items():
            setattr(mix.rows[id], name, value)

    return spoil


def end_as(phase, error_type=None, **values):
    def spoil(mix):
        change(1, phase=phase, **values)(mix)
        mix.writes.remove((1, 1))
        if error_type:
            mix.endings[1, 1] = Ending("failed", error_type, PID, 1.5)

    return spoil


def run_again(id, at, *, had_succeeded=False, retries=0):
    def spoil(mix):
        mix.facts[id, 1]["retries"] = retries
        mix.rows[id].claim, mix.facts[id, 2] = 2, mix.facts[id, 1]
        mix.runs.append(Run(id, 2, PID, at, at + 0.1, True))
        mix.writes = [one for one in mix.writes if had_succeeded or one[0] != id] + [(id, 2)]

    return spoil


def overlap(**facts):
    def spoil(mix):
        mix.runs[0].ended = 2.1
        for id in (1, 2):
            mix.facts[id, 1] |= facts

    return spoil


def swap_the_members(mix):
    mix.runs[0].job_id, mix.runs[1].job_id = 2, 1


def pass_the_rate(mix):
    for id in range(10, 14):
        mix.rows[id] = Row(id, "expired", 0, {"lot": LOT}, PLAIN, RATED, expires_at=5 * SECOND, started_at=1)


def follow_twice(mix):
    mix.rows[4] = Row(4, "expired", 0, mix.rows[3].arguments, PLAIN, expires_at=SECOND, created_at=2.6)


def debounce(at, *options, then=lambda mix: None):
    def spoil(mix):
        mix.receipts.append(Receipt(1, LOT, at, False, frozenset({"debounce_key", *options})))
        then(mix)

    return spoil


def double_an_occurrence(mix):
    mix.rows[1].occurrence = mix.rows[2].occurrence = SECOND


# The check, what breaks it, and an act that would explain that.
SPOILS = [
    ("no_mixed_job_lost", lambda mix: mix.rows.pop(1), Act("delete", LOT, 1)),
    ("no_mixed_job_lost", lambda mix: mix.receipts.append(Receipt(9, LOT, 0)), Act("clean up", LOT[:-2])),
    ("no_mixed_job_lost", end_as("cancelled"), Act("cancel", LOT)),
    ("no_mixed_job_lost", end_as("failed", "MarkedFailed"), Act("fail", LOT, 1)),
    ("no_mixed_job_lost", end_as("failed", "PlannedFailure", retries=1), None),
    ("no_mixed_job_lost", end_as("expired", expires_at=2 * SECOND), None),
    ("no_mixed_job_lost", end_as("parked"), None),
    ("mixed_writes_commit_with_success", lambda mix: mix.writes.pop(), None),
    ("mixed_writes_commit_with_success", lambda mix: mix.writes.append((1, 1)), None),
    ("mixed_writes_commit_with_success", run_again(3, 4, had_succeeded=True, retries=1), Act("reset", LOT, 3)),
    ("mixed_results_are_those_of_the_success", change(1, name=ANSWER), None),
    ("mixed_results_are_those_of_the_success", lambda mix: mix.results.update({1: 1}), None),
    ("mixed_attempts_are_within_their_retries", run_again(3, 4), Act("reset", LOT, 3)),
    ("mixed_jobs_keep_their_times", lambda mix: mix.facts[1, 1].update(not_before=1.1), None),
    ("mixed_jobs_keep_their_times", change(2, expires_at=SECOND), None),
    ("no_mixed_overlap", overlap(), Act("reset", LOT, 1, 1.1, 1.2, is_forced=True)),
    ("no_mixed_overlap", overlap(queue=None, key="debounce_key"), Act("fail", LOT, is_forced=True)),
    ("mixed_queues_keep_their_rules", swap_the_members, Act("reset", LOT, 1)),
    ("mixed_queues_keep_their_rules", lambda mix: mix.pauses.append((SERIAL, 0, 3)), None),
    ("mixed_queues_keep_their_rules", pass_the_rate, None),
    ("mixed_batches_end_once_after_their_members", run_again(1, 4, retries=1), Act("reset", LOT, 1, 3, 3.1)),
    ("mixed_batches_end_once_after_their_members", change(3, created_at=2.2), None),
    ("mixed_batches_end_once_after_their_members", follow_twice, None),
    ("mixed_batches_end_once_after_their_members", change(3, rerun_of=9), Act("delete", LOT, 9)),
    ("no_mixed_change_missed", debounce(1.2), None),
    ("no_mixed_change_missed", debounce(0.5, then=end_as("expired", expires_at=SECOND)), None),
    ("a_rerun_keeps_what_the_job_was", lambda mix: mix.reruns.append(({"batch_id": 1}, {"batch_id": None})), None),
    ("mixed_occurrences_come_once", double_an_occurrence, None),
    ("mixed_failures_have_a_cause", end_as("failed", "WorkerLost"), None),
    ("mixed_failures_have_a_cause", end_as("failed", "OperationalError"), None),
]


def test_a_sound_record_passes_checks_that_can_all_fail(record):
    assert broken(record) == []
    assert {name for name, *_ in SPOILS} == {check.__name__ for check in checks.CHECKS}


@pytest.mark.parametrize(("guarantee", "spoil", "excuse"), SPOILS, ids=[name for name, *_ in SPOILS])
def test_a_spoiled_record_fails_the_right_check_unless_an_act_explains_it(record, guarantee, spoil, excuse):
    spoil(record.mix)
    record.mix.acts += [Act(verb, feeder.lot_name(20), is_forced=True) for verb in operators.JOB_VERBS]
    assert broken(record) == [guarantee]

    if excuse:
        record.mix.acts.append(excuse)
        assert broken(record) == []


@pytest.mark.parametrize(("retries", "killed_at", "is_sound"), [(1, 4.5, True), (1, 6, False), (0, 3.7, False)])
def test_a_lost_attempt_may_be_given_back_to_a_job_with_retries(record, retries, killed_at, is_sound):
    mix, last = record.mix, retries + 2
    mix.facts[3, 1]["retries"], mix.rows[3].claim, mix.writes[-1] = retries, last, (3, last)
    for claim in range(2, last + 1):
        mix.facts[3, claim] = mix.facts[3, 1]
        mix.runs.append(Run(3, claim, PID, claim + 2, claim + 2.1, True))
    record.killed_at[PID] = killed_at

    assert broken(record) == ([] if is_sound else ["mixed_attempts_are_within_their_retries"])


def test_a_rerun_before_the_batchs_end_does_not_excuse_a_late_member(record):
    """So it goes if the rerun leaves the batch."""
    mix = record.mix
    mix.acts.append(Act("rerun", LOT, 1, 2.5, 2.7))
    mix.rows[4] = Row(4, "succeeded", 1, mix.rows[1].arguments, PLAIN, rerun_of=1, created_at=2.55)
    mix.facts[4, 1] = mix.facts[1, 1] | {"writes": False}
    mix.runs.append(Run(4, 1, PID, 4, 4.5, True))

    assert broken(record) == ["mixed_batches_end_once_after_their_members"]


@pytest.mark.parametrize("kind", ["failures", "expiries", "held", "batch_held", "queue_paused", "schedule_late"])
def test_a_problem_of_the_mix_needs_a_cause(record, kind):
    record.reports.append(Report(kind, "", 20, 20.1, since=19.9, job_id=1, queue=SERIAL))
    assert broken(record) == ["problems_are_true"]


def test_the_mix_knows_every_option_and_every_verb():
    assert EnqueueOptions.__annotations__.keys() <= {*feeder.OPTIONS, *feeder.GIVEN_BY_HAND}
    looks = {"get", "detail", "stack", "list", "count", "count_affected", "preview", "search"}
    assert {name for name in vars(Jobs) if not name.startswith("_")} - looks - {"apply"} <= operators.VERBS.keys()
