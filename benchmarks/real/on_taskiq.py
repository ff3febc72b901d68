import asyncio

from taskiq_redis import RedisStreamBroker

from benchmarks.real.work import REDIS, perform

broker = RedisStreamBroker(REDIS)


@broker.task
async def task(order):
    perform(order)


def fill(count):
    async def send():
        await broker.startup()
        for order in range(count):
            await task.kiq(order)
        await broker.shutdown()

    asyncio.run(send())
