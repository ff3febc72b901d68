"""`workhorse run`: workers in the foreground."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from typer import Context, Option

from workhorse.cli import inner, output
from workhorse.cli.common import Commands, also_takes, settings, sources
from workhorse.model.text import counted
from workhorse.model.times import brief

commands = Commands()

_QUEUE = "Serve only this queue; - for none, a trailing * for a prefix. Repeatable, or with commas."
_GROUP = "Only this [workers.NAME]. Repeatable."
_PROCESSES = "How many worker processes; or auto, which is the default without a pool size."
_SHUTDOWN = "How long a stop waits for jobs; or none."
_METRICS = "Serve /metrics and /health."
_LEVEL = "error, warning, info, or debug, which adds signals and the life of processes."
DryRun = Annotated[bool, Option("--dry-run", help="Check the settings and the app, and show what would run.")]
Drain = Annotated[bool, Option("--drain", help="Run what is due, then exit.")]
Reload = Annotated[bool, Option("--reload", help="Restart when a source file changes; for development.")]


def worker_options(
    pool_size: Annotated[int | None, Option(metavar="N", help="Jobs at a time in each process.")] = None,
    processes: Annotated[str | None, Option(metavar="N", help=_PROCESSES)] = None,
    queues: Annotated[list[str] | None, Option("--queue", metavar="NAME", help=_QUEUE)] = None,
    groups: Annotated[list[str] | None, Option("--group", metavar="NAME", help=_GROUP)] = None,
    polling_interval: Annotated[str | None, Option(metavar="DURATION", help="The longest time between polls.")] = None,
    shutdown_timeout: Annotated[str | None, Option(metavar="DURATION", help=_SHUTDOWN)] = None,
    max_worker_memory_mb: Annotated[
        int | None, Option(metavar="MB", help="Replace a worker that grows larger.")
    ] = None,
    metrics_port: Annotated[int | None, Option(min=0, max=65_535, metavar="PORT", help=_METRICS)] = None,
    metrics_host: Annotated[str | None, Option(metavar="ADDRESS", help="Instead of 127.0.0.1.")] = None,
    log_file: Annotated[str | None, Option(metavar="FILE", help="Where the log goes.")] = None,
    log_format: Annotated[
        Literal["text", "json"] | None, Option(case_sensitive=False, help="For people, or for a collector.")
    ] = None,
    log_level: Annotated[str | None, Option(metavar="LEVEL", help=_LEVEL)] = None,
) -> None: ...


@commands.add(
    "run",
    "run --app shop.jobs:app --pool-size 20",
    "run --processes 4 --queue mail --queue - --metrics-port 9410",
    "run --drain",
)
@also_takes(worker_options)
def run(ctx: Context, drain: Drain = False, dry_run: DryRun = False, reload: Reload = False, **_: Any) -> int:
    """Run jobs and schedules in the foreground.

    TERM and INT finish the running jobs and exit. USR1 is a soft restart, and HUP reopens the log.
    """
    from workhorse.supervisor.plan import RunOptions

    if dry_run:
        _describe(ctx)
        return 0
    options = RunOptions.of(ctx.params)
    if ctx.obj:  # It is the command line, if that is all that this process is for.
        inner.start_afresh(ctx.obj, sources(ctx), options)
    return inner.supervise_here(sources(ctx), options)


def _describe(ctx: Context) -> None:
    from workhorse.schedules import command_warnings
    from workhorse.supervisor import machine
    from workhorse.supervisor.deployment import Deployment
    from workhorse.supervisor.growth import MOST_WORKERS
    from workhorse.supervisor.plan import RunOptions
    from workhorse.worker.green import refuse_green_threads

    deployment = Deployment(settings(ctx), RunOptions.of(ctx.params))
    app, now = deployment.config.full_app(), datetime.now(UTC)
    refuse_green_threads()
    app.registry.check_users()
    fields: list[tuple[str, object]] = [("file", deployment.config.path), ("database", app.database_name)]
    fields += [("included", source.path) for source in deployment.config.sources[1:]]
    for group in deployment.groups:
        chosen = app.settings_for(group.options)
        size = f"pool size {chosen.pool_size}" if chosen.pool_size else "the default pool size"
        most = 1 if chosen.pool_size and deployment.grows == "by_default" else min(machine.cores(), MOST_WORKERS)
        count = group.processes if group.processes != "auto" else f"1 to {most}" if most > 1 else 1
        fields.append(("workers", f"{group.name}: {count} x {size}, queues: {chosen.queues}"))
    fields += [("job", name) for name in app.registry.jobs if not name.startswith("workhorse.builtin.")]
    for route in app.registry.routes.values():
        matched = counted(sum(map(route.matches, app.registry.jobs)), "job")
        fields.append(("route", f"{route.pattern}: {route}, for {matched}"))
    for name, rule in app.registry.queue_rules.items():
        limit = f"{counted(rule.limit, 'job')} at a time" if rule.limit else "no limit"
        limit += f", at {rule.rate}" * bool(rule.rate) + f" with bursts of {rule.burst}" * ((rule.burst or 1) > 1)
        fields.append(("queue", f"{name}: {limit}{', ordered' * rule.ordered}"))
    for key, schedule in app.registry.schedules.items():
        command, calendar = app.registry.commands.get(schedule.job), schedule.calendar
        when = f" {schedule.timezone}, next at {output.stamp(calendar.after(now))}" if calendar else ""
        when += f", up to {brief(schedule.jitter)} later" if schedule.jitter else ""
        what = command.whole if command else schedule.job
        if command:  # Only the names in env are shown, since its values may be secrets.
            details = {
                "shell": command.text and command.shell(),
                "cwd": command.cwd,
                "env": ", ".join(command.env),
                "host": command.host,
                "user": command.user,
                "stdin": command.stdin and counted(len(command.stdin), "character"),
                "success codes": command.success_codes != (0,) and ", ".join(map(str, command.success_codes)),
            }
            what += "".join(f"\n{name}: {value}" for name, value in details.items() if value)
        fields.append(("schedule", f"{key}: {schedule.expression}{when}\n{what}"))
    fields += [line for lines in app.registry.remarks for line in lines()]
    told = app.registry.alerting.coverage(app.registry.schedules, has_callbacks=bool(app.registry.on_problem))
    output.show_fields([*fields, *(("alerts", line) for line in told)])
    for warning in app.registry.idle_routes():
        output.warn(warning)
    command_warnings.show(deployment.config, app, output.warn)
