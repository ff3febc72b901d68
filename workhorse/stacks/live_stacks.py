"""Asks a job's worker for its stack, and waits for the answer."""

import time

from workhorse.core import job_queries
from workhorse.core.liveness import worker_rows
from workhorse.core.liveness.records import WorkerInfo
from workhorse.db.connection import Connection
from workhorse.model.errors import DatabaseError, Refused
from workhorse.model.records import Job
from workhorse.model.states import HELD
from workhorse.stacks import mailboxes
from workhorse.stacks.records import ABANDONED, Key, Stack
from workhorse.tables.store import Store

_LOOK_EVERY = 0.05  # Seconds


def fetch(store: Store, job: Job, timeout: float, *, abandoned: bool) -> Stack:
    key = (job.id, ABANDONED) if abandoned else mailboxes.key_of(job)
    worker, mailbox = store.read(_worker_of, job, key), mailboxes.mailbox(store.sql)
    _refuse_unless_it_can_answer(worker, job)

    def answer(conn: Connection) -> Stack | None:
        if key not in mailbox.asked(conn) and (stack := mailbox.read(conn, [key]).get(key)):
            return stack
        if key[1] != ABANDONED and key not in map(mailboxes.key_of, job_queries.get(conn, [job.id])):
            raise Refused(f"job {job.id} has just ended")
        return None

    give_up_at = time.monotonic() + timeout
    try:
        mailbox.ask(store, key)
    except (DatabaseError, OSError) as error:
        # Whoever may only read cannot ask. But workers write the stacks of long jobs unasked.
        if stack := store.read(mailbox.read, [key]).get(key):
            return stack
        raise Refused(
            f"job {job.id} shows its stack once it has run for a while; asking sooner failed: {error}"
        ) from None
    try:
        while not (stack := store.read(answer)):
            if time.monotonic() > give_up_at:
                cause = "it is stopped or overloaded, or a job holds the GIL"
                raise Refused(f"worker {worker.label} has not answered within {timeout:g} s: {cause}")
            time.sleep(_LOOK_EVERY)
    except Refused:
        if not store.read(mailbox.read, [key]):
            mailbox.remove(store, [key])
        raise
    return stack


def _worker_of(conn: Connection, job: Job, key: Key) -> WorkerInfo:
    for worker in worker_rows.listing(conn):
        if (worker.alive and job.id in worker.abandoned) if key[1] == ABANDONED else worker.id == job.worker_id:
            return worker
    if key[1] != ABANDONED:
        raise Refused(f"the worker of job {job.id} is gone, so the job has no stack")
    if job.phase in HELD:
        raise Refused(f"job {job.id} has no abandoned thread")
    raise Refused(f"job {job.id} is {job.state}: only a running job has a stack")


def _refuse_unless_it_can_answer(worker: WorkerInfo, job: Job) -> None:
    if worker.state == "stalled":
        raise Refused(f"worker {worker.label} is stalled and cannot answer: it is stopped, or a job holds the GIL")
    if not worker.alive:
        raise Refused(f"worker {worker.label} is dead, so job {job.id} has no stack")
