"""Pausing and resuming queues, job names and schedules."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial

from workhorse.model.text import counted
from workhorse.model.times import brief, seconds
from workhorse.schedules.catch_up import NEVER
from workhorse.schedules.records import ResumePreview
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, span
from workhorse_tui.widgets.dialog import Dialog
from workhorse_tui.widgets.prompt import Field, Form

_MOST_PREVIEWED = 4


def _resume(console: Console, resume: Callable[[str], object], names: Sequence[str], noun: str) -> None:
    def work() -> str:
        for name in names:
            resume(name)
        return f"Resumed {_subject(names, noun)}."

    console.perform(work)


def _subject(names: Sequence[str], noun: str) -> str:
    return f"{noun} {names[0]}" if len(names) == 1 else counted(len(names), noun)


def _to_toggle(is_paused: Mapping[str, object]) -> tuple[list[str], bool]:
    """Returns the names to act on, and whether to resume them.

    If any still run, only those are paused, so that an earlier pause keeps its reason.
    """
    running = [name for name, pause in is_paused.items() if not pause]
    return running or list(is_paused), not running


def queue_pause_key(console: Console, is_paused: Mapping[str, object]) -> Key:
    queues, (names, are_paused) = console.ops.queues, _to_toggle(is_paused)
    if are_paused:
        return Key("p", "resume", partial(_resume, console, queues.resume, names, "queue"), writes=True)
    return Key("p", "pause", partial(_ask_to_pause, console, queues.pause, names, "queue"), writes=True)


def name_pause_key(console: Console, is_paused: Mapping[str, object]) -> Key:
    types, (names, are_paused) = console.ops.types, _to_toggle(is_paused)
    if are_paused:
        return Key("p", "resume", partial(_resume, console, types.resume, names, "job name"), writes=True)
    return Key("p", "pause", partial(_ask_to_pause, console, types.pause, names, "job name"), writes=True)


def schedule_pause_key(console: Console, is_paused: Mapping[str, object]) -> Key:
    keys, are_paused = _to_toggle(is_paused)
    if are_paused:
        return Key("p", "resume", partial(_ask_to_resume, console, keys), writes=True)
    return Key("p", "pause", partial(_ask_to_pause, console, console.ops.schedules.pause, keys, "schedule"), True)


def _ask_to_pause(console: Console, pause: Callable[..., object], names: Sequence[str], noun: str) -> None:
    """Asks for how long, and why. `pause` is the method of queues, types or schedules."""

    def accept(duration: str, reason: str) -> None:
        length = seconds(duration, "the duration", positive=True) if duration else None

        def work() -> str:
            for name in names:
                pause(name, reason=reason or None, duration=length)
            if length is None:
                return f"Paused {_subject(names, noun)} until it is resumed."
            end = console.vitals.clock(console.ops.reports.now() + timedelta(seconds=length))
            return f"Paused {_subject(names, noun)} for {brief(length)}, until {end} {console.vitals.zone_name}."

        console.perform(work)

    fields = [
        Field("for", example="such as 30m; leave it empty to pause until resumed"),
        Field("why", example="shown to others while it lasts"),
    ]
    console.prompt = Form([span("Pause "), span(_subject(names, noun), "accent")], fields, accept, "pause")


def _ask_to_resume(console: Console, keys: Sequence[str]) -> None:
    schedules = console.ops.schedules

    def resume(skip_missed: bool) -> None:
        _resume(console, partial(schedules.resume, skip_missed=skip_missed), keys, "schedule")

    def show(previews: list[ResumePreview]) -> None:
        body = [_catch_up(console, key, preview) for key, preview in zip(keys, previews, strict=True)]
        if len(body) > _MOST_PREVIEWED:
            total = sum(len(one.enqueues) for one in previews)
            body[_MOST_PREVIEWED:] = [[span(f"In all, catch-up enqueues {total:,}.")]]
        dialog.body = body
        dialog.keys = [Key("y", "resume", partial(resume, False))]
        if any(preview.enqueues for preview in previews):
            dialog.keys.append(Key("s", "resume and skip what was missed", partial(resume, True)))
        console.paint()

    def fail(error: object) -> None:
        dialog.body = [[span(error, "critical")]]
        console.paint()

    dialog = console.dialog = Dialog(f"Resume {_subject(keys, 'schedule')}?", [[span("Working out the catch-up…")]])
    console.in_background(lambda: [schedules.preview_resume(key) for key in keys], show, fail)


def _catch_up(console: Console, key: str, preview: ResumePreview) -> Line:
    vitals, runs = console.vitals, preview.enqueues
    line = [span(f"{key}: ", "strong")]
    if runs:
        times = " to ".join(dict.fromkeys(vitals.clock(moment) for moment in (runs[0], runs[-1])))
        line.append(
            span(f"catch-up will enqueue {counted(len(runs), 'job')}, for {times} {vitals.zone_name}. ", "warning")
        )
    else:
        line.append(span("catch-up will enqueue nothing. "))
    if preview.dropped:
        line.append(span(f"It drops {preview.dropped} missed run{'s' * (preview.dropped != 1)}. "))
    if preview.next_at == NEVER:
        return [*line, span("The next run is at the next boot.")]
    return [*line, span(f"The next run is at {vitals.clock(preview.next_at)} {vitals.zone_name}.")]
