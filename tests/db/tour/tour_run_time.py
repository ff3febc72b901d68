"""The statements of schedules that are set at run time."""

from datetime import timedelta

from sqlalchemy import update

from workhorse.schedules import runs
from workhorse.tables.schema import schedules


def set_schedules(tour):
    app, store = tour.app, tour.store
    for every in ("2h", "1h"):
        app.schedules.set("report", tour.work, every=every)
    app.schedules.set_time("report", cron="@daily", timezone="UTC")
    long_ago = update(schedules).where(schedules.c.name == "report").values(due_at=1, next_at=1, look_at=1)
    store.write(lambda conn: conn.execute(long_ago))
    assert store.read(runs.outlook)[1] < 0 and store.read(runs.to_look_at, 0, 1, 50) == []
    assert store.write(runs.fire, store.read(runs.to_look_at, 0, 0, 50), "host:1").jobs == 1
    now = app.reports.now()
    assert [one.key for one in app.reports.timeline(now - timedelta(days=1), now, match="repo").tracks] == ["report"]
    assert app.schedules.remove("report") and not app.schedules.remove("report")
    [job] = app.jobs.list(schedule="report")
    app.jobs.cancel(job.id)
