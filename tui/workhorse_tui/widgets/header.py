"""The three lines on top: which database and how fresh, the counts, and the screens."""

import os
import re
from collections import Counter
from collections.abc import Sequence

from workhorse.model.text import counted
from workhorse.model.times import brief
from workhorse_tui.cells import number
from workhorse_tui.lines import Line, blank, fit, joined, span, tail, tinted, width_of
from workhorse_tui.refresh import Refresher
from workhorse_tui.session import Session
from workhorse_tui.widgets.pane import Pane

_FRESH_FOR = 3.0
_ROOMY_TABS, _WHOLE_TABS = 95, 86
_SHORT_TABS = {"Schedules": "Sched", "Batches": "Batch"}


class Header(Pane):
    def __init__(self, session: Session, refresher: Refresher, tabs: Sequence[str]) -> None:
        super().__init__()
        self._session, self._vitals, self._refresher, self._tabs = session, session.vitals, refresher, tabs
        self.current_tab = 0

    def draw(self, width: int, height: int) -> list[Line]:
        return [self._identity(width), [blank(), *self._counts(width - 1)], self._screens(width)]

    def click(self, x: int, y: int) -> str | None:
        numbers = re.findall(r"\d", "".join(text for text, _ in self.text_at(x, y)))
        return numbers[-1] if numbers and y == 2 else None

    def _identity(self, width: int) -> Line:
        brand, verdict = [span(" workhorse ", "chosen")], self._verdict()
        moment = [span(f"{self._vitals.local(self._vitals.now):%H:%M:%S %Z}", "muted"), blank(2), *self._freshness()]
        moment = [*joined([self._mode(), moment]), blank()]
        room = width - width_of([*brand, *moment, *verdict]) - 3
        name = span(tail(self._session.title or self._session.app.database_name, room), "strong")
        middle = fit([blank(), name, blank(2), *moment], width - width_of(brand + verdict))
        return [*brand, *tinted(middle, "bar"), *verdict]

    def _freshness(self) -> Line:
        age = self._refresher.age
        if self._refresher.trouble:
            return [span(f"STALE {brief(age)}", "critical bold")]
        if self._refresher.is_frozen:
            return [span(f"FROZEN {brief(age)}", "warning bold")]
        return [span("● live", "good"), span(f", {brief(age)} old" if age > _FRESH_FOR else "", "muted")]

    def _verdict(self) -> Line:
        severities = Counter(problem.severity for problem in self._vitals.problems)
        if serious := severities["critical"] + severities["warning"]:
            worst = "critical" if severities["critical"] else "warning"
            return [span(f" {counted(serious, 'problem').upper()} ", f"badge-{worst}")]
        if self._vitals.problem_feed.value is None or self._refresher.trouble:
            return []
        if not any(worker.alive for worker in self._vitals.workers):
            return [span(" no worker ", "badge-warning")]
        return [span(" all is well ", "badge-good")]

    def _counts(self, width: int) -> Line:
        summary, workers = self._vitals.summary_feed.value, self._vitals.workers
        if summary is None:
            return []
        states = Counter(
            "alive" if worker.alive else worker.state for worker in workers if not self._vitals.is_replaced(worker)
        )
        fleet = _figure("workers", states.pop("alive", 0))
        fleet += [span(f", {count} {state.replace('_', ' ')}", "critical") for state, count in states.items()]
        capacity = sum(worker.pool_size for worker in workers if worker.alive)
        oldest = [span(f" (oldest {brief(summary.now - at)})", "muted")] if (at := summary.oldest_due_at) else []
        kinds = {problem.kind for problem in self._vitals.problems}  # Old failures are no cause for alarm.
        due, running = _figure("due", summary.due), _figure("running", summary.started)
        figures = {
            "due": due + oldest,
            "later": _figure("later", summary.later),
            "locked": _figure("locked", summary.locked),
            "running": [*running, span(f" of {capacity:,}" if capacity >= max(summary.started, 1) else "", "muted")],
            "failed": _figure(
                "failed",
                summary.failed,
                "critical" if kinds & {"failures", "crash", "held", "batch_held"} else "strong",
            ),
            "expired": _figure("expired", summary.expired, "warning" if "expiries" in kinds else "strong"),
            "workers": fleet,
        }
        # While the line is too wide, figures are dropped or shortened, the least useful first.
        empty: list[tuple[str, Line]] = [(name, []) for name in ("locked", "expired") if not getattr(summary, name)]
        for name, shorter in (("later", []), ("running", running), ("due", due), *empty):
            if width_of(joined(figures.values())) > width:
                figures[name] = shorter
        roomy = joined(figures.values(), 4)
        return roomy if width_of(roomy) < width else joined(figures.values())

    def _screens(self, width: int) -> Line:
        gap = " " * (width >= _ROOMY_TABS)
        names = [name if width >= _WHOLE_TABS else _SHORT_TABS.get(name, name) for name in self._tabs]
        tabs = [
            [span(f" {n + 1} {name} ", "cursor strong")]
            if n == self.current_tab
            else [span(f" {n + 1}", "key"), span(f" {name}{gap}", "muted")]
            for n, name in enumerate(names)
        ]
        return joined(tabs, 0)

    def _mode(self) -> Line:
        runs_jobs = self._session.worker and any(one.pid == os.getpid() for one in self._vitals.workers)
        mode = "read-only" if self._session.read_only else "runs jobs" if runs_jobs else ""
        return [span(mode, "notice")] if mode else []


def _figure(label: str, amount: int, role: str = "strong") -> Line:
    return [span(f"{label} ", "muted"), span(number(amount), f"{role} bold" if amount else "")]
