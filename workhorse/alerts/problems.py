"""Alerts that do not get through."""

from collections.abc import Iterator
from datetime import timedelta

from workhorse.alerts import alert_rows
from workhorse.model.times import from_micros
from workhorse.problems.kinds import Problem
from workhorse.problems.view import SystemView

# A worker tries a target far more often than this, so such a target has been changed or removed.
_FORGOTTEN_AFTER = timedelta(minutes=10)

_REMEDIES = {
    "alert_failing": "Mend it, and try it with `workhorse alerts test`. Its messages are kept, and tried again.",
    "heartbeat_failing": "Mend the address or its server. It is requested again each minute.",
}


def find(view: SystemView) -> Iterator[Problem]:
    for one in alert_rows.troubles(view.conn).values():
        if view.now - from_micros(one.last_at) < _FORGOTTEN_AFTER:
            summary, since = f"{one.label} fails: {one.reason}", from_micros(one.first_at)
            yield Problem.of(one.kind, one.target, summary, one.reason, _REMEDIES[one.kind], since=since)
