"""`workhorse types`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from workhorse.cli import output
from workhorse.cli.common import AsJson, Commands, Limit, Match, PauseFor, Reason, for_how_long, operator_app

if TYPE_CHECKING:
    from workhorse.history.records import JobType

commands = Commands("See how each job name fares, and pause one.", "types list", "types pause send_mail")

Name = Annotated[str, Argument(metavar="NAME")]


@commands.add("list", "types list --since 24h", "types list --match invoice --json")
def list_types(
    ctx: Context,
    since: Annotated[str, Option(metavar="DURATION", help="How far back, up to 30d.")] = "1h",
    match: Match = None,
    limit: Limit = 100,
    as_json: AsJson = False,
) -> None:
    """List job names with their runs, failures, duration and wait. Those that took most time come first."""
    found = [one for one in operator_app(ctx).types.list(since) if (match or "").lower() in one.name.lower()]

    def row(one: "JobType") -> tuple[object, ...]:
        times = map(output.duration, (one.p50, one.p95, one.wait))
        return one.name, f"{one.share:.0%}", f"{one.runs:,}", f"{one.failures:,}", *times, _detail(one)

    headers = "NAME TIME RUNS FAILED P50 P95 WAIT DETAIL"
    output.show_listing(found, ctx, headers, row, empty=f"no job that matches has run in the last {since}")


def _detail(one: "JobType") -> str:
    parts = [str(one.pause)] if one.pause else []
    if slow := one.slowdown:
        deploy = slow.deploy and f", after the deploy of {slow.deploy.release or output.stamp(slow.deploy.at)}"
        parts.append(f"{slow.factor:.0f}x slower since {output.stamp(slow.since)}{deploy or ''}")
    return "; ".join(parts)


@commands.add("pause", "types pause send_mail --for 30m --reason 'SMTP is down'")
def pause(ctx: Context, name: Name, duration: PauseFor = None, reason: Reason = None) -> None:
    """Start no further job of this name. Running ones finish."""
    app = operator_app(ctx)
    app.types.pause(name, reason, duration=duration)
    output.say(f"jobs named {name}: paused{for_how_long(duration)}")
    fleet = app.workers.list()
    if fleet and not any(name in worker.job_names for worker in fleet):
        output.warn(f"no worker knows a job named {name}: is it spelled right?")


@commands.add("resume", "types resume send_mail")
def resume(ctx: Context, name: Name) -> None:
    """End the pause of a job name."""
    operator_app(ctx).types.resume(name)
    output.say(f"jobs named {name}: resumed")
