"""Cleans up all of a run's jobs, and counts the rows that stay behind."""

from sqlalchemy import func, select, update

from workhorse import JobFilter
from workhorse.cleanup import deleting
from workhorse.stacks import mailboxes
from workhorse.tables import schema

# These outlive the jobs. Any other table, and so each new one, must be empty once the jobs are gone.
_FIXED = ("meta", "queue_locks")
_DECLARED = ("queue_rules", "queue_budgets", "schedules", "applications", "workers")
_HISTORY = ("activity", "summaries", "paces", "deploys", "outages", "past_runs", "actions", "undo_notes")


def after_clean_up(app):
    """Returns some rows of each table that should have none, by its name."""
    sum(deleting.delete_jobs(app.jobs._store, JobFilter(states=("finished",))))
    # A failed `then` keeps its members from a clean-up, but not from an operator.
    app.jobs.apply("delete", JobFilter(words=("lot-",)))
    sum(deleting.delete_leftovers(app.jobs._store, 86_400))
    with app.engine.begin() as connection:  # A killed worker's stacks are swept away once they are old.
        connection.execute(update(schema.stacks).values(seen_at=1))
    mailboxes.sweep(app.jobs._store)
    batch, left = schema.batches.c, {}
    with app.engine.connect() as connection:
        for table in schema.metadata.tables.values():
            name, rows = table.name.removeprefix("workhorse_"), select(table).limit(3)
            if table is schema.batches:  # One that never had a job stays for a day.
                size = func.coalesce(batch.succeeded + batch.failed + batch.cancelled, 1)
                rows = rows.where((size > 0) | batch.then_id.is_not(None))
            if name not in (*_FIXED, *_DECLARED, *_HISTORY) and (found := connection.execute(rows).all()):
                left[name] = found
    return left
