import pytest

pytestmark = pytest.mark.databases("sqlite")


def test_a_held_batch_shows_with_its_members_and_the_keys_that_end_it(app, operate):
    divide = app.job(lambda by: 1 / by, name="divide")
    for description in ("first", "second"):
        with app.batch(then=divide.call(1), description=description):
            divide.enqueue_many([{"by": 1}, {"by": 0}])
    app.worker().drain()
    operator = operate(size=(80, 24))
    operator.wait_for("batch 1 (first) is held by 1 failed job", "9 Batch")
    operator.press("X")
    operator.wait_for("Cancel this batch?", "divide will not run")
    operator.press("escape", "x")
    operator.wait_for("Batch 1 (first) will start divide at once, without 1 member.")
    operator.press("y")
    operator.wait_until(lambda: app.batches.get(1).cancelled)
    app.worker().drain()
    operator.wait_for(gone="batch 1 (first)")
    operator.press("9")
    operator.wait_until(lambda: "finished" in operator.row("first") and "held" in operator.selected)
    operator.press("enter")
    operator.wait_for("batch:2", "succeeded", "by=1")
    operator.press(*":cancel batch second", "enter")
    operator.wait_for("Cancel this batch?")
    assert app.batches.get(2).state == "held"
    operator.press("y")
    operator.wait_for("Cancelled batch 2")


def test_a_rate_is_set_with_a_reason_and_its_queue_shows_as_throttled(app, operate):
    app.job(lambda: None, name="ask", queue="llm").enqueue_many([{}] * 5)
    operator = operate(size=(160, 30))
    operator.press("3")
    operator.select(" llm ")
    operator.press("%", *"fast", "enter")
    operator.wait_for("rate must be")
    operator.press("ctrl+u", *"1/h", "tab", "tab", *"quota", "enter")
    operator.wait_for("now has the rate 1/h")
    with app.worker():
        operator.wait_for("throttled", "done in about", "quota", "all is well")
