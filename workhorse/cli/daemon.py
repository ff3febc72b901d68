"""The daemon commands: the same workers as `run`, in the background."""

from typing import TYPE_CHECKING, Any

from typer import Context

from workhorse.cli import output
from workhorse.cli.common import AsJson, Commands, Limit, also_takes, sources
from workhorse.cli.run import worker_options

if TYPE_CHECKING:
    from workhorse.supervisor.control import Control

commands = Commands()

ERROR = 99
_STATUS = {True: 0, False: 2}  # The key says whether the workers are in the expected state.


def _control(ctx: Context, *, needs_file: bool = True) -> "Control":
    from workhorse.supervisor.control import Control

    return Control(sources(ctx), output.say, output.warn, needs_file=needs_file)


@commands.add("start", "start", "start --config /srv/shop/current/workhorse.toml --processes 4")
@also_takes(worker_options)
def start(ctx: Context, **_: Any) -> int:
    """Start the workers as a daemon, and wait until they have booted.

    Like all daemon commands, it exits with 2 if a worker is not in the expected state, and with 99 on other errors.
    """
    from workhorse.supervisor.plan import RunOptions

    return _STATUS[_control(ctx).start(RunOptions.of(ctx.params))]


@commands.add("stop", "stop")
def stop(ctx: Context) -> int:
    """Let the daemon finish its running jobs, and wait for its end."""
    return _STATUS[_control(ctx, needs_file=False).stop(kill=False)]


@commands.add("kill", "kill")
def kill(ctx: Context) -> int:
    """End the daemon at once. Its running jobs are lost attempts."""
    return _STATUS[_control(ctx, needs_file=False).stop(kill=True)]


@commands.add("status", "status --json")
def status(ctx: Context, limit: Limit = 1_000, as_json: AsJson = False) -> int:
    """Show the daemon's processes; exit with 2 unless all is well."""
    control = _control(ctx, needs_file=False)
    found = control.status()
    if found or as_json:
        output.show_listing(
            found, ctx, "SLOT PID STATE DETAIL", lambda one: (one.slot, one.pid, one.state, one.error), empty=""
        )
    if not found or found[0].slot != "supervisor":
        return _STATUS[control.report_not_running()]
    return _STATUS[not any(one.state in ("failing", "stalled", "stopping") for one in found)]


@commands.add("watch", "watch --config /srv/shop/workhorse.toml")
def watch(ctx: Context) -> int:
    """For cron: start the daemon unless it runs or was stopped.

    It prints nothing when all is well.
    """
    return _STATUS[_control(ctx).watch()]


@commands.add("restart", "restart")
def restart(ctx: Context) -> int:
    """Stop the daemon, then start it with the same options."""
    return _STATUS[_control(ctx).restart()]


@commands.add("soft-restart", "soft-restart --config /srv/shop/current/workhorse.toml")
def soft_restart(ctx: Context) -> int:
    """Start fresh workers now; the old ones finish their jobs."""
    return _STATUS[_control(ctx).soft_restart()]


@commands.add("restart-logging", "restart-logging")
def restart_logging(ctx: Context) -> int:
    """Make the daemon reopen its log, as after a rotation."""
    return _STATUS[_control(ctx).restart_logging()]
