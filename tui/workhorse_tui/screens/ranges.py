"""How far back a screen looks."""

from collections.abc import Callable, Sequence
from datetime import timedelta

from workhorse.history.records import Deploy
from workhorse.model.times import seconds
from workhorse_tui.charts import DEPLOY
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, joined, span
from workhorse_tui.vitals import Vitals

_NAMES = ("1h", "6h", "24h", "7d", "30d")


class Ranges:
    def __init__(self, changed: Callable[[], object], name: str = "1h") -> None:
        self._changed, self.name = changed, name

    @property
    def length(self) -> timedelta:
        return timedelta(seconds=seconds(self.name, "a range"))

    def turn(self, step: int = 1) -> None:
        self.name = _NAMES[(_NAMES.index(self.name) + step) % len(_NAMES)]
        self._changed()

    def key(self) -> Key:
        return Key("w", "range", self.turn)

    def line(self) -> Line:
        return joined(([span(f"[{name}]", "key") if name == self.name else span(name, "muted")] for name in _NAMES), 1)


def deploy_name(vitals: Vitals, deploy: Deploy) -> str:
    return f"deploy {vitals.clock(deploy.at)}" + (f" ({deploy.release})" if deploy.release else "")


def deploy_note(vitals: Vitals, deploys: Sequence[Deploy]) -> Line:
    """Returns the legend of a chart's deploy marks, which names the latest."""
    if not deploys:
        return []
    return [DEPLOY, span(f" {deploy_name(vitals, max(deploys, key=lambda deploy: deploy.at))}", DEPLOY.role)]
