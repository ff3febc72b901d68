"""The application of on_celery.py, unchanged, with Workhorse installed in it. BENCH_POOL is its `worker_pool`."""

import os

import workhorse.celery
from benchmarks.real import on_celery
from benchmarks.real.work import POSTGRES

app = workhorse.Workhorse(POSTGRES)
on_celery.app.conf.worker_pool = os.environ["BENCH_POOL"]
workhorse.celery.install(app, on_celery.app)
task = on_celery.task


def fill(count):
    if count:  # This process only fills, which is not timed.
        os.environ["PGOPTIONS"] = "-c synchronous_commit=off"
    app.migrate()
    on_celery.fill(count)
