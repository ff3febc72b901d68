import asyncio

from streaq import Worker

from benchmarks.real.work import REDIS, perform

worker = Worker(redis_url=REDIS)


@worker.task
async def task(order: int) -> None:
    perform(order)


def fill(count):
    async def send():
        async with worker:
            await worker.enqueue_many([task.enqueue(order) for order in range(count)])

    asyncio.run(send())
