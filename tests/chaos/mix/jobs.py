"""The mixed jobs, with their queues and their schedule.

Each job belongs to a *lot*, which is its description. The jobs of a lot share one name and one key of each kind, and a
bulk action chooses its jobs by their lot.
"""

import asyncio
import time

from tests.chaos.shop import PlannedFailure

NAMES = PLAIN, ANSWER, COROUTINE = "mixed", "mixed-answer", "mixed-coroutine"
SERIAL, ORDERED, WIDE, RATED, ORDERED_AND_RATED = (
    f"mix-{kind}" for kind in ("serial", "ordered", "wide", "rated", "both")
)
RATE = 20  # Starts a second.
QUEUES = {
    SERIAL: {},
    ORDERED: {"ordered": True},
    WIDE: {"concurrency": 3},
    RATED: {"concurrency": 3, "rate": f"{RATE}/s"},
    ORDERED_AND_RATED: {"ordered": True, "rate": f"{RATE}/s"},
}
SCHEDULE, SCHEDULES_LOT = "mix-tick", "lot-tick."


def declare(app, shop):
    def steps(job, given):
        """Yields each pause, so that a function and a coroutine can do the same."""
        if given.get("talks"):
            job.progress(1, 2)
        for _ in range(given.get("naps", 0)):
            yield 0.02
            job.raise_if_cancelled()
        if given.get("adds"):
            with job.batch:
                app.find_job(job.name).options(description=given["lot"]).enqueue(
                    lot=given["lot"], member_of=given["member_of"], naps=1
                )
        if given.get("writes"):
            shop.write(job)
        if job.attempt <= given.get("fails", 0) or (job.occurrence and job.occurrence.second % 4 == 0):
            raise PlannedFailure

    def mixed(**given):
        with shop.recorded(facts=given) as job:
            for pause in steps(job, given):
                time.sleep(pause)
        return job._attempt.claim.number

    async def coroutine(**given):
        with shop.recorded(facts=given) as job:
            for pause in steps(job, given):
                await asyncio.sleep(pause)

    for queue, rule in QUEUES.items():
        app.queue(queue, **rule)
    app.job(mixed, name=PLAIN)
    app.job(mixed, name=ANSWER, result=True)
    app.job(coroutine, name=COROUTINE)
    params = {"lot": SCHEDULES_LOT, "key": "schedule", "naps": 10, "writes": True}
    app.schedule(SCHEDULE, ANSWER, params=params, cron="* * * * * *", queue=WIDE, description=SCHEDULES_LOT)
