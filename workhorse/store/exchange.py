"""A worker's conversation with the database: outcomes out, new jobs in, in one short transaction. Read this first.

An exchange is a list of steps, in `_plain` and `_with_upkeep`. Two invariants hold after each commit:

- Every queue that changed is settled, or has a nudge. So no job that may run stays parked, whoever dies when.
- No job was claimed while a more urgent one could have run. An exchange that has just done the upkeep and a survey
  knows that. Any other makes a *guarded* claim, which takes nothing if a timer has run out or something more urgent
  has come, or if the queues' settings have changed, since a job name may have been paused. It then asks for a poll.

A *poll* is an exchange that first looks at the timers, the nudges and the ready jobs.
"""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import func, select, true

from workhorse.db.connection import BATCH, Connection
from workhorse.db.database import Database
from workhorse.db.dialects.base import LOCK_WAIT, Dialect
from workhorse.model.attempts import Claim, Outcome
from workhorse.model.states import EXPIRED, SNOOZED, SUCCEEDED, WAITS_AGAIN
from workhorse.model.times import SECOND
from workhorse.model.turns import Turn
from workhorse.store.batches.closer import Closer
from workhorse.store.jobs import claim, finish, job_queries, misfits, results, timers, transitions
from workhorse.store.jobs.claim import Claimer, Room, Shape
from workhorse.store.jobs.expressions import job, number
from workhorse.store.queues import budgets, holds, nudges
from workhorse.store.queues.settle import Settler

_NUDGES_PER_EXCHANGE = 1_000
# A busy worker polls after so many times what a poll costs it, and sooner after a notification.
_POLL_SPACING, _POLL_SPACING_WHEN_WOKEN = 40, 15
_SETTLE_SPACING = 8  # The same for what the poll spends on settling, which is much for many wide queues.
# Seconds
_SOONEST_POLL, _LATEST_POLL = 0.05, 0.5
_FIRST_RETRY, _LONGEST_RETRY = 0.002, 0.1  # While another holds a queue or a job that we need.
_STAND_BY = 0.04  # A rate's timer is left to the worker that has set it. The others look this much later.
_KEEP_ORDER_FOR = 2.0  # While a flood of jobs is becoming due.


@dataclass(slots=True)
class Reply:
    claims: list[Claim] = field(default_factory=list)
    verdicts: finish.Verdicts = field(default_factory=dict)
    expired: list[int] = field(default_factory=list)
    has_polled: bool = False
    poll_in: float = math.inf  # Seconds until it needs a poll.
    may_have_more: bool = False  # Whether another exchange might claim more at once.
    is_idle: bool = False  # Whether a poll found nothing more to claim, and left nothing undone.
    left_ready: bool = False  # Whether it made jobs ready that it did not take. Other workers may want to know.


@dataclass(slots=True)
class _Round:
    """One try at an exchange, as it passes from step to step."""

    outcomes: Sequence[Outcome]
    room: Room
    outlook: timers.Outlook | None  # Only a poll has one.
    reply: Reply
    changed: set[str]  # These queues must be settled or nudged.
    postponed: set[str]  # These only get a nudge.
    incomplete: set[str | None] = field(default_factory=set)  # These have due jobs that are not in line yet.
    awake: set[str] = field(default_factory=set)  # Their rate lets more jobs through. Their timer stands for a nudge.
    timed: set[str] = field(default_factory=set)  # Such a timer will charge the starts of this round.
    made_ready: set[int] = field(default_factory=set)
    is_guarded: bool = True
    is_flood: bool = False  # More jobs are becoming due than one batch holds, so their order is not known yet.
    has_more_upkeep: bool = False
    is_contended: bool = False


Step = Callable[[Connection, _Round], None]


class Exchange:
    def __init__(self, database: Database, claimer: Claimer, retry_delay: float) -> None:
        self._database, self._claimer, self._retry_delay = database, claimer, retry_delay
        self._settler, self._holds = Settler(), holds.Holds()
        self._is_unconfirmed = False  # Whether a transaction has begun that is not known to have committed.
        self.closer = Closer(database)
        # The latest jobs that this worker has seen waiting for a twin, by the twin's id.
        self._successors: dict[int, int] = {}
        self._own_budget_at = 0  # The last timer that this worker has set for a rate.
        self._plain: list[Step] = [self._record, self._postpone, self._settle, self._claim]
        self._with_upkeep: list[Step] = [self._record, self._run_timers, self._settle, self._survey, self._claim]
        self._owed: set[str] = set()  # The next poll settles these queues.
        self._perhaps_expired: list[int] = []  # By a commit whose reply has not come.
        self._polled_at = self._poll_took = self._settling_took = 0.0
        self._in_order_at = time.monotonic()
        self._retry_in = _FIRST_RETRY

    def run(self, outcomes: Sequence[Outcome], room: Room, *, is_poll: bool = False) -> Reply:
        """Writes the outcomes, and claims as many jobs as there is room for."""
        self._claimer.restrict(room.only)
        is_poll = is_poll or self._needs_poll(room)
        has_ended_batch = is_poll and self.closer.close_complete()
        outlook = self._look(room) if is_poll else None
        has_upkeep = outlook is not None and bool(outlook.has_work or self._owed or self._perhaps_expired)
        steps = self._with_upkeep if has_upkeep else self._plain
        changed = {outcome.claim.queue for outcome in outcomes if outcome.claim.queue is not None}
        postponed = self._may_wait(outcomes, changed, room.count) if changed and not has_upkeep else set()

        def begin() -> _Round:
            queues = changed | self._owed if has_upkeep else changed - postponed
            return _Round(
                outcomes, room, outlook, Reply(), queues, postponed, is_guarded=not outlook or bool(postponed)
            )

        def run_steps(conn: Connection) -> _Round:
            # A try that was rolled back may have read settings that it had changed itself. Their version is reused.
            if self._is_unconfirmed:
                self._settler = Settler()
            round, self._is_unconfirmed = begin(), True
            for step in steps:
                step(conn, round)
            return round

        if not (has_upkeep or outcomes or (self._claimer.turns and (room.count or room.kept))):
            round = begin()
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
        if self._claimer.is_woken:
            spacing = _POLL_SPACING_WHEN_WOKEN * self._poll_took
        else:
            spacing = max(_POLL_SPACING * self._poll_took, _SETTLE_SPACING * self._settling_took, _SOONEST_POLL)
        return self._polled_at + min(spacing, _LATEST_POLL) - time.monotonic()

    def _look(self, room: Room) -> timers.Outlook:
        """Reads the timers and the nudges. With no upkeep to do, it surveys at once, outside any transaction."""

        def look(conn: Connection) -> timers.Outlook:
            outlook = timers.outlook(conn)
            if outlook.settings_version != self._holds.version:
                self._holds = holds.load(conn, outlook.settings_version)
                self._claimer.leave_out(self._holds.names, self._holds.version)
            outlook = outlook._replace(next_hold_end=self._holds.next_end)
            if (room.count or room.kept) and not (outlook.has_work or self._owed or self._perhaps_expired):
                self._claimer.survey(conn)
            return outlook

        began_at = time.monotonic()
        outlook = self._database.read(look)
        self.closer.any_running = outlook.running_batch is not None
        self._polled_at = time.monotonic()
        self._poll_took, self._settling_took = self._polled_at - began_at, 0.0
        return outlook

    def _may_wait(self, outcomes: Sequence[Outcome], queues: set[str], count: int) -> set[str]:
        """The queues whose settling can wait for the next poll, where one pass does it for many jobs."""
        is_routine = count > 0 and all(outcome.state == SUCCEEDED for outcome in outcomes)
        return queues if is_routine and self._can_all_wait(queues, count) else set()

    def _can_all_wait(self, queues: Collection[str], count: int) -> bool:
        """Whether these queues would not get a turn just now anyway, or still have ready jobs for it."""
        turns = self._claimer.turns
        return not queues or turns.has_lanes(count + 1) or all(turns.has_jobs_of(queue, count) for queue in queues)

    # --- The steps

    def _record(self, conn: Connection, round: _Round) -> None:
        round.reply.verdicts = finish.record(conn, round.outcomes, self._retry_delay)
        round.is_guarded |= _sets_a_timer(round.reply.verdicts)
        if successors := self._successors_of(round.outcomes):
            timers.look_now(conn, successors)
            round.has_more_upkeep = True
        for outcome in round.outcomes if round.reply.verdicts else ():
            if outcome.state == WAITS_AGAIN and outcome.failure:
                self._claimer.surveyor.note_misfits(misfits.lane_for(outcome.claim), can_run=False)

    def _successors_of(self, outcomes: Sequence[Outcome]) -> list[int]:
        known = self._successors
        return [known[one.claim.id] for one in outcomes if one.claim.id in known] if known else []

    def _run_timers(self, conn: Connection, round: _Round) -> None:
        outlook, reply = round.outlook, round.reply
        assert outlook
        reply.expired = [one.id for one in job_queries.get(conn, self._perhaps_expired) if one.state == EXPIRED]
        for timer in outlook.passed:
            if timer == "hold":
                round.changed.update(holds.end_passed(conn, outlook.now))
                round.has_more_upkeep = True
                continue
            if timer == "budget":
                round.awake.update(budgets.awake(conn, outlook.now))
                continue
            step = timers.step(conn, timer, outlook.now)
            round.changed.update(filter(None, step.moved.values()))
            self._successors = (self._successors if len(self._successors) < BATCH else {}) | step.successors
            round.is_flood |= step.is_full
            round.has_more_upkeep = round.has_more_upkeep or bool(step.moved) or not step.left
            round.is_contended |= bool(step.left)
            if timer == "deadline":
                reply.expired += step.moved
            else:
                round.made_ready.update(id for id, queue in step.moved.items() if queue is None)
                round.incomplete = set(step.left.values())
        self._perhaps_expired = reply.expired

    def _postpone(self, conn: Connection, round: _Round) -> None:
        if round.postponed:
            nudges.add_for_next_job(conn, round.postponed, self._known_level(round.postponed))

    def _settle(self, conn: Connection, round: _Round) -> None:
        outlook = round.outlook
        noted = nudges.first(conn, _NUDGES_PER_EXCHANGE) if outlook and outlook.nudged else {}
        if not (queues := round.changed.union(noted.values(), round.awake)):
            return
        # A queue with due jobs that are not in its line yet must wait, or it could start out of order.
        deferred = queues if round.is_flood and outlook and "due" in outlook.passed else queues & round.incomplete
        began_at = time.monotonic()
        settled = self._settler.settle(conn, queues - deferred, round.awake)
        self._settling_took = max(self._settling_took, time.monotonic() - began_at)
        if (budget := settled.next_budget) and budget.wake_at:
            round.reply.poll_in, self._own_budget_at = (budget.wake_at - budget.now) / SECOND, budget.wake_at
        round.timed = settled.timed
        unsettled = deferred | settled.busy
        done = [id for id, queue in noted.items() if queue not in unsettled]
        nudges.remove(conn, done)
        if len(noted) == _NUDGES_PER_EXCHANGE:
            nudges.send_to_the_back(conn, {id: queue for id, queue in noted.items() if queue in settled.kept_waiting})
        # What we changed needs a nudge of its own, since whoever is settling the queue may remove the one we saw.
        nudges.add(conn, unsettled & round.changed)
        self._claimer.offer(settled.ready)
        round.made_ready |= settled.made_ready
        round.is_contended |= bool(unsettled)
        round.has_more_upkeep |= bool(round.awake - unsettled)  # Only the next poll can tell whose budget is next.
        round.has_more_upkeep |= len(noted) == _NUDGES_PER_EXCHANGE and bool(done)

    def _survey(self, conn: Connection, round: _Round) -> None:
        if round.room.count or round.room.kept:
            began_at = time.monotonic()
            self._claimer.survey(conn)
            self._polled_at = time.monotonic()
            self._poll_took += self._polled_at - began_at

    def _claim(self, conn: Connection, round: _Round) -> None:
        if not round.is_flood:
            self._in_order_at = time.monotonic()
        elif time.monotonic() - self._in_order_at < _KEEP_ORDER_FOR:
            return
        kept = self._claimer.claim_kept(conn, round.room.kept) if round.room.kept else []
        round.reply.claims = self._claimer.claim(conn, round.room.count, guarded=round.is_guarded)
        round.reply.may_have_more = len(round.reply.claims) == round.room.count
        round.reply.claims += kept

    # --- The same steps as one statement, where the database can do that

    def _fits_one_statement(self, outcomes: Sequence[Outcome], room: Room, outlook: timers.Outlook | None) -> bool:
        if not (self._database.sql.combines_updates and room.count and self._claimer.turns) or (outlook and room.kept):
            return False
        fence = outcomes[0].claim.number if outcomes else 0
        return (
            len(outcomes) <= BATCH
            and not self._successors_of(outcomes)
            and len(finish.results_of(outcomes)) <= results.ROWS_PER_INSERT
            and all(one.state == SUCCEEDED and one.claim.number == fence and not one.notes for one in outcomes)
        )

    def _in_one_statement(self, conn: Connection, round: _Round, turn: Turn, level: int | None) -> _Round:
        claimer, reply, count = self._claimer, round.reply, min(round.room.count, BATCH)
        ended = [outcome.claim for outcome in round.outcomes if not outcome.committed]
        shape, values = claimer.request(turn, count, guarded=round.is_guarded)
        values |= {"ids": [one.id for one in ended], "fence": ended[0].number if ended else 0}
        if round.postponed:
            values |= {"queues": list(round.postponed), "urgency": level}
        if returned := finish.results_of(round.outcomes):
            values["result_list"] = results.listed(returned)
        rows = conn.rows((_succeed_and_take, shape, bool(round.postponed), level is not None, bool(returned)), **values)
        reply.claims = [Claim(*row[1:]) for row in sorted(rows)] if rows[0][1] is not None else []
        reply.verdicts = finish.verify(conn, ended) if rows[0][0] < len(ended) else {}
        claimer.took(conn, turn, count, reply.claims)
        if reply.claims or not round.is_guarded:
            reply.claims += claimer.claim(conn, round.room.count - len(reply.claims), guarded=round.is_guarded)
        reply.may_have_more = len(reply.claims) == round.room.count
        return round

    def _known_level(self, queues: Collection[str]) -> int | None:
        """The priority for these queues' nudges, if all still have ready jobs. No parked job is more urgent."""
        turns = self._claimer.turns
        return turns.level if all(turns.has_jobs_of(queue, 1) for queue in queues) else None

    # --- After

    def _conclude(self, round: _Round) -> Reply:
        reply, claimer, outlook = round.reply, self._claimer, round.outlook
        reply.has_polled = outlook is not None
        if round.made_ready:
            reply.left_ready |= bool(round.made_ready.difference(one.id for one in reply.claims))
        claimed_from = {one.queue for one in reply.claims if one.queue is not None} - round.timed
        self._owed.update(round.postponed, filter(self._settler.is_settled_after_starts, claimed_from))
        if is_short := len(reply.claims) < round.room.count:
            self._settling_took = 0.0  # With slots to spare, settling keeps no job waiting.
        reply.may_have_more |= bool(reply.claims) and claimer.may_have_missed
        if round.has_more_upkeep or _sets_a_timer(reply.verdicts):
            reply.poll_in = 0
        elif is_short and round.is_guarded and (not reply.claims or claimer.turns) and not reply.may_have_more:
            reply.poll_in = 0  # A guard may have stopped the claim.
        elif round.is_contended:
            reply.poll_in = min(reply.poll_in, self._retry_in)
        elif self._owed or (claimer.is_woken and (round.room.count or round.room.kept)):
            due_in = 0 if is_short and round.is_guarded else max(self._poll_due_in(), _FIRST_RETRY)
            reply.poll_in = min(reply.poll_in, due_in)
        if any(outcome.claim.batch_id for outcome in round.outcomes) or (reply.expired and self.closer.any_running):
            self.closer.is_owed = True
        if self.closer.is_owed:
            reply.poll_in = min(reply.poll_in, max(self.closer.due_in, 0 if is_short else self._poll_due_in()))
        if outlook:
            self._retry_in = min(2 * self._retry_in, _LONGEST_RETRY) if round.is_contended else _FIRST_RETRY
            reply.is_idle = is_short and not reply.may_have_more and reply.poll_in == math.inf
            if outlook.next_budget is not None and outlook.next_budget > self._own_budget_at:
                outlook = outlook._replace(next_budget=outlook.next_budget + int(_STAND_BY * SECOND))
            if outlook.next_timer is not None:
                reply.poll_in = min(reply.poll_in, max((outlook.next_timer - outlook.now) / SECOND, self._retry_in))
        return reply


def _sets_a_timer(verdicts: finish.Verdicts) -> bool:
    """Whether a job has gone back to waiting for a time, which may have come already."""
    return bool(verdicts) and not {finish.RETRYING, SNOOZED}.isdisjoint(verdicts.values())


def _succeed_and_take(sql: Dialect, shape: Shape, with_nudges: bool, is_level_known: bool, with_results: bool) -> Any:
    done = transitions.succeed(sql).returning(job.id).cte("done")
    count = select(func.count().label("done_count")).select_from(done).subquery()
    conditions, added = [], []
    if with_nudges:
        added = [nudges.insert_for_next_jobs(sql, is_level_known).returning(nudges.nudge.priority).cte("nudged")]
        # The statement's own guard cannot see the nudges that it adds.
        conditions = [select(func.min(added[0].c.priority)).scalar_subquery() >= number("level")]
    if with_results:
        added.append(results.insert_listed(sql, select(done.c.id)).cte("returned"))
    taken = claim.take(sql, shape, *conditions).cte("taken")
    return select(count, taken).select_from(count.outerjoin(taken, true())).add_cte(*added)
