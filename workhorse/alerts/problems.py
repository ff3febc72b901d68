"""Alerts that do not get through."""

from collections.abc import Iterator
from datetime import timedelta

from workhorse.alerts import outbox
from workhorse.model.text import counted
from workhorse.model.times import from_micros
from workhorse.problems.kinds import Problem
from workhorse.problems.view import SystemView

CALLBACKS_FAIL = "alert_failing:delivery"  # The key of that problem.
# Nobody tries again once the callback or the command has been removed.
_FORGOTTEN_AFTER = timedelta(hours=1)
# A worker tries an address far more often than this, so such an address has been changed or removed.
_ADDRESS_FORGOTTEN_AFTER = timedelta(minutes=10)

_REMEDIES = {
    "alert_failing": "Mend the address or its server. Its messages are kept, and tried again.",
    "heartbeat_failing": "Mend the address or its server. It is requested again each minute.",
}


def find(view: SystemView) -> Iterator[Problem]:
    for one in outbox.troubles(view.conn).values():
        if view.now - from_micros(one.last_at) < _ADDRESS_FORGOTTEN_AFTER:
            summary, since = f"{one.label} fails: {one.reason}", from_micros(one.first_at)
            yield Problem.of(one.kind, one.target, summary, one.reason, _REMEDIES[one.kind], since=since)
    known = (entry.failure for entry in view.announced.values())
    if failures := [one for one in known if one and view.now - from_micros(one.last_at) < _FORGOTTEN_AFTER]:
        yield Problem.of(
            "alert_failing",
            "delivery",
            f"{counted(len(failures), 'alert')} could not be delivered",
            cause=max(failures, key=lambda failure: failure.last_at).reason,
            remedy="Mend alert_command or the on_problem callback. The alerts are kept, and tried again.",
            since=from_micros(min(failure.first_at for failure in failures)),
            count=len(failures),
        )
