"""`app.alerts`."""

import msgspec

from workhorse.alerts.alerter import Alerter
from workhorse.model.errors import InvalidInput
from workhorse.problems.kinds import Problem

_TEST = Problem(
    kind="test",
    severity="notice",
    key="test:alerts",
    summary="this is a test of Workhorse's alerts",
    cause="Somebody asked for it, as with `workhorse alerts test`.",
    remedy="None is needed.",
)


class Answer(msgspec.Struct, frozen=True):
    """What one target made of a test alert."""

    target: str
    """Its place in the settings, since an address may be a secret."""
    error: str | None
    """Why it failed. None if it took the message."""


class Alerts:
    """Tests that alerts arrive."""

    def __init__(self, alerter: Alerter) -> None:
        self._alerter = alerter

    def test(self) -> list[Answer]:
        """Sends a message to each target, and returns what each answered. It does not use the database."""
        if not (targets := self._alerter.targets()):
            raise InvalidInput("there is nobody to tell: set alert_to, alert_command, or on_problem in the app")
        failures = self._alerter.send_directly(targets.values(), _TEST)
        return [Answer(target.label, error) for target, error in failures.items()]
