"""When a cron expression occurs, in a time zone.

croniter gets daylight saving wrong, so it sees only naive wall times and the zone is applied here.
Inside, times are whole seconds since 1970: an *instant* counts them in UTC, a *wall* on the zone's clocks.
"""

import copy
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from croniter import CroniterBadDateError, croniter

from workhorse.model import zones
from workhorse.model.errors import InvalidInput
from workhorse.schedules import cron_fields

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECOND = timedelta(seconds=1)
_FORWARD, _BACKWARD = 1, -1
# A search that meets nothing but skipped times for this many clock changes will meet nothing else.
_MAX_GAPS = 100
# Whether an expression ever occurs depends on the zone's standing rules, not on its history.
_UNDER_STANDING_RULES = datetime(2100, 1, 1, tzinfo=UTC)


class Cron:
    """Five fields, six with seconds first, or a macro; each may be followed by a zone name.

    Without `timezone` or a trailing zone, the host's zone applies. With named hours, a repeated time
    occurs once, at its first instant, and a skipped time does not occur, unless `dst_gap="run"` puts one
    occurrence at the end of the gap. An hour field that covers the whole day occurs at every real instant.

    If either day field begins with `*`, a day must match both, as in Vixie cron, and so it must if the day of week
    begins with `+`. Otherwise one is enough.
    """

    def __init__(
        self, expression: str, timezone: str | None = None, *, dst_gap: Literal["skip", "run"] = "skip"
    ) -> None:
        if not isinstance(expression, str):
            raise InvalidInput(f"a cron expression must be a string, not {type(expression).__name__}")
        if dst_gap not in ("skip", "run"):
            raise InvalidInput(f"dst_gap must be 'skip' or 'run', not {_quote(dst_gap)}")
        with _quoting(expression):
            self.expression, trailing_zone = cron_fields.split(expression)
            fields = cron_fields.six_fields(self.expression)
        self._zone = _choose_zone(timezone, trailing_zone)
        self.timezone: str = self._zone.key
        self.dst_gap = dst_gap
        if cron_fields.needs_both_days(self.expression):
            self._walls = croniter(" ".join(fields), 0, day_or=False, second_at_beginning=True)
        else:
            self._walls = _walls(fields)
        self._every_hour = "*" in self._walls.expanded[1]
        if cause := cron_fields.objection(self.expression):
            raise InvalidInput(f"cron expression {_quote(self.expression)}: {cause}")
        if self._search(_to_instant(_UNDER_STANDING_RULES), _FORWARD) is None:
            raise InvalidInput(f"cron expression {_quote(self.expression)} never occurs in {self.timezone}")
        if cause := zones.objection_to_zone(self.timezone):
            raise InvalidInput(cause)

    def __repr__(self) -> str:
        return f"Cron({self.expression!r}, {self.timezone!r}, dst_gap={self.dst_gap!r})"

    def after(self, moment: datetime) -> datetime:
        """The first occurrence strictly after `moment`, in UTC."""
        return self._occurrence(moment, _FORWARD)

    def before(self, moment: datetime) -> datetime:
        """The last occurrence strictly before `moment`, in UTC."""
        return self._occurrence(moment, _BACKWARD)

    def _occurrence(self, moment: datetime, direction: int) -> datetime:
        found = self._search(_to_instant(moment, round_up=direction == _BACKWARD), direction)
        if found is None:
            side = "after" if direction == _FORWARD else "before"
            raise InvalidInput(
                f"cron expression {_quote(self.expression)} has no occurrence {side} {moment.isoformat()}"
            )
        return _EPOCH + found * _SECOND

    def _search(self, origin: int, direction: int) -> int | None:
        try:
            return self._search_from_instant(origin, direction)
        except (CroniterBadDateError, OverflowError, ValueError):  # the last two: the calendar ends
            return None

    def _search_from_instant(self, origin: int, direction: int) -> int | None:
        wall = origin + self._offset_at(origin)
        old, new = self._offsets_around(wall)
        if old > new:
            # The clocks show this time twice, so their order is not the real one: search each pass alone.
            change = self._clock_change(wall, old, new)
            first, last = change + new, change + old - 1
            for offset in (old, new)[::direction] if self._every_hour else (old,):
                start = origin + offset
                start = max(start, first - 1) if direction == _FORWARD else min(start, last + 1)
                if first <= (found := self._step(start, direction)) <= last:
                    return found - offset
            wall = last if direction == _FORWARD else first
        return self._search_from_wall(wall, origin, direction)

    def _search_from_wall(self, wall: int, origin: int, direction: int) -> int | None:
        for _ in range(_MAX_GAPS):
            wall = self._step(wall, direction)
            old, new = self._offsets_around(wall)
            if old >= new:
                return wall - (new if self._every_hour and direction == _BACKWARD else old)
            # The clocks skip this time. Leave the gap in one step: it may hold a match for every second.
            change = self._clock_change(wall, old, new)
            if self.dst_gap == "run" and not self._every_hour and change != origin:
                return change
            wall = change + new - 1 if direction == _FORWARD else change + old
        return None

    def _step(self, wall: int, direction: int) -> int:
        walls = copy.copy(self._walls)  # a croniter keeps its position, and threads share a Cron
        walls.set_current(wall)
        return round(walls.get_next(float) if direction == _FORWARD else walls.get_prev(float))

    def _offset_at(self, instant: int) -> int:
        return _offset((_EPOCH + instant * _SECOND).astimezone(self._zone))

    def _offsets_around(self, wall: int) -> tuple[int, int]:
        """The offsets before and after the change that repeats or skips `wall`; equal if there is none."""
        local = (_EPOCH + wall * _SECOND).replace(tzinfo=self._zone)
        return _offset(local), _offset(local.replace(fold=1))

    def _clock_change(self, wall: int, old: int, new: int) -> int:
        """The first instant of the new offset, which lies between the two readings of `wall`."""
        instants = range(wall - max(old, new), wall - min(old, new) + 1)
        return instants[bisect_left(instants, True, key=lambda instant: self._offset_at(instant) == new)]


def _offset(local: datetime) -> int:
    return (local.utcoffset() or timedelta()) // _SECOND


def _to_instant(moment: datetime, round_up: bool = False) -> int:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise InvalidInput(f"a datetime with a time zone is needed, not {_quote(moment)}")
    seconds, fraction = divmod(moment - _EPOCH, _SECOND)
    return seconds + 1 if round_up and fraction else seconds


def _quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


@contextmanager
def _quoting(expression: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as cause:
        raise InvalidInput(f"cron expression {_quote(expression)}: {cause}") from None


def _choose_zone(given: str | None, trailing: str | None) -> ZoneInfo:
    zone = None if given is None else zones.load_zone(given)
    if trailing is None:
        return zone or zones.host_zone()
    try:
        named = zones.load_zone(trailing)
    except InvalidInput:
        if re.fullmatch(r"[a-z_][a-z0-9_.-]{3,}", trailing):
            raise InvalidInput(f"{_quote(trailing)} is no time zone; {cron_fields.NOT_A_CRONTAB_LINE}") from None
        raise
    if zone and zone.key != named.key:
        raise InvalidInput(f"the cron expression names the time zone {trailing}, but timezone is {given}")
    return named


def _walls(fields: list[str]) -> croniter:
    """Returns a croniter with Vixie's rule for days, from which its own differs for a star that is not alone."""
    *time, day, month, weekday = fields

    def with_days(day: str, weekday: str, *, needs_both: bool = False) -> croniter:
        return croniter(" ".join([*time, day, month, weekday]), 0, day_or=not needs_both, second_at_beginning=True)

    if {day, weekday} & {"*", "?"}:
        return with_days(day, weekday)
    needs_both = "*" in (day[0], weekday[0])
    day, weekday = day.replace("*", "1-31"), weekday.replace("*", "0-6")
    if not needs_both:
        try:
            with_days(day, "*").get_next(float)
        except CroniterBadDateError:  # Such as 30 February. croniter 6 would then not look at the weekdays either.
            day = "*"
    return with_days(day, weekday, needs_both=needs_both)


def as_cron_reads(text: str) -> str:
    """Rewrites five fields that Vixie cron accepts, or a macro, as an expression that fires when cron does.

    Raises `InvalidInput` if cron would refuse it, or would never run it.
    """
    with _quoting(text):
        expression, zone = cron_fields.split(text)
        if zone:
            raise InvalidInput(f"{_quote(zone)} follows the fields")
        rewritten = cron_fields.from_vixie(expression)
    return Cron(rewritten, "UTC").expression
