"""What the jobs work with: the application's tables and connections, and a journal that outlives a kill."""

import contextlib
import functools
import json
import os
import time

from sqlalchemy import BigInteger, Boolean, Column, Integer, MetaData, Table, create_engine, insert, update
from sqlalchemy.orm import scoped_session, sessionmaker

from workhorse import current_job

PATIENCE = 120  # Seconds for anything that must happen, on a crowded machine.
_COUNTERS = 20

tables = MetaData()
# These two have no key, so that a doubled write shows instead of failing.
ledger = Table("ledger", tables, Column("job_id", BigInteger), Column("claim", Integer))
own_writes = Table(
    "own_writes", tables, Column("job_id", BigInteger), Column("claim", Integer), Column("is_meant", Boolean)
)
counters = Table("counters", tables, Column("id", Integer, primary_key=True, autoincrement=False), Column("n", Integer))
batches = Table("batches", tables, Column("batch", Integer, primary_key=True, autoincrement=False))


class PlannedFailure(Exception):
    pass


class PlannedRefusal(BaseException):
    """It is outside every job's `retry_on`."""


def create_tables(engine):
    tables.create_all(engine)
    with engine.begin() as connection:
        connection.execute(insert(counters), [{"id": id, "n": 0} for id in range(_COUNTERS)])


class Shop:
    def __init__(self, app, url, folder):
        self.app, self._folder, self._pid = app, folder, os.getpid()
        self._worker_pid = os.environ.get("CHAOS_WORKER_PID", self._pid)  # A job's process writes in its worker's name.
        waiting = {"timeout": PATIENCE} if url.startswith("sqlite") else {}
        self.engine = create_engine(url, pool_pre_ping=True, connect_args=waiting)  # Workhorse does not know this one.
        self.scoped = scoped_session(sessionmaker(self.engine))

    @functools.cached_property
    def _journal(self):
        return os.open(self._folder / f"{self._worker_pid}.journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(self, job, event):
        """Write one word into the journal. The checker finds it in `Run.events`."""
        if os.getpid() == self._pid:  # A forked child passes through the end of its parent's job too.
            os.write(self._journal, f"{event} {job.id} {job._attempt.claim.number} {time.monotonic()}\n".encode())

    @contextlib.contextmanager
    def recorded(self, facts=None):
        """`facts` are for a job whose row may be gone at the end."""
        job = current_job()
        if facts is not None:
            claim = job._attempt.claim
            line = json.dumps([job.id, claim.number, facts | {"queue": job.queue, "retries": claim.retries}])
            with (self._folder / f"{self._worker_pid}.facts").open("a") as file:
                file.write(f"{line}\n")
        self.note(job, "began")
        try:
            yield job
        except BaseException:
            self.note(job, "raised")
            raise
        self.note(job, "returned")

    def write(self, job, session=None):
        """Write in the job's transaction. With an AsyncSession, await what this returns."""
        return (session or job.session).execute(insert(ledger).values(job_id=job.id, claim=job._attempt.claim.number))

    def write_apart(self, job, connection, *, is_meant=True, counter=None):
        """Write outside the job's transaction, and lock a row that the job's next attempt needs too."""
        counter = 1 + job.id % (_COUNTERS - 1) if counter is None else counter
        connection.execute(update(counters).where(counters.c.id == counter).values(n=counters.c.n + 1))
        connection.execute(insert(own_writes).values(job_id=job.id, claim=job._attempt.claim.number, is_meant=is_meant))
        self.note(job, "wrote")
