"""The tables. docs/architecture.md explains how they work together.

What only one server needs is in ddl.py. Given here, it would make every process import that server's dialect.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Column,
    ColumnElement,
    Identity,
    Index,
    Integer,
    MetaData,
    SmallInteger,
    Table,
    literal_column,
)
from sqlalchemy.schema import SchemaItem

from workhorse.db.columns import Id, LongText, Micros, Name, Real, Summary
from workhorse.model.states import READY
from workhorse.model.text import MAX_NAME

# The oldest code that may use these tables. Additions leave it as it is, and are listed in steps.py.
VERSION = 2
LOCK_COUNT = 4096

# Values of jobs.run_status
RUN_OPEN, RUN_ENDED = 1, 2
# Values of batches.stage
FILLING, RUNNING, ENDED = 1, 2, 3
# Values of jobs.member_status
MEMBER_OPEN, MEMBER_SUCCEEDED, MEMBER_FAILED, MEMBER_CANCELLED = MEMBER_STATUSES = 1, 2, 3, 4

metadata = MetaData()


def const(value: str | int) -> ColumnElement[Any]:
    """One of our own constants, written into the SQL: a partial index cannot match a parameter."""
    return literal_column(f"'{value}'", Name()) if isinstance(value, str) else literal_column(str(value), Integer())


def _table(name: str, *items: SchemaItem, **options: Any) -> Table:
    return Table(f"workhorse_{name}", metadata, *items, **options)


def _serial_id() -> Column[int]:
    return Column("id", Id, Identity(), primary_key=True)


def _given_key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _counter(name: str, kind: Any = Integer) -> Column[int]:
    return Column(name, kind, nullable=False, server_default=const(0))


def _pause() -> list[Column[Any]]:
    return [Column("paused_at", Micros), Column("paused_by", Name), Column("pause_reason", Summary)]


meta = _table("meta", _given_key("name", Name), _required("amount", BigInteger), Column("holder", BigInteger))

jobs = _table(
    "jobs",
    _serial_id(),
    # What orders a job within its phase, so that one index serves all phases. It is the priority while the job is
    # ready or parked, perform_at while it is later, the worker's id while it is held, and finished_at afterwards.
    _required("sort_key", BigInteger),
    _required("created_at", Micros),
    _required("perform_at", Micros),
    _counter("priority"),
    _counter("claim"),
    _counter("attempt"),
    _counter("retries"),
    _counter("has_failed", SmallInteger),
    _required("phase", Name(9)),
    _required("name", Name),
    # The name, behind "+" with a queue and "-" without. By its index, a worker skips the jobs that it cannot run.
    _required("lane", Name(MAX_NAME + 1)),
    Column("queue", Name),
    # Set while the job occupies its queue. A serial queue has only slot 0, so it can have only one occupant.
    Column("slot_queue", Name),
    Column("slot", BigInteger),
    Column("timeout", Micros),
    Column("max_lateness", Micros),
    Column("expires_at", Micros),
    Column("deadline", Micros),  # expires_at, for as long as the job waits.
    Column("locked_at", Micros),
    Column("started_at", Micros),
    Column("finished_at", Micros),
    Column("owner", Name),
    Column("schedule", Name),
    Column("occurrence", Micros),
    Column("run_status", SmallInteger),  # Set until the schedule has counted this run's outcome.
    Column("unique_key", Name),
    Column("description", Summary),
    Column("error_type", Name),
    Column("error", Summary),
    _required("arguments", LongText),
    Column("meta", LongText),
    Column("rerun_of", BigInteger),  # An operator has run that job again as this one.
    Column("rerun_as", BigInteger),
    Column("debounce_key", Name),
    Column("waits_for", BigInteger),  # It does not become due before that job has finished.
    Column("batch_id", BigInteger),
    Column("member_status", SmallInteger),  # Only a batch's members have one, and so not its `then`.
    Column("runs_beside", SmallInteger),  # If set, `waits_for` is there only for version 0.2; see keys/unique_keys.py.
    Column("parent_id", BigInteger),  # The job that enqueued it.
    Column("public_id", Name),  # One that is used again means its latest job.
    sqlite_autoincrement=True,
)


# SQLite would take any text for a number, and one such row edited by hand would stop every claim.
for _name in ("sort_key", "perform_at", "priority", "retries", "timeout", "max_lateness", "expires_at", "deadline"):
    jobs.append_constraint(CheckConstraint(f"typeof({_name}) IN ('integer', 'null')").ddl_if(dialect="sqlite"))


def _job_index(name: str, columns: str, where: str | None = None, *, unique: bool = False) -> Index:
    """ddl.py adds the predicate, where the database has partial indexes."""
    indexed = [jobs.c[column] for column in columns.split()]
    return Index(f"workhorse_jobs_{name}", *indexed, unique=unique, info={"sqlite": where, "postgresql": where})


by_phase = _job_index("by_phase", "phase sort_key id")
by_lane = _job_index("by_lane", "phase lane priority id", f"phase = '{READY}'")
# PostgreSQL drops a query's condition if the index's predicate implies it. Without "phase = 'ready'" it could not
# descend by the first column, so the predicate names a second phase, which no job has.
by_lane.info["postgresql"] = f"phase IN ('{READY}', 'never')"
by_queue = _job_index("by_queue", "phase queue priority id", "queue IS NOT NULL")
by_slot = _job_index("by_slot", "slot_queue slot", "slot_queue IS NOT NULL", unique=True)
by_deadline = _job_index("by_deadline", "deadline", "deadline IS NOT NULL")
by_run = _job_index("by_run", "run_status schedule", "run_status IS NOT NULL")
by_member = _job_index("by_member", "member_status batch_id id", "member_status IS NOT NULL")
by_public_id = _job_index("by_public_id", "public_id id", "public_id IS NOT NULL")
by_parent = _job_index("by_parent", "parent_id id", "parent_id IS NOT NULL")

# Apart from jobs, since a write to its row would fail a job's own transaction under snapshot isolation.
attempts = _table(
    "attempts",
    _given_key("job_id", BigInteger),
    _given_key("claim", Integer),
    Column("outcome", Name(9)),
    Column("owner", Name),
    Column("started_at", Micros),
    Column("finished_at", Micros),
    Column("progress_done", Real),
    Column("progress_total", Real),
    Column("exit_status", Integer),
    Column("cancelled_by", Name),
    Column("error_type", Name),
    Column("error", Summary),
    Column("traceback", LongText),
    Column("log", LongText),
)

results = _table(
    "results", _given_key("job_id", BigInteger), _given_key("claim", Integer), _required("result", LongText)
)

# What Celery's tasks store beside their results; see celery/state_rows.py.
task_states = _table(
    "task_states",
    _given_key("kind", Name(9)),
    _given_key("name", Name),
    _required("written_at", Micros),
    _required("payload", LongText),
)

# Apart from jobs, so that a caller who holds a key in an open transaction never stalls a worker.
unique_keys = _table(
    "unique_keys", _given_key("name", Name), Column("job_id", BigInteger), Column("other_ids", LongText)
)

# "Look at this queue again." Anyone may add one without taking a lock.
nudges = _table(
    "nudges",
    _serial_id(),
    _required("priority", Integer),
    _required("queue", Name),
    Index("workhorse_nudges_in_order", "priority", "id"),
)

# A queue is settled under the row that its name hashes to. The rows are fixed, so none is ever missing.
queue_locks = _table("queue_locks", _given_key("id", Integer), _counter("settings_version", BigInteger))

queue_rules = _table(
    "queue_rules",
    _given_key("pattern", Name),
    _required("concurrency", Integer),
    _required("is_ordered", SmallInteger),
    Column("declared_with", LongText, nullable=False, default="[]"),  # Unused, but an upgrade removes no column.
    Column("declared_by", LongText),  # The applications that declare it.
    Column("max_wait", Micros),
    Column("rate", Name),
    Column("burst", Integer),
)

# A pause with no `paused_until` lasts until somebody resumes.
queue_pauses = _table("queue_pauses", _given_key("queue", Name), *_pause(), Column("paused_until", Micros))
name_pauses = _table("name_pauses", _given_key("name", Name), *_pause(), Column("paused_until", Micros))

# Apart from queue_rules, which workers rewrite.
queue_overrides = _table(
    "queue_overrides",
    _given_key("queue", Name),
    _required("changes", Summary),  # The fields of its rule that are overridden, as JSON.
    _required("set_at", Micros),
    _required("set_by", Name),
    Column("reason", Summary),
)

queue_budgets = _table(
    "queue_budgets",
    _given_key("queue", Name),
    _required("next_at", Micros),
    _required("spacing", Micros),  # The interval between starts when `next_at` was written.
    Column("wake_at", Micros),
    _required("is_throttled", SmallInteger),
    _required("let_through", LongText),
    Index("workhorse_budgets_by_wake", "wake_at"),
)

# A key's `job_id` is its latest job, and `ahead_id` the one that was running when that was enqueued.
debounce_keys = _table(
    "debounce_keys", _given_key("name", Name), Column("job_id", BigInteger), Column("ahead_id", BigInteger)
)

batches = _table(
    "batches",
    _serial_id(),
    _required("stage", SmallInteger),
    _required("created_at", Micros),
    _required("goes_on", SmallInteger),  # on_failure="continue"
    Column("description", Summary),
    Column("then_name", Name),
    Column("then_call", LongText),
    Column("then_id", BigInteger),
    Column("cancelled_by", Name),
    Column("ended_at", Micros),
    # These are set when it ends. Until then, its members are counted.
    Column("succeeded", BigInteger),
    Column("failed", BigInteger),
    Column("cancelled", BigInteger),
    Index("workhorse_batches_by_stage", "stage", "id"),
    sqlite_autoincrement=True,
)

schedules = _table(
    "schedules",
    _given_key("name", Name),
    _required("due_at", Micros),
    _required("next_at", Micros),
    _required("is_exclusive", SmallInteger),  # overlap="wait"
    _required("created_at", Micros),
    _required("declared_at", Micros),
    *_pause(),
    _counter("failures_in_a_row"),
    Column("recent", Name),
    Column("last_job_id", BigInteger),
    Column("last_finished_at", Micros),
    Column("last_success_at", Micros),
    Column("last_dropped", Summary),
    Column("resumed_at", Micros),
    _required("carried", LongText),
    _required("spent", LongText),
    _required("declaration", LongText),
    Column("declared_by", Name(64)),  # The digest of its application.
    Column("undeclared_at", Micros),  # When its application was found to run without it.
    Column("paused_until", Micros),
    # Only a schedule that was set at run time has these two. There can be too many of those to read them all.
    Column("look_at", Micros),  # When a worker must next look at it.
    Column("check_at", Micros),  # From when it may have a problem.
    Index("workhorse_schedules_by_due", "due_at"),
)
by_look = Index("workhorse_schedules_by_look", schedules.c.look_at, schedules.c.due_at)
by_check = Index("workhorse_schedules_by_check", schedules.c.check_at, schedules.c.name)

applications = _table("applications", _given_key("digest", Name(64)), _required("application", LongText))

workers = _table(
    "workers",
    _serial_id(),
    _required("token", BigInteger),  # Names its presence lock.
    _required("host", Name),
    _required("pid", Integer),
    Column("slot", Name),
    _required("state", Name(11)),
    _counter("has_lock", SmallInteger),
    _counter("drain_requested", SmallInteger),
    _counter("memory_mb"),
    _required("dead_after", Micros),
    _required("started_at", Micros),
    _required("heartbeat_at", Micros),
    Column("polled_at", Micros),
    Column("error", Summary),
    _required("profile", LongText),
    Column("replace_asked_at", Micros),  # When an operator asked for it to be replaced.
    sqlite_autoincrement=True,
)

# Where a running job's code is. Its worker writes that when asked, and unasked once the job has run for long.
stacks = _table(
    "stacks",
    _given_key("job_id", BigInteger),
    _given_key("claim", Integer),
    Column("asked_at", Micros),
    Column("seen_at", Micros),
    Column("unchanged_since", Micros),
    Column("stack", LongText),
)

activity = _table(
    "activity",
    _given_key("minute_at", Micros),
    _given_key("worker_id", BigInteger),
    _counter("succeeded", BigInteger),
    _counter("failed", BigInteger),
    Column("due", BigInteger),
)

# How each job name fared in a period. A worker adds rows of width 0, which are soon added into those of every width.
summaries = _table(
    "summaries",
    _given_key("width", Micros),
    _given_key("period_at", Micros),
    _given_key("writer", BigInteger),
    _required("tallies", LongText),
)

# Its one row says how long each job name usually takes, and lately does.
paces = _table("paces", _given_key("id", Integer), _required("next_fold_at", Micros), Column("paces", LongText))

deploys = _table(
    "deploys",
    _serial_id(),
    _required("started_at", Micros),
    _required("seen_at", Micros),  # When a worker last ran this code.
    _required("digest", Name(64)),
    _required("is_first", SmallInteger),  # The first start of an application changes nothing, so it is not shown.
    _required("is_latest", SmallInteger),  # Of its application.
    Column("application", Name),
    Column("release_name", Name),
    _required("code", LongText),  # A checksum for each job name.
    Column("keep_finished", Micros),  # As the worker that last started with this code had it, or 0 if it had none.
)

outages = _table("outages", _given_key("began_at", Micros), _required("ended_at", Micros))

# A schedule's finished runs and missed occurrences. An old row may stand for several, up to `last_occurrence`.
past_runs = _table(
    "past_runs",
    _serial_id(),
    _required("schedule", Name),
    _required("occurrence", Micros),
    _required("last_occurrence", Micros),
    _required("amount", BigInteger),
    _required("outcome", Name(9)),
    _required("noted_at", Micros),
    _counter("is_merged", SmallInteger),
    Column("job_id", BigInteger),
    Column("started_at", Micros),
    Column("finished_at", Micros),
    Column("duration", Micros),
    Column("reason", Name),
    Index("workhorse_past_runs_by_key", "schedule", "occurrence"),
    Index("workhorse_past_runs_by_time", "noted_at"),
    Index("workhorse_past_runs_to_merge", "is_merged", "schedule"),
)
by_outcome = Index("workhorse_past_runs_by_outcome", past_runs.c.outcome, past_runs.c.noted_at)

# Occurrences that an operator has asked for, and that wait for their turn.
make_ups = _table(
    "make_ups", _given_key("schedule", Name), _counter("is_next", SmallInteger), _required("occurrences", LongText)
)

# The last boot of each host that a schedule has run for. The digest stands for the schedule's key and the host's name.
boots = _table("boots", _given_key("digest", Name(64)), _required("boot", Name))

actions = _table(
    "actions",
    _serial_id(),
    _required("acted_at", Micros),
    _required("actor", Name),
    _required("action", Name),
    _required("target", Summary),
    Column("detail", Summary),
    Column("undone_by", BigInteger),  # The entry of its undo.
)

# What an action has replaced, for its undo. An action on many jobs has a row for each of its transactions.
undo_notes = _table(
    "undo_notes",
    _serial_id(),
    _required("action_id", BigInteger),
    _required("turn", SmallInteger),  # An undo takes the notes in the order of this, and then of their ids.
    _required("note", LongText),
    Index("workhorse_undo_notes_in_order", "action_id", "turn", "id"),
)

alerts = _table("alerts", _given_key("digest", Name(64)), _required("problem", LongText))
