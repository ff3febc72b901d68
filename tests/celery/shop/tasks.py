import json
import os
import signal
import time

from celery import Task, shared_task, signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded

started = set()


class OutOfStock(Exception):
    pass


def tell(topic, *facts):
    with open("events", "a") as events:
        events.write(json.dumps([topic, *facts]) + "\n")


def told(topic):
    with open("events") as events:
        lines = [json.loads(line) for line in events if line.endswith("\n")]
    return [line[1] if len(line) == 2 else line[1:] for line in lines if line[0] == topic]


def wait_for_gate(gate):
    tell(gate, "waits")
    while not os.path.exists(gate):
        time.sleep(0.02)


@signals.worker_init.connect
def note_worker(**_):
    started.add("worker")


@signals.worker_process_init.connect
def note_process(**_):
    started.add(os.getpid())


@signals.before_task_publish.connect
def add_tenant(sender, headers, **_):
    if sender == "shop.tasks.request":
        headers["tenant"] = "globex"


def listen(name):
    def receive(sender, task_id=None, request=None, headers=None, state=None, **_):
        if getattr(sender, "name", sender) in ("shop.tasks.watched", "shop.tasks.hang"):
            tell(task_id or getattr(request, "id", None) or (headers or {}).get("id") or sender.request.id, name, state)

    getattr(signals, name).connect(receive, weak=False)


for name in ("before_task_publish", "task_prerun", "task_postrun", "task_success", "task_failure", "task_retry"):
    listen(name)


class Watched(Task):
    def __call__(self, *args, **kwargs):
        tell(self.request.id, "__call__", None)
        return super().__call__(*args, **kwargs)

    def on_retry(self, error, task_id, *_):
        tell(task_id, "on_retry", type(error).__name__)

    def on_success(self, result, task_id, *_):
        tell(task_id, "on_success", result)

    def on_failure(self, error, task_id, *_):
        tell(task_id, "on_failure", type(error).__name__)


@shared_task
def add(x, y):
    return x + y


@shared_task
def total(numbers):
    return sum(numbers)


@shared_task
def echo(*args, **kwargs):
    return [list(args), kwargs]


@shared_task
def log_in(user, password):
    return len(password)


@shared_task
def note(topic, *facts):
    tell(topic, *facts or [time.time()])


@shared_task
def note_result(result, topic):
    tell(topic, result)


@shared_task
def note_error(request, error, traceback, topic=None):
    tell(topic, type(error).__name__)


@shared_task(ignore_result=True)
def quiet(topic):
    tell(topic, "ran")
    return 7


@shared_task
def sell(*_):
    raise OutOfStock("socks", 3)


@shared_task
def unserializable():
    return object()


@shared_task(bind=True)
def request(self):
    names = ("id", "retries", "root_id", "parent_id", "is_eager", "called_directly", "tenant", "trace", "timelimit")
    return {name: self.request.get(name) for name in names} | {"route": self.request.delivery_info.get("routing_key")}


@shared_task(bind=True)
def routed(self):
    return self.request.delivery_info["routing_key"]


@shared_task
def process():
    return "worker" in started, os.getpid() in started


@shared_task(bind=True, base=Watched, max_retries=1)
def watched(self, failures):
    if self.request.retries < failures:
        raise self.retry(exc=OutOfStock(), countdown=0)
    return self.request.retries


@shared_task(bind=True)
def count_down(self, number, *, seen=()):
    if number:
        raise self.retry(args=[number - 1], kwargs={"seen": [*seen, self.request.id]}, countdown=0)
    return seen


@shared_task(bind=True)
def move_on(self):
    if not self.request.retries:
        raise self.retry(countdown=0, queue="mail")
    return self.request.delivery_info["routing_key"]


@shared_task(bind=True)
def retry_later(self):
    raise self.retry(exc=OutOfStock("hats"), countdown=3_600)


@shared_task(autoretry_for=(OutOfStock,), retry_backoff=1, retry_jitter=False, max_retries=1)
def restock(topic):
    tell(topic, time.time())
    raise OutOfStock("shoes")


@shared_task(bind=True, track_started=True)
def export(self, gate):
    wait_for_gate(f"{gate}-1")
    self.update_state(state="PROGRESS", meta={"done": 1, "of": 2})
    wait_for_gate(f"{gate}-2")
    return "file.csv"


@shared_task(bind=True)
def give_up(self):
    self.update_state(state="GAVE_UP", meta={"why": "closed"})
    raise Ignore


@shared_task(bind=True, acks_late=True)
def reject_once(self, topic):
    tell(topic, "ran")
    if len(told(topic)) == 1:
        raise Reject("not now", requeue=True)


@shared_task(bind=True)
def spawn(self, topic):
    note.delay(topic, "child")
    while not told(topic):  # It must not wait for this task's end.
        time.sleep(0.02)
    raise OutOfStock(request.delay().id)


@shared_task(bind=True)
def stand_in(self, x):
    return self.replace(add.s(x, 1) | add.s(10))


@shared_task
def block():
    return add.delay(1, 1).get()


@shared_task(rate_limit="4/s")
def limited(topic):
    tell(topic, time.time())


@shared_task(soft_time_limit=0.3, time_limit=60)
def dawdle():
    try:
        time.sleep(50)
    except SoftTimeLimitExceeded:
        return "cleaned up"


@shared_task(base=Watched)
def hang(gate):
    while True:
        try:
            return wait_for_gate(gate)
        except Exception:
            continue


def crash_once(topic):
    tell(topic, "ran")
    if len(told(topic)) == 1:
        os.kill(os.getpid(), signal.SIGKILL)


crash_late = shared_task(name="crash_late", acks_late=True)(crash_once)


@shared_task(acks_late=True, reject_on_worker_lost=True)
def crash_and_return(topic):
    crash_once(topic)


# --- For the tests that kill a worker


@shared_task
def at_most_once(gate):
    wait_for_gate(gate)


@shared_task
def spared(gate):
    wait_for_gate(gate)


@shared_task(acks_late=True)
def at_least_once(gate):
    wait_for_gate(gate)


class Lingering(Task):
    def on_success(self, result, *_):
        """By now Celery has sent the next step."""
        wait_for_gate(result)


@shared_task(base=Lingering, acks_late=True)
def step(gate):
    return gate
