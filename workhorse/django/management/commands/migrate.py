"""`manage.py migrate`, whose `--check` and `--plan` also look at Workhorse's tables.

Those have no migrations: `apps.py` adds what they lack whenever the command migrates.
"""

import sys
from typing import Any

from django.apps import apps
from django.core.management import CommandError, find_commands, load_command_class

from workhorse.django.application import app
from workhorse.model.errors import WorkhorseError
from workhorse.tables import plan


def _hidden_command() -> Any:
    """Returns the class that Django would use without ours: that of a later app in INSTALLED_APPS, or its own."""
    every = list(apps.get_app_configs())
    later = every[every.index(apps.get_app_config("workhorse")) + 1 :]
    owner = next((one.name for one in later if "migrate" in find_commands(f"{one.path}/management")), "django.core")
    return type(load_command_class(owner, "migrate"))


class Command(_hidden_command()):  # type: ignore[misc]
    def handle(self, *args: Any, **options: Any) -> Any:
        is_check, is_plan = options.get("check_unapplied"), options.get("plan")
        is_behind = (is_check or is_plan) and options.get("database") == app.alias and app.may_migrate and _is_behind()
        if is_behind and is_plan:
            self.stdout.write("Planned before any migration:", self.style.MIGRATE_LABEL)
            self.stdout.write("workhorse", self.style.MIGRATE_HEADING)
            self.stdout.write("    Create or upgrade Workhorse's tables")
        output = super().handle(*args, **options)
        if is_behind and is_check:
            sys.exit(1)
        return output


def _is_behind() -> bool:
    try:
        return bool(app._connect().store.read(plan.pending))
    except WorkhorseError as error:
        raise CommandError(str(error)) from None
