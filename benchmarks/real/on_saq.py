import asyncio

from saq import Queue

from benchmarks.real.work import REDIS, perform


async def task(context, *, order):
    perform(order)


settings = {"queue": Queue.from_url(REDIS), "functions": [task]}


def fill(count):
    async def send():
        for order in range(count):
            await settings["queue"].enqueue(task.__qualname__, order=order)

    asyncio.run(send())
