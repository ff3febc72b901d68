"""`workhorse actions`: the action log, and undoing an entry of it."""

from typing import Annotated

from typer import Argument, Context, Option

from workhorse.cli import output
from workhorse.cli.common import AsJson, Commands, Limit, Yes, operator_app
from workhorse.model.text import counted

commands = Commands("List who did what, and undo an entry.", "actions --limit 20", "actions undo 512")

Before = Annotated[int | None, Option(min=0, max=2**63 - 1, metavar="ID", help="Only older entries.")]


@commands.callback(invoke_without_command=True, no_args_is_help=False)
def _list_by_default(ctx: Context, before: Before = None, limit: Limit = 100, as_json: AsJson = False) -> None:
    if ctx.invoked_subcommand is None:
        list_actions(ctx, before, limit)


@commands.add("list", "actions list --before 512 --json")
def list_actions(ctx: Context, before: Before = None, limit: Limit = 100, as_json: AsJson = False) -> None:
    """List the action log, the newest first."""
    output.show_listing(
        operator_app(ctx).reports.actions(limit=limit + 1, before_id=before),
        ctx,
        "ID UTC WHO ACTION TARGET DETAIL",
        lambda one: (one.id, f"{one.at:%Y-%m-%d %H:%M:%S}", one.actor, one.action, one.target, one.outcome),
        empty="the action log is empty",
    )


@commands.add("undo", "actions undo 512")
def undo(ctx: Context, id: Annotated[int, Argument(metavar="ID")], yes: Yes = False) -> int:
    """Undo a cancel, a move, a pause, a resume or a change of limits.

    What has changed since is left alone.
    """
    app = operator_app(ctx)
    entry, preview = app.actions.get(id), app.actions.preview_undo(id)
    if not yes:
        output.show_preview(preview)
        output.confirm(f"Undo action {id} ({entry.action} {entry.target}, by {entry.actor}) in {app.database_name}?")
    with output.progress_bar("undo", int(preview.total)) as advance:
        result = app.actions.undo(id, progress=advance)
    output.say(result.summary)
    if result.skipped:
        output.warn(f"{counted(result.skipped, 'job')} left alone, first {result.first_refusal}")
    return int(result.skipped > 0)
