"""`workhorse schedules`."""

import contextlib
import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context, Option

from workhorse.cli import output
from workhorse.cli.common import (
    AsJson,
    Commands,
    Limit,
    Match,
    PauseFor,
    Reason,
    for_how_long,
    instant,
    mention_older_file,
    operator_app,
    settings,
)
from workhorse.model.errors import InvalidInput
from workhorse.model.text import counted, masked
from workhorse.model.times import brief

if TYPE_CHECKING:
    from workhorse.core.liveness.records import WorkerInfo
    from workhorse.history.records import Run
    from workhorse.schedules.records import Schedule

commands = Commands("List, set, pause, run and preview schedules.", "schedules list", "schedules preview '0 8 * * 1-5'")

Key = Annotated[str, Argument(metavar="KEY")]


@commands.add("list", "schedules list --match backup")
def list_schedules(
    ctx: Context,
    match: Match = None,
    limit: Limit = 100,
    after: Annotated[str | None, Option(metavar="KEY", help="Only those whose key sorts after this.")] = None,
    as_json: AsJson = False,
) -> None:
    """List schedules, with their next and their last run."""
    from workhorse.ops.words import schedule_word
    from workhorse.schedules.operations import is_undeclared

    app = operator_app(ctx)
    found = app.schedules.list(limit=limit + 1, after=after, match=match)
    now, fleet = app.reports.now(), app.workers.list()
    owners = app.schedules.applications(schedule.key for schedule in found)
    has_several = len({*owners.values(), *(worker.application for worker in fleet)}) > 1

    def row(schedule: "Schedule") -> tuple[object, ...]:
        next_at = schedule.next_at
        upcoming = f"in {brief(next_at - now)}" if next_at > now else f"{brief(now - next_at)} ago"
        upcoming = "at boot" if schedule.declaration.is_at_boot else upcoming
        last = f"{schedule.recent[-1]} {output.age(schedule.last_finished_at, now)} ago" if schedule.recent else None
        remark = "no running worker has it; " * is_undeclared(schedule, fleet)
        detail = schedule.damage or schedule.pause or last or "no run yet"
        if has_several and (owner := owners.get(schedule.key)):
            remark = f"of {owner}; {remark}"
        return schedule.key, schedule_word(schedule, now), _when(schedule), upcoming, f"{remark}{detail}"

    output.show_listing(
        found,
        ctx,
        "KEY STATE WHEN NEXT DETAIL",
        row,
        lambda schedule: _as_json(schedule, now, fleet) | {"application": owners.get(schedule.key)},
        empty="no schedules match; a worker writes its own when it starts",
    )


def _when(schedule: "Schedule") -> str:
    declared = schedule.declaration
    return declared.expression + (f" {declared.timezone}" if declared.cron and not declared.is_at_boot else "")


def _as_json(schedule: "Schedule", now: datetime, fleet: "list[WorkerInfo]") -> Any:
    from workhorse.ops.words import schedule_word
    from workhorse.schedules.operations import is_undeclared

    fields = output.plain(schedule, state=schedule_word(schedule, now), lateness=schedule.lateness(now).total_seconds())
    declared = fields.pop("declaration")
    options = {name: getattr(schedule.declaration.options, name) for name in ("queue", "priority", "description")}
    declared["params"] = masked(json.loads(declared.pop("arguments")))
    declared["dst_gap"] = schedule.declaration.dst_gap
    for name in ("options", "stored_dst_gap", "has_default_dst_gap", "own_options"):
        declared.pop(name, None)
    if schedule.declaration.is_at_boot:
        fields["next_at"] = None
    return fields | declared | options | {"undeclared": is_undeclared(schedule, fleet)}


@commands.add("show", "schedules show backup", "schedules show backup --limit 100 --json")
def show(ctx: Context, key: Key, limit: Limit = 20, as_json: AsJson = False) -> None:
    """Show a schedule with its past runs and missed occurrences, newest first."""
    from workhorse.ops.words import schedule_word

    app = operator_app(ctx)
    schedule, runs, now = app.schedules.get(key), app.schedules.past_runs(key, limit=limit + 1), app.reports.now()
    output.warn_if_cut(runs, limit, "runs")
    runs = runs[:limit]
    if as_json:
        return output.show_json(_as_json(schedule, now, app.workers.list()) | {"runs": output.plain(runs)})
    about = {"key": key, "state": schedule_word(schedule, now), "job": schedule.declaration.job}
    about |= {"program": schedule.declaration.program or "", "command": schedule.declaration.command or ""}
    upcoming = "at boot" if schedule.declaration.is_at_boot else output.stamp(schedule.next_at)
    if schedule.set_at_run_time:
        about |= {"set": "at run time", "params": json.dumps(masked(json.loads(schedule.declaration.arguments)))}
    times = {"when": _when(schedule), "next": upcoming}
    output.show_fields((about | times | {"pause": schedule.pause, "damage": schedule.damage}).items())
    if runs:
        print()
        output.show_table(["OCCURRENCE", "STATE", "JOB", "LATE", "TOOK", "DETAIL"], map(_run_row, runs))


def _run_row(run: "Run") -> tuple[object, ...]:
    # The occurrence is written as `schedules run --occurrence` takes it.
    occurrence = run.occurrence.isoformat().replace("+00:00", "Z")
    several = f"{run.count:,} until {output.stamp(run.last_occurrence)}" if run.count > 1 else None
    times = map(output.duration, (run.lateness, run.duration))
    return occurrence, run.outcome, run.job_id, *times, "; ".join(filter(None, (several, run.reason)))


@commands.add("pause", "schedules pause digest --for 2h --reason 'the mail server moves'")
def pause(ctx: Context, key: Key, duration: PauseFor = None, reason: Reason = None) -> None:
    """Stop a schedule from firing. The pause survives deploys."""
    operator_app(ctx).schedules.pause(key, reason, duration=duration)
    output.say(f"schedule {key}: paused{for_how_long(duration)}")


@commands.add("resume", "schedules resume digest --dry-run", "schedules resume digest --skip-missed")
def resume(
    ctx: Context,
    key: Key,
    skip_missed: Annotated[bool, Option("--skip-missed", help="Drop what passed during the pause.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what catch-up would do.")] = False,
) -> None:
    """End a schedule's pause. Its catch_up decides about what passed meanwhile."""
    schedules = operator_app(ctx).schedules
    preview = schedules.preview_resume(key)
    if not dry_run:
        schedules.resume(key, skip_missed=skip_missed)
    catch_up = f"catch-up enqueues {counted(len(preview.enqueues), 'job')} and drops {preview.dropped}"
    outcome = "missed runs are skipped" if skip_missed else catch_up
    output.say(f"schedule {key}: {'if it is resumed,' if dry_run else 'resumed;'} {outcome}")


@commands.add(
    "run",
    "schedules run digest",
    "schedules run digest --occurrence 2027-03-01T08:00Z",
    "schedules run digest --from 2027-03-01T00:00Z --to 2027-03-08T00:00Z",
)
def run(
    ctx: Context,
    key: Key,
    occurrence: Annotated[str | None, Option(metavar="ISO", help="Run it for this past occurrence.")] = None,
    first: Annotated[str | None, Option("--from", metavar="ISO", help="Run each occurrence from this time")] = None,
    last: Annotated[str | None, Option("--to", metavar="ISO", help="up to this one, one at a time.")] = None,
    as_json: AsJson = False,
) -> None:
    """Enqueue a run of a schedule now."""
    if (first is None) != (last is None) or (first is not None and occurrence is not None):
        raise InvalidInput("give either --occurrence, or both --from and --to")
    schedules, count = operator_app(ctx).schedules, 1
    if first is not None and last is not None:
        receipt, count = schedules.run_range(key, instant(first, "--from"), instant(last, "--to"))
    else:
        receipt = schedules.run(key, occurrence=None if occurrence is None else instant(occurrence, "--occurrence"))
    if as_json:
        output.show_json(output.plain(receipt, occurrences=count))
    else:
        rest = f"; {count - 1:,} more will follow, one at a time" if count > 1 else ""
        output.say(f"schedule {key}: enqueued as job {receipt.id}{rest}")
    mention_older_file(ctx, output.warn)  # Else a command that was just mended seems to fail again.


@commands.add(
    "set",
    """schedules set report-7 shop.send_report '{"id": 7}' --cron '0 7 * * mon' --timezone Europe/Zurich""",
    "schedules set report-7 --cron '0 9 * * mon'",
)
def set_schedule(
    ctx: Context,
    key: Key,
    job: Annotated[str | None, Argument(metavar="[JOB]", help="Without it, only the time changes.")] = None,
    params: Annotated[str, Argument(metavar="[JSON]", help="The job's arguments, by name.")] = "{}",
    cron: Annotated[str | None, Option("--cron", metavar="CRON", help="In quotes.")] = None,
    every: Annotated[str | None, Option(metavar="DURATION", help="This long after each run's end.")] = None,
    timezone: Annotated[str | None, Option(metavar="ZONE", help="By default, this host's.")] = None,
    queue: Annotated[str | None, Option(metavar="NAME", help="The queue of its runs.")] = None,
    catch_up: Annotated[Literal["run_once", "run", "skip"] | None, Option(help="For missed occurrences.")] = None,
    grace: Annotated[str | None, Option(metavar="DURATION", help="With skip: how late a run may be.")] = None,
    overlap: Annotated[Literal["wait", "allow", "skip"] | None, Option(help="If a run has not ended.")] = None,
) -> None:
    """Create or change a schedule that no code declares. It outlives deploys."""
    given = {"queue": queue, "catch_up": catch_up, "grace": grace, "overlap": overlap}
    options: Any = {name: value for name, value in given.items() if value is not None}
    if job is not None:
        app = ctx.with_resource(contextlib.closing(settings(ctx).full_app()))
        values = app.registry.find(job).codec.decode(params.encode(errors="surrogateescape"))
        options |= {"cron": cron, "every": every, "timezone": timezone}
        app.schedules.set(key, job, params=values, **options)
    elif options or (cron, every, timezone) == (None, None, None):
        raise InvalidInput("give the JOB, or change only the time with --cron, --every or --timezone")
    else:
        app = operator_app(ctx)
        app.schedules.set_time(key, cron=cron, every=every, timezone=timezone)
    schedule = app.schedules.get(key)
    output.say(f"schedule {key}: {_when(schedule)}, next at {output.stamp(schedule.next_at)}")


@commands.add("remove", "schedules remove report-7")
def remove(ctx: Context, key: Key) -> None:
    """Delete a schedule that was set at run time. Its jobs stay."""
    schedules = operator_app(ctx).schedules
    if not schedules.get(key).set_at_run_time:
        from workhorse.schedules.run_time import is_declared

        raise is_declared(key)
    schedules.forget(key)  # Unlike `remove`, this is noted in the action log.
    output.say(f"schedule {key}: removed")


@commands.add("forget", "schedules forget old_export")
def forget(ctx: Context, key: Key) -> None:
    """Delete a schedule that no running worker has. Its jobs stay."""
    operator_app(ctx).schedules.forget(key)
    output.say(f"schedule {key}: forgotten")


@commands.add("preview", "schedules preview '30 2 * * *' --timezone Europe/Zurich --after 2027-03-27T00:00Z")
def preview(
    cron: Annotated[str, Argument(metavar="CRON", help="In quotes: 5 fields, 6 with seconds first, or a macro.")],
    timezone: Annotated[str | None, Option(metavar="ZONE", help="By default, this host's.")] = None,
    after: Annotated[str | None, Option(metavar="ISO", help="By default, now.")] = None,
    count: Annotated[int, Option("--count", "--limit", min=1, max=100_000, metavar="N", help="How many.")] = 5,
    dst_gap: Annotated[Literal["skip", "run"], Option(help="For a time that the clocks skip.")] = "run",
    as_json: AsJson = False,
) -> None:
    """Show when a cron expression occurs. It needs no database."""
    from zoneinfo import ZoneInfo

    from workhorse.schedules.cron import Cron

    calendar = Cron(cron, timezone, dst_gap=dst_gap)
    moment, times = datetime.now(UTC) if after is None else instant(after, "--after"), []
    for _ in range(count):
        moment = calendar.after(moment)
        times.append(moment.astimezone(ZoneInfo(calendar.timezone)))
    if as_json:
        output.show_json([time.isoformat() for time in times])
    else:
        print("\n".join(f"{time.isoformat()}  {time:%a}  {calendar.timezone}" for time in times))
