"""All that commands print. Users' text passes through `printable` here, and never through Rich's markup."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from typer import Context

from workhorse.model.errors import Refused
from workhorse.model.text import masked, printable, without_url_passwords
from workhorse.model.times import brief

if TYPE_CHECKING:
    from workhorse.model.records import Preview

T = TypeVar("T")
Row = Callable[[T], Sequence[object]]

_COLOURS = {
    word: colour
    for colour, words in {
        "red": "failed stuck held held_up no_worker dead boot_failed late failing critical",
        "yellow": "expired missed retrying paused cancelling stalled draining retiring booting orphaned warning "
        "growing not_moving",
        "green": "succeeded started running moving throttled finished ok",
    }.items()
    for word in words.split()
}
# In a narrow terminal, only these columns are shortened.
_MAY_SHRINK = {"NAME", "QUEUE", "QUEUES", "THEN", "KEY", "WHEN", "WORKER", "SLOT", "WHO", "TARGET", "DETAIL"}


def harmless(value: object, *, multiline: bool = False) -> str:
    return printable(without_url_passwords(str(value)), multiline=multiline)


def say(text: object) -> None:
    print(harmless(text))


def warn(text: object) -> None:
    sys.stdout.flush()
    print(f"workhorse: {harmless(text)}", file=sys.stderr)


def confirm(question: str) -> None:
    """Asks, and raises `Refused` unless the answer is yes."""
    print(f"{harmless(question)} [y/N] ", end="", flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (answer and sys.stdin.isatty()):
        print()
    if answer.strip().lower() not in ("y", "yes"):
        raise Refused("nothing was changed" + ("" if answer else ": give --yes to go on without the question"))


def show_preview(preview: "Preview") -> None:
    """Prints what a question is about."""
    for line in (preview.by_name(most=10), *preview.consequences):
        if line:
            say(line)


def show_json(value: Any) -> None:
    print(json.dumps(plain(value), indent=2))  # It is all ASCII, so it cannot drive a terminal.


def plain(value: Any, **more: Any) -> Any:
    """Turns a record into lists and dicts, and adds the keys in `more`."""
    import msgspec

    built = msgspec.to_builtins(value, enc_hook=int, order="deterministic")  # The hook is for `Count`.
    return built | more if more else built


def job_as_json(job: Any, *, reveal: bool = False) -> Any:
    hidden = () if reveal else ("arguments", "meta", "result")
    return job and plain(job, **{name: masked(getattr(job, name)) for name in hidden})


def age(moment: datetime | None, now: datetime) -> str:
    return brief(now - moment) if moment else ""


def duration(seconds: float | None) -> str:
    from workhorse.ops.words import precise

    return "" if seconds is None else precise(seconds)


def stamp(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC" if moment else ""


def show_listing(
    found: Sequence[T], ctx: Context, headers: str, row: Row[T], record: Callable[[T], Any] = plain, *, empty: str
) -> None:
    """Prints a table or JSON, as --json says. `found` has one more than --limit if there are more.

    Remarks go to stderr, so that a pipe gets only the rows.
    """
    limit = ctx.params["limit"]
    if ctx.params["as_json"]:
        show_json([record(one) for one in found[:limit]])
    elif not found:
        warn(empty)
    else:
        show_table(headers.split(), map(row, found[:limit]))
    warn_if_cut(found, limit)


def warn_if_cut(found: Sequence[object], limit: int, what: str = "") -> None:
    if len(found) > limit:
        warn(f"there are more than these {limit:,}{what and ' '}{what}: raise --limit")


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a line for each row. It is shortened to fit a terminal or $COLUMNS, and whole in a pipe."""
    cells = [["" if value is None else harmless(value) for value in row] for row in rows]
    if sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdecimal():
        _fitted(headers, cells)
        return
    widths = [max(map(len, column)) for column in zip(headers, *cells, strict=True)]
    for line in (headers, *cells):
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _fitted(headers: Sequence[str], cells: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, no_wrap=name not in _MAY_SHRINK) for name in headers), box=None, pad_edge=False)
    for row in cells:
        styles = (_COLOURS.get(cell, "") if name == "STATE" else "" for name, cell in zip(headers, row, strict=True))
        table.add_row(*(Text(*cell, no_wrap=True, overflow="ellipsis") for cell in zip(row, styles, strict=True)))
    Console(highlight=False).print(table)


def show_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Prints the values that are not empty. Their further lines are indented, so none can pose as a label."""
    for label, value in fields:
        if value not in (None, ""):
            print(f"{label:<12} " + harmless(value, multiline=True).rstrip().replace("\n", "\n" + " " * 13))


@contextlib.contextmanager
def search_bar() -> Iterator[Callable[[float, str], None]]:
    """Yields a function that takes the share done, and a remark. It draws only on a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = ("searching", BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=1)
        yield lambda done, remark: bar.update(task, completed=done, description=harmless(remark))


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number done. It draws only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)
