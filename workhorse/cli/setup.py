"""`workhorse init` and `workhorse db`."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from workhorse.cli import output
from workhorse.cli.common import Commands, operator_app, sources
from workhorse.model.errors import Refused

commands = Commands()
db = Commands("Create or upgrade the tables, or print their DDL.", "db upgrade", "db sql --db mysql://")

_STARTER = """\
# Settings of `workhorse`. Relative paths start in this file's folder.
# After an edit: `workhorse run --dry-run` checks it, and `workhorse soft-restart` applies it to the daemon.

{sources}

# name = "shop"   # needed if several applications share the database
# log_file = "workhorse.log"
# alert_to = ["mailto://localhost?to=ops@example.com"]   # needs the extra `alerts`; try it with `workhorse alerts test`
# keep_finished = "30d"   # how long succeeded and cancelled jobs stay, or "forever"

# In place of a crontab line:
# [schedules.mirror]
# cron = "7 * * * *"
# command = ["rsync", "-a", "/source/", "/backup/"]   # or a text, for a shell
# timeout = "50m"
"""
_UNDER_DJANGO = "# Django names the database and the jobs, so put `python manage.py` before each `workhorse` command."


@commands.add("init", "init", "init --app shop.jobs:app --db postgresql://app@db/shop")
def init(ctx: Context) -> None:
    """Write a starter workhorse.toml that runs as it is."""
    from workhorse.config import FILE_NAME, Config, has_password
    from workhorse.model.settings_files import DJANGO_PATH

    given = sources(ctx)
    path = given.get("config") or Path(os.environ.get("WORKHORSE_CONFIG") or FILE_NAME)
    url = Config().url(given["database"]) if "database" in given else None
    is_django = DJANGO_PATH in os.environ
    default = "by default the app's own, or else workhorse.db here"
    database = _line("database", given.get("database"), "postgresql://app@db/shop", default)
    app = _line("app", given.get("app"), "shop.jobs:app", "your jobs, as module:attribute")
    text = _STARTER.format(sources=_UNDER_DJANGO if is_django else f"{database}\n{app}")
    mode = 0o600 if url and has_password(url) else 0o666
    try:
        with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(text)
    except FileExistsError:
        raise Refused(f"{path} exists already, and was left as it is") from None
    needs_tables = url.get_backend_name() != "sqlite" if url else "app" in given  # An app's own may be a server.
    if is_django:
        steps = "`python manage.py migrate`, then `python manage.py workhorse run`"
    elif needs_tables:
        steps = "`workhorse db upgrade`, then `workhorse run`"
    else:
        steps = "`workhorse run`"
    output.say(f"wrote {path}; next: {steps}")


def _line(key: str, value: str | None, example: str, remark: str) -> str:
    return f"{key} = {json.dumps(value, ensure_ascii=False)}" if value else f'# {key} = "{example}"   # {remark}'


@db.add("upgrade", "db upgrade --db postgresql://owner@db/shop")
def upgrade(ctx: Context) -> None:
    """Create the tables, or bring them up to date. Safe to repeat."""
    app = operator_app(ctx)
    has_changed = app.migrate()
    output.say(f"the tables in {app.database_name} are {'now' if has_changed else 'already'} up to date")


@db.add("sql", "db sql --db oracle:// > workhorse.sql", "db sql --from 0")
def sql(
    ctx: Context,
    since: Annotated[
        int | None, Option("--from", metavar="REVISION", help="Only what tables of this revision lack.")
    ] = None,
) -> None:
    """Print the DDL for this kind of database, without connecting."""
    print(operator_app(ctx).schema_sql(since))
