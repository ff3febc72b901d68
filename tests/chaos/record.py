"""All that the checker reads. Times are on the host's monotonic clock, which all processes share."""

import json
import math
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import func, select

from tests.chaos.application import DEAD_AFTER
from tests.chaos.mix.jobs import NAMES as MIXED_NAMES
from tests.chaos.mix.record import Mix
from tests.chaos.shop import ledger, own_writes
from workhorse.tables import schema

CLOCK_TOLERANCE = 0.01  # SQLite's clock counts milliseconds.
# A worker on a crowded machine may need this long to reconnect, and a judge to write its verdict.
_RECONNECTING = 3 * DEAD_AFTER
_SLOW_LOOK = 0.5  # Seconds. It takes this long only if the machine or the server is overloaded.


@dataclass(slots=True)
class Run:
    """One call of a job's code, from the journal."""

    job_id: int
    claim: int
    pid: int
    began: float
    ended: float = math.inf
    has_returned: bool = False
    events: tuple = ()  # All that it noted after its beginning.


@dataclass(slots=True)
class Row:
    """A job as the database has it at the end."""

    id: int
    phase: str
    claim: int
    arguments: dict
    name: str = "work"
    queue: str | None = None
    priority: int = 0
    retries: int = 0
    expires_at: int | None = None
    unique_key: str | None = None
    debounce_key: str | None = None
    schedule: str | None = None
    occurrence: int | None = None
    slot: int | None = None
    timeout: int | None = None
    attempt: int = 1
    rerun_of: int | None = None
    created_at: float = -math.inf
    finished_at: float = math.inf
    started_at: float = -math.inf
    is_delayed: bool = False


@dataclass(slots=True)
class Ending:
    """What the job's history says became of an attempt."""

    outcome: str
    error_type: str | None = None
    pid: int | None = None
    at: float = 0
    error: str | None = None
    log: str | None = None
    progress: float | None = None


@dataclass(slots=True)
class Order:
    """An enqueue in one of the application's open transactions."""

    job_id: int
    must_exist: bool


@dataclass(slots=True)
class Report:
    """A problem that `app.problems()` returned in a call from `began` to `ended`."""

    kind: str
    summary: str
    began: float
    ended: float
    since: float | None = None
    pid: int | None = None
    job_id: int | None = None
    schedule: str | None = None
    count: int | None = None
    queue: str | None = None
    name: str | None = None  # Of a job.
    batch: int | None = None


@dataclass
class Record:
    folder: Path
    planned: int = 0
    delayed: set = field(default_factory=set)  # Numbers of the jobs that were not due at once.
    on_this_host: set = field(default_factory=set)  # The workers' pids that other workers can see.
    workers: list = field(default_factory=list)  # For each slot, the pids of the workers that have begun a job.
    # From the faults
    killed_at: dict = field(default_factory=dict)
    stops: list = field(default_factory=list)  # pid, from, to
    disconnections: list = field(default_factory=list)  # pid, from, to
    pauses: list = field(default_factory=list)  # queue, from, to
    name_pauses: list = field(default_factory=list)  # job name, from, to
    narrowings: list = field(default_factory=list)  # queue, from, to; its limit was overridden to 1
    # From the application
    orders: list = field(default_factory=list)
    hold_ups: list = field(default_factory=list)  # How its open transactions kept workers from going on.
    write_locks: list = field(default_factory=list)  # from, to; on SQLite
    answers: dict = field(default_factory=dict)  # What `wait` returned, by job id.
    closing_at: float = math.inf  # When it began to pause the schedules, to end the run.
    # From the jobs and their processes
    freezes: list = field(default_factory=list)  # pid, from, to
    own_writes: list = field(default_factory=list)  # job id, claim, whether it was meant to be committed
    runs: list = field(default_factory=list)
    writes: list = field(default_factory=list)  # job id, claim
    commands: Counter = field(default_factory=Counter)  # How often each command ran, by job id.
    # From Workhorse
    rows: dict = field(default_factory=dict)
    endings: dict = field(default_factory=dict)  # By job id and claim.
    results: dict = field(default_factory=dict)  # By job id.
    nudges: int = 0
    leftovers: dict = field(default_factory=dict)  # By table, the rows that outlast the deletion of all jobs.
    slow_looks: list = field(default_factory=list)  # from, to; of `problems()`, which waits for no lock
    reports: list = field(default_factory=list)
    complaints: list = field(default_factory=list)
    mix: Mix = field(default_factory=Mix)  # The mixed jobs are only here, and not in the fields above.
    clock_offset: float = field(default_factory=lambda: time.time() - time.monotonic())

    def monotonic(self, micros):
        """Convert one of the database's times."""
        return micros / 1e6 - self.clock_offset

    def was_cut_off(self, pid, at):
        """A stopped or frozen process cannot reconnect, so its time to do so begins anew when it goes on."""
        freezes = [(frozen, began, ended) for frozen, began, ended in self.freezes if ended - began > DEAD_AFTER / 2]
        stops = sorted((began, ended) for stopped, began, ended in self.stops + freezes if stopped == pid)
        for cut, cut_at, back_at in self.disconnections:
            for began, ended in stops:
                back_at = max(back_at, ended) if began <= back_at + _RECONNECTING else back_at
            if cut == pid and cut_at <= at <= back_at + _RECONNECTING:
                return True
        return False

    def may_be_lost(self, pid, at):
        """Whether other workers were right to take this one for dead."""
        return self.killed_at.get(pid, math.inf) <= at or (pid not in self.on_this_host and self.was_cut_off(pid, at))

    def read_problems(self, app, pids):
        """`pids` are the workers' processes, by the workers' ids."""
        began, problems, ended = time.monotonic(), app.problems(), time.monotonic()
        self.slow_looks += [(began, ended)] * (ended - began > _SLOW_LOOK)
        for one in problems:
            since = one.since and one.since.timestamp() - self.clock_offset
            subjects = pids.get(one.worker_id), one.job and one.job.id, one.schedule, one.count
            subjects += one.queue, one.name or (one.job and one.job.name), one.batch
            self.reports.append(Report(one.kind, one.summary, began, ended, since, *subjects))

    def has_worked(self, pid):
        return (self.folder / f"{pid}.journal").exists()

    def read_files(self):
        for journal in self.folder.glob("*.journal"):
            pid, open_runs = int(journal.stem), {}
            for event, job_id, claim, at in map(str.split, journal.read_text().splitlines()):
                key = int(job_id), int(claim)
                if event == "began":
                    open_runs[key] = Run(*key, pid, float(at), self.killed_at.get(pid, math.inf))
                    self.runs.append(open_runs[key])
                    continue
                run = open_runs[key]
                run.events += (event,)
                run.has_returned |= event == "returned"
                if event in ("returned", "raised", "lingered"):
                    run.ended = float(at)
        for file in self.folder.glob("*.freezes"):
            self.freezes += [(int(file.stem), *map(float, line.split())) for line in file.read_text().splitlines()]
        for file in self.folder.glob("*.facts"):
            lines = map(json.loads, file.read_text().splitlines())
            self.mix.facts |= {(job_id, claim): facts for job_id, claim, facts in lines}
        runs, self.runs = sorted(self.runs, key=lambda run: run.began), []
        for run in runs:
            (self.mix if (run.job_id, run.claim) in self.mix.facts else self).runs.append(run)
        commands = self.folder / "commands"
        self.commands = Counter(map(int, commands.read_text().split() if commands.exists() else ()))
        for log in self.folder.glob("*.log"):
            lines = log.read_text(errors="replace").splitlines()
            self.complaints += [f"{log.name}: {line}" for line in lines if _is_engine_error(line)]

    def read_database(self, connection):
        for write in map(tuple, connection.execute(select(ledger))):
            (self.mix if write in self.mix.facts else self).writes.append(write)
        self.own_writes = [tuple(row) for row in connection.execute(select(own_writes))]
        names = [name for name in Row.__slots__ if name != "is_delayed"]
        for found in connection.execute(select(*(schema.jobs.c[name] for name in names))):
            row = Row(*found)
            (self.mix if row.name in MIXED_NAMES else self).rows[row.id] = row
            row.created_at = self.monotonic(found.created_at)
            row.arguments = json.loads(found.arguments)
            row.is_delayed = row.arguments.get("number") in self.delayed
            row.finished_at = self.monotonic(found.finished_at or math.inf)
            row.started_at = self.monotonic(found.started_at or -math.inf)
        for one in connection.execute(select(schema.attempts).where(schema.attempts.c.outcome.is_not(None))):
            pid, at = one.owner and int(one.owner.rpartition(":")[2]), self.monotonic(one.finished_at or 0)
            (self if one.job_id in self.rows else self.mix).endings[one.job_id, one.claim] = Ending(
                one.outcome, one.error_type, pid, at, one.error, one.log, one.progress_done
            )
        self.nudges = connection.scalar(select(func.count()).select_from(schema.nudges))


def _is_engine_error(line):
    """An outage is expected. A bug in the engine, or a statement that a unique index had to refuse, is not."""
    is_refusal = "is not available" in line and any(word in line.lower() for word in ("duplicate", "unique", "syntax"))
    is_bug = "failed, and will try again" in line or "crashed, and stops" in line
    return is_refusal or is_bug or line.startswith("Exception in thread")
