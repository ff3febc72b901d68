"""Changing the time of a schedule that was set at run time, and removing one."""

from functools import partial

from workhorse.model.times import seconds
from workhorse.schedules.records import Schedule
from workhorse_tui.actions.confirmed import confirmed_key
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import span
from workhorse_tui.widgets.prompt import Field, Form


def set_time_key(console: Console, schedule: Schedule) -> Key:
    key, old = schedule.key, schedule.declaration

    def accept(when: str, zone: str) -> None:
        from workhorse.schedules.cron import Cron

        change = partial(console.ops.schedules.set_time, key, timezone=zone or None)
        if not when.startswith("every "):
            Cron(when, zone or None)  # A mistake is shown while it can still be mended.
            change = partial(change, cron=when)
        elif when != old.expression:  # An interval is shown rounded, and must not be stored so.
            change = partial(change, every=seconds(when.removeprefix("every "), "the interval", positive=True))

        def work() -> str:
            change()
            return f"Schedule {key} runs next at {console.vitals.instant(console.ops.schedules.get(key).next_at)}."

        console.perform(work)

    def ask() -> None:
        fields = [Field("when", old.expression, "such as 0 7 * * mon, or every 2h"), Field("zone", old.timezone)]
        console.prompt = Form([span("Change the time of "), span(key, "accent")], fields, accept, "change")

    return Key("e", "edit time", ask, writes=True)


def remove_key(console: Console, schedule: Schedule) -> Key:
    def remove() -> str:
        console.ops.schedules.forget(schedule.key)
        return f"Removed schedule {schedule.key}."

    subject = [span("This deletes "), span(schedule.key, "strong"), span(f", which runs {schedule.declaration.job}.")]
    return confirmed_key(console, "D", "remove", remove, "Remove this schedule?", subject, "Its jobs stay.")
