"""Writes an application's schedules and queue rules to the database, and keeps them there."""

from collections.abc import Collection

import msgspec

from workhorse.core.attempt.context import Context
from workhorse.core.liveness.worker_rows import Profile
from workhorse.core.queues import queue_settings
from workhorse.db.dialects.base import LOCK_WAIT
from workhorse.history import recorder
from workhorse.model.settings import MAX_POOL_SIZE, WorkerSettings
from workhorse.registry import Registry
from workhorse.schedules import declared_schedules, retirement
from workhorse.tables import steps

DEFAULT_POOL_SIZE = 10
_START_PATIENCE = 300


class Declarations:
    """It works from a snapshot of the registry, which `refresh` replaces."""

    def __init__(self, context: Context, *, rewrite: bool) -> None:
        self._context, self._stopping, self._rewrite = context, context.stopping, rewrite
        self._declared = context.registry.snapshot()
        self._declared.check_users()
        self._unwanted_rules: set[str] = set()
        self._is_removing = False  # Whether a schedule that we no longer declare has yet to be marked as removed.
        self._has_old_code = False
        # Jobs that are declared later are left out, since their decorators may still be at work.
        accepted = {name: job.parameters.accepted for name, job in self._declared.jobs.items()}
        self._parameters = msgspec.Raw(msgspec.json.encode(accepted))

    @property
    def profile(self) -> Profile:
        profile, jobs = _profile(self._declared, self._context.settings), self._declared.jobs
        # Once its files have changed, it can start no process for a job. It leaves such jobs to other workers.
        given_up = {name for name, job in jobs.items() if job.in_process and self._has_old_code}
        return msgspec.structs.replace(profile, job_names=profile.job_names - given_up, parameters=self._parameters)

    def write_schedules(self) -> None:
        """Notes this start in the history, and writes the schedules.

        Call it before the worker has its row and before any schedule fires. An outage that this start ends is
        recognised by there being no live worker.
        """
        dead_after = self._context.settings.dead_after
        self._context.store.write(recorder.note_start, self._declared, dead_after, patience=_START_PATIENCE)
        self._write_schedules(self._declared, self._declared.schedules, _START_PATIENCE)

    def write_rules(self) -> None:
        self._write_rules(self._declared, _START_PATIENCE)

    def refresh(self) -> Profile | None:
        """Writes what was declared since the last call, and returns the new profile. None if nothing was.

        If it raises, the next call tries again. Call it from the thread that calls `uphold_rules`.
        """
        has_old_code = self._context.has_old_code
        if self._context.registry.version == self._declared.version and has_old_code == self._has_old_code:
            return None
        before, declared = self._declared, self._context.registry.snapshot()
        if new_keys := declared.schedules.keys() - before.schedules.keys():
            self._write_schedules(declared, new_keys, LOCK_WAIT)
        if declared.queue_rules != before.queue_rules:
            self._write_rules(declared, LOCK_WAIT)
        self._declared, self._has_old_code = declared, has_old_code
        return self.profile

    def renew_schedules(self) -> None:
        self._is_removing = self._context.store.write(declared_schedules.write, self._declared, (), self._rewrite)

    def finish_removals(self) -> None:
        """Marks a removed schedule as soon as the old workers have left, before it can look late."""
        if self._is_removing and not self._stopping.is_set():
            ours = (self._declared.application(), self._declared.schedules)
            self._is_removing = self._context.store.write(retirement.note_removed, *ours, patience=0)

    def _write_schedules(self, declared: Registry, new_keys: Collection[str], patience: float) -> None:
        self._is_removing = self._context.store.write(
            declared_schedules.write, declared, new_keys, self._rewrite, patience=patience
        )

    def _write_rules(self, declared: Registry, patience: float) -> None:
        rules = (declared.queue_rules, declared.application().job_names)
        self._unwanted_rules = self._context.store.write(
            lambda conn: queue_settings.declare(conn, *rules, rewrite=self._rewrite, name=declared.name),
            patience=patience,
        )

    def uphold_rules(self) -> None:
        """Puts our rules back if a worker has replaced them and then stopped, as an old one may during a deploy."""
        declared = self._declared
        if (declared.queue_rules or self._unwanted_rules) and not self._stopping.is_set():
            rules = (declared.queue_rules, declared.application(), self._unwanted_rules)
            self._unwanted_rules = self._context.store.write(
                lambda conn: queue_settings.uphold(conn, *rules, rewrite=self._rewrite), patience=0
            )


def _profile(registry: Registry, settings: WorkerSettings) -> Profile:
    commands = {name: command for name, command in registry.commands.items() if command.runs_here()}
    return Profile(
        pool_size=settings.pool_size or min(DEFAULT_POOL_SIZE + len(commands), MAX_POOL_SIZE),
        polling_interval=settings.polling_interval,
        queues=settings.queues,
        job_names=frozenset((*registry.jobs, *commands)),
        schedules={key: one.fingerprint(registry.commands.get(one.job)) for key, one in registry.schedules.items()},
        queue_rules=dict(registry.queue_rules),
        revision=steps.revision(),
        max_wait=registry.max_wait,
        keep_finished=registry.keep_finished,
        release=registry.release,
        application=registry.name,
    )
