"""`workhorse jobs`: looking at jobs, and changing them one by one or in bulk."""

import contextlib
import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from workhorse.cli import output
from workhorse.cli.common import (
    AsJson,
    Commands,
    Limit,
    Yes,
    also_takes,
    filter_options,
    job_filter,
    job_id,
    operator_app,
    settings,
)
from workhorse.model.errors import InvalidInput, NotFound, Refused
from workhorse.model.text import counted, masked
from workhorse.model.times import brief

if TYPE_CHECKING:
    from workhorse.app import Workhorse
    from workhorse.core.liveness.records import WorkerInfo
    from workhorse.model.filters import JobFilter
    from workhorse.model.records import AttemptRecord, Children, Job, JobDetail
    from workhorse.ops.jobs import BulkResult, Verb
    from workhorse.stacks.records import Stack

commands = Commands(
    "List, inspect, reset, rerun, move, cancel and delete jobs.", "jobs list --state failed", "jobs reset 8812"
)

# An id is an int or a str, and typer takes no union of those.
Id = Annotated[Any, Argument(metavar="ID", parser=job_id, help="Its number or its public id.")]
Ids = Annotated[
    list[Any] | None, Argument(metavar="ID", parser=job_id, help="Numbers or public ids, instead of a filter.")
]
Everything = Annotated[bool, Option("--all", help="With no id and no filter: every job that this applies to.")]
Force = Annotated[bool, Option("--force", help="Also locked and started jobs, whose worker may be alive.")]
Reveal = Annotated[bool, Option("--reveal", help="Do not mask secrets in arguments, meta and results.")]

_DONE: dict["Verb", str] = {"reset": "reset", "fail": "marked as failed", "cancel": "cancelled", "delete": "deleted"}


@commands.add("list", "jobs list --state failed --queue mail", "jobs list --schedule digest --limit 5 --json")
@also_takes(filter_options)
def list_jobs(
    ctx: Context,
    after: Annotated[Any, Option(metavar="ID", parser=job_id, help="Go on after this job, the last of a page.")] = None,
    limit: Limit = 100,
    as_json: AsJson = False,
    reveal: Reveal = False,
    **filters: Any,
) -> None:
    """List jobs."""
    from workhorse.ops.words import job_word

    app = operator_app(ctx)
    where, last = job_filter(**filters), None if after is None else app.jobs.get(after)
    # With a state, the listing keeps that state's order.
    is_search = where.is_search and not where.states
    found = _search(app, where, limit + 1, last) if is_search else app.jobs.list(where, limit=limit + 1, after=last)
    now = app.reports.now()
    workers: dict[int | None, WorkerInfo] = {worker.id: worker for worker in app.workers.list(limit=None)}

    def row(job: "Job") -> tuple[object, ...]:
        since = job.finished_at or job.started_at or job.locked_at or job.perform_at
        if job.state == "waiting":
            since = job.perform_at
        when = output.age(since, now) if since <= now else f"in {output.age(now, since)}"
        word, took = job_word(job, workers.get(job.worker_id)), output.duration(job.duration(now))
        detail = job.description if job.is_snoozed else job.error or job.description
        return job.id, word, job.name, job.queue or "-", when, took, detail

    output.show_listing(
        found,
        ctx,
        "ID STATE NAME QUEUE AGE TOOK DETAIL",
        row,
        lambda job: output.job_as_json(job, reveal=reveal),
        empty="no jobs match",
    )


def _search(app: "Workhorse", where: "JobFilter", limit: int, after: "Job | None") -> list["Job"]:
    """Ctrl-C ends the search, and what it has found is still listed."""
    found: list[Job] = []
    done = 0.0
    try:
        with output.search_bar() as show:
            for step in app.jobs.search(where, after=after):
                found, done = found + step.found, step.done
                show(done, f"{len(found):,} found" + (f", last #{found[-1].id} {found[-1].name}" if found else ""))
                if len(found) >= limit:
                    break
    except KeyboardInterrupt:
        output.warn(f"stopped after the newest {done:.0%} of the jobs")
    return found


@commands.add("count", "jobs count --state due --queue mail")
@also_takes(filter_options)
def count(ctx: Context, **filters: Any) -> None:
    """Print the exact number of jobs that match."""
    print(int(operator_app(ctx).jobs.count(job_filter(**filters))))


@commands.add("show", "jobs show 8812")
def show(ctx: Context, id: Id, limit: Limit = 50, as_json: AsJson = False, reveal: Reveal = False) -> None:
    """Show a job with its attempts, its log, and why it waits."""
    from msgspec.structs import replace

    found = operator_app(ctx).jobs.detail(id, limit=limit + 1)
    detail = replace(found, attempts=found.attempts[1:]) if len(found.attempts) > limit else found
    if as_json:
        record = output.job_as_json(detail.job, reveal=reveal)
        states = detail.children.states if detail.children else {}
        output.show_json(record | {"explanation": detail.explanation, "attempts": detail.attempts, "children": states})
    else:
        _show_job(detail, reveal)
    output.warn_if_cut(found.attempts, limit, "attempts")


@commands.add("stack", "jobs stack 8812")
def stack(
    ctx: Context,
    id: Id,
    abandoned: Annotated[bool, Option("--abandoned", help="Of the thread that goes on after a reset.")] = False,
    timeout: Annotated[str, Option(metavar="DURATION", help="How long to wait for its worker.")] = "5s",
    as_json: AsJson = False,
) -> None:
    """Show where a running job's code is, on any host, and whose lock it waits for."""
    found = operator_app(ctx).jobs.stack(id, timeout, abandoned=abandoned)
    if as_json:
        output.show_json(found)
    else:
        _show_stack(found)


@commands.add("rerun", """jobs rerun 8812 '{"tenant": "globex"}'""", "jobs rerun 8812 --queue slow --priority 5")
def rerun(
    ctx: Context,
    id: Id,
    arguments: Annotated[str | None, Argument(metavar="JSON", help="The arguments that change, by name.")] = None,
    queue: Annotated[str | None, Option(metavar="NAME", help="Another queue; - for none.")] = None,
    priority: Annotated[int | None, Option(metavar="N", help="Another priority; lower runs first.")] = None,
) -> None:
    """Run a job again as a new one, with changes.

    The old one is cancelled, unless it has succeeded. Arguments that the JSON does not name stay as they are.
    """
    config = settings(ctx)
    app = ctx.with_resource(contextlib.closing(config.full_app() if arguments else config.operator_app()))
    new = app.jobs.rerun(id, arguments, queue=queue, priority=priority)
    output.say(f"job {new.rerun_of} {new.name}: runs again as job {new.id}")


@commands.add("reset", "jobs reset 8812 --force", "jobs reset --state failed --error SMTPConnectError --yes")
@also_takes(filter_options)
def reset(
    ctx: Context,
    ids: Ids = None,
    everything: Everything = False,
    yes: Yes = False,
    force: Force = False,
    **filters: Any,
) -> int:
    """Put jobs back to waiting, to run again.

    A filter without --state means failed, expired and cancelled jobs.
    """
    return _change(ctx, "reset", job_filter(**filters), force)


@commands.add(
    "move",
    """jobs move --queue mail --arg 'tenant="globex"' --to-queue mail-globex""",
    "jobs move --name shop.old_name --to-name shop.new_name",
)
@also_takes(filter_options)
def move(
    ctx: Context,
    ids: Ids = None,
    to_queue: Annotated[str | None, Option(metavar="NAME", help="Another queue; - for none.")] = None,
    to_priority: Annotated[int | None, Option(metavar="N", help="Another priority; lower runs first.")] = None,
    to_name: Annotated[str | None, Option(metavar="JOB", help="Another name, as after a job was renamed.")] = None,
    everything: Everything = False,
    yes: Yes = False,
    **filters: Any,
) -> int:
    """Give waiting jobs another queue, priority or name."""
    from msgspec.structs import asdict, replace

    from workhorse.ops.jobs import Move

    where, to = job_filter(**filters), Move(queue=to_queue, priority=to_priority, name=to_name)
    _refuse_unclear_choice(ctx, "move", where)
    app = operator_app(ctx)
    where = replace(
        where.narrowed({"id": [app.jobs.get(id).id for id in ids]} if ids else {}), created_before=app.reports.now()
    )
    preview = app.jobs.preview(to, where)
    if ids and preview.total < len(where.ids):
        raise Refused("only waiting jobs can be moved, and not all of these are; nothing was changed")
    if not preview.total:
        output.say("no waiting jobs match")
        return 0
    if not (yes or ids):
        output.show_preview(preview)
        output.confirm(f"Move {counted(preview.total, 'job')} ({str(where) or 'all'}) to {to} in {app.database_name}?")
    with output.progress_bar("move", int(preview.total)) as advance:
        result = app.jobs.move(where, **asdict(to), progress=advance)
    return _report(result, "moved", can_be_undone=True)


def _add_change(verb: "Verb", help: str, *examples: str) -> None:
    @commands.add(verb, *examples, help=help)
    @also_takes(filter_options)
    def change(ctx: Context, ids: Ids = None, everything: Everything = False, yes: Yes = False, **filters: Any) -> int:
        return _change(ctx, verb, job_filter(**filters))


_add_change("fail", "Mark locked or started jobs as failed, with no retry.", "jobs fail 8812")
_add_change(
    "cancel",
    "Cancel jobs; a started one is asked to stop.\n\nA filter without --state means waiting jobs.",
    "jobs cancel 8812 8813",
    "jobs cancel --queue 'customer-*'",
)
_add_change(
    "delete",
    "Delete jobs with their history.\n\nA filter without --state means finished jobs.",
    "jobs delete --state failed --name send_mail",
)


def _refuse_unclear_choice(ctx: Context, verb: str, where: "JobFilter") -> None:
    ids, everything = ctx.params["ids"], ctx.params["everything"]
    if ids and (str(where) or everything):
        raise InvalidInput("give ids or a filter, not both")
    if not (ids or str(where) or everything):
        raise InvalidInput(f"say which jobs to {verb}: give ids, a filter such as --state or --queue, or --all")


def _change(ctx: Context, verb: "Verb", where: "JobFilter", force: bool = False) -> int:
    _refuse_unclear_choice(ctx, verb, where)
    app = operator_app(ctx)
    if ids := ctx.params["ids"]:
        return max([_change_one(app, verb, id, force) for id in dict.fromkeys(ids)])
    return _change_all(app, verb, where, force, ask=not ctx.params["yes"])


def _change_one(app: "Workhorse", verb: "Verb", id: int | str, force: bool) -> int:
    try:
        job = app.jobs.reset(id, force=force) if verb == "reset" else getattr(app.jobs, verb)(id)
    except (NotFound, Refused) as error:
        output.warn(error)
        return 1
    output.say(f"job {job.id} {job.name}: {'asked to stop' if job.state == 'started' else _DONE[verb]}")
    return 0


def _change_all(app: "Workhorse", verb: "Verb", where: "JobFilter", force: bool, *, ask: bool) -> int:
    from msgspec.structs import replace

    # Jobs that are enqueued while the operator reads the question are left alone.
    where = replace(where, created_before=app.reports.now())
    preview = app.jobs.preview(verb, where, force=force)
    if not (total := int(preview.total)):
        output.say(f"no jobs match that can be {_DONE[verb]}")
        return 0
    if ask:
        output.show_preview(preview)
        output.confirm(f"{verb.capitalize()} {counted(total, 'job')} ({str(where) or 'all'}) in {app.database_name}?")
    with output.progress_bar(verb, total) as advance:
        result = app.jobs.apply(verb, where, force=force, progress=advance)
    return _report(result, _DONE[verb], can_be_undone=verb == "cancel")


def _report(result: "BulkResult", done: str, *, can_be_undone: bool) -> int:
    output.say(f"{counted(result.changed, 'job')} {done}")
    if can_be_undone and result.action_id and sys.stderr.isatty():
        output.warn(f"`workhorse actions undo {result.action_id}` takes this back")
    if result.skipped:
        output.warn(f"{counted(result.skipped, 'job')} refused, first {result.first_refusal}")
    return int(result.skipped > 0)


def _show_job(detail: "JobDetail", reveal: bool) -> None:
    def as_text(value: Any) -> str:
        return json.dumps(value if reveal else masked(value), ensure_ascii=False)

    job = detail.job
    below = "".join(last.traceback or last.error or "" for last in detail.attempts[-1:]).strip()
    is_error_below = "\n" not in below and below.endswith(job.error or "")  # A command's error has no traceback.
    output.show_fields(
        {
            "job": f"{job.id} {job.name}",
            "state": job.state + (f": {detail.explanation}" if detail.explanation else ""),
            "public id": job.public_id,
            "description": job.description,
            "arguments": "(unreadable)" if job.arguments is None else as_text(job.arguments),
            "meta": as_text(job.meta) if job.meta else None,
            "result": None if job.result is None else as_text(job.result),
            "queue": job.queue,
            "priority": job.priority,
            "attempt": f"{job.attempt} of {job.retries + 1}" if job.attempt else None,
            "timeout": job.timeout and f"{job.timeout:g} s",
            "unique key": job.unique_key,
            "debounce key": job.debounce_key,
            "follows": job.waits_for and f"job {job.waits_for}",
            "batch": job.batch_id,
            "schedule": job.schedule and f"{job.schedule}, for {output.stamp(job.occurrence)}",
            "enqueued by": job.parent_id and f"job {job.parent_id}",
            "enqueued": detail.children and _children(job, detail.children),
            "rerun of": job.rerun_of and f"job {job.rerun_of}",
            "rerun as": job.rerun_as and f"job {job.rerun_as}",
            "created": output.stamp(job.created_at),
            "snoozed to" if job.is_snoozed else "due": output.stamp(job.perform_at),
            "expires": output.stamp(job.expires_at),
            "started": output.stamp(job.started_at),
            "finished": output.stamp(job.finished_at),
            "took": output.duration(job.duration(detail.now)),
            "worker": job.owner,
            "error": None if job.is_snoozed or is_error_below else job.error,
        }.items()
    )
    for attempt in detail.attempts:
        print()
        _show_attempt(attempt)


def _children(parent: "Job", children: "Children") -> str:
    lines = [str(children), *(f"job {one.id} {one.name}: {one.state}" for one in children.first)]
    more = [f"`workhorse jobs list --parent {parent.id}` lists them all"] * (children.total > len(children.first))
    return "\n".join(lines + more)


def _show_attempt(attempt: "AttemptRecord") -> None:
    done, total = attempt.progress_done, attempt.progress_total
    output.show_fields(
        {
            f"attempt {attempt.claim}": attempt.outcome or "running",
            "worker": attempt.owner,
            "started": output.stamp(attempt.started_at),
            "finished": output.stamp(attempt.finished_at),
            "progress": None if done is None else f"{done:,.10g}" + (f" of {total:,.10g}" if total else ""),
            "exit status": attempt.exit_status,
            "cancelled by": attempt.cancelled_by,
            "error": attempt.traceback or attempt.error,
            "log": attempt.log,
        }.items()
    )


def _show_stack(stack: "Stack") -> None:
    """Prints the innermost frame last, as Python does, and marks the job's own line."""
    for frame in stack.frames:
        output.say(f"{'>' if frame is stack.own_frame else ' '} {frame.file}:{frame.line} in {frame.function}")
        if frame.source:
            output.say(f"      {frame.source}")
    if not (stack.frames or stack.processes):
        output.say("none of its own code runs: it is about to begin, or is committing")
    unchanged = stack.seen_at - stack.unchanged_since
    holder = f"job {stack.waits_for}" if isinstance(stack.waits_for, int) else stack.waits_for
    output.show_fields(
        {
            "left out": f"{counted(stack.omitted, 'frame')} in the middle" if stack.omitted else None,
            "processes": "\n".join(stack.processes),
            "unchanged": f"for {brief(unchanged)}" if unchanged.total_seconds() >= 1 else None,
            "waits for": holder and f"a lock of {holder}",
            "holds": "SQLite's write lock, so nothing else can write" if stack.holds_write_lock else None,
        }.items()
    )
