"""What one run of the console works with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from workhorse.app import Workhorse
from workhorse.history.records import Minute
from workhorse.worker.worker import Worker
from workhorse_tui.output import Output
from workhorse_tui.vitals import Vitals

ABANDONED = 3  # The console exits with this status when it leaves jobs running.


@dataclass
class Session:
    app: Workhorse
    read_only: bool = False
    is_light: bool = False
    worker: Worker | None = None  # This worker runs in the console's own process.
    output: Output | None = None  # This collects what that worker prints.
    title: str | None = None  # The header shows this in place of the database's name.
    amend_history: Callable[[list[Minute]], list[Minute]] = list  # The demo adds past depths with this.
    on_drain: Callable[[], object] = lambda: None

    @cached_property
    def vitals(self) -> Vitals:
        return Vitals(self.app)

    def drain(self) -> bool:
        """Lets the worker finish its jobs. Returns False if some still run after `shutdown_timeout`."""
        self.on_drain()
        return self.worker.shutdown() if self.worker else True
