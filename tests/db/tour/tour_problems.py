"""The statements of the newer filters, and of the look for backlogs."""

from msgspec.structs import replace

from workhorse import JobFilter
from workhorse.limits import budgets
from workhorse.model.states import LATER, PARKED, SUCCEEDED
from workhorse.problems import retries, trends


def look_for_decay(app, store):
    terms = 'since:2h until:2100-01-01 took:>1s took:<1h worker:host message:"HTTP 503" tenant="globex"'
    for text in (terms, f"{terms} state:failed,running", f"{terms} queue:mail", "batch:1", "batch:held"):
        app.jobs.list(JobFilter.parse(text)), app.jobs.count(JobFilter.parse(text))
    successor = replace(app.jobs.list(limit=1)[0], phase=LATER, waits_for=1)
    app.jobs.list(state="later", after=successor)
    for phase, queue in ((SUCCEEDED, None), (PARKED, "mail")):
        store.read(trends.latest, phase, queue)
    store.read(trends.longest_waits)
    store.read(retries.retried, LATER)
    store.read(retries.failed_attempts, [retries.Retried(1, "mail", None, LATER, 1, 1, 3, 0, 0)])
    store.read(budgets.next_starts, ["mail"])
