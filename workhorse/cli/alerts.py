"""`workhorse alerts`."""

import contextlib
from typing import TYPE_CHECKING

from typer import Context

from workhorse.cli import output
from workhorse.cli.common import AsJson, Commands, settings
from workhorse.model.errors import InvalidInput

if TYPE_CHECKING:
    from workhorse.app import Workhorse

commands = Commands("Try the alerts.", "alerts test")


def app_with_targets(ctx: Context) -> "Workhorse":
    """Loads the application with its targets of alerts, or only those of the file if it cannot be imported."""
    from workhorse.supervisor import logs

    config = settings(ctx)
    logs.set_up(level="warning")
    try:
        app = config.full_app()
    except InvalidInput as error:
        # What breaks the import has probably stopped the workers too: this is when an alert is needed most.
        if config.database is None or not (app := config.file_app()).registry.has_alert_targets:
            raise
        told = "the receivers in the file are told" if app.registry.alerting.targets() else "alert_command is called"
        output.warn(f"only {told}: {error}")
    ctx.with_resource(contextlib.closing(app))
    if not app.registry.has_alert_targets:
        raise InvalidInput("there is nobody to tell: set alert_to, alert_command, or on_problem in the app")
    return app


@commands.add("test", "alerts test", "alerts test --json")
def test(ctx: Context, as_json: AsJson = False) -> int:
    """Send a message to each target, and say what each answered. Exits with 1 if one did not take it."""
    answers = app_with_targets(ctx).alerts.test()
    if as_json:
        output.show_json([output.plain(answer) for answer in answers])
    else:
        for answer in answers:
            output.say(f"{answer.target}: {f'failed: {answer.error}' if answer.error else 'delivered'}")
    return int(any(answer.error for answer in answers))
