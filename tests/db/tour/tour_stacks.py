"""The tour's part for stacks, reruns and replaced workers."""

from workhorse.core.liveness import replacing, worker_rows
from workhorse.core.liveness.deaths import Death
from workhorse.stacks import mailboxes
from workhorse.stacks.mailboxes import StackRows
from workhorse.stacks.records import Sample


def take(app, store):
    rows, key = StackRows(), (1, 1)
    rows.ask(store, key)
    assert store.read(rows.asked) == {key}
    rows.write(store, {key: (Sample(sessions=["7"]), 0), (2, 1): (Sample(), 0)})
    assert store.read(rows.read, [key]) and store.read(rows.job_with_session, "7") == 1
    mailboxes.sweep(store)
    rows.remove(store, [key, (2, 1)])

    job = app.find_job("work").enqueue()
    app.jobs.cancel(app.jobs.rerun(job.id, priority=1).id)
    app.jobs.cancel(app.jobs.rerun(job.id).id)
    assert store.read(worker_rows.accepted_arguments, "unknown") is None

    me = worker_rows.Identity("elsewhere", 2, "worker.1", 3_600, worker_rows.Profile(revision=1))
    me.id = store.write(lambda conn: worker_rows.register(conn, me, has_lock=False))
    app.workers.replace(me.id)
    assert app.workers.to_replace("elsewhere") and not app.workers.overdue_jobs(me.id)
    assert app.workers.confirm_death(me.id, me.pid, Death("died"))
    assert not store.read(replacing.confirmed)
