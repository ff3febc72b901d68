"""What a worker needs of the part that serves `alert_to`, `mail_output` and `heartbeat_url`.

That part is `alerts/dispatcher.py`, which a worker may not import.
"""

from typing import Protocol

from workhorse.model.attempts import Outcome


class Dispatching(Protocol):
    @property
    def is_used(self) -> bool: ...

    @property
    def wants_output(self) -> bool: ...

    def add_output(self, outcome: Outcome) -> None: ...

    def look(self) -> float | None: ...

    def dispatch(self) -> None: ...

    def close(self, *, patient: bool) -> None: ...
