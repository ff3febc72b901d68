"""What Django calls when it starts, migrates and flushes."""

import pkgutil
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.core.signals import setting_changed
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import autodiscover_modules

from workhorse.db.database import PATIENCE
from workhorse.db.dialects.sqlite import set_up_connection
from workhorse.django import options
from workhorse.django.application import PROJECT, app
from workhorse.django.definitions import declare, tasks_of_apps
from workhorse.model.errors import WorkhorseError


class WorkhorseConfig(AppConfig):
    name = "workhorse.django"
    label = "workhorse"

    def ready(self) -> None:
        app.read_settings()
        setting_changed.connect(_follow_settings)
        connection_created.connect(_set_up_sqlite)
        pre_migrate.connect(_upgrade, sender=self)  # It comes first, so that a data migration can enqueue.
        post_migrate.connect(_follow_flush, sender=self)
        autodiscover_modules("tasks")
        if backends := list(options.backends()):
            for task in tasks_of_apps():  # `using(backend=)` may send those of other backends here.
                declare(task, backends[0])
        if name := getattr(settings, "WORKHORSE_CELERY_APP", None):
            _install_celery(name)
        checks.register(_check_backend_is_named)


def _install_celery(name: str) -> None:
    try:
        from workhorse.celery.installation import Installation, checked_celery

        Installation(app, checked_celery(pkgutil.resolve_name(name)), PROJECT)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ImproperlyConfigured(f"WORKHORSE_CELERY_APP is {name!r}: {error}") from error


def _check_backend_is_named(**_: object) -> list[checks.CheckMessage]:
    if settings.is_overridden("TASKS"):
        return []
    message = "TASKS is not set, so Django runs each task within the code that enqueues it, and no worker gets it."
    hint = f'Set TASKS = {{"default": {{"BACKEND": "{options.BACKEND}"}}}}.'
    return [checks.Warning(message, hint=hint, id="workhorse.W001")] if tasks_of_apps() else []


def _follow_settings(setting: str, **_: object) -> None:
    if setting == "TASKS":
        app.read_settings()


def _set_up_sqlite(connection: Any, **_: object) -> None:
    """Makes Django's connection fit to write beside a worker, in all that the settings leave open."""
    if connection.vendor != "sqlite" or connection.alias != app.alias:
        return
    raw = connection.connection
    set_up_connection(raw)
    # A transaction that reads before it asks for the write lock fails at once if anyone has written meanwhile.
    connection.transaction_mode = connection.transaction_mode or "IMMEDIATE"
    chosen = connection.settings_dict["OPTIONS"]
    if "timeout" not in chosen and "busy_timeout" not in chosen.get("init_command", "").lower():
        raw.execute(f"PRAGMA busy_timeout = {PATIENCE * 1000:.0f}")


def _upgrade(using: str, verbosity: int, stdout: Any = None, **_: object) -> None:
    if using != app.alias:
        return
    if not app.may_migrate:
        if verbosity:
            print("  A router's allow_migrate keeps Workhorse's tables as they are.", file=stdout)
        return
    try:
        if app.migrate() and verbosity:
            print("  Workhorse's tables are now up to date.", file=stdout)
    except WorkhorseError as error:
        raise CommandError(str(error)) from None
    finally:
        app.close()  # PostgreSQL copies a test database only while nobody is connected to it.


def _follow_flush(using: str, plan: object = None, **_: object) -> None:
    """Empties our tables too after a `TransactionTestCase`. A flush sends this signal without a plan."""
    if plan is None and using == app.alias and app.is_under_test and app.may_migrate:
        from workhorse.django.under_test import empty_tables

        app._connect().store.write(empty_tables)
