"""Looking at schedules, and steering them. Only `set` needs the application's code."""

import builtins
import socket
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, TypeAlias, Unpack

from workhorse.batches.block import filling
from workhorse.core import action_log
from workhorse.core.liveness import worker_rows
from workhorse.core.liveness.records import WorkerInfo
from workhorse.db.connection import Connection
from workhorse.declaring import declare_job
from workhorse.history.records import Run
from workhorse.model.errors import InvalidInput, NotFound, Refused
from workhorse.model.records import Count, Enqueued
from workhorse.model.text import checked_name
from workhorse.model.times import Duration, aware, from_micros
from workhorse.ops.base import Operations, checked_limit, current_actor, pause_terms
from workhorse.ops.link import Link
from workhorse.registry import Registry
from workhorse.schedules import catch_up, make_ups, notable, past_runs, retirement, run_time, runs, schedule_rows
from workhorse.schedules.catch_up import Position
from workhorse.schedules.declaration import ScheduleOptions, name_on_host
from workhorse.schedules.records import ResumePreview, Schedule
from workhorse.schedules.schedule_rows import LockedSchedule
from workhorse.tables import rows
from workhorse.transactions.destinations import Destination

MOST_IN_A_RANGE = 1_000

_Change: TypeAlias = Callable[[Connection], bool | Refused]


class Schedules(Operations):
    """Lists, pauses and runs schedules, and sets them at run time. Only `set` needs the application's code."""

    def __init__(self, link: Link, registry: Registry) -> None:
        super().__init__(link.store, link.announce)
        self._link, self._registry = link, registry

    def set(
        self,
        key: str,
        job: str | Callable[..., Any],
        *,
        params: Mapping[str, Any] | None = None,
        session: Any = None,
        **options: Unpack[ScheduleOptions],
    ) -> None:
        """Creates or changes a schedule that no code declares. Like an enqueue, it follows the caller's transaction."""
        self._change(self._setting(key, job, params, options), session)

    async def set_async(
        self,
        key: str,
        job: str | Callable[..., Any],
        *,
        params: Mapping[str, Any] | None = None,
        session: Any = None,
        **options: Unpack[ScheduleOptions],
    ) -> None:
        """Like `set`, without blocking the event loop. `session=` may be an AsyncSession or AsyncConnection."""
        await self._change_async(self._setting(key, job, params, options), session)

    def remove(self, key: str, *, session: Any = None) -> bool:
        """Deletes a schedule that `set` has made, and returns whether there was one. Its jobs stay."""
        return self._change(partial(run_time.remove, key=self._own_key(key)), session)

    async def remove_async(self, key: str, *, session: Any = None) -> bool:
        """Like `remove`, without blocking the event loop."""
        return await self._change_async(partial(run_time.remove, key=self._own_key(key)), session)

    def set_time(
        self, key: str, *, cron: str | None = None, every: Duration | None = None, timezone: str | None = None
    ) -> None:
        """Changes when a schedule that `set` has made runs. What is not given stays as it is."""
        self._store.write(run_time.set_time, self._key(key), cron, every, timezone, current_actor())

    def _setting(
        self, key: str, job: str | Callable[..., Any], params: Mapping[str, Any] | None, options: ScheduleOptions
    ) -> _Change:
        key = self._own_key(key)
        try:
            new = run_time.checked(declare_job(self._registry, job, params, options), options)
        except (InvalidInput, NotFound) as error:
            raise type(error)(f"schedule {key!r}: {error}") from None
        return partial(run_time.put, key=key, new=new)

    def _own_key(self, key: str) -> str:
        if checked_name(key, "a schedule's key") in self._registry.schedules:
            raise run_time.is_declared(key)
        return key

    def _change(self, change: _Change, session: Any) -> bool:
        destination = self._destination(session)
        destination.refuse_if_async()
        return _unless_refused(destination.change(change))

    async def _change_async(self, change: _Change, session: Any) -> bool:
        destination = self._destination(session)
        return _unless_refused(await destination.call_async(partial(destination.change, change)))

    def _destination(self, session: Any) -> Destination:
        destination, block = self._link.destination(session), filling.get()
        if block and session is None and block.is_open_in(destination.store):
            return block.destination(destination, as_member=False)  # On SQLite, the block holds the write lock.
        return destination

    def get(self, key: str) -> Schedule:
        """Returns one schedule. Raises `NotFound` if there is none."""
        return self._store.read(schedule_rows.get, self._key(key))

    def list(
        self, *, limit: int | None = None, after: str | None = None, match: str | None = None
    ) -> builtins.list[Schedule]:
        """Returns the schedules by key. `after` is the last key of the previous page; `match` is any part of a key."""
        return self._store.read(schedule_rows.page, after, checked_limit(limit), match)

    def notable(self, *, others: int = 100, match: str | None = None) -> builtins.list[Schedule]:
        """Returns the declared schedules, and of those set at run time some that may need attention and `others` more.

        Unlike `list`, it takes no longer however many were set.
        """
        return self._store.read(notable.read, others=checked_limit(others), match=match)

    def applications(self, keys: Iterable[str]) -> dict[str, str | None]:
        """Returns, by key, the name of the application that declares each schedule, or None if it has no name."""
        return self._store.read(retirement.owner_names, {checked_name(key, "a schedule's key") for key in keys})

    def pause(self, key: str, reason: str | None = None, *, duration: Duration | None = None) -> None:
        """Keeps further occurrences from becoming jobs. A job that exists already still runs.

        With `duration`, the pause ends by itself, and `catch_up` decides about what passed meanwhile.
        """
        self._store.write(runs.pause, self._key(key), *pause_terms(reason, duration))

    def preview_resume(self, key: str) -> ResumePreview:
        """Returns what would be enqueued and dropped if the schedule went on now."""
        key = self._key(key)

        def read(conn: Connection) -> ResumePreview:
            plan = schedule_rows.read(conn, key).plan(conn, from_micros(rows.now(conn)))
            dropped = Count.up_to(len(plan.dropped), catch_up.MOST_COUNTED - 1)
            return ResumePreview(plan.run, dropped, plan.position.next_at)

        return self._store.read(read)

    def resume(self, key: str, *, skip_missed: bool = False) -> None:
        """Ends the pause. `catch_up` decides about what passed meanwhile, unless `skip_missed` drops it all.

        It also brings back a schedule that advanced while the database's clock was ahead.
        """
        self._store.write(runs.resume, self._key(key), current_actor(), skip_missed)

    def past_runs(self, key: str, *, limit: int | None = None) -> builtins.list[Run]:
        """Returns its runs and missed occurrences of the last 30 days, newest first. They outlive their jobs."""
        schedule = self.get(key)
        found = self._store.read(past_runs.latest, schedule.key, checked_limit(limit))
        return past_runs.with_jitter(found, schedule.declaration)

    def run(self, key: str, *, occurrence: datetime | None = None) -> Enqueued:
        """Enqueues a run now: for a past `occurrence`, or else for one that is overdue, if there is one."""
        if occurrence is not None:
            return self.run_range(key, aware(occurrence, "occurrence"), occurrence)[0]
        receipt = self._store.write(runs.run_now, self._key(key), current_actor())
        self._announce()
        return receipt

    def run_range(self, key: str, first: datetime, last: datetime) -> tuple[Enqueued, int]:
        """Runs the past occurrences from `first` to `last`, one at a time. Returns the first job, and their number."""
        times = aware(first, "first"), aware(last, "last")
        started = self._store.write(_run_range, self._key(key), *times, current_actor())
        self._announce()
        return started

    def forget(self, key: str) -> None:
        """Deletes a schedule that is no longer declared, or was set at run time. Its jobs stay."""
        key = self._key(key)

        def delete(conn: Connection) -> None:
            for worker in worker_rows.listing(conn):
                if worker.state == "running" and key in worker.schedules:
                    raise Refused(f"worker {worker.label} declares schedule {key!r}: remove it there, or pause it")
            schedule_rows.forget(conn, key)
            action_log.add(conn, current_actor(), "forget", f"schedule {key}")

        self._store.write(delete)

    def _key(self, given: str) -> str:
        """The key of a `per_host` command, as the settings file has it, stands for this host's schedule."""
        here = name_on_host(checked_name(given, "a schedule's key"), socket.gethostname())
        return here if self._store.read(schedule_rows.existing, [given, here]) == {here} else given


def _unless_refused(outcome: bool | Refused) -> bool:
    if isinstance(outcome, Refused):
        raise outcome
    return outcome


def is_undeclared(schedule: Schedule, workers: Iterable[WorkerInfo]) -> bool:
    """Workers run, and none declares it. While none runs, nobody can tell."""
    running = [worker for worker in workers if worker.state == "running"]
    return bool(running) and not (schedule.set_at_run_time or any(schedule.key in one.schedules for one in running))


def _run_range(conn: Connection, key: str, first: datetime, last: datetime, actor: str) -> tuple[Enqueued, int]:
    """Enqueues the first occurrence in a range, and owes the others. Returns that job, and how many there are."""
    schedule, now = schedule_rows.lock_one(conn, key), from_micros(rows.now(conn))
    runs.refuse_if_unable(conn, schedule)
    wanted = _real_occurrences(conn, schedule, first, last, now)
    if len(wanted) > 1 and schedule.is_paused(now):
        raise Refused(f"schedule {key!r} is paused, which holds back a range of runs: resume it first")
    if len(wanted) > 1 and (owed := make_ups.get(conn, [key]).get(key)):
        raise Refused(f"schedule {key!r} has {len(owed.occurrences)} more of an earlier range to run: wait for them")
    # Those that are still due must not become jobs a second time.
    position = schedule.position
    spent = sorted({*position.spent, *(one for one in wanted if one >= position.next_at)})
    carried = tuple(one for one in position.carried if one not in wanted)
    schedule.save(conn, Position(position.next_at, carried, tuple(spent)))
    receipt = runs.make_up(conn, schedule, wanted[0], wanted[0], now)
    if len(wanted) > 1:
        make_ups.save(conn, key, make_ups.Owed(wanted[1:], wanted[0]))
    times = " to ".join(one.isoformat() for one in sorted({wanted[0], wanted[-1]}))
    action_log.add(conn, actor, "run", f"schedule {key}", f"job {receipt.id}, for {times}")
    return receipt, len(wanted)


def _real_occurrences(
    conn: Connection, schedule: LockedSchedule, first: datetime, last: datetime, now: datetime
) -> list[datetime]:
    """Returns those of its expression, or else those in its history: an `every` has no others."""
    key, declared = schedule.key, schedule.declaration
    if first > last:
        raise InvalidInput(f"the range ends at {last.isoformat()}, before it begins")
    if first > now:
        raise InvalidInput(f"{first.isoformat()} has not come yet: only a past occurrence can be run")
    found = catch_up.between(declared, first, min(last, now), MOST_IN_A_RANGE + 1)
    found = found or past_runs.occurrences(conn, key, first, last, MOST_IN_A_RANGE + 1)
    found = found or [one for one in [schedule.position.due_at] if first <= one <= min(last, now)]
    if len(found) > MOST_IN_A_RANGE:
        raise InvalidInput(f"schedule {key!r} has more than {MOST_IN_A_RANGE:,} occurrences in that range: narrow it")
    if not found:
        when = f"at {first.isoformat()}" if first == last else f"from {first.isoformat()} to {last.isoformat()}"
        hint = f"; the one before is {declared.calendar.before(first).isoformat()}" if declared.calendar else ""
        raise InvalidInput(f"schedule {key!r} ({declared.expression}) has no occurrence {when}{hint}")
    return found
