import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks.real.work import REDIS, perform

dramatiq.set_broker(RedisBroker(url=REDIS))


@dramatiq.actor(max_retries=0)  # The other systems do not retry by default either.
def task(order):
    perform(order)


def fill(count):
    for order in range(count):
        task.send(order)
