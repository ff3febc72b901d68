"""What is known of the running jobs: where each is, whose lock it waits for, and which are explained already."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from workhorse.core import job_queries
from workhorse.core.liveness.records import WorkerInfo
from workhorse.model.records import Job
from workhorse.model.states import HELD
from workhorse.model.times import brief
from workhorse.ops.words import precise
from workhorse.problems.kinds import Problem
from workhorse.problems.remedies import command, some
from workhorse.problems.view import SystemView
from workhorse.schedules.declaration import COMMAND_PREFIX
from workhorse.stacks import mailboxes


class Evidence:
    def __init__(self, view: SystemView) -> None:
        self.view = view
        self.abandoned = {id: worker for worker in view.workers if worker.alive for id in worker.abandoned}
        self.abandoned_stacks = mailboxes.of_abandoned(view.conn, self.abandoned) if self.abandoned else {}
        self.jobs = {job.id: job for job in (*job_queries.get(view.conn, self.abandoned), *view.held)}
        self.stacks = self.abandoned_stacks | view.stacks
        self.waiters: dict[int, list[Job]] = defaultdict(list)  # By the job at the head of their chain of locks.
        for job in view.held:
            if holder := self.lock_holder(job):
                self.waiters[holder.id].append(job)
        self._explained: set[int] = set()

    def unexplained(self) -> list[Job]:
        return [job for job in self.view.held if job.id not in self._explained]

    def explain(self, jobs: Iterable[Job]) -> None:
        """Notes that a problem covers these jobs, and those that wait for their locks."""
        self._explained.update(one.id for job in jobs for one in (job, *self.waiters.get(job.id, ())))

    def about(self, covered: Iterable[Job], job: Job, kind: str, *texts: Any, **details: Any) -> Problem:
        """Returns a problem that explains the `covered` jobs, and whose remedy acts on `job`."""
        self.explain(covered)
        own = {"since": job.started_at or job.locked_at, "queue": job.queue, "worker_id": job.worker_id}
        return Problem.of(kind, *texts, **{"job": job, "name": job.name, **own, **details})

    def lock_holder(self, job: Job) -> Job | None:
        """Returns the job that this one waits for in the end, through any number of locks."""
        chain = [job.id]
        while (stack := self.stacks.get(chain[-1])) and stack.waits_for in self.jobs and stack.waits_for not in chain:
            chain.append(int(stack.waits_for))
        return self.jobs[chain[-1]] if chain[1:] else None

    def still_for(self, job: Job) -> float:
        """Returns the seconds for which the job is known to have been at one line."""
        stack = self.stacks.get(job.id)
        return (self.view.now - stack.unchanged_since).total_seconds() if stack else 0.0

    def usually(self, job: Job) -> str:
        usual = self.view.usual([job.name]).get(job.name)
        return f"usually takes {precise(usual.p50)}" if usual else "has no history"

    def whereabouts(self, job: Job) -> tuple[str, ...]:
        """Returns a line each on the job's place in its code, the lock that it waits for, and whom it blocks."""
        lines, stack = self._place(job), self.stacks.get(job.id)
        if holder := self.lock_holder(job):
            lines.append(f"it waits for a lock that #{holder.id} {holder.name} holds, on {holder.owner}")
            lines += [f"#{holder.id} is {line}" for line in self._place(holder)]
        elif stack and stack.waits_for:
            named = f"#{stack.waits_for}" if isinstance(stack.waits_for, int) else stack.waits_for
            lines.append(f"it waits for a lock of {named}")
        if waiters := self.waiters.get(job.id):
            lines.append(f"its open transaction blocks {some([f'#{one.id} {one.name}' for one in waiters])}")
        return tuple(lines)

    def _place(self, job: Job) -> list[str]:
        stack = self.stacks.get(job.id)
        return [f"at {stack.place}, unchanged for {brief(self.still_for(job))}"] if stack and stack.place else []

    def how_to_end(self, job: Job) -> tuple[str, str]:
        """Returns the remedy for a job that may hang: by commands, and by the console's keys."""
        see = f"See where it is with {command('jobs stack {}', job.id)}."
        if job.phase not in HELD:
            return self.how_to_end_thread(self.abandoned[job.id])
        if job.name.startswith(COMMAND_PREFIX):
            return (
                f"{see} Stop it with {command('jobs cancel {}', job.id)}.",
                "`s` shows its processes; `x` cancels it.",
            )
        remedy = f"{see} Give it up with {command('jobs fail {}', job.id)}"
        keys = "`s` shows its stack; `r` resets it, or marks it failed"
        if (worker := self.view.holder_of(job)) and worker.slot:
            replace = command("workers replace {}", worker.id)
            if job.id not in worker.overrunning:
                stop = f"{see} Stop it with {command('jobs cancel {}', job.id)}, which ends its thread too."
                remedy = f"{stop} Or give it up at once with {command('jobs fail {}', job.id)}"
                keys = "`s` shows its stack; `x` cancels it, which ends its thread too; `r` and then f marks it failed"
            return f"{remedy}, or end it for certain with {replace}.", f"{keys}; `D` replaces its worker."
        return f"{remedy}. A thread ends for certain only with its process, {job.owner}.", f"{keys}."

    def how_to_end_thread(self, worker: WorkerInfo) -> tuple[str, str]:
        """Returns the two remedies for the thread that goes on in a worker, after its job was taken from it."""
        if not worker.slot:
            return (f"Wait for it, or end process {worker.pid} on {worker.host} and start it again.",) * 2
        return (
            f"Wait for it, or {command('workers replace {}', worker.id)}.",
            "Wait for it, or `D` replaces its worker.",
        )
