"""The part of the tour that writes and reads the past: summaries, deploys, outages and schedules' runs."""

from datetime import timedelta

from sqlalchemy import delete, insert, update

from workhorse import JobFilter
from workhorse.cleanup import cleaner, deleting, retention
from workhorse.history import activity, deploys, outages, summaries, timeline
from workhorse.history.records import MISSED, OUTAGE, Deploy, Outage, Run
from workhorse.keys import stray_keys
from workhorse.schedules import past_runs, runs, schedule_rows
from workhorse.tables import schema

MINUTE = timedelta(minutes=1)


def keep_history(tour):
    app, store = tour.app, tour.store
    now = app.reports.now().replace(second=0, microsecond=0)
    tour.execute(delete(schema.workers))
    store.write(outages.note_start, 1)
    for checksum in (1, 2):
        store.write(deploys.note_start, deploys.Code(None, None, {"work": checksum}), 1)
    store.write(deploys.note_in_use, "a digest")
    for ago, took in ((9, 0.1), (3, 1), (3, 1)):
        attempts = [("past", now - ago * MINUTE, took)] * 10
        app.reports.record_past(attempts=attempts, deploys=[Deploy(now - 3 * MINUTE)], outages=[Outage(now, None)])
    assert app.types.list()[0].slowdown.deploy and app.types.slowest("past") and app.reports.deploys()
    store.write(summaries.add, 1, 1, {})
    assert store.read(summaries.has_fresh)
    store.write(activity.add, round((now - 2_000 * MINUTE).timestamp() * 1e6), 1, 1, 1)
    tour.execute(update(schema.activity).values(due=1))
    store.write(activity.fold_old)

    app.schedule("past", tour.work, cron="* * * * *", timezone="UTC", overlap="allow")
    store.write(lambda conn: schedule_rows.declare(conn, {"past": app.registry.schedules["past"]}, rewrite=True))
    app.reports.record_past(runs=[Run("past", now - n * MINUTE, MISSED, reason=OUTAGE) for n in range(5_001)])
    assert app.reports.timeline(now - 6_000 * MINUTE, now + MINUTE).tracks and store.read(past_runs.dropped, 600)
    assert store.read(past_runs.missed_since_last_run, ["past"]) is not None
    assert store.read(past_runs.occurrences, "past", now, now, 1)
    assert app.schedules.run_range("past", now - MINUTE, now)[1] == 2 and app.schedules.past_runs("past")
    store.write(runs.fire, ["past"], "host:1")
    assert store.read(past_runs.crowded) == ["past"]
    store.write(timeline.merge_crowded, "past")
    tour.execute(update(schema.past_runs).values(noted_at=1))
    store.write(timeline.tidy)
    for table in (schema.unique_keys, schema.debounce_keys):
        tour.execute(insert(table).values(name="stray", job_id=0))
        store.write(stray_keys.remove_some, table, "a")
    store.write(deploys.note_keep_finished, "a digest", 60)
    store.read(retention.read)
    store.read(cleaner._load)
    sum(deleting.delete_jobs(store, JobFilter(states=("cancelled",), finished_before=now + 60 * MINUTE)))
