"""Ties a Celery application to a Workhorse."""

import logging
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, get_args

import msgspec
from celery import Celery, signals
from celery.result import denied_join_result
from kombu.exceptions import EncodeError
from kombu.utils.imports import symbol_by_name

from workhorse.app import Workhorse
from workhorse.celery import beat, broker, messages, settings, state_rows, tasks
from workhorse.celery.access import Access
from workhorse.celery.backend import Backend
from workhorse.celery.endings import current_run
from workhorse.celery.messages import Message
from workhorse.celery.tasks import HOSTNAME, TaskDefinition
from workhorse.core import job_queries
from workhorse.db.connection import Connection
from workhorse.handles import as_child, hooked
from workhorse.host import private_names
from workhorse.model import homes, public_ids
from workhorse.model.definitions import JobDefinition
from workhorse.model.errors import InvalidInput
from workhorse.model.options import JobOptions
from workhorse.model.queues import UNLIMITED, QueueRule, Served
from workhorse.model.records import Job
from workhorse.model.settings import WorkerSettings
from workhorse.model.states import FINISHED, WAITING
from workhorse.model.text import checked_name
from workhorse.model.times import SECOND
from workhorse.ops import job_actions
from workhorse.ops.base import current_actor
from workhorse.runners.process.runner import is_child_starting
from workhorse.schedules import declaration
from workhorse.tables import rows

# "rpc" would send its results through the broker, and "workhorse" is for an application that insists on a backend.
_BACKENDS = dict.fromkeys(("disabled", "rpc", "workhorse"), f"{Backend.__module__}:{Backend.__name__}")
_FORGET_STATES = "workhorse.celery.forget_old_states"
_KEEP_STATES_AT_MOST = timedelta(days=30)


def install(app: Workhorse, celery_app: Celery) -> None:
    """Makes the tasks of `celery_app` jobs of `app` from now on. It reads no setting and imports no task yet."""
    if not isinstance(app, Workhorse):
        raise InvalidInput(f"install takes a Workhorse and then a Celery application, not {app!r:.60} first")
    try:
        home = homes.find("celery", install)
    except InvalidInput:  # That matters only to a worker whose tasks need processes.
        home = None
    Installation(app, checked_celery(celery_app), home)


def checked_celery(value: object) -> Celery:
    if not isinstance(value, Celery):
        raise InvalidInput(f"{value!r:.60} is not a Celery application")
    return value


class _Worker:
    """What the receivers of the worker's signals get as their sender."""

    def __init__(self, celery: Celery, pool: str) -> None:
        self.app, self.pool_cls, self.hostname = celery, pool, HOSTNAME


class Installation:
    def __init__(self, app: Workhorse, celery: Any, home: str | None) -> None:
        """Importing the module `home` installs it again, as the process of a task must."""
        if isinstance(celery.amqp_cls, type) and issubclass(celery.amqp_cls, broker.Amqp):
            raise InvalidInput("this Celery application is installed already")
        self._app, self._celery, self._home, self._access = app, celery, home, Access(app)
        self._definitions: dict[str, TaskDefinition] = {}
        self._known_queues: set[str] = set()
        self._is_declared = self._is_child = False
        celery.amqp_cls = _in_front_of(celery.amqp_cls, broker.Amqp, access=self._access, send=self._send)
        celery.control_cls = _in_front_of(celery.control_cls, broker.Control, revoke_one=self._revoke)
        celery.loader.override_backends = {**celery.loader.override_backends, **_BACKENDS}
        private_names.drop_celerys_parts(celery)
        with app.registry.changing():
            app.registry.before_running.append(self._prepare)
            app.registry.remarks.append(lambda: (("celery", one) for one in settings.remarks(celery)))
        app.around_worker(self._with_worker_signals)
        app.on_job_expired(self._announce_expiry)
        signals.celeryd_init.connect(self._refuse_celerys_programs)
        signals.beat_init.connect(self._refuse_celerys_programs)

    def _refuse_celerys_programs(self, sender: Any, instance: Any = None, **_: object) -> None:
        """Celery's worker would wait for nothing, and its beat would send each periodic task a second time."""
        program = instance or sender
        if not isinstance(program, _Worker) and getattr(program, "app", None) is self._celery:
            raise SystemExit("This application's tasks and schedules go to Workhorse: start `workhorse run` instead.")

    # --- Sending

    def _definition(self, name: str) -> TaskDefinition:
        known = self._definitions.get(name)
        if known is None or (known.task is None and name in self._celery.tasks):
            known = TaskDefinition(self._celery, checked_name(name, "a task's name"), self._declare_queue)
            known.home, self._definitions[name] = self._home, known
        if routes := self._app.registry.routes:  # A process that only sends declares no job, which would follow them.
            known.follow(routes.values())
        return known

    def _send(self, message: Message) -> None:
        run, definition = current_run(), self._definition(message.name)
        if run and run.is_retried_by(message):
            return definition.hold_retry(run, message)
        if self._access.is_sandbox and message.name not in self._app.registry.jobs:
            self._declare_tasks()
        sent, envelope = definition.prepare(message)
        new = hooked(self._app.registry.on_enqueue, sent.new_job, [sent.arguments])
        new = as_child(new.changed(meta=messages.with_envelope(new.options.meta, envelope)), self._access.link.store)
        if run and run.is_followed_by(message):
            run.ending.steps.append(msgspec.structs.replace(sent, options=new.options))
        else:
            self._access.link.destination(None).insert(new, [sent.arguments])

    # --- Revoking

    def _revoke(self, task_id: str, terminate: bool) -> None:
        access, actor = self._access, current_actor()

        def revoke(conn: Connection) -> Job | None:
            """Returns the job if it is cancelled. The note stops a step that is not sent yet, or a retry."""
            found = state_rows.job_of(conn, task_id)
            targets = job_actions.lock(conn, [found.id]) if found else []
            if targets and targets[0].phase in FINISHED:
                return None
            if targets and (terminate or targets[0].phase in WAITING):
                job_actions.apply(conn, "cancel", targets, actor)
                return job_queries.get(conn, [targets[0].id], whole=True)[0]
            state_rows.write(conn, "revoked", task_id, actor)
            return None

        if public_ids.is_possible(task_id):
            job = access.write(revoke, in_transaction=access.is_uncommitted(task_id))
            if job:
                access.link.announce()
                self._announce_revoked(job, "revoked", with_signal=job.phase in FINISHED)

    def _announce_expiry(self, job: Job) -> None:
        if job.name in self._definitions:
            self._announce_revoked(job, "expired", with_signal=True)

    def _announce_revoked(self, job: Job, reason: str, *, with_signal: bool) -> None:
        """No worker takes such a job, so this process tells the user's backend and the signal's receivers."""
        definition = self._definition(job.name)
        task, request = definition.task, definition.context_of(job)
        if not isinstance(backend := (task or self._celery).backend, Backend):
            backend.mark_as_revoked(job.public_id, reason, request=request)
        if task and with_signal:
            signals.task_revoked.send(task, request=request, terminated=False, signum=None, expired=reason == "expired")

    # --- Declaring

    def _prepare(self, chosen: WorkerSettings) -> WorkerSettings:
        if not self._is_declared:
            self._declare()
        self._declare_tasks()  # An earlier worker or sandbox may have come before some were imported.
        # A task with a rate has a queue of its own for each of Celery's.
        served, limited = chosen.queues, [one for one in self._definitions.values() if one.rate]
        if "" not in served.prefixes:
            names = tuple(one.queue_for(name) for one in limited for name in served.names)
            prefixes = tuple(one.queue_for(prefix) for one in limited for prefix in served.prefixes)
            served = Served(served.unqueued, served.names + names, served.prefixes + prefixes)
        pool_size = chosen.pool_size or settings.concurrency(self._celery.conf)
        return msgspec.structs.replace(chosen, queues=served, pool_size=pool_size)

    def _declare(self) -> None:
        celery = self._celery
        if is_child_starting():
            self._is_child = True
            os.environ.setdefault("CELERY_SKIP_CHECKS", "1")  # The worker has run Django's checks.
        elif self._home == "__main__":  # By this, Celery gives a script's tasks the same names in another process.
            os.environ["MP_MAIN_FILE"] = str(sys.modules["__main__"].__file__)
        celery.loader.import_default_modules()
        celery.finalize()
        settings.check(celery)
        if not (self._is_child or self._access.is_sandbox):
            settings.check_tables_of_beat(celery)
        tracers_log = logging.getLogger("celery.app.trace")
        tracers_log.addFilter(tasks.is_not_told_twice)
        tracers_log.setLevel(tracers_log.level or logging.WARNING)
        self._declare_tasks()
        for key, entry in self._entries().items():
            try:
                self._declare_schedule(key, entry)
            except (InvalidInput, EncodeError) as error:
                raise InvalidInput(f"Celery: the entry {key!r} of beat_schedule: {error}") from None
        self._declare_cleanup()
        for queue in (celery.conf.task_default_queue, *celery.amqp.queues):
            self._declare_queue(queue)
        self._is_declared = True

    def _declare_tasks(self) -> None:
        registry = self._app.registry
        for definition in map(self._definition, sorted(self._celery.tasks)):
            if registry.jobs.get(definition.name) is not definition:
                registry.add(definition)
                self._declare_queue(definition.usual_queue)
                if definition.rate:
                    rule = QueueRule(UNLIMITED, rate=definition.rate)
                    registry.queue_rules.setdefault(definition.queue_for("*"), rule)

    def _declare_queue(self, queue: str) -> None:
        """Lifts a queue's limit, unless it has a rule. A queue that no setting names is met with its first task."""
        if queue in self._known_queues:
            return
        self._known_queues.add(queue)
        rules = self._app.registry.snapshot().queue_rules
        if queue not in rules and not queue.startswith(tuple(one[:-1] for one in rules if one.endswith("*"))):
            with self._app.registry.changing():
                self._app.registry.queue_rules[queue] = QueueRule(UNLIMITED)

    def _entries(self) -> dict[str, Any]:
        conf, entries = self._celery.conf, dict(self._celery.conf.beat_schedule)
        backend = self._celery.backend
        if conf.result_expires and not (isinstance(backend, Backend) or backend.supports_autoexpire):
            entries.setdefault("celery.backend_cleanup", beat.BACKEND_CLEANUP)
        return entries

    def _declare_schedule(self, key: str, entry: dict[str, Any]) -> None:
        name, options = entry["task"], dict(entry.get("options") or {})
        definition, timing = self._definition(name), beat.timing(self._celery, entry["schedule"])
        if definition.task is None:
            raise InvalidInput(f"there is no task {name!r}")
        if options.get("countdown") or options.get("eta") or not isinstance(options.get("expires") or 0, int | float):
            raise InvalidInput("it takes no countdown or eta, and its expires must be seconds")
        sent, envelope = definition.prepare(beat.message(definition.task, entry, definition.usual_queue))
        of_job = msgspec.structs.replace(sent.options, meta=messages.with_envelope(None, envelope))
        timing["expires_after"] = options.get("expires") or definition.task.expires or None
        self._add_schedule(beat.key_of(key), declaration.declare(name, sent.arguments, of_job, timing))

    def _add_schedule(self, key: str, declared: declaration.ScheduleDeclaration) -> None:
        registry = self._app.registry
        with registry.changing():
            if registry.schedules.setdefault(key, declared) != declared:
                raise InvalidInput(f"the schedule {key!r} is declared twice")

    def _declare_cleanup(self) -> None:
        def forget_old_states() -> None:
            expires = self._celery.conf.result_expires or _KEEP_STATES_AT_MOST
            seconds = expires.total_seconds() if isinstance(expires, timedelta) else expires
            before = self._access.read(rows.now) - round(seconds * SECOND)
            for kind in get_args(state_rows.Kind):
                last = self._access.write(state_rows.remove_old, before, kind, None)
                while last is not None:
                    last = self._access.write(state_rows.remove_old, before, kind, last)

        forget_old_states.__module__ = "workhorse.builtin"
        options = JobOptions(queue=self._celery.conf.task_default_queue)
        self._app.registry.add(JobDefinition(_FORGET_STATES, forget_old_states, options, False))
        timing = {"cron": "0 4 * * *", "timezone": "UTC"}
        self._add_schedule(_FORGET_STATES, declaration.declare(_FORGET_STATES, "{}", options, timing))

    # --- Running

    def _with_worker_signals(self) -> Iterator[None]:
        """A task's process is not forked from its worker, so it gets `worker_init` too."""
        celery = self._celery
        if self._access.is_sandbox:
            yield
            return
        in_threads = settings.uses_threads(celery.conf)
        if self._home is None and not in_threads:
            raise InvalidInput("the processes of Celery's tasks import the application: call install() at its import")
        worker = _Worker(celery, "threads" if in_threads else "prefork")
        signals.celeryd_init.send(HOSTNAME, instance=worker, conf=celery.conf, options={})
        celery.loader.on_worker_init()
        signals.worker_init.send(worker)
        signals.celeryd_after_setup.send(HOSTNAME, instance=worker, conf=celery.conf)
        if not self._is_child:
            signals.worker_ready.send(worker)
            yield
            signals.worker_shutdown.send(worker)
            return
        celery.loader.init_worker_process()
        signals.worker_process_init.send(None)
        with denied_join_result():
            yield
        signals.worker_process_shutdown.send(None, pid=os.getpid(), exitcode=0)


def _in_front_of(theirs: Any, ours: type, **members: Any) -> type:
    """Returns a class that keeps what the application's own class adds, as Celery names it or as it is."""
    return type(ours.__name__, (ours, symbol_by_name(theirs)), members)
