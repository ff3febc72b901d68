import os

from celery import Celery
from celery.schedules import crontab

celery = Celery("shop", broker=os.environ["SHOP_BROKER"], backend=os.environ.get("SHOP_BACKEND"))
celery.conf.update(
    worker_pool=os.environ.get("SHOP_POOL", "prefork"),
    worker_concurrency=int(os.environ.get("SHOP_CONCURRENCY", 3)),
    worker_prefetch_multiplier=1,
    task_routes={"shop.tasks.routed": {"queue": "mail"}},
    timezone="Europe/Berlin",
    result_chord_retry_interval=0.2,
    beat_schedule={
        "tick": {"task": "shop.tasks.note", "schedule": 1.0, "args": ["tick"], "options": {"queue": "mail"}},
        "unlucky": {"task": "shop.tasks.note", "schedule": crontab(5, 4, "fri", 13), "args": ["unlucky"]},
    },
)
celery.autodiscover_tasks(["shop"])


@celery.on_after_configure.connect
def add_periodic_tasks(sender, **_):
    sender.add_periodic_task(1.0, sender.signature("shop.tasks.note", ["tock"]))


if "SHOP_DATABASE" in os.environ:
    import workhorse.celery

    app = workhorse.Workhorse(os.environ["SHOP_DATABASE"], polling_interval=0.2, dead_after=2, retry_delay=0.01)
    workhorse.celery.install(app, celery)
