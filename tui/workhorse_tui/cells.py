"""Values as they stand in a table's cell."""

import json
from datetime import datetime, timedelta
from typing import Any

from workhorse.model.text import masked
from workhorse.model.times import brief
from workhorse.ops.words import precise
from workhorse_tui.lines import Line, Span, span
from workhorse_tui.theme import role_of

NOTHING = [span("·", "frame")]


def text(value: object, role: str = "") -> Line:
    return NOTHING if value is None else [span(value, role)]


def number(amount: int) -> str:
    """Formats an amount. A `Count` that stopped at its cap keeps its "+"."""
    return f"{amount:,}" if type(amount) is int else str(amount)


def count(amount: int, role: str = "") -> Line:
    return [span(number(amount), role)] if number(amount) != "0" else NOTHING


def state(word: str) -> Line:
    return [span(word.replace("_", " "), role_of(word))]


def coarse(moment: datetime, now: datetime) -> datetime:
    """Rounds a moment's distance from now to ten seconds, so that a list of ages is not redrawn every second."""
    seconds = (moment - now).total_seconds()
    return moment if abs(seconds) < 10 else now + timedelta(seconds=int(seconds / 10) * 10)


def relative(moment: datetime, now: datetime) -> str:
    return f"in {brief(moment - now)}" if moment > now else f"{brief(now - moment)} ago"


def duration(seconds: float | None) -> str:
    return "·" if seconds is None else precise(seconds)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def arguments(given: dict[str, Any] | None) -> str:
    if given is None:
        return "…"
    return " ".join(f"{name}={as_json(value)}" for name, value in masked(given).items())


def meter(done: float, total: float, width: int, role: str = "accent") -> Line:
    """Draws a horizontal bar. Any amount above zero fills at least one cell."""
    filled = max(done > 0, round(width * min(max(done / total, 0), 1))) if total > 0 else 0
    return [Span("━" * filled, role), Span("┄" * (width - filled), "frame")]
