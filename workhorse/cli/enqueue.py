"""`workhorse enqueue`."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option

from workhorse.cli import output
from workhorse.cli.common import AsJson, Commands, instant, settings
from workhorse.model.errors import InvalidInput, JobFailed, NotFound
from workhorse.model.times import optional_seconds

if TYPE_CHECKING:
    from workhorse.app import Workhorse
    from workhorse.model.records import Enqueued

_BOM = b"\xef\xbb\xbf"
_MAX_INPUT = 8_000_000  # Indentation and escapes make JSON longer than it is when stored.
_TIMED_OUT = 124  # The `timeout` command exits with this too.

commands = Commands()


@commands.add(
    "enqueue",
    """enqueue charge '{"invoice_id": 42}' --queue billing""",
    "enqueue charge '[42]' --delay 15m",
    "enqueue build_report '[2030]' --wait --wait-timeout 5m",
    "enqueue import_rows - < arguments.json",
)
def enqueue(
    ctx: Context,
    name: Annotated[str, Argument(metavar="NAME", help="A job of the application.")],
    arguments: Annotated[
        str, Argument(metavar="[JSON]", help="An object by name, a list by position, or - for standard input.")
    ] = "{}",
    queue: Annotated[str | None, Option(metavar="NAME", help="Its queue; - for none.")] = None,
    priority: Annotated[int | None, Option(metavar="N", help="Lower runs first.")] = None,
    description: Annotated[str | None, Option(metavar="TEXT", help="Shown in listings.")] = None,
    delay: Annotated[str | None, Option(metavar="DURATION", help="Not before this long from now.")] = None,
    perform_at: Annotated[str | None, Option(metavar="ISO", help="Not before this time.")] = None,
    expires_at: Annotated[str | None, Option(metavar="ISO", help="Expire if not started by then.")] = None,
    max_lateness: Annotated[str | None, Option(metavar="DURATION", help="Report a start later than this.")] = None,
    retries: Annotated[int | None, Option(metavar="N", help="Further attempts after a failure.")] = None,
    timeout: Annotated[str | None, Option(metavar="DURATION", help="Stop it after this long.")] = None,
    unique_key: Annotated[str | None, Option(metavar="KEY", help="Only if no unfinished NAME has this key.")] = None,
    public_id: Annotated[str | None, Option(metavar="TEXT", help="Your own id for it.")] = None,
    wait: Annotated[bool, Option("--wait", help="Wait for its end, and print its result as JSON.")] = False,
    wait_timeout: Annotated[
        str | None, Option(metavar="DURATION", help="Wait no longer than this, and then exit with 124.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Enqueue one job."""
    from workhorse.model.options import EnqueueOptions

    optional_seconds(wait_timeout, "--wait-timeout")
    options: Any = {key: value for key in EnqueueOptions.__annotations__ if (value := ctx.params.get(key)) is not None}
    for key in options.keys() & {"perform_at", "expires_at"}:
        options[key] = instant(options[key], f"--{key.replace('_', '-')}")
    app = ctx.with_resource(contextlib.closing(settings(ctx).full_app()))
    try:
        codec = app.registry.find(name).codec
    except NotFound as error:
        if name in app.registry.schedules:
            raise NotFound(f"{name!r} is a schedule: use `workhorse schedules run`") from None
        if all(known.startswith("workhorse.") for known in app.registry.jobs):
            raise NotFound(f"{error} (name your application with --app module:attribute)") from None
        raise
    text = (_standard_input() if arguments == "-" else arguments.encode(errors="surrogateescape")).removeprefix(_BOM)
    job = app.find_job(name).options(**options)
    # The codec turns a text into the date, decimal or enum that the job's annotations ask for.
    if text.lstrip().startswith(b"["):
        receipt = job.enqueue(*codec.decode_list(_items(text)))
    else:
        (receipt,) = job.enqueue_many([codec.decode(text)])
    if wait or wait_timeout is not None:
        _print_result(app, receipt, wait_timeout, as_json=as_json)
    elif as_json:
        output.show_json(receipt)
    elif receipt.created:
        output.say(f"job {receipt.id} {receipt.name}: enqueued" + f", as {receipt.public_id}" * bool(receipt.public_id))
    else:
        output.say(f"job {receipt.id} {receipt.name}: holds this unique key, so nothing was enqueued")


def _print_result(app: "Workhorse", receipt: "Enqueued", timeout: str | None, *, as_json: bool) -> None:
    """Only the result goes to stdout, or with --json the whole job, however it has ended."""
    status = 0
    output.warn(f"waiting for job {receipt.id} {receipt.name}")
    try:
        app.find_job(receipt.name).wait(receipt.id, timeout=timeout)
    except (JobFailed, TimeoutError) as error:
        output.warn(error)
        status = 1 if isinstance(error, JobFailed) else _TIMED_OUT
    if as_json:
        output.show_json(output.job_as_json(app.jobs.get(receipt.id)))
    elif status == 0 and app.registry.find(receipt.name).has_result:
        output.show_json(app.jobs.get(receipt.id).result)
    raise Exit(status)


def _standard_input() -> bytes:
    text = sys.stdin.buffer.read(_MAX_INPUT + 1)
    if len(text) > _MAX_INPUT:
        raise InvalidInput("standard input is too big: it goes on past 8 MB, and arguments take up to 1 MB")
    return text


def _items(text: bytes) -> list[Any]:
    from msgspec import MsgspecError, Raw, json

    from workhorse.arguments.sizes import MAX_BYTES, TOO_BIG, TOO_DEEP

    try:
        items = json.decode(text, type=list[Raw])
    except RecursionError:
        raise InvalidInput(f"an argument {TOO_DEEP}") from None
    except MsgspecError as error:
        raise InvalidInput(f"the arguments are not a JSON list: {error}") from None
    if 2 * len(items) > MAX_BYTES:
        raise InvalidInput(f"the list {TOO_BIG}")
    return items
