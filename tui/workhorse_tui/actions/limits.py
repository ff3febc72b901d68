"""Raising and lowering a queue's concurrency, setting its rate, and lifting that override."""

import threading
from functools import partial

from workhorse.core.queues.records import Queue
from workhorse.limits.rates import checked_burst, checked_rate
from workhorse.model.errors import Refused
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import span
from workhorse_tui.widgets.dialog import Dialog
from workhorse_tui.widgets.prompt import Field, Form

# Each step reads the limit and then writes it, so quick presses must take turns to add up.
_one_step_at_a_time = threading.Lock()


def limit_keys(console: Console, name: str, *, is_overridden: bool = False) -> list[Key]:
    def lift() -> str:
        console.ops.queues.unset(name)
        return f"Queue {name} has its own limit again."

    return [
        *_step_keys(console, name),
        Key("%", "set rate", partial(_ask_for_rate, console, name), writes=True),
        *([Key("u", "lift override", partial(console.perform, lift), writes=True)] if is_overridden else []),
    ]


def _step_keys(console: Console, name: str) -> list[Key]:
    return [
        Key("+", "raise limit", partial(_step, console, name, 1), writes=True, alias="="),
        Key("-", "lower limit", partial(_step, console, name, -1), writes=True),
    ]


def _ask_for_rate(console: Console, name: str) -> None:
    def accept(was: str, rate_text: str, burst_text: str, reason: str) -> None:
        rate = checked_rate(rate_text)
        given = int(burst_text) if burst_text.isdecimal() else burst_text
        burst = checked_burst(given, rate) if rate and burst_text else None

        def change() -> str:
            console.ops.queues.set(name, rate=rate, burst=burst, reason=reason or f"was {was}, set in the console")
            return (
                f"Queue {name} now has {f'the rate {rate}' if rate else 'no rate'}. In Queues, u lifts this override."
            )

        console.perform(change)

    def show(queue: Queue) -> None:
        fields = [
            Field("rate ", queue.rate or "", "such as 20/s, 100/5m or none"),
            Field("burst", str(queue.burst or ""), "how many may start at once"),
            Field("why  ", example="shown to others while it lasts"),
        ]
        title = [span("The rate of queue "), span(name, "accent")]
        console.prompt = Form(title, fields, partial(accept, queue.rate or "unlimited"))

    console.before_next_key(lambda: console.ops.queues.get(name, cap=1), show)


def _step(console: Console, name: str, step: int) -> None:
    queues = console.ops.queues

    def change(*, may_end_order: bool) -> str:
        """Returns what was done, or nothing if that needs a `y` first."""
        with _one_step_at_a_time:
            queue = queues.get(name, cap=1)
            limit = _next_limit(queue, step)
            if queue.concurrency == 1 and not may_end_order:
                return ""
            queues.set(name, concurrency=limit, reason=f"was {queue.concurrency or 'unlimited'}, set in the console")
        return f"Queue {name} now runs {limit:,} at a time. In Queues, u lifts this override."

    def conclude(outcome: str) -> None:
        if outcome:
            console.report(outcome)
        elif console.dialog is None and console.prompt is None:
            console.dialog = question

    effect = "Its jobs will overlap, and may finish out of order. Do this only if they do not rely on taking turns."
    question = Dialog(
        "End its serial order?",
        [[span("Queue "), span(name, "accent"), span(" runs one job at a time.")], [], [span(effect, "warning")]],
        [Key("y", "run 2 at a time", partial(console.perform, partial(change, may_end_order=True)))],
        "warning",
    )
    console.repeatable = _step_keys(console, name)  # The first step may take the problem off the screen.
    console.before_next_key(partial(change, may_end_order=False), conclude)


def _next_limit(queue: Queue, step: int) -> int:
    if queue.ordered:
        raise Refused(f"Queue {queue.name} is ordered, so it runs one job at a time.")
    if queue.concurrency is None and step > 0:
        raise Refused(f"Queue {queue.name} has no limit.")
    if queue.concurrency == 1 and step < 0:
        raise Refused(f"Queue {queue.name} runs one job at a time already. To stop it, pause it with p.")
    return max((queue.concurrency or queue.running) + step, 1)
