"""What the parts of one worker share."""

import contextvars
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workhorse.core.attempt.callbacks import Callbacks
from workhorse.core.attempt.job_loop import JobLoop
from workhorse.core.liveness.crash_record import CrashRecord
from workhorse.model.settings import WorkerSettings
from workhorse.notifiers.hub import Hub
from workhorse.registry import Registry
from workhorse.tables.store import Store
from workhorse.transactions.foreign import ForeignTransactions


@dataclass
class Context:
    store: Store
    registry: Registry
    settings: WorkerSettings
    hub: Hub
    session_factory: Callable[..., Any] | None
    enclose: Callable[..., None] | None = None  # It runs an attempt within the `around_job` hooks; see hooks.py.
    foreign: ForeignTransactions | None = None  # Those of the application's ORM, if that is not SQLAlchemy.
    label: str = ""  # "host:pid"
    stopping: threading.Event = field(default_factory=threading.Event)  # It is set when the worker claims no more.
    # Whether source files have changed since the worker started. A new child process would run other code than the
    # worker, so it starts none.
    has_old_code: bool = False
    crash_record: CrashRecord = field(default_factory=CrashRecord)
    loop: JobLoop = field(default_factory=JobLoop)
    # Each job starts with a copy of these, which the `around_worker` hooks have set.
    variables: contextvars.Context = field(default_factory=contextvars.Context)

    def __post_init__(self) -> None:
        self.callbacks = Callbacks(self.store, self.registry)
