"""A queue's rate limit, and the arithmetic of its budget. Times are the database's, in microseconds.

The whole budget is one moment, `next_at`, from which the next start is allowed. Each start moves it on by one interval.
"""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from workhorse.model.errors import InvalidInput
from workhorse.model.text import checked_number, shown
from workhorse.model.times import SECOND, seconds

MOST_PER_SECOND = 10_000
MOST_BURST = 10_000
# Workers wake a little late, which would keep a fast queue below its rate. So a queue whose interval is at most 100 ms
# may make up for 80 ms. That adds less than a tenth to the starts of any second.
_CATCH_UP, _CATCHES_UP_BELOW = 80_000, 100_000

_RATE = re.compile(r"\s*([0-9]{1,9})\s*(?:/| per )\s*([0-9.]{0,12})\s*([A-Za-z]{1,12})\s*")


def checked_rate(value: object) -> str | None:
    """Returns it as "20/s" or "100/5m". None, or "none" in a file, stands for no limit."""
    if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
        return None
    found = _RATE.fullmatch(value) if isinstance(value, str) else None
    text = f"{int(found[1])}/{found[2]}{found[3]}" if found else ""
    try:
        is_valid = bool(found) and interval_of(text) * MOST_PER_SECOND >= SECOND
    except (InvalidInput, ZeroDivisionError):
        is_valid = False
    if not is_valid:
        raise InvalidInput(
            f'rate must be a number of starts per time, such as "20/s" or "100/5m", '
            f"from 1 in that time to {MOST_PER_SECOND:,} a second, not {shown(value)}"
        )
    return text


def checked_burst(value: object, rate: str | None) -> int | None:
    if value is not None and rate is None:
        raise InvalidInput("burst goes with a rate")
    return None if value is None else checked_number(value, "burst", 1, MOST_BURST)


@functools.lru_cache(maxsize=1_024)
def interval_of(rate: str) -> int:
    """The time between two starts. It is rounded up, so that the rate is never passed."""
    count, period = rate.split("/")
    return -(-round(seconds(period if period[0] in ".0123456789" else f"1{period}", "rate") * SECOND) // int(count))


class Limit(NamedTuple):
    interval: int
    burst: int

    @classmethod
    def of(cls, rate: str, burst: int | None) -> "Limit":
        return cls(interval_of(rate), burst or 1)

    def charge(self, next_at: int, starts: Iterable[int]) -> int:
        """Returns `next_at` after these starts."""
        for start in sorted(starts):
            next_at = self.saved_up(next_at, start, is_behind=True) + self.interval
        return next_at

    def saved_up(self, next_at: int, now: int, *, is_behind: bool) -> int:
        """Returns `next_at` without what is saved up beyond the burst. A queue `is_behind` if jobs waited for it."""
        catch_up = _CATCH_UP if is_behind and self.interval <= _CATCHES_UP_BELOW else 0
        return max(next_at, now - (self.burst - 1) * self.interval - catch_up)

    def allowed(self, next_at: int, now: int) -> int:
        return max((now - next_at) // self.interval + 1, 0)

    def full_at(self, next_at: int) -> int:
        """When the budget is as if nothing had ever started."""
        return next_at + (self.burst - 1) * self.interval
