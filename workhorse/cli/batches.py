"""`workhorse batches`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from workhorse.cli import output
from workhorse.cli.common import AsJson, Commands, Limit, Yes, operator_app
from workhorse.model.text import counted

if TYPE_CHECKING:
    from workhorse.batches.records import Batch

commands = Commands("List batches with their progress, and cancel one.", "batches list --unfinished", "batches show 7")

Id = Annotated[int, Argument(metavar="ID")]


@commands.callback(invoke_without_command=True, no_args_is_help=False)
def _list_by_default(ctx: Context, limit: Limit = 100, as_json: AsJson = False) -> None:
    if ctx.invoked_subcommand is None:
        list_batches(ctx, limit=limit)


@commands.add("list", "batches list --unfinished --json")
def list_batches(
    ctx: Context,
    unfinished: Annotated[bool, Option("--unfinished", help="Only those that have not ended.")] = False,
    limit: Limit = 100,
    as_json: AsJson = False,
) -> None:
    """List batches, the newest first."""
    app = operator_app(ctx)
    found, now = app.batches.list(limit=limit + 1, unfinished=unfinished), app.reports.now()

    def row(batch: "Batch") -> tuple[object, ...]:
        done, age = f"{batch.succeeded:,}/{batch.total:,}", output.age(batch.created_at, now)
        return batch.id, batch.state, done, f"{batch.failed:,}", age, batch.then or "-", batch.description

    output.show_listing(found, ctx, "ID STATE SUCCEEDED FAILED AGE THEN DETAIL", row, _as_json, empty="no batches")


def _as_json(batch: "Batch") -> object:
    from workhorse.batches.records import Batch

    return output.plain({name: getattr(batch, name) for name in (*Batch.__struct_fields__, "total")})


@commands.add("show", "batches show 7")
def show(ctx: Context, id: Id, as_json: AsJson = False) -> None:
    """Show a batch with its progress, and the job that follows it."""
    from workhorse.batches.records import batch_progress

    batch = operator_app(ctx).batches.get(id)
    if as_json:
        return output.show_json(_as_json(batch))
    held = f": reset or cancel the jobs of `workhorse jobs list --batch {id} --state failed,expired`"
    output.show_fields(
        {
            "batch": batch.id,
            "state": batch.state + (held if batch.state == "held" else ""),
            "description": batch.description,
            "progress": batch_progress(batch),
            "then": batch.then and batch.then + (f", as job {batch.then_id}" if batch.then_id else ""),
            "on failure": batch.on_failure,
            "created": output.stamp(batch.created_at),
            "ended": output.stamp(batch.ended_at),
            "cancelled by": batch.cancelled_by,
            "members": f"workhorse jobs list --batch {id}",
        }.items()
    )


@commands.add("cancel", "batches cancel 7 --yes")
def cancel(ctx: Context, id: Id, yes: Yes = False) -> None:
    """Cancel a batch's unfinished and failed members, and the job that follows it. Started ones are asked to stop."""
    from workhorse.batches.records import batch_label, batch_progress

    app = operator_app(ctx)
    batch = app.batches.get(id)
    if not yes:
        jobs = counted(0 if batch.ended_at else batch.unfinished + batch.failed, "job")
        then = f" and {batch.then}" if batch.then else ""
        output.confirm(f"Cancel {batch_label(batch)}, with {jobs}{then}, in {app.database_name}?")
    batch = app.batches.cancel(id)
    output.say(f"batch {id}: {batch.state}; {batch_progress(batch)}")
