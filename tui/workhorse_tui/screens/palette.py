"""The command palette: every action, screen, queue, schedule, batch, worker and job name, found by a few letters."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from workhorse.batches.records import batch_label
from workhorse.core.queues.records import Queue
from workhorse.model.errors import NotFound
from workhorse.model.filters import JobFilter
from workhorse.model.text import MAX_NAME, storable
from workhorse.model.values import as_id
from workhorse.schedules.records import Schedule
from workhorse_tui.actions.pausing import name_pause_key, queue_pause_key, schedule_pause_key
from workhorse_tui.interface import Console
from workhorse_tui.keys import Key, hint
from workhorse_tui.lines import Line, blank, cut, span, spread, tinted
from workhorse_tui.refresh import Feed
from workhorse_tui.screens.batches import batch_keys
from workhorse_tui.screens.jobs import Jobs
from workhorse_tui.screens.queues import queue_keys
from workhorse_tui.screens.remedies import cure
from workhorse_tui.screens.schedules import schedule_keys
from workhorse_tui.screens.workers import worker_keys
from workhorse_tui.widgets.prompt import Field, Prompt

_MOST_SHOWN = 8
_MOST_READ = 20
_MOST_WORDS = 4
_LONGEST_SUMMARY = 56
_OPPOSITES = {"pause": "resume", "retry": "cancel", "raise": "lower"}
_OPPOSITES |= {other: verb for verb, other in _OPPOSITES.items()}


def _act_of(key: Key) -> str:
    """Returns what a choice does, without what it does it to."""
    return key.label.rpartition(": ")[2].lower()


def _does_the_opposite(key: Key, words: Sequence[str]) -> bool:
    """Tells whether the words ask for the opposite, and only match a name or a summary, as "pause" does "paused"."""
    verb = _act_of(key).partition(" ")[0]
    own, other = (any(one.startswith(word) for word in words) for one in (verb, _OPPOSITES.get(verb, "")))
    return key.writes and other and not own


def _anew(pause: Key, is_paused: object) -> list[Key]:
    """Offers to give what is paused already another end or reason."""
    return [pause._replace(label="pause anew")] if is_paused else []


class Palette(Prompt):
    """Each choice is a `Key`, so it asks what that key asks. Queues and schedules are looked up as the text changes."""

    def __init__(self, console: Console, present: Sequence[Key]) -> None:
        super().__init__(Field(":", example="such as: pause mail, or an order's number"), self._run)
        self._console, self._present = console, present
        self._found = Feed(lambda: self._look_up(self.field.text), every=3)
        self._index = 0

    def feeds(self) -> list[Feed[Any]]:
        return [self._found]

    def hints(self) -> list[Key]:
        return [hint("enter", "do it"), hint("↑ ↓", "choose")]

    def insert(self, text: str) -> None:
        super().insert(text)
        self._found.restart()

    def edit(self, key: str) -> None:
        if step := {"down": 1, "tab": 1, "up": -1, "shift+tab": -1}.get(key):
            self._index = max(min(self._index + step, len(self._choices()) - 1), 0)
        else:
            super().edit(key)
            self._index = 0
            self._found.restart()

    def _look_up(self, text: str) -> list[Key]:
        """Returns the choices that need the database. Any of the words may be a part of a name."""
        console, ops = self._console, self._console.ops
        queues: dict[str, Queue] = {}
        schedules: dict[str, Schedule] = {}
        for word in text.split()[-_MOST_WORDS:] or [""]:
            queues |= {one.name: one for one in ops.queues.list(limit=_MOST_READ, match=word or None, cap=1)}
            schedules |= {one.key: one for one in ops.schedules.list(limit=_MOST_READ, match=word or None)}
        paused = ops.types.paused()
        choices: list[Key] = []
        for name, queue in queues.items():
            keys = [*queue_keys(console, [queue], queue), *_anew(queue_pause_key(console, {name: None}), queue.pause)]
            choices += self._about("queue", name, "Queues", name, keys)
        for key, schedule in schedules.items():
            anew = _anew(schedule_pause_key(console, {key: None}), schedule.pause)
            keys = [*schedule_keys(console, [schedule], schedule), *anew]
            choices += self._about("schedule", key, "Schedules", key, keys)
        for name in sorted({*paused, *(name for worker in console.vitals.workers for name in worker.job_names)}):
            anew = _anew(name_pause_key(console, {name: None}), name in paused)
            keys = [name_pause_key(console, {name: name in paused}), *anew]
            choices += self._about("job name", name, "Types", name, keys)
        for batch in ops.batches.list(limit=_MOST_READ, unfinished=True):
            label = batch_label(batch)
            choices.append(Key("", label, partial(console.go_to, "Batches", batch.id, str(batch.id))))
            choices += [key._replace(name="", label=f"{label}: {key.label}") for key in batch_keys(console, batch)]
        return choices

    def _about(self, noun: str, name: str, screen: str, row: object, keys: Sequence[Key]) -> Iterator[Key]:
        yield Key("", f"{noun} {name}", partial(self._console.go_to, screen, row, name))
        yield from (key._replace(name="", label=f"{noun} {name}: {key.label}") for key in keys if key.writes)

    def _at_hand(self) -> Iterator[Key]:
        console = self._console
        for worker in console.vitals.workers:
            yield from self._about("worker", worker.label, "Workers", worker.id, worker_keys(console, worker))
        for problem in console.vitals.problems[:_MOST_READ]:
            for key in cure(console, problem):
                yield key._replace(name="", label=f"{cut(problem.summary, _LONGEST_SUMMARY)}: {key.label}")

    def _choices(self) -> list[Key]:
        words, may_write = self.field.text.lower().split(), not self._console.session.read_only

        def distance(key: Key) -> tuple[bool, int, int, int]:
            """Ranks whole words first and then their beginnings, so that "mail" comes before "mailing"."""
            own = key.label.lower().replace(":", " ").split()
            within = sum(not any(one.startswith(word) for one in own) for word in words)
            unsaid = {*_act_of(key).split()} - {*words} if key.writes else ()
            return own != words, within, len({*words} - {*own}), len(unsaid)

        every = [*self._present, *(self._found.value or ()), *self._at_hand()]
        fitting = [key for key in every if all(word in key.label.lower() for word in words)]
        allowed = [key for key in fitting if (may_write or not key.writes) and not _does_the_opposite(key, words)]
        ranked = sorted(allowed, key=distance)
        if len(words) != 1:
            return ranked
        text = self.field.text
        find = Key("", f"find jobs with {text} as their id or in an argument", partial(self._find_jobs, text))
        return [find, *ranked] if as_id(text) is not None else [*ranked, find]

    def _find_jobs(self, text: str) -> None:
        self._console.open(Jobs(self._console, JobFilter(about=storable(text, MAX_NAME))))

    def _run(self, text: str) -> None:
        if self._found.value is None and not any(key.label.lower() == text.lower() for key in self._present):
            self._console.before_next_key(partial(self._look_up, text), self._run_with)
        elif choices := self._choices():
            self._console.run_key(choices[min(self._index, len(choices) - 1)])
        else:
            raise NotFound("Nothing matches.")

    def _run_with(self, found: list[Key]) -> None:
        self._found.store(found)
        if self._choices():
            self._run(self.field.text)
        else:
            self._console.prompt = self

    def body(self, width: int) -> list[Line]:
        choices, top = self._choices(), max(self._index - _MOST_SHOWN + 1, 0)
        lines = []
        for n, key in enumerate(choices[top : top + _MOST_SHOWN], top):
            label = [span(" > " if n == self._index else "   ", "key"), span(key.label)]
            line = spread(label, [blank(), span(key.name, "key"), blank()], width)
            lines.append(tinted(line, "cursor") if n == self._index else line)
        nothing = "Looking…" if self._found.value is None else "Nothing matches."
        return [*(lines or [[blank(3), span(nothing, "muted")]]), self.field.line(width)]
