"""The one list of what a worker does in the background, and the choice of the worker that leads.

Some duties would be the same in every worker, so only the leader does them. The leader holds a lease, which passes to
another worker when it stops or dies. The lease saves work, and guarantees nothing: a leader may stall in the middle of
a duty, and workers of version 0.2 do some of these under other leases. So each must be safe to do twice at once.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from workhorse.cleanup.cleaner import LOOK_EVERY, Cleaner
from workhorse.core.attempt import live_notes
from workhorse.core.attempt.attempt import Attempt
from workhorse.core.attempt.context import Context
from workhorse.core.liveness import leases
from workhorse.core.liveness.heartbeat import BEAT_EVERY, Heartbeat
from workhorse.core.liveness.recovery import Recovered, Recovery
from workhorse.core.periodic import Periodic
from workhorse.core.queues.sweep import Sweep
from workhorse.core.reporter import Reporter
from workhorse.db.dialects.base import LOCK_WAIT
from workhorse.history.recorder import Recorder
from workhorse.history.tallying import Tallying
from workhorse.model.times import SECOND
from workhorse.schedules import schedule_rows
from workhorse.stacks import mailboxes
from workhorse.stacks.sampler import SAMPLE_EVERY, Sampler
from workhorse.worker.declarations import Declarations

_LEASE = "tidying_lease"  # Version 0.2 tidies under this name, so during a deploy only one version does.
# Seconds
_LEASE_LASTS = 45.0
_ELECT_EVERY = 10.0
_TIDY_EVERY = 60.0
_CHECK_LEAD_EVERY = 1.0  # A worker checks so often whether it now leads. That costs no query.


@dataclass(frozen=True)
class Duty:
    name: str
    work: Callable[[], float | None]  # It may return the seconds until its next run, in place of `every`.
    every: float
    first_in: float | None = None  # Seconds after the worker's start. If it is not given, `every`.
    leader_only: bool = False
    at_stop: Callable[[], object] | None = None  # What is left to do when the worker stops.
    thread: str = "shared"  # Duties of one thread wait for each other.


class Duties:
    def __init__(
        self,
        context: Context,
        heartbeat: Heartbeat,
        running: Mapping[tuple[int, int], Attempt],
        reporter: Reporter,
        tallying: Tallying,
        declarations: Declarations,
        adopt_declarations: Callable[[], None],
    ) -> None:
        def report_recovery(recovered: Recovered) -> None:
            tallying.add_lost(len(recovered.lost))
            reporter.recovered(recovered)

        store, dead_after = context.store, context.settings.dead_after
        self._store, self._token, self._is_leader = store, heartbeat.me.token, False
        self.recovery = recovery = Recovery(context, heartbeat, report_recovery)
        recorder, sampler = Recorder(context, self._token, tallying), Sampler(context, running)
        cleaner = Cleaner(store)
        self._list = [
            Duty("stacks", sampler.sample, SAMPLE_EVERY, first_in=0, at_stop=sampler.close, thread="stacks"),
            Duty("recovery", recovery.take_jobs_back, dead_after / 10, first_in=0),
            Duty("notes", partial(live_notes.trade, store, running), 0.5, first_in=0),
            Duty("counts", recorder.write_counts, 2, first_in=1, at_stop=recorder.write_counts),
            Duty("signs of life", recorder.note_life, dead_after / 2, at_stop=recorder.note_life),
            Duty("new declarations", adopt_declarations, dead_after / 20, first_in=0),
            Duty("renewal", declarations.renew_schedules, schedule_rows.RENEW_EVERY / SECOND),
            Duty("removals", declarations.finish_removals, min(dead_after * BEAT_EVERY, 2)),
            Duty("queue rules", declarations.uphold_rules, dead_after * BEAT_EVERY),
            Duty("election", self._elect, _ELECT_EVERY, first_in=1, at_stop=self._elect),
            Duty("depth", recorder.note_depth, 30, first_in=1, leader_only=True),
            # A worker that only drains may never live long enough for these two, so it does them as it stops.
            Duty("summaries", recorder.fold, 2, first_in=1, leader_only=True, at_stop=recorder.fold),
            Duty("old history", recorder.tidy, _TIDY_EVERY, leader_only=True, at_stop=recorder.tidy),
            Duty("forgotten queues", Sweep(store).nudge_forgotten, _TIDY_EVERY, leader_only=True),
            Duty("dead workers", recovery.forget_long_dead, _TIDY_EVERY, leader_only=True),
            Duty("old stacks", partial(mailboxes.sweep, store), 2 * _TIDY_EVERY, leader_only=True),
            Duty(
                "clean-up",
                cleaner.work,
                LOOK_EVERY,
                first_in=1,
                leader_only=True,
                at_stop=cleaner.work_before_stopping,
                thread="clean-up",
            ),
        ]

    def by_thread(self) -> list[list[Periodic]]:
        threads = defaultdict(list)
        for duty in self._list:
            first_in = duty.every if duty.first_in is None else duty.first_in
            threads[duty.thread].append(Periodic(duty.name, partial(self._do, duty), duty.every, first_in=first_in))
        return list(threads.values())

    def finish(self) -> None:
        """Call it when the worker stops, after the duties' threads have ended."""
        for duty in self._list:
            if duty.at_stop and self._is_ours(duty):
                duty.at_stop()

    def _do(self, duty: Duty) -> float | None:
        return duty.work() if self._is_ours(duty) else _CHECK_LEAD_EVERY

    def _is_ours(self, duty: Duty) -> bool:
        return self._is_leader or not duty.leader_only

    def _elect(self) -> None:
        self._is_leader = self._store.write(leases.take, _LEASE, self._token, _LEASE_LASTS, patience=LOCK_WAIT)
