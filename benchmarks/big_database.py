"""Fill an empty database with a big system's jobs, as its workers would have left them on stopping.

Half of the jobs have finished during the last day, one in a hundred of those by failing. Of the waiting
half, eight in ten stand in named queues, one has no queue and one is due tomorrow. The rows are made inside
the database, from a table of numbers, since sending millions of them would take minutes.
"""

from sqlalchemy import BigInteger, Column, MetaData, String, Table, case, cast, func, insert, literal, select, text

from workhorse import Workhorse
from workhorse.model.states import EXPIRED, FAILED, LATER, PARKED, READY, SUCCEEDED
from workhorse.model.times import MINUTE, to_micros
from workhorse.tables import schema
from workhorse.tables.schema import const

JOB_NAMES = ("send_mail", "charge", "resize_image", "sync_stock", "send_webhook")
OWNER = "big-1:4242"
ERROR_TYPE, ERROR = "ConnectionError", "ConnectionError: the other side went away"
DAY = 24 * 60 * MINUTE

_STEP = 100_000
_numbers = Table("benchmark_numbers", MetaData(), Column("n", BigInteger, primary_key=True, autoincrement=False))
job = schema.jobs.c


def application(url, schedules=1_000):
    """An app that declares what `fill` stores. Its jobs do nothing."""
    app = Workhorse(url)
    for name in JOB_NAMES:
        app.job(lambda number=0: None, name=name)
    for n in range(schedules):
        app.schedule(f"report-{n:04}", JOB_NAMES[0], cron=f"{n % 60} {n // 60 % 24} * * *", timezone="UTC")
    return app


def fill(url, jobs=2_000_000, queues=10_000, schedules=1_000):
    app = application(url, schedules)
    app.migrate()
    if app.jobs.count(cap=1):
        raise ValueError(f"{app.database_name} holds jobs already")
    app.worker().start().shutdown()  # This writes the schedules.
    now, finished = to_micros(app.reports.now()), jobs // 2
    with app.engine.connect() as connection:
        _numbers.create(connection)
        connection.execute(insert(_numbers), [{"n": n} for n in range(min(jobs, _STEP))])
        # Building an index once is much quicker than keeping it up row by row.
        for index in schema.jobs.indexes:
            index.drop(connection)
        _insert(connection, finished, lambda n: _finished(n, now, finished, queues))
        _insert(connection, jobs - finished, lambda n: _waiting(n, now, jobs - finished, queues))
        for index in schema.jobs.indexes:
            index.create(connection)
        _record_history(connection, now, jobs - finished)
        _numbers.drop(connection)
        connection.commit()
        _tidy(connection.execution_options(isolation_level="AUTOCOMMIT"))
    app.close()


def _insert(connection, count, columns_of):
    for first in range(0, count, _STEP):
        columns = columns_of(_numbers.c.n + const(first))
        rows = select(*(value.label(f"c_{name}") for name, value in columns.items()))
        rows = rows.where(_numbers.c.n < count - first).order_by(_numbers.c.n)
        connection.execute(insert(schema.jobs).from_select(list(columns), rows))
        connection.commit()


def _common(n, queue, has_queue, created_at):
    name = case(*((n % 97 % len(JOB_NAMES) == k, const(name)) for k, name in enumerate(JOB_NAMES)))
    return {
        "name": name,
        "lane": case((has_queue, const("+")), else_=const("-")).concat(name),
        "queue": case((has_queue, literal("customer-").concat(cast(queue, String(20))))),
        "arguments": literal('{"number":').concat(cast(n, String(20))).concat("}"),
        "created_at": created_at,
        "perform_at": created_at,
    }


def _micros(amount):
    return cast(const(amount), BigInteger)


def _finished(n, now, count, queues):
    created_at = _micros(now - DAY) + n * ((DAY - 61 * MINUTE) // count)
    started_at, finished_at = created_at + 20_000, created_at + 70_000
    has_failed, has_expired = n % 100 == 7, n % 1_000 == 13
    return _common(n, n % queues, n % 10 < 8, created_at) | {
        "phase": case((has_failed, const(FAILED)), (has_expired, const(EXPIRED)), else_=const(SUCCEEDED)),
        "sort_key": finished_at,
        "finished_at": finished_at,
        "expires_at": case((has_expired, started_at)),
        "has_failed": case((has_failed, 1), else_=0),
        "error_type": case((has_failed, ERROR_TYPE)),
        "error": case((has_failed, ERROR)),
        "owner": case((~has_expired, OWNER)),
        **dict.fromkeys(("locked_at", "started_at"), case((~has_expired, started_at))),
        **dict.fromkeys(("claim", "attempt"), case((has_expired, 0), else_=1)),
    }


def _waiting(n, now, count, queues):
    """The first job of each queue is ready and has the queue's slot; the others are parked behind it."""
    created_at = _micros(now - 60 * MINUTE) + n * (60 * MINUTE // count)
    tenth = count // 10
    in_line = count - 2 * tenth
    is_later, has_queue, is_head = n >= in_line + tenth, n < in_line, n < min(queues, in_line)
    columns = _common(n, n % queues, has_queue | is_later, created_at)
    return columns | {
        "phase": case((is_later, const(LATER)), (has_queue & ~is_head, const(PARKED)), else_=const(READY)),
        "sort_key": case((is_later, created_at + _micros(DAY)), else_=0),
        "perform_at": case((is_later, created_at + _micros(DAY)), else_=created_at),
        "slot_queue": case((is_head, columns["queue"])),
        "slot": case((is_head, 0)),
    }


def _record_history(connection, now, waiting):
    kept = ("claim", "owner", "started_at", "finished_at", "error_type", "error")
    traceback = f'Traceback (most recent call last):\n  File "jobs.py", line 12, in perform\n{ERROR}\n'
    failures = select(job.id, job.phase, literal(traceback), *(job[name] for name in kept))
    columns = ["job_id", "outcome", "traceback", *kept]
    connection.execute(insert(schema.attempts).from_select(columns, failures.where(job.phase == FAILED)))

    minute = (job.sort_key - job.sort_key % const(MINUTE)).label("minute_at")
    sums = (func.sum(case((job.phase == state, 1), else_=0)) for state in (SUCCEEDED, FAILED))
    found = connection.execute(select(minute, *sums).where(job.phase.in_([SUCCEEDED, FAILED])).group_by(minute))
    minutes = [(int(at), int(succeeded), int(failed), 0) for at, succeeded, failed in found]
    minutes += [((now // MINUTE - 60 + n) * MINUTE, 0, 0, min(waiting * n // 60, 100_000)) for n in range(1, 60)]
    connection.execute(
        insert(schema.activity),
        [dict(zip(("minute_at", "succeeded", "failed", "due"), row, strict=True), worker_id=1) for row in minutes],
    )


def _tidy(connection):
    """What the server would have done by itself in the course of that day."""
    statements = {"postgresql": "VACUUM ANALYZE", "sqlite": "PRAGMA wal_checkpoint(TRUNCATE)"}
    connection.execute(text(statements.get(connection.dialect.name, "ANALYZE TABLE workhorse_jobs"))).close()
