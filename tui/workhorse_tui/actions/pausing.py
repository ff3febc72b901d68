"""Pausing and resuming queues and schedules."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from workhorse.model.records import ResumePreview
from workhorse.model.text import counted
from workhorse.model.times import brief, seconds
from workhorse.schedules.catch_up import NEVER
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key
from workhorse_tui.lines import Line, span
from workhorse_tui.widgets.dialog import Dialog
from workhorse_tui.widgets.prompt import Field, Form

_MOST_PREVIEWED = 4


def _for_each(console: Console, act: Callable[[str], object], names: Sequence[str], noun: str, did: str) -> None:
    def work() -> str:
        for name in names:
            act(name)
        return f"{did} {_subject(names, noun)}."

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
    label, act, did = ("resume", queues.resume, "Resumed") if are_paused else ("pause", queues.pause, "Paused")
    return Key("p", label, partial(_for_each, console, act, names, "queue", did), writes=True)


def name_pause_key(console: Console, is_paused: Mapping[str, object]) -> Key:
    types, (names, are_paused) = console.ops.types, _to_toggle(is_paused)
    label, act, did = ("resume", types.resume, "Resumed") if are_paused else ("pause", types.pause, "Paused")
    return Key("p", label, partial(_for_each, console, act, names, "job name", did), writes=True)


def schedule_pause_key(console: Console, is_paused: Mapping[str, object]) -> Key:
    keys, are_paused = _to_toggle(is_paused)
    if are_paused:
        return Key("p", "resume", partial(_ask_to_resume, console, keys), writes=True)
    return Key("p", "pause", partial(_for_each, console, console.ops.schedules.pause, keys, "schedule", "Paused"), True)


def timed_pause_key(console: Console, pause: Callable[..., object], names: Sequence[str], noun: str) -> Key:
    """Returns the key that asks how long to pause for, and why. `pause` is the method of queues, types or schedules."""

    def accept(duration: str, reason: str) -> None:
        length = seconds(duration, "the duration", positive=True) if duration.strip() else None
        did = "Paused" if length is None else f"For {brief(length)}, paused"
        _for_each(console, partial(pause, reason=reason, duration=length), names, noun, did)

    def ask() -> None:
        fields = [
            Field("for", example="such as 30m; empty for until it is resumed"),
            Field("why", example="shown to others while it lasts"),
        ]
        console.prompt = Form([span("Pause "), span(_subject(names, noun), "accent")], fields, accept)

    return Key("P", "pause for a while", ask, writes=True, in_bar=False)


def _ask_to_resume(console: Console, keys: Sequence[str]) -> None:
    schedules = console.ops.schedules

    def resume(skip_missed: bool) -> None:
        _for_each(console, partial(schedules.resume, skip_missed=skip_missed), keys, "schedule", "Resumed")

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
