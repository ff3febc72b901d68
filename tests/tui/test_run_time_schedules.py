"""Schedules that were set at run time."""

import pytest

pytestmark = pytest.mark.databases("sqlite")


def test_one_among_many_is_found_changed_and_removed(app, operate):
    greet = app.job(lambda: None, name="greet")
    with app.engine.begin() as connection:
        for number in range(105):
            app.schedules.set(f"report-{number:03}", greet, cron="0 7 * * mon", timezone="UTC", session=connection)
    operator = operate()
    operator.press(*":schedules", "enter")
    operator.wait_for("1 of 100+; / finds the others")
    operator.press("/", *"104", "enter")
    operator.wait_for("report-104", "at run time", gone="report-000")
    operator.press("e", "ctrl+u", *"0 25 * * *", "enter")
    operator.wait_for("cron expression '0 25")
    operator.press("ctrl+u", *"0 9 * * *", "enter")
    operator.wait_for("runs next at")
    assert app.schedules.get("report-104").declaration.cron == "0 9 * * *"
    operator.press("D")
    operator.wait_for("Remove this schedule?")
    operator.press("y")
    operator.wait_for("Removed schedule report-104")
    assert len(app.schedules.list()) == 104
