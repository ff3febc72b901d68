"""A worker's conversation with the database: outcomes out, new jobs in, in one short transaction. Read this first.

An exchange is a list of steps, in `_plain` and `_with_upkeep`. Two invariants hold after each commit:

- Every queue that changed is settled, or has a nudge. So no job that may run stays parked, whoever dies when.
- No job was claimed while a more urgent one could have run. An exchange that has just done the upkeep and a survey
  knows that. Any other makes a *guarded* claim, which takes nothing if a timer has run out or something more urgent
  has come, or if the queues' settings have changed, since a job name may have been paused. It then asks for a poll.

A *poll* is an exchange that first looks at the timers, the nudges and the ready jobs. Whatever must happen at a certain
time is a timer; see upkeep.py.
"""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import func, select, true

from workhorse.batches.closer import Closer
from workhorse.core import attempt_rows, claim, finish, job_queries, misfits, transitions
from workhorse.core.claim import Claimer, Room, Variant
from workhorse.core.expressions import job, number, still_in
from workhorse.core.polls import FIRST_RETRY, Lookout, Outlook, PollClock
from workhorse.core.queues import nudges
from workhorse.core.queues.settle import Settled, Settler
from workhorse.core.turns import Turn
from workhorse.core.upkeep import Upkeep
from workhorse.db.connection import BATCH, Connection
from workhorse.db.database import Database
from workhorse.db.dialects.base import LOCK_WAIT, Dialect
from workhorse.keys.successors import Successors
from workhorse.model.attempts import Claim, Outcome
from workhorse.model.states import EXPIRED, FAILED, SNOOZED, SUCCEEDED, WAITS_AGAIN
from workhorse.results import result_rows

_NUDGES_PER_EXCHANGE = 1_000
# When more jobs become due at once than one exchange moves, the most urgent may be among those still to move. Claims
# wait for the end of such a flood, but for no more than these seconds.
_KEEP_ORDER_FOR = 2.0


@dataclass(slots=True)
class Reply:
    """What an exchange tells the poller."""

    claims: list[Claim] = field(default_factory=list)
    verdicts: finish.Verdicts = field(default_factory=dict)
    expired: list[int] = field(default_factory=list)
    has_polled: bool = False
    poll_in: float = math.inf  # Seconds until it needs a poll.
    may_have_more: bool = False  # Whether another exchange might claim more at once.
    is_idle: bool = False  # Whether a poll found nothing more to claim, and left nothing undone.
    left_ready: bool = False  # Whether it made jobs ready that it did not take. Other workers should be woken.


@dataclass(slots=True)
class _Round:
    """One try at an exchange, as it passes from step to step."""

    outcomes: Sequence[Outcome]
    room: Room
    outlook: Outlook | None  # Only a poll has one.
    reply: Reply
    upkeep: Upkeep
    postponed: set[str]  # Queues that get only a nudge now. The next poll settles them, once for many ended jobs.
    is_guarded: bool
    settled: Settled | None = None

    @property
    def has_spare_slots(self) -> bool:
        return len(self.reply.claims) < self.room.count


Step = Callable[[Connection, _Round], None]


class Exchange:
    def __init__(self, database: Database, claimer: Claimer, retry_delay: float) -> None:
        self._database, self._claimer, self._retry_delay = database, claimer, retry_delay
        self._settler, self._successors, self._clock = Settler(), Successors(), PollClock()
        self.lookout, self.closer = Lookout(self._settler, self._successors), Closer(database)
        self._plain: list[Step] = [self._record, self._postpone, self._settle, self._claim]
        self._with_upkeep: list[Step] = [self._record, self._run_timers, self._settle, self._survey, self._claim]
        # Queues that this worker has changed and not settled yet. Its next poll does that.
        self._owed: set[str] = set()
        self._is_unconfirmed = False  # Whether a transaction has begun that is not known to have committed.
        # The jobs that such a transaction has expired. If it did commit, they must still be reported.
        self._perhaps_expired: list[int] = []
        # When a claim last found no flood of due jobs. `_KEEP_ORDER_FOR` counts from here.
        self._in_order_at = time.monotonic()

    def run(self, outcomes: Sequence[Outcome], room: Room, *, is_poll: bool = False) -> Reply:
        """Writes the outcomes, and claims as many jobs as there is room for."""
        self._claimer.restrict(room.only)
        is_poll = is_poll or self._needs_poll(room)
        has_ended_batch = is_poll and self.closer.close_complete()
        outlook = self._look(room) if is_poll else None
        has_upkeep = outlook is not None and self._has_upkeep(outlook)
        steps = self._with_upkeep if has_upkeep else self._plain
        changed = {outcome.claim.queue for outcome in outcomes if outcome.claim.queue is not None}
        postponed = self._may_wait(outcomes, changed, room.count) if changed and not has_upkeep else set()

        def begin() -> _Round:
            queues = changed | self._owed if has_upkeep else changed - postponed
            return _Round(outcomes, room, outlook, Reply(), Upkeep(queues), postponed, not outlook or bool(postponed))

        def run_steps(conn: Connection) -> _Round:
            # A try that was rolled back may have changed the queues' settings, as a snooze's pause does, and then
            # kept them under their new version number. The next real change gets that number too, and would go
            # unnoticed.
            if self._is_unconfirmed:
                self._settler.forget_settings()
            round, self._is_unconfirmed = begin(), True
            for step in steps:
                step(conn, round)
            return round

        if not (has_upkeep or outcomes or (self._claimer.turns and (room.count or room.kept))):
            round = begin()  # There is nothing to write or to claim.
        elif not has_upkeep and changed == postponed and self._fits_one_statement(outcomes, room, outlook):
            level = self._known_level(postponed) if postponed else None
            turn = self._claimer.turns.next(min(room.count, BATCH))
            assert turn
            round = self._database.write(self._in_one_statement, begin(), turn, level, patience=LOCK_WAIT, atomic=False)
        else:
            round = self._database.write(run_steps, patience=LOCK_WAIT)
            self._is_unconfirmed = False
        if has_upkeep:
            self._owed, self._perhaps_expired = set(), []
        round.reply.left_ready = has_ended_batch
        return self._conclude(round)

    # --- Before

    def _needs_poll(self, room: Room) -> bool:
        claimer = self._claimer
        if not (room.count or room.kept):
            return False
        if not claimer.turns and (claimer.is_woken or claimer.may_have_missed):
            return True
        return self._poll_due_in() <= 0 or not self._can_all_wait(self._owed, room.count)

    def _poll_due_in(self) -> float:
        return self._clock.due_in(self._claimer.is_woken)

    def _look(self, room: Room) -> Outlook:
        """Reads the timers and the nudges. With no upkeep to do, it surveys at once, outside any transaction."""

        def look(conn: Connection) -> Outlook:
            outlook = self.lookout.look(conn)
            self._claimer.leave_out(self.lookout.pauses.names, self.lookout.pauses.version)
            if (room.count or room.kept) and not self._has_upkeep(outlook):
                self._claimer.survey(conn)
            return outlook

        began_at = time.monotonic()
        outlook = self._database.read(look)
        self.closer.any_running = outlook.any_batch_runs
        self._clock.begin_poll()
        self._clock.note_reading(began_at)
        return outlook

    def _has_upkeep(self, outlook: Outlook) -> bool:
        return outlook.has_work or bool(self._owed or self._perhaps_expired)

    def _may_wait(self, outcomes: Sequence[Outcome], queues: set[str], count: int) -> set[str]:
        """The queues whose settling can wait for the next poll, where one pass does it for many jobs."""
        is_routine = count > 0 and all(one.state == SUCCEEDED or self._blocks_nothing(one) for one in outcomes)
        return queues if is_routine and self._can_all_wait(queues, count) else set()

    def _blocks_nothing(self, outcome: Outcome) -> bool:
        """Whether it is a failure outside an ordered queue. In one, the same commit must park the jobs behind it."""
        queue, version = outcome.claim.queue, self.lookout.pauses.version
        return outcome.state == FAILED and (queue is None or self._settler.is_unordered(queue, version))

    def _can_all_wait(self, queues: Collection[str], count: int) -> bool:
        """Whether putting off the settling of these queues leaves none of the next `count` slots unused.

        That is so if enough other lanes are in line to fill the slots, or if each queue still has that many ready jobs.
        """
        turns = self._claimer.turns
        return not queues or turns.has_lanes(count + 1) or all(turns.has_jobs_of(queue, count) for queue in queues)

    # --- The steps

    def _record(self, conn: Connection, round: _Round) -> None:
        round.reply.verdicts = finish.record(conn, round.outcomes, self._retry_delay)
        round.is_guarded |= _sets_a_timer(round.reply.verdicts)
        round.upkeep.has_more |= self._successors.wake(conn, round.outcomes)
        for outcome in round.outcomes if round.reply.verdicts else ():
            if outcome.state == WAITS_AGAIN and outcome.failure:
                self._claimer.surveyor.note_misfits(misfits.lane_for(outcome.claim), can_run=False)

    def _run_timers(self, conn: Connection, round: _Round) -> None:
        outlook, upkeep = round.outlook, round.upkeep
        assert outlook
        upkeep.expired = [one.id for one in job_queries.get(conn, self._perhaps_expired) if one.state == EXPIRED]
        for timer in outlook.passed:
            timer.run(conn, outlook.now, upkeep)
        self._perhaps_expired = round.reply.expired = upkeep.expired

    def _postpone(self, conn: Connection, round: _Round) -> None:
        """Nudges the queues that are not settled now, so that another worker settles them if this one dies."""
        if round.postponed:
            nudges.add_for_next_job(conn, round.postponed, self._known_level(round.postponed))

    def _settle(self, conn: Connection, round: _Round) -> None:
        """Settles the queues that this exchange has changed, and in a poll those with a nudge or a timer."""
        outlook, upkeep = round.outlook, round.upkeep
        noted = nudges.first(conn, _NUDGES_PER_EXCHANGE) if outlook and outlook.is_nudged else {}
        if not (queues := upkeep.changed.union(noted.values(), upkeep.awake)):
            return
        deferred = queues if upkeep.are_all_incomplete else queues & upkeep.incomplete
        began_at = time.monotonic()
        settled = round.settled = self._settler.settle(conn, queues - deferred, upkeep.awake)
        self._clock.note_settling(began_at)
        unsettled = deferred | settled.busy
        done = [id for id, queue in noted.items() if queue not in unsettled]
        nudges.remove(conn, done)
        if len(noted) == _NUDGES_PER_EXCHANGE:
            # We read a full page of nudges, so more may follow. Those of queues that an application keeps locked would
            # fill the first page at every poll, so they go to the back.
            nudges.send_to_the_back(conn, {id: queue for id, queue in noted.items() if queue in settled.kept_waiting})
        # A queue that we changed and could not settle gets a new nudge, even if it has one. The worker that is settling
        # it cannot see our change yet, and may delete the old nudge.
        nudges.add(conn, unsettled & upkeep.changed)
        self._claimer.offer(settled.ready)
        upkeep.made_ready |= settled.made_ready
        upkeep.is_contended |= bool(unsettled)
        # Settling a queue with a rate moves its timer, and only another poll reads the new time.
        upkeep.has_more |= bool(upkeep.awake - unsettled)
        upkeep.has_more |= len(noted) == _NUDGES_PER_EXCHANGE and bool(done)

    def _survey(self, conn: Connection, round: _Round) -> None:
        if round.room.count or round.room.kept:
            began_at = time.monotonic()
            self._claimer.survey(conn)
            self._clock.note_reading(began_at)

    def _claim(self, conn: Connection, round: _Round) -> None:
        if not round.upkeep.is_flood:
            self._in_order_at = time.monotonic()
        elif time.monotonic() - self._in_order_at < _KEEP_ORDER_FOR:
            return
        kept = self._claimer.claim_kept(conn, round.room.kept) if round.room.kept else []
        round.reply.claims = self._claimer.claim(conn, round.room.count, guarded=round.is_guarded)
        round.reply.may_have_more = len(round.reply.claims) == round.room.count
        round.reply.claims += kept

    # --- Plain successes and the next claim in one statement, which saves PostgreSQL the round trips of a transaction

    def _fits_one_statement(self, outcomes: Sequence[Outcome], room: Room, outlook: Outlook | None) -> bool:
        if not (self._database.sql.combines_updates and room.count and self._claimer.turns) or (outlook and room.kept):
            return False
        fence = outcomes[0].claim.number if outcomes else 0
        return (
            len(outcomes) <= BATCH
            and not self._successors.of(outcomes)
            and len(finish.results_of(outcomes)) <= result_rows.ROWS_PER_INSERT
            and all(one.state == SUCCEEDED and one.claim.number == fence and not one.sequel for one in outcomes)
        )

    def _in_one_statement(self, conn: Connection, round: _Round, turn: Turn, level: int | None) -> _Round:
        claimer, reply, count = self._claimer, round.reply, min(round.room.count, BATCH)
        ended = [outcome.claim for outcome in round.outcomes if not outcome.committed]
        variant, values = claimer.request(turn, count, guarded=round.is_guarded)
        values |= {"ids": [one.id for one in ended], "fence": round.outcomes[0].claim.number if round.outcomes else 0}
        if round.postponed:
            values |= {"queues": list(round.postponed), "urgency": level}
        if returned := finish.results_of(round.outcomes):
            values["result_list"] = result_rows.listed(returned)
        if noted := [one for one in round.outcomes if one.notes]:
            values["note_list"] = attempt_rows.listed(noted)
            values["committed"] = [one.claim.id for one in noted if one.committed]
        parts = bool(round.postponed), level is not None, bool(returned), bool(noted)
        rows = conn.rows((_succeed_and_take, variant, *parts), **values)
        # Each row has the number of successes found, and then a claim. If none was taken, one row has NULLs there.
        reply.claims = [Claim(*row[1:]) for row in sorted(rows)] if rows[0][1] is not None else []
        if rows[0][0] < len(ended) + len(values.get("committed", ())):
            reply.verdicts = finish.verify(conn, ended)
            for one in noted:
                if one.committed and one.notes:
                    # The job may have been reset since its own commit, so that the statement above missed it. The reset
                    # has then made the attempt's row, and the notes go there.
                    attempt_rows.add_last_notes(conn, one.claim, one.notes)
        claimer.took(conn, turn, count, reply.claims)
        if reply.claims or not round.is_guarded:
            reply.claims += claimer.claim(conn, round.room.count - len(reply.claims), guarded=round.is_guarded)
        reply.may_have_more = len(reply.claims) == round.room.count
        return round

    def _known_level(self, queues: Collection[str]) -> int | None:
        """Returns the priority for these queues' nudges, or None if the database must look it up.

        While a queue has ready jobs, none of its parked ones is more urgent than they are, so their priority will do.
        """
        turns = self._claimer.turns
        return turns.level if all(turns.has_jobs_of(queue, 1) for queue in queues) else None

    # --- After

    def _conclude(self, round: _Round) -> Reply:
        """Notes what the next poll must do, and works out when it should come."""
        reply, upkeep, outlook = round.reply, round.upkeep, round.outlook
        self._owed.update(round.postponed, self._settler.owed_after(reply.claims, round.settled))
        self.closer.note_ended(round.outcomes, reply.expired)
        if reply.verdicts and any(one.sequel and one.sequel.makes_jobs for one in round.outcomes):
            reply.left_ready = upkeep.has_more = True
        if round.has_spare_slots:
            self._clock.note_spare_slots()
        if upkeep.made_ready:
            reply.left_ready |= bool(upkeep.made_ready.difference(one.id for one in reply.claims))
        reply.may_have_more |= bool(reply.claims) and self._claimer.may_have_missed
        reply.poll_in = min(self._follow_up_in(round), self._own_timers_in(round))
        if outlook:
            self._clock.end_poll(was_contended=upkeep.is_contended)
            reply.has_polled = True
            reply.is_idle = round.has_spare_slots and not reply.may_have_more and reply.poll_in == math.inf
            reply.poll_in = min(reply.poll_in, max(outlook.next_timer_in, self._clock.retry_in))
        return reply

    def _follow_up_in(self, round: _Round) -> float:
        """The seconds until a poll should take up what this exchange has left undone. Infinite if it left nothing."""
        reply, claimer = round.reply, self._claimer
        if round.upkeep.has_more or _sets_a_timer(reply.verdicts):
            return 0
        fell_short_under_guard = round.is_guarded and round.has_spare_slots
        if fell_short_under_guard and (not reply.claims or claimer.turns) and not reply.may_have_more:
            # A guarded claim got fewer jobs than it asked for. Either none are left, or something more urgent has come
            # and made it yield. Only a poll can tell which.
            return 0
        if round.upkeep.is_contended:
            return self._clock.retry_in
        if self._owed or (claimer.is_woken and (round.room.count or round.room.kept)):
            return 0 if fell_short_under_guard else max(self._poll_due_in(), FIRST_RETRY)
        return math.inf

    def _own_timers_in(self, round: _Round) -> float:
        """The seconds until the timers that this worker has set itself, and which no outlook has shown yet."""
        closing_in = self.closer.due_in
        if closing_in < math.inf and not round.has_spare_slots:
            # With no free slot it could not start a batch's `then` anyway, so closing batches waits for the next
            # regular poll.
            closing_in = max(closing_in, self._poll_due_in())
        return min(closing_in, round.settled.again_in) if round.settled else closing_in


def _sets_a_timer(verdicts: finish.Verdicts) -> bool:
    """Whether a job has gone back to waiting for a time, which may have come already."""
    return bool(verdicts) and not {finish.RETRYING, SNOOZED}.isdisjoint(verdicts.values())


def _succeed_and_take(
    sql: Dialect, variant: Variant, with_nudges: bool, is_level_known: bool, with_results: bool, with_notes: bool
) -> Any:
    columns = (job.id, job.claim, job.owner, job.started_at) if with_notes else (job.id,)
    done = found = transitions.succeed(sql).returning(*columns).cte("done")
    conditions, added = [], []
    if with_notes:
        # These have committed their own success. The lock keeps them from being deleted while their notes are written.
        is_committed = sql.among(job.id, "committed") & (job.claim == number("fence")) & still_in(SUCCEEDED)
        committed = select(*columns).where(is_committed).with_for_update().subquery()
        found = select(done).union_all(select(committed)).cte("found")
        added.append(attempt_rows.insert_listed(sql, found).cte("noted"))
    count = select(func.count().label("done_count")).select_from(found).subquery()
    if with_nudges:
        nudged = nudges.insert_for_next_jobs(sql, is_level_known).returning(nudges.nudge.priority).cte("nudged")
        added.append(nudged)
        # A guarded claim yields to a more urgent nudge. It cannot see those that its own statement adds, so they
        # are checked here.
        conditions = [select(func.min(nudged.c.priority)).scalar_subquery() >= number("level")]
    if with_results:
        added.append(result_rows.insert_listed(sql, select(done.c.id)).cte("returned"))
    taken = claim.take(sql, variant, *conditions).cte("taken")
    return select(count, taken).select_from(count.outerjoin(taken, true())).add_cte(*added)
