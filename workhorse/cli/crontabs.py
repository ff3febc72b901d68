"""`workhorse import-crontab`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from workhorse.cli import output
from workhorse.cli.common import Commands

commands = Commands()


@commands.add(
    "import-crontab",
    "import-crontab < my.crontab",
    "import-crontab --user alice alice.crontab > alice.toml",
    "import-crontab --system /etc/crontab /etc/cron.d/* > system.toml",
)
def import_crontab(
    files: Annotated[list[str] | None, Argument(metavar="[FILE]...", help="Crontabs; - or none for stdin.")] = None,
    system: Annotated[bool, Option("--system", help="The files have a user column, as in /etc/cron.d.")] = False,
    user: Annotated[str | None, Option(metavar="NAME", help="The crontab's owner, if that is not you.")] = None,
) -> int:
    """Print crontabs as a workhorse.toml.

    It edits no crontab. It names each line that it cannot carry over, and then exits with 1.
    """
    from workhorse.crontabs.reader import MAX_BYTES, read_crontab
    from workhorse.crontabs.writer import Remark, as_toml

    if user is not None and (system or not user):
        raise BadParameter("with --system, each line names its user" if system else "it is empty", param_hint="--user")
    if not files and sys.stdin.isatty():
        raise BadParameter("name a file, or run `crontab -l | workhorse import-crontab`")
    items = []
    for path in dict.fromkeys(None if name == "-" else Path(name) for name in files or ["-"]):
        with path.open("rb") if path else sys.stdin.buffer as file:
            items += read_crontab(file.read(MAX_BYTES + 1), path, is_system=system, user=user)
    sys.stdout.buffer.write(as_toml(items).encode())  # TOML is UTF-8, whatever the locale is.
    remarks = [item for item in items if isinstance(item, Remark)]
    for remark in sorted(remarks, key=lambda remark: remark.is_loss):  # Losses come last, where they are seen.
        output.warn(remark)
    return int(any(remark.is_loss for remark in remarks))
