"""Runs a Celery application's tasks as jobs. Celery stays the API; its broker, worker, beat and backend are replaced.

installation.py  ties the two applications together, and declares what a worker needs
broker.py        what Celery takes for its broker, through which each message comes here
messages.py      a message as a job's row, and back
tasks.py         a task as a job: Celery's own tracer runs it
endings.py       what an attempt has sent and stored, which commits with its outcome
backend.py       the result backend, with its SQL in state_rows.py
settings.py      what Celery's settings mean here; beat.py does the same for its schedules
"""

from workhorse.celery.installation import install

__all__ = ["install"]
