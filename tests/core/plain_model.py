"""What the store should do, said as simply as possible: a list of jobs, looked through anew for each question."""

import math
from dataclasses import dataclass, field, replace

SECOND = 1_000_000
FINISHED = ("succeeded", "failed", "expired", "cancelled")
RATE, INTERVAL = "1/10s", 10 * SECOND


@dataclass(eq=False)
class Job:
    id: int | None
    name: str
    perform_at: int
    change: int = 0  # Its argument.
    queue: str | None = None
    priority: int = 0
    retries: int = 0
    description: str | None = None
    max_lateness: int | None = None
    timeout: int | None = None
    meta: dict | None = None
    expires_at: int | None = None
    unique_key: str | None = None
    debounce_key: str | None = None
    schedule: str | None = None
    occurrence: int | None = None
    batch: "Batch | None" = None
    is_member: bool = False  # If it has a batch and is not, it is `then`, or a rerun has taken its place.
    parent_id: int | None = None
    # What has become of it
    waits_for: "Job | None" = None
    handed_by: "Job | None" = None  # The one whose unique key it has taken over.
    rerun_as: "Job | None" = None
    state: str = "waiting"
    claim: int = 0
    attempt: int = 0
    is_asked_to_stop: bool = False
    holds_queue: bool = False
    has_held_queue: bool = False
    has_only_slot: bool = False  # Its queue ran one job at a time when it got its turn.
    result: int | None = None
    cancel: object = None  # Stands for its latest cancel.

    def must_start_before(self, other):
        is_same_lane = self.queue == other.queue and (self.queue is not None or self.name == other.name)
        return self.priority < other.priority or (
            is_same_lane and (self.priority, self.id) < (other.priority, other.id)
        )

    @property
    def is_replaced(self):
        return bool(self.batch and self.rerun_as)


@dataclass(eq=False)
class Batch:
    id: int
    goes_on: bool
    then: tuple | None  # A name, an argument and options.
    has_ended: bool = False
    is_cancelled: bool = False
    then_id: int | None = None


@dataclass
class Ending:
    """How an attempt's code has ended."""

    state: str
    pause: int = 0
    may_retry: bool = True
    holds_lane: bool = False
    has_result: bool = False
    has_log: bool = False
    commits: bool = False  # In a transaction of its own.


@dataclass
class Rule:
    concurrency: int = 1
    rate: str | None = None
    burst: int | None = None
    ordered: bool = False


@dataclass
class Bucket:
    """A rate: each start takes a token, and one drips in for each `interval`, up to `burst`."""

    interval: int
    burst: int
    level: float = math.inf  # In microseconds of dripping.

    def take(self, wanted, after):
        """Returns how many may start, so long after the last call."""
        self.level = min(self.level + after, self.burst * self.interval)
        taken = min(wanted, self.level // self.interval)
        self.level -= taken * self.interval
        return taken


@dataclass
class Model:
    now: int
    jobs: dict = field(default_factory=dict)
    rules: dict = field(default_factory=dict)  # By queue.
    overrides: dict = field(default_factory=dict)  # An operator's limits, by queue.
    paused: dict = field(default_factory=dict)  # When its pause ends, by queue, job name or schedule.
    batches: list = field(default_factory=list)
    key_takers: dict = field(default_factory=dict)  # The job that last took it, by name and unique key.
    alone: set = field(default_factory=set)  # The schedules that have one unfinished run at a time.
    buckets: dict = field(default_factory=dict)  # By queue, each with the time of its last start.
    spent_at: dict = field(default_factory=dict)  # When a queue's rate was last charged, or may have been.

    # Queues

    def rule(self, queue):
        declared = self.rules.get(queue, Rule())
        rule = replace(declared, **self.overrides.get(queue, {}))
        return replace(rule, concurrency=min(rule.concurrency, declared.concurrency)) if rule.ordered else rule

    def set_rule(self, queue, rule):
        self.rules[queue] = rule
        self.buckets.pop(queue, None)
        for job in self.jobs.values():
            job.holds_queue &= rule.ordered or job.queue != queue

    def pause(self, name, until=math.inf):
        self.paused[name] = max(until, self.paused.get(name, 0))

    def end_pauses(self):
        """Returns those whose time is up."""
        return [self.paused.pop(name) for name, until in list(self.paused.items()) if until <= self.now]

    def runnable(self):
        """In the order in which they must start. One whose name is paused keeps its turn, but nobody takes it."""
        in_order = sorted(self.jobs.values(), key=lambda job: (job.priority, job.id))
        return [job for job in in_order if self._is_due(job) and (job.queue is None or self._has_turn(job, in_order))]

    def beyond_rates(self, runnable):
        """Those that may have to wait for a rate: all of such a queue, except a whole burst after a long rest."""
        doubtful = set()
        for queue in {job.queue for job in runnable if self.rule(job.queue).rate}:
            has_rested = self.now - self.spent_at.get(queue, 0) >= 2 * INTERVAL
            doubtful.update([job for job in runnable if job.queue == queue][self.rule(queue).burst * has_rested :])
        return doubtful

    def _is_due(self, job):
        return job.state == "waiting" and job.perform_at <= self.now and job.waits_for is None

    def _has_turn(self, job, in_order):
        fellows = [other for other in in_order if other.queue == job.queue]
        free = self.rule(job.queue).concurrency - sum(other.state == "started" for other in fellows)
        line = filter(self._is_due, [other for other in fellows if other.holds_queue] or fellows)
        return job.queue not in self.paused and job in list(line)[: max(free, 0)]

    # Enqueueing

    def new_job(self, name, change, options, **more):
        """The job that these options describe, with no id yet."""
        plain = {name: value for name, value in options.items() if name not in ("delay", "expires_after")}
        job = Job(None, name, **{"perform_at": self.now + options.get("delay", 0), "change": change, **plain, **more})
        if job.expires_at is None and "expires_after" in options:
            job.expires_at = job.perform_at + options["expires_after"]
        return job

    def enqueue(self, id, name, change, options, *, by=None, **more):
        """Returns the job that will do the work. `by` is the running job that enqueues it."""
        new = self.new_job(name, change, options, parent_id=by and by.id, **more)
        if twin := self._line_up(new, by):
            self._stand_in(twin, new, None if "expires_at" in options else options.get("expires_after"))
            return twin
        return self.add(new, id)

    def _line_up(self, new, by):
        """Returns the twin that makes the new job needless, or else puts it behind the twin that it must follow."""
        if twins := self.twins(new.name, new.debounce_key):
            if twins[-1].state == "waiting":
                return twins[-1]
            new.waits_for = twins[-1]
        if holder := self.key_holder(new):
            if holder is not by and holder not in self.overdue():
                return holder
            new.waits_for = new.handed_by = holder
        return None

    def _stand_in(self, twin, new, expires_after):
        if new.debounce_key:
            twin.change, twin.meta = new.change, new.meta
        if twin.state != "waiting" or twin.expires_at is None:
            return
        if new.expires_at is None:
            twin.expires_at = None
        elif expires_after:
            twin.expires_at = max(twin.expires_at, max(twin.perform_at, new.perform_at) + expires_after)
        else:
            twin.expires_at = max(twin.expires_at, new.expires_at)
            if twin.perform_at >= twin.expires_at:
                twin.perform_at = new.perform_at

    def add(self, job, id):
        job.id, self.jobs[id] = id, job
        if job.unique_key:
            self.key_takers[job.name, job.unique_key] = job
        return job

    def key_holder(self, job):
        taker = self.key_takers.get((job.name, job.unique_key))
        unfinished = list(filter(self.is_unfinished, (taker, taker and taker.handed_by)))
        return min(unfinished, key=lambda job: job in self.overdue(), default=None)

    def is_unfinished(self, job):
        return job is not None and job.id in self.jobs and job.state not in FINISHED

    def twins(self, name, debounce_key):
        """The unfinished jobs of a debounce key, the latest last."""
        alike = (job for job in self.jobs.values() if (job.name, job.debounce_key) == (name, debounce_key))
        return [job for job in alike if debounce_key and job.state not in FINISHED]

    def is_freed(self, job):
        """Whether it is a successor that waits for nothing but the next look at its twin."""
        is_due = job.state == "waiting" and job.perform_at <= self.now
        return is_due and job.waits_for is not None and not self.is_unfinished(job.waits_for)

    def open_runs(self, schedule):
        return [job for job in self.jobs.values() if job.schedule == schedule and job.state not in FINISHED]

    # Batches

    def members(self, batch):
        return [job for job in self.jobs.values() if job.batch is batch and job.is_member]

    def is_complete(self, batch):
        harmless = FINISHED if batch.goes_on or batch.is_cancelled else ("succeeded", "cancelled")
        return all(job.state in harmless for job in self.members(batch))

    def is_spared_by_clean_up(self, job):
        then = job.batch and self.jobs.get(job.batch.then_id)
        is_wanted = job.batch and (not job.batch.has_ended or (then and then.state not in ("succeeded", "cancelled")))
        return bool(job.holds_queue or is_wanted)

    # Running

    def overdue(self):
        waiting = (job for job in self.jobs.values() if job.state == "waiting")
        return [job for job in waiting if job.expires_at is not None and job.expires_at <= self.now]

    def expire(self, besides=()):
        for job in (overdue := [job for job in self.overdue() if job.id not in besides]):
            self._end(job, "expired")
        return overdue

    def start(self, job):
        """Checks the promises that no option of a job, and no action of an operator, may break."""
        running = [other for other in self.jobs.values() if other.state == "started"]
        assert job.expires_at is None or self.now < job.expires_at
        assert not (job.unique_key and (job.name, job.unique_key) in {(one.name, one.unique_key) for one in running})
        assert not [other for other in self.twins(job.name, job.debounce_key) if other in running]
        if (rule := self.rule(job.queue)).rate:
            bucket, last = self.buckets.get(job.queue, (Bucket(INTERVAL, rule.burst), self.now))
            assert bucket.take(1, self.now - last), "it starts sooner than its queue's rate allows"
            self.buckets[job.queue] = bucket, self.now
        self.spent_at[job.queue] = self.now
        job.state, job.claim, job.attempt, job.is_asked_to_stop = "started", job.claim + 1, job.attempt + 1, False

    def owner_of(self, id, claim):
        job = self.jobs.get(id)
        return job if job and (job.state, job.claim) == ("started", claim) else None

    def finish(self, id, claim, ending):
        """Returns the verdict on that attempt."""
        if not (job := self.owner_of(id, claim)):
            return "refused"
        state = "cancelled" if ending.state != "succeeded" and job.is_asked_to_stop else ending.state
        self._end(job, "failed" if state == "snoozed" else state)
        job.result = claim if ending.has_result else None
        if state == "snoozed":
            job.state, job.attempt, job.perform_at = "waiting", job.attempt - 1, self.now + ending.pause
            if ending.holds_lane:
                self.pause(job.queue or job.name, until=job.perform_at)
        elif state == "failed" and ending.may_retry and job.attempt <= job.retries:
            job.state, job.perform_at = "waiting", self.now + ending.pause
            return "retrying"
        return state

    def _end(self, job, state):
        job.state, job.holds_queue = state, state == "failed" and self.rule(job.queue).ordered
        job.has_held_queue |= job.holds_queue
        job.cancel = object()

    # An operator's actions. Each returns False if it must be refused.

    def override(self, queue, limits):
        if is_allowed := limits["concurrency"] == 1 or not self.rule(queue).ordered:
            self.overrides[queue] = limits
            self.buckets.pop(queue, None)
        return is_allowed

    def reset(self, job, force=False):
        if not (job.state in FINISHED or (force and job.state == "started")) or job.is_replaced:
            return False
        if self.key_holder(job) not in (None, job):
            return False
        if job.state in FINISHED and self.twins(job.name, job.debounce_key):
            return False
        if job.schedule in self.alone and (runs := self.open_runs(job.schedule)) and runs[0] is not job:
            keeps_them_apart = job.state == "failed" and job.has_only_slot and runs[0].queue == job.queue
            if not keeps_them_apart:
                return False
        self._start_afresh(job)
        job.waits_for = job.waits_for if job.perform_at > self.now else None
        self.add(job, job.id)
        return True

    def _start_afresh(self, job):
        if job.attempt or job.perform_at < self.now:
            job.perform_at = self.now
        if job.expires_at is not None and job.expires_at <= self.now:
            job.expires_at = None
        job.state, job.attempt, job.result = "waiting", 0, None

    def rerun(self, old, changes):
        """Returns the new job, which has no id yet. It is all that the old one was, but for the changes."""
        if old.state == "started" or self.is_unfinished(old.rerun_as) or old.is_replaced:
            return False
        unused = {"waits_for": None, "handed_by": None, "rerun_as": None, "holds_queue": False, "has_held_queue": False}
        new, was = replace(old, id=None, claim=0, **unused, **changes), old.state
        self._start_afresh(new)
        old.state = "cancelled"
        follows = old.handed_by if was == "waiting" else None
        is_refused = self._line_up(new, follows) or (old.schedule in self.alone and self.open_runs(old.schedule))
        old.state = was
        if is_refused:
            return False
        self.cancel(old)
        old.rerun_as, old.is_member = new, False
        return new

    def fail(self, job):
        if is_allowed := job.state == "started":
            self._end(job, "failed")
        return is_allowed

    def cancel(self, job):
        if job.state in ("succeeded", "cancelled"):
            return False
        if job.state == "started":
            job.is_asked_to_stop = True
        else:
            self._end(job, "cancelled")
        return True

    def delete(self, job):
        if job.state == "started":
            return False
        if self.key_takers.get((job.name, job.unique_key)) is job:
            self.key_takers[job.name, job.unique_key] = job.handed_by if self.is_unfinished(job.handed_by) else None
        self.spent_at[job.queue] = self.now  # It may have been cleared to start, and nothing tells that it did not.
        del self.jobs[job.id]
        return True

    def move(self, job, place):
        """`place` has some of name, queue and priority."""
        moved = replace(job, **place)
        if job.state != "waiting" or vars(moved) == vars(job):
            return False
        if moved.name != job.name:
            has_key = job.unique_key or job.debounce_key
            if has_key and self.is_unfinished(job.waits_for):
                return False
            if self.key_holder(moved) or self.twins(moved.name, job.debounce_key):
                return False
            if self.key_takers.get((job.name, job.unique_key)) is job:
                del self.key_takers[job.name, job.unique_key]
        job.holds_queue &= moved.queue == job.queue
        self.spent_at[job.queue] = self.now
        is_renamed = moved.name != job.name
        vars(job).update(place)
        if is_renamed:
            self.add(job, job.id)
        return True

    def restore(self, job, was, cancel):
        """Undoes a cancel. `was` is a copy of the job from before it."""
        if job.id not in self.jobs or (job.state, job.cancel, job.rerun_as) != ("cancelled", cancel, was.rerun_as):
            return False
        if was.state == "started" or (job.batch and job.batch.is_cancelled):
            return False
        if was.state == "waiting":
            twins = [self.key_holder(job), *self.twins(job.name, job.debounce_key)[-1:]]
            if any(twin not in (None, job.waits_for) for twin in twins):
                return False
            if job.schedule in self.alone and self.open_runs(job.schedule):
                return False
            self.add(job, job.id)
        fellows = [other for other in self.jobs.values() if other.queue == job.queue]
        rule, has_gone_on = self.rule(job.queue), any(one.state == "started" or one.holds_queue for one in fellows)
        job.holds_queue = was.holds_queue and rule.ordered and (rule.concurrency > 1 or not has_gone_on)
        job.state = was.state
        return True
