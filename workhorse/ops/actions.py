"""Undoing an entry of the action log."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sqlalchemy import select

from workhorse.core import action_log, job_queries
from workhorse.core.queues.settle import load_settings
from workhorse.db.connection import Connection, batches
from workhorse.limits import steering
from workhorse.model.errors import NotFound, Refused
from workhorse.model.records import Action, Count, Pause, Preview
from workhorse.model.states import WAITING, state_of
from workhorse.model.text import checked_number, counted
from workhorse.model.times import from_micros
from workhorse.model.undo_notes import Cancelled, Moved, Note, Place, Row, Setting
from workhorse.ops import job_actions, moving, restoring
from workhorse.ops.base import Operations, current_actor
from workhorse.problems.remedies import some
from workhorse.schedules import runs, schedule_rows
from workhorse.tables import rows, schema

UNDOABLE = ("cancel", "move", "pause", "resume", "set", "unset")
_SUBJECTS = {"queue": "queue", "override": "queue", "name": "job name", "schedule": "schedule"}


class Undone(NamedTuple):
    """What an undo has done."""

    summary: str
    """The outcome in words, such as "12 jobs restored"."""
    changed: int
    """How many jobs it has put back."""
    skipped: int
    """How many jobs it could not put back."""
    first_refusal: str | None
    """Why it could not put back the first of those."""


class Actions(Operations):
    """Undoes entries of the action log. The log itself is `app.reports.actions()`."""

    def get(self, id: int) -> Action:
        """Returns one entry. Raises `NotFound` if there is none."""
        return self._store.read(_get, id)

    def preview_undo(self, id: int) -> Preview:
        """Returns what `undo` would do now. Raises `Refused`, with the reason, if it can do nothing."""
        entry, note_ids = self._store.read(_undoable, id)
        survey = _Survey()
        for note_id in note_ids:
            self._store.read(survey.add, entry, note_id)
        return self._store.read(survey.preview, entry)

    def undo(self, id: int, *, progress: Callable[[int], object] | None = None) -> Undone:
        """Puts back the jobs that an action cancelled or moved, or the pause or limits that it replaced.

        What has changed since is left alone. It works in short transactions, and goes on where it was stopped if it
        is called again. `progress` gets the number of jobs restored so far.
        """
        entry, note_ids = self._store.read(_undoable, id)
        result, actor = Undone("nothing was left to undo", 0, 0, None), current_actor()
        own_entry: int | None = None

        def act(conn: Connection, note_id: int) -> tuple[Undone, int | None]:
            """Undoes one note. Its transaction may be repeated, so it returns the new totals and assigns none."""
            action_log.get(conn, entry.id, locks=True)  # Two operators who undo it at once take turns.
            if (note := action_log.read_note(conn, note_id)) is None:
                return result, own_entry
            totals = _undo(conn, entry, note, result)
            own = own_entry or action_log.add(conn, actor, "undo", f"action {entry.id}: {entry.action} {entry.target}")
            action_log.amend(conn, own, totals.summary)
            action_log.mark_undone(conn, entry.id, note_id, own)
            return totals, own

        for note_id in note_ids:
            result, own_entry = self._store.write(act, note_id)
            self._announce()
            if progress:
                progress(result.changed)
        return result


def _get(conn: Connection, id: int) -> Action:
    if entry := action_log.get(conn, checked_number(id, "an action's id", 0, job_queries.LARGEST_ID)):
        return entry
    raise NotFound(f"there is no action {id}")


def _refusal(entry: Action, why: object) -> Refused:
    return Refused(f"cannot undo action {entry.id}: {why}")


def _undoable(conn: Connection, id: int) -> tuple[Action, list[int]]:
    entry = _get(conn, id)
    if note_ids := action_log.note_ids(conn, entry.id):
        return entry, note_ids
    if entry.undone_by:
        raise _refusal(entry, f"action {entry.undone_by} has undone it already")
    if entry.action not in UNDOABLE:
        raise _refusal(entry, "only a cancel, a move, a pause, a resume or a change of limits can be undone")
    if entry.target.startswith("batch "):
        raise _refusal(entry, "a cancelled batch stays so; its jobs can be retried")
    raise _refusal(entry, "it has left no note of what it replaced")


def _undo(conn: Connection, entry: Action, note: Note, before: Undone) -> Undone:
    if isinstance(note, Setting):
        summary = _effect(conn, entry, note)
        try:
            (runs.put_back_pause if note.kind == "schedule" else steering.put_back)(conn, note)
        except Refused as why:
            raise _refusal(entry, why) from None
        return before._replace(summary=summary)
    if isinstance(note, Cancelled):
        refusals, did = restoring.restore(conn, note), "restored"
    else:
        moves, did = moving.move_back(conn, note), "moved back"
        others = {one.id for one in note.jobs} - {one.id for one in moves.done}
        refusals = dict.fromkeys(sorted(others), "it has run or changed since") | moves.refusals
    changed = before.changed + len(note.jobs) - len(refusals)
    first = before.first_refusal or next((f"job {id}: {why}" for id, why in refusals.items()), None)
    return Undone(f"{counted(changed, 'job')} {did}", changed, before.skipped + len(refusals), first)


def _effect(conn: Connection, entry: Action, note: Setting) -> str:
    """Says how the pause or the limits are after the undo."""
    now, subject = rows.now(conn), f"{_SUBJECTS[note.kind]} {note.name}"
    try:
        before = note.to_put_back(_present(conn, note), now)
    except (Refused, NotFound) as why:
        raise _refusal(entry, why) from None
    if note.kind == "override":
        return f"{subject} is back at {steering.in_words(before['changes']) if before else 'its declared limits'}"
    if before is None:
        return f"{subject} is no longer paused"
    at, until = from_micros(before["paused_at"]), rows.instant(before["paused_until"])
    pause = Pause(before["paused_by"], at, before["pause_reason"], until)
    return f"{subject} is again {pause.in_words(from_micros(now))}"


def _present(conn: Connection, note: Setting) -> Row | None:
    if note.kind == "schedule":
        return runs.stored_pause(schedule_rows.read(conn, note.name))
    return steering.read(conn, steering.CONTROLS[note.kind], note.name)


class _Survey:
    """Reads an entry's notes one by one, and compares them with how things are now."""

    def __init__(self) -> None:
        self._effect = ""
        self._names, self._states, self._left = Counter[str](), Counter[str](), Counter[str]()
        self._batches: set[int] = set()
        self._freed_queues: set[str] = set()
        self._has_keys = False

    def add(self, conn: Connection, entry: Action, note_id: int) -> None:
        note = action_log.read_note(conn, note_id)
        if isinstance(note, Setting):
            self._effect = _effect(conn, entry, note)
        elif isinstance(note, Moved):
            present = {one.id: one for one in job_actions.read(conn, [one.id for one in note.jobs])}
            for moved in note.jobs:
                one = present.get(moved.id)
                if one and one.phase in WAITING and Place(one.name, one.queue, one.priority) == moved.after:
                    self._names[one.name] += 1
                else:
                    self._left["it has run or changed since"] += 1
        elif note:
            pairs, refusals = restoring.sort_out(conn, note, job_actions.read(conn, [one.id for one in note.jobs]))
            self._left.update(refusals.values())
            self._names.update(one.name for one, _ in pairs)
            self._states.update(state_of(was.phase) for _, was in pairs)
            self._batches.update(one.batch_id for one, _ in pairs if one.batch_id and one.member_status)
            self._freed_queues.update(str(one.queue) for one, was in pairs if was.held_its_queue)
            self._has_keys |= any(one.unique_key or one.debounce_key or one.schedule for one, _ in pairs)

    def preview(self, conn: Connection, entry: Action) -> Preview:
        if not (self._effect or self._names):
            why = next(iter(self._left), "it has just been undone")
            raise _refusal(entry, why if self._left.total() <= 1 else f"no job can be put back; of the first, {why}")
        total = Count.up_to(self._names.total(), None)
        return Preview(total, dict(self._names.most_common()), list(self._consequences(conn, entry)))

    def _consequences(self, conn: Connection, entry: Action) -> Iterator[str]:
        if self._effect:
            yield f"Afterwards, {self._effect}."
            if entry.action == "resume":
                yield "What has started or been skipped since the resume cannot be undone."
        elif self._states:
            states = " and ".join(f"{count:,} to {state}" for state, count in self._states.most_common())
            yield f"Each goes back to how it was: {states}."
        else:
            yield "Each goes back to the queue, priority and name that it had."
        for why, count in self._left.items():
            yield f"{counted(count, 'job')} cannot be put back: {why if count == 1 else _plural(why)}."
        if self._has_keys:
            yield "A job stays cancelled if another has taken its key, or its place in its schedule."
        batch = schema.batches.c
        started = select(batch.then_name).where(batch.then_id.is_not(None))
        parts = batches(sorted(self._batches))
        if thens := {name for part in parts for name in conn.execute(started.where(batch.id.in_(part))).scalars()}:
            yield f"Their batch has ended and enqueued {some(sorted(thens))}. That cannot be undone."
        settings = load_settings(conn)
        if queues := sorted(queue for queue in self._freed_queues if settings.rule(queue).ordered):
            yield f"What has started meanwhile in ordered queue {some(queues)} cannot be undone."


def _plural(why: str) -> str:
    return why.replace("it has", "they have").replace("it was", "they were").replace("its ", "their ")
