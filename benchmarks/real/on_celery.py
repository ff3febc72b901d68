from celery import Celery

from benchmarks.real.work import REDIS, perform

app = Celery("bench", broker=REDIS)


@app.task
def task(order):
    perform(order)


def fill(count):
    for order in range(count):
        task.delay(order)
