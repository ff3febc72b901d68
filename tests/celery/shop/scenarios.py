"""What a client of the shop sees. Each scenario must hold under Celery's own worker and under Workhorse.

`gain` marks each difference, and the manual lists them all. Run as a program, it prints what became of each as JSON.
"""

import json
import math
import os
import sys
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

from celery import chain, chord, exceptions, group
from kombu.exceptions import EncodeError

from shop import main, tasks
from shop.main import celery
from shop.tasks import OutOfStock, add, told

app = getattr(main, "app", None)
HAS_OWN_BACKEND = "SHOP_BACKEND" in os.environ
IN_PROCESSES = celery.conf.worker_pool == "prefork"
PATIENCE = 60
together, alone = [], []


def gain(*, on_celery, on_workhorse):
    return on_workhorse if app and not HAS_OWN_BACKEND else on_celery


def scenario(function):
    together.append(function)


def scenario_alone(function):
    """It holds slots of the worker, or needs free ones."""
    alone.append(function)


def with_processes(declare):
    return declare if IN_PROCESSES else lambda function: None


def same(seen, expected):
    assert seen == expected, f"{seen!r} is not {expected!r}"


def until(look, expected=True):
    deadline = time.monotonic() + PATIENCE
    while (seen := look()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    same(seen, expected)


def value(result):
    return result.get(timeout=PATIENCE)


def error_of(call, *args, **kwargs):
    try:
        seen = call(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError(f"it returned {seen!r}")


def topic():
    return uuid.uuid4().hex


def outcomes(result):
    return [attempt.outcome for attempt in app.jobs.detail(result.id).attempts]


# --- Sending


@scenario
def a_task_is_a_job_under_its_own_name():
    result = tasks.log_in.delay("ann", password="correct horse")
    same((value(result), result.state, result.ready(), result.info), (13, "SUCCESS", True, 13))
    if app:
        until(lambda: app.jobs.get(result.id).state, "succeeded")
        job = app.jobs.get(result.id)
        same((job.name, job.queue), ("shop.tasks.log_in", "celery"))
        same(job.arguments, {"user": "ann", "password": "correct horse"})
        same(job.result, gain(on_celery=None, on_workhorse=13))


@scenario
def argsrepr_hides_arguments():
    result = tasks.log_in.apply_async(["ann", "correct horse"], argsrepr="('ann', ...)")
    same(value(result), 13)
    if app:
        same(app.jobs.get(result.id).arguments, {"argsrepr": "('ann', ...)"})


@scenario
def send_task_needs_only_a_name():
    same(value(celery.send_task("shop.tasks.add", [1], {"y": 2})), 3)


@scenario
def the_request_has_the_id_and_the_headers():
    id = f"order {topic()}"
    seen = value(tasks.request.apply_async(task_id=id, headers={"trace": "t1"}, time_limit=90, soft_time_limit=80))
    expected = {"id": id, "retries": 0, "root_id": id, "parent_id": None, "is_eager": False, "called_directly": False}
    same(seen, expected | {"tenant": "globex", "trace": "t1", "timelimit": [90, 80], "route": "celery"})


@scenario
def countdown_and_eta_hold_a_task_back():
    first, second, now = topic(), topic(), time.time()
    eta = datetime.fromtimestamp(now + 1.5, UTC)
    for result in (tasks.note.apply_async([first], countdown=1.5), tasks.note.apply_async([second], eta=eta)):
        value(result)
    assert min(*told(first), *told(second)) >= now + 1.45


@scenario
def an_expired_task_is_revoked():
    name = topic()
    result = tasks.note.apply_async([name], expires=datetime.now(UTC) - timedelta(seconds=5))
    same((type(error_of(value, result)), result.state, told(name)), (exceptions.TaskRevokedError, "REVOKED", []))


@scenario_alone
def a_task_sends_at_once_whether_or_not_it_succeeds():
    result = tasks.spawn.delay(topic())
    child = value(celery.AsyncResult(error_of(value, result).args[0]))
    same((child["parent_id"], child["root_id"]), (result.id, result.id))


@scenario
def values_go_through_celerys_json():
    given = [datetime(2030, 1, 2, 3, tzinfo=UTC), date(2030, 1, 2), Decimal("1.10"), uuid.UUID(int=7), b"\xff", 10**30]
    same(value(tasks.echo.delay(*given, "ü\0")), [[*given, "ü\0"], {}])
    same(value(tasks.echo.delay(pair=(1, 2), by={1: 2})), [[], {"pair": [1, 2], "by": {"1": 2}}])
    same(value(tasks.echo.delay(math.inf, "\ud800")), [[math.inf, "\ud800"], {}])


@scenario
def a_bad_call_raises_in_the_caller():
    same(type(error_of(add.delay, object(), 1)), EncodeError)
    same(type(error_of(add.delay, 1)), TypeError)


@scenario
def a_result_that_cannot_be_serialized():
    result = tasks.unserializable.delay()
    until(lambda: result.state, gain(on_celery="FAILURE", on_workhorse="SUCCESS"))


# --- Tasks' classes and signals


@scenario
def handlers_and_signals_come_in_order():
    def story(failures):
        result = tasks.watched.delay(failures)
        until(lambda: sum(name == "task_postrun" for name, _ in told(result.id)), 2)
        return [" ".join(str(word) for word in line if word is not None) for line in told(result.id)]

    # The retry is sent before its attempt has ended, so under Celery the two may overlap.
    first = ["before_task_publish", "task_prerun", "__call__", "before_task_publish"]
    both = ["on_retry OutOfStock", "task_retry", "task_postrun RETRY", "task_prerun", "__call__"]
    in_order = list if app else sorted
    success = ["on_success 1", "task_success", "task_postrun SUCCESS"]
    same(in_order(story(1)), in_order(first + both + success))
    failure = ["on_failure OutOfStock", "task_failure", "task_postrun FAILURE"]
    same(in_order(story(2)), in_order(first + both + failure))


@scenario
def the_worker_and_its_processes_announce_their_start():
    same(value(tasks.process.delay()), [True, IN_PROCESSES])


@scenario_alone
def an_eager_task_runs_in_the_caller():
    celery.conf.task_always_eager = True
    try:
        result = tasks.request.delay()
        same((result.get()["is_eager"], tasks.count_down.delay(2).state), (True, "SUCCESS"))
        same(chord([add.s(1, 1), add.s(2, 2)], tasks.total.s()).delay().get(), 6)
    finally:
        celery.conf.task_always_eager = False
    same(celery.AsyncResult(result.id).state, "PENDING")


@with_processes(scenario)
def a_task_may_not_wait_for_another():
    assert "Never call result.get()" in str(error_of(value, tasks.block.delay()))


# --- Retries


@scenario
def a_retry_may_have_new_arguments():
    result = tasks.count_down.delay(2)
    same(value(result), [result.id] * 2)
    if app:
        until(lambda: app.jobs.get(result.id).state, "succeeded")
        job = app.jobs.get(result.id)
        same((job.attempt, job.arguments["number"], outcomes(result)[:2]), (3, 0, ["failed", "failed"]))


@scenario
def a_retry_may_go_to_another_queue():
    result = tasks.move_on.delay()
    same(value(result), "mail")
    if app:
        same(app.jobs.get(result.id).queue, "mail")


@scenario
def retries_run_out():
    same(type(error_of(value, tasks.count_down.delay(4))), exceptions.MaxRetriesExceededError)


@scenario
def autoretry_backs_off():
    name = topic()
    same(repr(error_of(value, tasks.restock.delay(name))), "OutOfStock('shoes')")
    first, second = told(name)
    assert second - first > 0.95


@scenario
def a_task_that_waits_for_its_retry_says_why():
    result = tasks.retry_later.delay()
    until(lambda: result.state, "RETRY")
    same((repr(result.info), result.ready()), ("OutOfStock('hats')", False))


@scenario
def a_rejected_task_comes_back():
    name = topic()
    same((value(tasks.reject_once.delay(name)), told(name)), (None, ["ran", "ran"]))


# --- AsyncResult


@scenario
def get_raises_the_tasks_own_exception():
    result = tasks.sell.delay()
    error = error_of(value, result)
    same((type(error), error.args, result.state, result.failed()), (OutOfStock, ("socks", 3), "FAILURE", True))
    same(type(celery.AsyncResult(result.id).get(propagate=False)), OutOfStock)
    assert 'raise OutOfStock("socks", 3)' in result.traceback


@scenario_alone
def update_state_shows_at_once():
    gate = topic()
    result = tasks.export.delay(gate)
    until(lambda: result.state, "STARTED")
    Path(f"{gate}-1").touch()
    until(lambda: (result.state, result.info), ("PROGRESS", {"done": 1, "of": 2}))
    same(type(error_of(result.get, timeout=0.05)), exceptions.TimeoutError)
    Path(f"{gate}-2").touch()
    same(value(result), "file.csv")


@scenario
def an_ignored_task_keeps_its_state():
    result = tasks.give_up.delay()
    if app:
        until(lambda: app.jobs.get(result.id).state, "succeeded")
    until(lambda: (result.state, result.info), ("GAVE_UP", {"why": "closed"}))


@scenario
def ignore_result_stores_none():
    name = topic()
    result = tasks.quiet.delay(name)
    until(lambda: told(name), ["ran"])
    until(lambda: celery.AsyncResult(result.id).state, gain(on_celery="PENDING", on_workhorse="SUCCESS"))
    same((result.get(), celery.AsyncResult(result.id).result), (None, None))


@scenario
def an_unknown_or_forgotten_id_is_pending():
    result = add.delay(1, 2)
    same(value(result), 3)
    result.forget()
    same([celery.AsyncResult(id).state for id in (result.id, topic(), "x" * 300)], ["PENDING"] * 3)


@scenario
def a_revoked_task_never_runs():
    name = topic()
    result = tasks.note.apply_async([name], countdown=3)
    result.revoke()
    same((type(error_of(value, result)), result.state, told(name)), (exceptions.TaskRevokedError, "REVOKED", []))


@with_processes(scenario_alone)
def only_terminate_stops_a_running_task():
    spared, ended = topic(), topic()
    first, second = tasks.hang.delay(spared), tasks.hang.delay(ended)
    until(lambda: (told(spared), told(ended)), (["waits"], ["waits"]))
    first.revoke()
    second.revoke(terminate=True)
    until(lambda: second.state, "REVOKED")
    Path(spared).touch()
    until(lambda: celery.AsyncResult(first.id).state, "SUCCESS")


# --- Canvas


@scenario
def a_chain_passes_its_results_on():
    result = chain(add.s(1, 2), add.s(3), add.si(10, 20), add.s(1)).delay()
    same((value(result), result.parent.parent.result), (31, 6))


@scenario
def a_chain_stops_at_a_failure():
    name, errors = topic(), topic()
    steps = add.s(1, 2) | tasks.sell.s() | tasks.note_result.s(name)
    result = steps.on_error(tasks.note_error.s(topic=errors)).delay()
    same(type(error_of(value, result)), OutOfStock)
    until(lambda: (result.state, told(errors), told(name)), ("FAILURE", ["OutOfStock"], []))


@scenario
def links_follow_the_outcome():
    done, failed = topic(), topic()
    links = {"link": [tasks.note_result.s(done), tasks.note.si(done, 0)], "link_error": tasks.note.si(failed, "failed")}
    add.apply_async([1, 2], **links)
    tasks.sell.apply_async(**links)
    until(lambda: (sorted(told(done)), told(failed)), ([0, 3], ["failed"]))


@scenario
def a_group_gathers_its_results():
    result = group(add.s(n, n) for n in range(4)).delay()
    same((value(result), result.completed_count()), ([0, 2, 4, 6], 4))
    result.save()
    same(value(celery.GroupResult.restore(result.id)), [0, 2, 4, 6])


@scenario
def a_chord_runs_its_body_once_all_have_succeeded():
    same(value(chord([add.s(1, 1), add.s(2, 2) | add.s(1)], tasks.total.s()).delay()), 7)
    same(value(chain(add.s(1, 1), group(add.s(1), add.s(2)), tasks.total.s(), add.s(100)).delay()), 107)


@scenario
def a_chord_fails_with_a_member():
    name = topic()
    result = chord([add.s(1, 1), tasks.sell.s()], tasks.note_result.s(name)).delay()
    until(lambda: celery.AsyncResult(result.id).state, "FAILURE")
    same((type(celery.AsyncResult(result.id).result), told(name)), (exceptions.ChordError, []))


@scenario
def a_chord_fails_with_a_revoked_member():
    result = chord([add.s(1, 1), add.s(2, 2).set(countdown=2)], tasks.total.s()).delay()
    result.parent.results[1].revoke()
    until(lambda: celery.AsyncResult(result.id).state, "FAILURE")


@scenario
def a_task_may_replace_itself():
    same(value((tasks.stand_in.s(1) | add.s(100)).delay()), 112)


# --- Queues, limits and losses


@scenario
def routes_and_calls_choose_the_queue():
    same([value(tasks.routed.delay()), value(tasks.routed.apply_async(queue="celery"))], ["mail", "celery"])


@scenario_alone
def on_redis_a_lower_priority_comes_first():
    name, gates = topic(), [topic() for _ in range(celery.conf.worker_concurrency)]
    for gate in gates:
        tasks.at_most_once.delay(gate)
    until(lambda: all(map(told, gates)))
    results = [tasks.note.apply_async([name, priority], priority=priority) for priority in [9] * 6 + [0]]
    Path(gates[0]).touch()
    for result in results:
        value(result)
    for gate in gates:
        Path(gate).touch()
    assert told(name).index(0) <= len(gates), told(name)  # Celery's worker takes a few ahead.


@scenario_alone
def a_worker_serves_only_its_queues():
    unserved = add.apply_async([1, 1], queue="elsewhere")
    same((value(add.delay(1, 1)), unserved.state), (2, "PENDING"))


@scenario_alone
def a_rate_limit_spreads_the_starts():
    name = topic()
    value(group(tasks.limited.s(name) for _ in range(6)).delay())
    assert max(told(name)) - min(told(name)) > 0.75, told(name)


@with_processes(scenario)
def the_soft_limit_is_raised_in_the_task():
    same(value(tasks.dawdle.delay()), "cleaned up")


@with_processes(scenario)
def the_hard_limit_kills():
    errors = topic()
    result = tasks.hang.apply_async([topic()], time_limit=0.5, link_error=tasks.note_error.s(topic=errors))
    same(type(error_of(value, result)), exceptions.TimeLimitExceeded)
    until(lambda: bool(told(errors)))
    same(told(errors), ["TimeLimitExceeded"])


@with_processes(scenario_alone)
def after_a_crash_only_reject_on_worker_lost_runs_again():
    lost, repeated = topic(), topic()
    first, second = tasks.crash_late.delay(lost), tasks.crash_and_return.delay(repeated)
    same((type(error_of(value, first)), value(second)), (exceptions.WorkerLostError, None))
    same((told(lost), told(repeated)), (["ran"], ["ran", "ran"]))


@scenario
def beat_runs_its_entries():
    until(lambda: len(told("tick")) > 1 and len(told("tock")) > 1)


def verdict(function, tries=1 if app else 3):
    """Celery's own worker has races on a busy machine. For one, it may call the errback of a killed task twice."""
    try:
        function()
    except Exception:
        return verdict(function, tries - 1) if tries > 1 else traceback.format_exc()
    return "ok"


if __name__ == "__main__":
    celery.set_default()
    value(add.delay(0, 0))
    with ThreadPoolExecutor(8) as threads:
        verdicts = [*threads.map(verdict, together)] + [verdict(one) for one in alone]
    json.dump(dict(zip((one.__name__ for one in together + alone), verdicts, strict=True)), sys.stdout)
