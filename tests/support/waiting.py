"""Waiting for an event instead of for time."""

import time


def wait_until(predicate, timeout=30, what=""):
    """Call `predicate` until it returns something truthy, and return that."""
    deadline = time.monotonic() + timeout
    pause, used = 0.002, time.thread_time()
    while not (value := predicate()):
        if time.monotonic() >= deadline:
            what = what or getattr(predicate, "__qualname__", repr(predicate))
            raise AssertionError(f"waited {timeout} s in vain for {what} (last value: {value!r})")
        # A costly question is asked less often, or it would take the processor from the work that it waits for.
        time.sleep(max(pause, min(8 * (time.thread_time() - used), 0.25)))
        pause, used = min(pause * 1.5, 0.05), time.thread_time()
    return value


def wait_for_state(app, job, state, timeout=30):
    """Returns the job as it is then."""
    wait_until(lambda: app.jobs.get(job.id).state == state, timeout, f"job {job.id} to be {state}")
    return app.jobs.get(job.id)
