"""What all commands share: where the settings come from, and the options of listings."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer import Context, Option
from typer.core import TyperCommand, TyperGroup

from workhorse.model.errors import InvalidInput
from workhorse.model.moments import read_time
from workhorse.model.text import storable
from workhorse.model.times import aware, brief, seconds
from workhorse.model.values import as_id

if TYPE_CHECKING:
    from workhorse.app import Workhorse
    from workhorse.config import Config
    from workhorse.model.filters import JobFilter

Function = TypeVar("Function", bound=Callable[..., Any])

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Limit = Annotated[int, Option(min=0, max=2**31 - 2, metavar="N", help="List at most this many.")]
Match = Annotated[
    str | None,
    Option(metavar="TEXT", help="Only names that contain this text.", callback=lambda text: text and storable(text)),
]
Reason = Annotated[str | None, Option(metavar="TEXT", help="Why; shown to others while the pause lasts.")]
PauseFor = Annotated[
    str | None, Option("--for", metavar="DURATION", help="End the pause by itself after this long, such as 30m.")
]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]


def sources(ctx: Context) -> dict[str, Any]:
    """Returns what --db, --app and --config gave, as keywords of `Config.find`."""
    given: dict[str, Any] = ctx.meta.setdefault("sources", {})
    return given


def settings(ctx: Context) -> "Config":
    from workhorse.config import Config

    return Config.find(**sources(ctx))


def operator_app(ctx: Context) -> "Workhorse":
    return ctx.with_resource(contextlib.closing(settings(ctx).operator_app()))


def mention_older_file(ctx: Context, say: Callable[[str], None]) -> None:
    from workhorse.supervisor.control import older_file

    if notice := older_file(settings(ctx)):
        say(notice)


def also_takes(template: Callable[..., None]) -> Callable[[Function], Function]:
    """Gives a command the options of `template` too. The command gets their values as its **keywords."""

    def extend(command: Any) -> Any:
        ctx, *own, _keywords = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([ctx, *inspect.signature(template).parameters.values(), *own])
        return command

    return extend


_STATES = "waiting, locked, started, succeeded, failed, expired or cancelled; or due, later, running, finished"
_QUEUE = "In this queue; - for none, a trailing * for a prefix."
_MESSAGE = "With this in their error. After =, with this whole message, ids and times aside."
_SINCE = "Ended, else started or enqueued, since this age or time: 2h, 03:30 (UTC), 2027-03-01T08:00+01:00."
_TOOK = "Ran for longer or shorter than this: '>1s', '<2m'. May be repeated."
_WORKER = "Last run by this host or host:pid, or held by the worker with this id."
_BATCH = "Members of this batch. held: the failed members that hold a batch; not-held: all other jobs."
_ARGUMENT = "With this argument, as it is printed: 'tenant=\"globex\"'. May be repeated."
_ABOUT = "With this id, or with this whole word or number in an argument, such as an order's number."


def filter_options(
    state: Annotated[list[str] | None, Option("--state", metavar="STATE", help=f"{_STATES}. May be repeated.")] = None,
    queue: Annotated[str | None, Option(metavar="NAME", help=_QUEUE)] = None,
    name: Annotated[str | None, Option(metavar="JOB", help="With this name; a trailing * for a prefix.")] = None,
    schedule: Annotated[str | None, Option(metavar="KEY", help="Runs of this schedule; - for none.")] = None,
    error: Annotated[str | None, Option(metavar="TYPE", help="With this type of exception.")] = None,
    message: Annotated[str | None, Option(metavar="TEXT", help=_MESSAGE)] = None,
    since: Annotated[str | None, Option(metavar="WHEN", help=_SINCE)] = None,
    until: Annotated[str | None, Option(metavar="WHEN", help="Likewise, before this age or time.")] = None,
    took: Annotated[list[str] | None, Option(metavar="BOUND", help=_TOOK)] = None,
    worker: Annotated[str | None, Option("--worker", metavar="WORKER", help=_WORKER)] = None,
    batch: Annotated[str | None, Option(metavar="ID", help=_BATCH)] = None,
    argument: Annotated[list[str] | None, Option("--argument", "--arg", metavar="NAME=VALUE", help=_ARGUMENT)] = None,
    search: Annotated[str | None, Option(metavar="WORDS", help="With all these words in their texts.")] = None,
    about: Annotated[str | None, Option(metavar="VALUE", help=_ABOUT)] = None,
    parent: Annotated[str | None, Option(metavar="ID", help="Enqueued by this job.")] = None,
    id: Annotated[str | None, Option("--id", metavar="IDS", help="With one of these ids, such as 12,13.")] = None,
) -> None: ...


def job_filter(state: list[str] | None, error: str | None, search: str | None, **others: Any) -> "JobFilter":
    """Returns the filter for the values of `filter_options`."""
    from workhorse.model.filters import JobFilter

    if search is not None and not search.strip():
        raise InvalidInput("--search is empty")
    options: Any = {key: value for key, value in others.items() if value is not None}
    options |= {"state": ",".join(state) if state else None, "error_type": error, "text": search}
    return JobFilter().narrowed(options)


def instant(text: str, option: str) -> datetime:
    return aware(read_time(text, option), option)


def job_id(text: str) -> int | str:
    """Reads a job's number, such as 12 or #12. Any other text is a public id."""
    id = as_id(str(text))
    return text if id is None else id


def _remember(ctx: Context, param: typer.CallbackParam, value: Any) -> None:
    if value is not None:
        # An unset shell variable must not fall back to some other database.
        if not str(value).strip():
            raise typer.BadParameter("it is empty")
        sources(ctx)[str(param.name)] = Path(value) if param.name == "config" else value


@functools.cache
def _source_options() -> list[Any]:
    def source(flag: str, metavar: str, text: str) -> Any:
        return Option(flag, metavar=metavar, help=text, callback=_remember, expose_value=False)

    def template(
        database: Annotated[str | None, source("--db", "URL", "The database [or WORKHORSE_DATABASE_URL].")] = None,
        app: Annotated[str | None, source("--app", "MODULE:ATTR", "The application [or WORKHORSE_APP].")] = None,
        config: Annotated[str | None, source("--config", "FILE", "Instead of ./workhorse.toml.")] = None,
    ) -> None: ...

    holder = typer.Typer(add_completion=False)
    holder.command()(template)
    return typer.main.get_command(holder).params


class _Shared(TyperCommand):
    """A command that takes --db, --app and --config, and prints its examples as written."""

    def get_params(self, ctx: Any) -> list[Any]:
        *own, show_help = super().get_params(ctx)
        return [*own, *_source_options(), show_help]

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for line in (self.epilog or "").splitlines():
                formatter.write(f"  workhorse {line}\n")


class _SharedGroup(TyperGroup, _Shared):
    pass


class Commands(typer.Typer):
    """A group of commands. Help is plain text, since importing Rich's takes longer than all the rest."""

    def __init__(self, summary: str | None = None, *examples: str, **options: Any) -> None:
        super().__init__(
            cls=_SharedGroup,
            help=summary,
            epilog="\n".join(examples),
            no_args_is_help=True,
            rich_markup_mode=None,
            context_settings={"help_option_names": ["--help", "-h"]},
            **options,
        )

    def add(self, name: str, *examples: str, **options: Any) -> Callable[[Function], Function]:
        return self.command(name, cls=_Shared, epilog="\n".join(examples), **options)


def for_how_long(duration: str | None) -> str:
    """Returns what follows the word "paused" once `--for` has been accepted."""
    return "" if duration is None else f" for {brief(seconds(duration, '--for'))}"
