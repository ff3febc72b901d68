"""`workhorse queues`."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from workhorse.cli import output
from workhorse.cli.common import AsJson, Commands, Limit, Match, PauseFor, Reason, for_how_long, operator_app
from workhorse.model.errors import InvalidInput
from workhorse.model.times import brief

if TYPE_CHECKING:
    from workhorse.core.queues.records import Override, Queue
    from workhorse.model.records import Pause

commands = Commands(
    "List queues, pause them, and override their limits.", "queues list", "queues pause mail --reason 'SMTP is down'"
)

Name = Annotated[str, Argument(metavar="NAME")]


@commands.add("list", "queues list --busiest --limit 10", "queues list --match customer --json")
def list_queues(
    ctx: Context,
    match: Match = None,
    busiest: Annotated[bool, Option("--busiest", help="The deepest first, instead of by name.")] = False,
    limit: Limit = 100,
    as_json: AsJson = False,
) -> None:
    """List queues, and why any is not moving. The queue - stands for jobs with no queue."""
    from workhorse.ops.words import queue_word

    app = operator_app(ctx)
    if busiest:
        found = [one for one in app.queues.busiest(limit=limit + 1) if (match or "").lower() in one.name.lower()]
    else:
        found = app.queues.list(limit=limit + 1, match=match)
    now = app.reports.now()

    def row(queue: "Queue") -> tuple[object, ...]:
        running = f"{queue.running}/{queue.concurrency}" if queue.concurrency else queue.running
        oldest = output.age(queue.oldest_due_at, now)
        is_behind = queue.trend and queue.trend.done_in is None  # The words for a shrinking backlog are in `why`.
        detail = "; ".join(filter(None, (queue.why, str(queue.trend) if is_behind else "")))
        return queue.name, queue_word(queue), queue.due, oldest, queue.later, running, detail

    output.show_listing(found, ctx, "QUEUE STATE DUE OLDEST LATER RUN DETAIL", row, _as_json, empty="no queues match")


def _as_json(queue: "Queue") -> object:
    return output.plain(queue, blocker=output.job_as_json(queue.blocker), capped=queue.due.capped or queue.later.capped)


@commands.add("show", "queues show mail")
def show(ctx: Context, name: Name, as_json: AsJson = False) -> None:
    """Show a queue with its limit, who has overridden or paused it and why, and where its backlog is heading."""
    from workhorse.ops.words import queue_word

    app = operator_app(ctx)
    queue, now = app.queues.get(name), app.reports.now()
    if as_json:
        return output.show_json(_as_json(queue))
    override, pause, blocker = queue.override, queue.pause, queue.blocker
    output.show_fields(
        {
            "queue": queue.name,
            "state": queue_word(queue) + (f": {queue.why}" if queue.why else ""),
            "due": queue.due,
            "oldest": output.age(queue.oldest_due_at, now),
            "later": queue.later,
            "running": queue.running,
            "concurrency": f"{queue.concurrency or 'none'}" + (", ordered" if queue.ordered else ""),
            "rate": queue.rate and queue.rate + (f", burst {queue.burst:,}" if queue.burst else ""),
            "override": override and _who_and_why(override),
            "paused": pause and _who_and_why(pause),
            "paused until": pause and output.stamp(pause.until),
            "max wait": queue.max_wait and brief(queue.max_wait),
            "held by": blocker and f"job {blocker.id} {blocker.name}",
            "trend": queue.trend and f"{queue.trend}; bound by the {queue.trend.bound_by}",
        }.items()
    )


def _who_and_why(change: "Override | Pause") -> str:
    return f"by {change.by} at {output.stamp(change.at)}" + (f": {change.reason}" if change.reason else "")


@commands.add("pause", "queues pause mail --for 30m --reason 'SMTP is down'")
def pause(ctx: Context, name: Name, duration: PauseFor = None, reason: Reason = None) -> None:
    """Start no further job of a queue. Running ones finish."""
    queues = operator_app(ctx).queues
    queues.pause(name, reason, duration=duration)
    queue = queues.get(name)
    output.say(f"queue {name}: paused{for_how_long(duration)}, with {queue.due} due and {queue.running} running")
    _warn_if_unknown(queue)


@commands.add("resume", "queues resume mail")
def resume(ctx: Context, name: Name) -> None:
    """End a queue's pause."""
    operator_app(ctx).queues.resume(name)
    output.say(f"queue {name}: resumed")


@commands.add(
    "set", "queues set mail --concurrency 8 --reason 'clearing the backlog'", "queues set llm --rate 20/s --burst 5"
)
def set_limit(
    ctx: Context,
    name: Name,
    concurrency: Annotated[str | None, Option(metavar="N|none", help="How many of its jobs may run at once.")] = None,
    rate: Annotated[str | None, Option(metavar="R|none", help="How many may start, such as 20/s or 100/5m.")] = None,
    burst: Annotated[int | None, Option(metavar="N", help="How many starts the rate allows at once.")] = None,
    reason: Annotated[str | None, Option(metavar="TEXT", help="Why; shown to others while it lasts.")] = None,
) -> None:
    """Override a queue's configured limits at once, until `queues unset`."""
    if concurrency is not None and not re.fullmatch(r"none|[0-9]{1,18}", concurrency, re.I):
        raise InvalidInput(f"--concurrency must be a whole number or none, not {concurrency!r:.60}")
    queues = operator_app(ctx).queues
    before, limits = queues.get(name), dict[str, Any]()
    if concurrency is not None:
        limits["concurrency"] = int(concurrency) if concurrency.isdecimal() else None
    if rate is not None:
        limits["rate"] = rate
    if burst is not None:
        limits = {"rate": before.rate, **limits, "burst": burst}
    queues.set(name, reason=reason, **limits)
    after = queues.get(name, cap=1)
    changes = (f"{key} {getattr(after, key) or 'none'}, was {getattr(before, key) or 'none'}" for key in limits)
    output.say(f"queue {name}: {'; '.join(changes)}")
    _warn_if_unknown(before)


@commands.add("unset", "queues unset mail")
def unset(ctx: Context, name: Name) -> None:
    """End an override, so that the configured limits apply again."""
    queues = operator_app(ctx).queues
    queues.unset(name)
    queue = queues.get(name)
    rate = f", rate {queue.rate}" if queue.rate else ""
    output.say(f"queue {name}: concurrency {queue.concurrency or 'none'}{rate}, as configured")


def _warn_if_unknown(queue: "Queue") -> None:
    """Queues need no declaring, so only the counts can show a typing error."""
    if not (queue.due or queue.later or queue.running or queue.ordered or queue.rate) and queue.concurrency == 1:
        output.warn(f"queue {queue.name} has no unfinished jobs and no rule of its own: is its name spelled right?")
