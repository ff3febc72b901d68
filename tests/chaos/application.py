"""The application under test: its jobs, queues and schedules."""

import asyncio
import functools
import time
from contextvars import ContextVar

from tests.chaos.behaviours import BEHAVIOURS, job_name
from tests.chaos.mix import jobs as mixed_jobs
from tests.chaos.shop import PlannedFailure, Shop
from workhorse import Workhorse

DEAD_AFTER = 1.5
WIDE = 3  # The limit of the queues named wide-*.
RATE = 10  # The starts a second of the queue wide-rated.
RETRIES = 1_000  # No number of faults uses them up.

EVERY_SECOND = {"cron": "* * * * * *", "timezone": "UTC", "retries": RETRIES, "priority": -5}
GAPLESS = {"catch_up": "run", "max_catch_up": 10_000}
SCHEDULES = {
    "all": {**GAPLESS, "overlap": "allow"},
    "all-in-a-queue": {**GAPLESS, "overlap": "allow", "queue": "ordered-ticks"},
    "all-in-turn": GAPLESS,
    "latest": {},
}
COMMAND = "shell"


carried = ContextVar("carried")


def _send_the_number(new):
    if "does" in new.arguments:
        new.meta["number"] = new.arguments["number"]


def _carry_the_number(job):
    carried.set(job.meta.get("number"))
    yield


def build(url, folder, *, knows_rare=True, has_hooks=True):
    app = Workhorse(url, polling_interval=0.2, dead_after=DEAD_AFTER, retry_delay=0.02, shutdown_timeout=60)
    app.queue("ordered-*", ordered=True)
    app.queue("wide-*", concurrency=WIDE)
    app.queue("wide-rated", concurrency=WIDE, rate=f"{RATE}/s")
    shop = Shop(app, url, folder)
    app.on_enqueue(_send_the_number)
    if has_hooks:
        app.around_job(_carry_the_number)

    def perform(does, job, number):
        if (carried.get() if has_hooks else job.meta.get("number")) == number:
            shop.note(job, "carried")
        return BEHAVIOURS[does].perform(shop, job)

    # The arguments that the code ignores are for the checker.
    def work(does=None, writes=False, seconds=0, failures=0, child=None, talks=False, **labels):
        with shop.recorded() as job:
            if does:
                perform(does, job, labels["number"])
            if talks:
                job.progress(1, 2)
            if seconds:
                time.sleep(seconds)  # Before the write, which on SQLite would shut everyone out meanwhile.
            if child:
                handle.options(queue=child).enqueue(parent=job.id, writes=True)
            if "adds" in labels:
                with job.batch:
                    handle.enqueue_many([{"member_of": labels["member_of"], "seconds": 0.02}] * labels["adds"])
            if labels.get("legs"):
                key = job._attempt.claim.unique_key
                handle.options(unique_key=key).enqueue(legs=labels["legs"] - 1)
            if writes:
                shop.write(job)
                if job.id % 3 == 0:
                    job.session.commit()
            if job._attempt.claim.number <= failures:
                raise PlannedFailure
        return job._attempt.claim.number

    async def coroutine(does=None, writes=False, seconds=0, **labels):
        with shop.recorded() as job:
            if does:
                await perform(does, job, labels["number"])
            await asyncio.sleep(seconds)
            if writes and job.name == "async-session":
                await shop.write(job, job.async_session)
            elif writes:
                shop.write(job)

    for transaction in (True, False):
        for function in (work, coroutine):
            name = job_name(is_async=function is coroutine, transaction=transaction)
            app.job(function, name=name, transaction=transaction, retries=RETRIES, retry_on=Exception)
    handle = app.find_job("work")
    app.job(work, name="answer", result=True, retries=RETRIES)
    app.job(coroutine, name="async-session", retries=RETRIES)
    if knows_rare:
        app.job(functools.wraps(work)(lambda **given: work(**given)), name="rare", retries=RETRIES)

    for key, options in SCHEDULES.items():
        app.schedule(key, "work", params={"writes": True, "seconds": 0.1}, **EVERY_SECOND, **options)
    app.command(COMMAND, 'echo "$WORKHORSE_JOB_ID" >> commands; sleep 0.2', cwd=folder, **EVERY_SECOND)
    mixed_jobs.declare(app, shop)
    return app
