"""Looking at jobs, and changing them."""

import builtins
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import msgspec

from workhorse.arguments import edits
from workhorse.core import action_log, job_queries, job_search
from workhorse.core.liveness import worker_rows
from workhorse.db.connection import BATCH, Connection
from workhorse.model import public_ids
from workhorse.model.definitions import COMMAND_PREFIX, JobDefinition
from workhorse.model.errors import InvalidInput, NotFound, Refused
from workhorse.model.filters import FilterOptions, JobFilter
from workhorse.model.records import Count, Job, JobDetail, Preview, SearchStep
from workhorse.model.states import CANCELLED, EXPIRED, FAILED, FINISHED, HELD, READY, state_of
from workhorse.model.text import checked_number, counted, refuse_unknown
from workhorse.model.times import Duration, from_micros, seconds
from workhorse.model.undo_notes import Moved
from workhorse.ops import job_actions, moving, previews, restoring
from workhorse.ops.base import Operations, checked_limit, current_actor
from workhorse.ops.job_actions import APPLIES_TO
from workhorse.ops.job_actions import Verb as Verb
from workhorse.ops.moving import Move as Move
from workhorse.problems.diagnosis import SystemView, explain_job
from workhorse.results import result_rows
from workhorse.stacks import live_stacks
from workhorse.stacks.records import Stack
from workhorse.tables import rows
from workhorse.tables.store import Store

# With no state in the filter: succeeded jobs are not run again, running ones not stopped, waiting ones not deleted.
_BY_DEFAULT: dict[Verb, tuple[str, ...]] = {
    "reset": (FAILED, EXPIRED, CANCELLED),
    "fail": HELD,
    "cancel": JobFilter(states=("waiting",)).phases,
    "delete": FINISHED,
}


class BulkResult(NamedTuple):
    """What an action on many jobs has done."""

    changed: int
    """How many jobs it has changed."""
    skipped: int
    """How many jobs it could not change."""
    first_refusal: str | None
    """Why it could not change the first of those."""
    action_id: int | None = None
    """Its entry in the action log, if it has changed anything."""


class Jobs(Operations):
    """Lists, searches and changes jobs. Filters are keywords (`state="failed", queue="mail"`) or a `JobFilter`.

    An id is a job's number, or as a text its public id. An action also takes a `Job`, and is then refused if the job
    has changed since it was read.
    """

    def __init__(
        self, store: Store, announce: Callable[[], None], definitions: Mapping[str, JobDefinition] | None = None
    ) -> None:
        super().__init__(store, announce)
        self._definitions = definitions or {}

    def get(self, id: int | str) -> Job:
        """Returns the job with its result and progress. Raises `NotFound` if there is none."""
        return self._store.read(lambda conn: result_rows.add_to(conn, _get(conn, id)))

    def detail(self, id: int | str, *, limit: int | None = None) -> JobDetail:
        """Returns the job with its attempts, log and children, and why it waits. `limit` bounds the attempts."""

        def read(conn: Connection) -> JobDetail:
            job, view = result_rows.add_to(conn, _get(conn, id)), SystemView(conn)
            history = job_queries.history(conn, job.id, checked_limit(limit))
            return JobDetail(
                job, history, explain_job(view, job, history), view.now, job_queries.children(conn, job.id)
            )

        return self._store.read(read)

    def stack(self, id: int | str | Job, timeout: Duration = 5, *, abandoned: bool = False) -> Stack:
        """Asks the job's worker, on any host, where its code is now. Raises `Refused` with the reason if it cannot.

        A thread that goes on after its job was reset or failed has a stack too. If the job runs again meanwhile,
        `abandoned` chooses that thread. Given a `Job`, it answers only for the attempt that this record shows.
        """
        wait = seconds(timeout, "timeout", positive=True)
        job = id if isinstance(id, Job) else self._store.read(_get, id)
        return live_stacks.fetch(self._store, job, wait, abandoned=abandoned)

    def list(
        self,
        where: JobFilter | None = None,
        *,
        limit: int | None = None,
        after: Job | None = None,
        **filters: Unpack[FilterOptions],
    ) -> builtins.list[Job]:
        """Returns the jobs that match: all of them, unless there is a `limit`.

        The newest come first. With a filter by state, queue or batch, running jobs come first, then waiting ones in
        their order, then finished ones. `after` is the last job of the previous page.
        """
        return self._store.read(job_queries.page, _narrowed(where, filters), checked_limit(limit), after)

    def search(
        self, where: JobFilter | None = None, *, after: Job | None = None, **filters: Unpack[FilterOptions]
    ) -> Iterator[SearchStep]:
        """Looks through all jobs in short steps, the newest first, for a filter that no index serves.

        The server works only while the next step is asked for. The job whose id is the filter's `about` comes first.
        """
        where, store = _narrowed(where, filters), self._store
        meant = store.read(job_search.by_id, where)
        oldest = store.read(job_search.oldest_id)
        first = newest = store.read(job_search.newest_id, after.id if after and after.id not in _ids(meant) else None)
        found = [] if after else meant
        while first is not None and newest is not None:
            matches, first = store.read(job_search.step, where, first)
            done = 1.0 if first is None else (newest - first) / (max(newest - oldest, newest - first) + 1)
            yield SearchStep(found + [one for one in matches if one.id not in _ids(meant)], done)
            found = []

    def count(
        self, where: JobFilter | None = None, *, cap: int | None = None, **filters: Unpack[FilterOptions]
    ) -> Count:
        """Returns how many jobs match. With `cap` it stops counting there, which is quicker."""
        return self._store.read(job_queries.count, _narrowed(where, filters), cap)

    def reset(self, job: int | str | Job, *, force: bool = False) -> Job:
        """Lets a job wait again, in its old place. A locked or started one needs `force`: its worker may be alive."""
        return self._act_on_one("reset", job, force)

    def fail(self, job: int | str | Job) -> Job:
        """Marks a locked or started job as failed, with no retry."""
        return self._act_on_one("fail", job)

    def cancel(self, job: int | str | Job) -> Job:
        """Cancels a job. A started one is asked to stop, and stays started until it does."""
        return self._act_on_one("cancel", job)

    def delete(self, job: int | str | Job) -> Job:
        """Deletes a job with its history, and returns it as it was."""
        return self._act_on_one("delete", job)

    def rerun(
        self,
        job: int | str | Job,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        queue: str | None = None,
        priority: int | None = None,
    ) -> Job:
        """Runs a job again as a new one, which it returns. The old one is cancelled, unless it has succeeded.

        The new one has all the options of the old, and takes its place in a batch.
        `arguments` has JSON values for those that change; a masked value stays as it is. The queue "-" is none.
        """
        changes = edits.parse(arguments)
        options = {name: value for name, value in (("queue", queue), ("priority", priority)) if value is not None}

        def act(conn: Connection) -> Job:
            before, actor = _get(conn, getattr(job, "id", job)), current_actor()
            id = before.id
            job_actions.lock_key_for_rerun(conn, before)
            _lock_as_shown(conn, id, job)
            stored, changed = edits.edited(job_queries.stored_arguments(conn, id) or "", changes)
            if definition := self._definitions.get(before.name):
                definition.codec.call(lambda *args, **kwargs: None, stored)
            else:
                _refuse_unknown_arguments(conn, before.name, changed)
            try:
                new_id = job_actions.rerun(conn, id, stored, options, actor)
            except Refused as why:
                raise Refused(f"cannot rerun job {id}: {why}") from None
            # The log names the arguments, and leaves out their values, which may be secret.
            what = ", ".join([*changed, *(f"{name} to {value}" for name, value in options.items())])
            detail = f"was {before.state}; as job {new_id}" + (f"; changed {what}" if what else "")
            action_log.add(conn, actor, "rerun", f"job {id} {before.name}", detail)
            return _get(conn, new_id)

        new = self._store.write(act)
        self._announce()
        return new

    def count_affected(self, verb: Verb, where: JobFilter, *, force: bool = False, cap: int | None = None) -> Count:
        """Returns how many jobs `apply` would look at."""
        return self._store.read(job_queries.count, where, cap, _phases(verb, where, force))

    def preview(self, action: Verb | Move, where: JobFilter, *, force: bool = False, cap: int | None = None) -> Preview:
        """Returns what `apply` with this verb, or `move` to this place, would touch, and what would follow from it."""
        phases = moving.phases_of(where) if isinstance(action, Move) else _phases(action, where, force)
        return self._store.read(previews.preview, action, where, phases, cap)

    def move(
        self,
        where: JobFilter,
        *,
        queue: str | None = None,
        priority: int | None = None,
        name: str | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> BulkResult:
        """Gives all waiting jobs that match now another queue, priority or name, in short transactions.

        The queue "-" is none. A job is not renamed if an unfinished one of the new name has its key.
        """
        to, where, who = Move(queue=queue, priority=priority, name=name), _narrowed(where, {}), current_actor()
        now = from_micros(self._store.read(rows.now))
        where = msgspec.structs.replace(where, created_before=where.created_before or now)
        result = BulkResult(0, 0, None)

        def act(conn: Connection, ids: builtins.list[int]) -> BulkResult:
            done, refusals = moving.move(conn, ids, lambda _, place: to.place_for(place))
            totals = _logged(conn, result, len(done), refusals, who, "move", where, f" to {to}")
            if done and totals.action_id:
                action_log.add_note(conn, totals.action_id, Moved(done))
            return totals

        for ids in moving.matching_ids(self._store, where):
            result = self._store.write(act, ids)
            self._announce()
            if progress:
                progress(result.changed + result.skipped)
        return result

    def apply(
        self, verb: Verb, where: JobFilter, *, force: bool = False, progress: Callable[[int], object] | None = None
    ) -> BulkResult:
        """Resets, fails, cancels or deletes all jobs that match now, in short transactions.

        With no state in the filter, "reset" takes the failed, expired and cancelled jobs, "fail" the running ones,
        "cancel" the waiting ones and "delete" the finished ones. `force` lets "reset" take running jobs too. `progress`
        is called with the number handled so far.
        """
        now, phases = self._store.read(rows.now), _phases(verb, where, force)
        began = from_micros(now)
        where = msgspec.structs.replace(where, created_before=where.created_before or began)
        # A job that is reset and fails again must not come round a second time.
        finished = msgspec.structs.replace(where, finished_before=where.finished_before or began)
        who, result = current_actor(), BulkResult(0, 0, None)

        def still_matches(target: job_actions.LockedJob, phase: str) -> bool:
            # A job that has started since was not running then. This very action may have reset it, or freed its queue.
            is_new = phase in HELD and (target.locked_at or 0) > now and READY not in phases
            return state_of(target.phase) == state_of(phase) and not is_new

        def act(conn: Connection, ids: builtins.list[int], phase: str) -> BulkResult:
            """Acts on one batch. Its transaction may be repeated, so it returns the new totals and assigns none."""
            targets = [target for target in job_actions.lock(conn, ids) if still_matches(target, phase)]
            refusals = job_actions.apply(conn, verb, targets, who, force=force)
            changed = [target for target in targets if target.id not in refusals]
            totals = _logged(conn, result, len(changed), refusals, who, verb, where)
            if verb == "cancel" and totals.action_id:
                restoring.note_cancel(conn, totals.action_id, changed)
            return totals

        for phase in phases:
            scope, key = finished if phase in FINISHED else where, None
            while keys := self._store.read(job_queries.keys, scope, phase, key, BATCH):
                key = keys[-1]
                result = self._store.write(act, [id for _, id in keys], phase)
                self._announce()
                if progress:
                    progress(result.changed + result.skipped)
        return result

    def _act_on_one(self, verb: Verb, shown: int | str | Job, force: bool = False) -> Job:
        def act(conn: Connection) -> Job:
            before, actor = _get(conn, getattr(shown, "id", shown)), current_actor()
            id = before.id
            targets = _lock_as_shown(conn, id, shown)
            for why in job_actions.apply(conn, verb, targets, actor, force=force).values():
                raise Refused(f"cannot {verb} job {id}: {why}")
            was = f"was {before.state}" + (f", held by {before.owner}" if before.phase in HELD else "")
            entry = action_log.add(conn, actor, verb, f"job {id} {before.name}", was)
            if verb == "cancel":
                restoring.note_cancel(conn, entry, targets)
            return before if verb == "delete" else _get(conn, id)

        result = self._store.write(act)
        self._announce()
        return result


def _logged(
    conn: Connection,
    before: BulkResult,
    count: int,
    refusals: Mapping[int, str],
    actor: str,
    action: str,
    where: JobFilter,
    how: str = "",
) -> BulkResult:
    """Adds one transaction to a bulk action's totals. All its transactions share one entry of the action log."""
    changed, entry = before.changed + count, before.action_id
    if entry is not None:
        action_log.amend(conn, entry, counted(changed, "job") + how)
    elif changed:
        entry = action_log.add(conn, actor, action, f"jobs {str(where) or 'all'}", counted(changed, "job") + how)
    first = before.first_refusal or next((f"job {id}: {why}" for id, why in refusals.items()), None)
    return BulkResult(changed, before.skipped + len(refusals), first, entry)


def _ids(jobs: Sequence[Job]) -> set[int]:
    return {job.id for job in jobs}


def _lock_as_shown(conn: Connection, id: int, shown: object) -> list[job_actions.LockedJob]:
    if not (targets := job_actions.lock(conn, [id])):
        raise NotFound(f"there is no job {id}: it has just been deleted")
    for target in targets:
        if isinstance(shown, Job) and (shown.state, shown.claim) != (state_of(target.phase), target.claim):
            raise Refused(f"job {shown.id} has changed since it was shown, and is now {state_of(target.phase)}")
    return targets


def _refuse_unknown_arguments(conn: Connection, name: str, given: list[str]) -> None:
    """Without the application's code, the workers' word on a job's parameters is all that there is to check."""
    if name.startswith(COMMAND_PREFIX) and given:
        raise InvalidInput("a command takes no arguments")
    if (accepted := worker_rows.accepted_arguments(conn, name)) is not None:
        refuse_unknown(f"argument of {name}", given, accepted)


def _narrowed(where: JobFilter | None, filters: FilterOptions) -> JobFilter:
    if not isinstance(where, JobFilter | None):
        raise InvalidInput(f'give a filter by keyword, as in state="failed", or as a JobFilter, not as {where!r:.60}')
    return (where or JobFilter()).narrowed(filters)


def _get(conn: Connection, id: Any) -> Job:
    if isinstance(id, str):
        if (found := job_queries.id_of(conn, id)) is None:
            raise NotFound(public_ids.unknown(id))
        id = found
    for job in job_queries.get(conn, [checked_number(id, "a job's id", 0, job_queries.LARGEST_ID)], whole=True):
        return job
    raise NotFound(f"there is no job {id}")


def _phases(verb: Verb, where: JobFilter, force: bool) -> Sequence[str]:
    """Returns the phases to act on, in the order in which jobs pass through them, so that no job is missed."""
    forced = HELD if force and verb == "reset" else ()
    wanted = where.phases or (*_BY_DEFAULT[verb], *forced)
    return [phase for phase in (*APPLIES_TO[verb], *forced) if phase in wanted]
