"""`workhorse check` and `metrics`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from workhorse.cli import output
from workhorse.cli.alerts import app_with_targets
from workhorse.cli.common import AsJson, Commands, Limit, mention_older_file, operator_app
from workhorse.model.text import counted

if TYPE_CHECKING:
    from workhorse.problems.kinds import Problem

commands = Commands()

# Monitoring plugins use these exit statuses.
UNKNOWN = 3
_STATUS = {"notice": 0, "warning": 1, "critical": 2}

_UNDELIVERED = "an alert could not be delivered; the next check tries again"


@commands.add("check", "check --db postgresql://monitor@db/shop", "check --alert --config /srv/shop/workhorse.toml")
def check(
    ctx: Context,
    alert: Annotated[bool, Option("--alert", help="Also send the alerts that a worker would send.")] = False,
    limit: Limit = 100,
    as_json: AsJson = False,
) -> int:
    """Print what is wrong, why, and the remedy.

    Exits with 0 if all is fine, 1 on a warning, 2 if something is critical, and 3 if it cannot tell.
    """
    app = app_with_targets(ctx) if alert else operator_app(ctx)
    is_delivered = not alert or app.send_alerts()
    problems = app.problems()  # Sending may have begun or ended a problem of its own.
    status = max((_STATUS[problem.severity] for problem in problems), default=0) if is_delivered else UNKNOWN
    if as_json:
        output.show_json([output.plain(one, job=output.job_as_json(one.job)) for one in problems[:limit]])
    else:
        is_deserted = not status and not any(worker.alive for worker in app.workers.list())
        _describe(problems, status, limit, app.database_name + ", but no worker is running" * is_deserted)
    output.warn_if_cut(problems, limit, "problems")
    mention_older_file(ctx, output.warn if as_json else output.say)
    if not is_delivered:
        output.warn(_UNDELIVERED)
    return status


def _describe(problems: list["Problem"], status: int, limit: int, where: str) -> None:
    from workhorse.problems.finders import summary_tells_cause

    severities = Counter(one.severity for one in problems).items()
    counts = ", ".join(f"{count} {word}" if word == "critical" else counted(count, word) for word, count in severities)
    output.say(f"{('OK', 'WARNING', 'CRITICAL', 'UNKNOWN')[status]}: {counts or 'no problems'} in {where}")
    for problem in problems[:limit]:
        print()
        lines = problem.details if summary_tells_cause(problem) else (problem.cause, *problem.details)
        why = [("" if n else "  cause", line) for n, line in enumerate(lines)]
        output.show_fields([(problem.severity, problem.summary), *why, ("  remedy", problem.remedy)])


@commands.add("metrics", "metrics", "metrics --output /var/lib/node_exporter/workhorse.prom")
def metrics(
    ctx: Context,
    file: Annotated[Path | None, Option("--output", metavar="FILE", help="Replace this file in one step.")] = None,
) -> None:
    """Print the metrics in Prometheus's text format."""
    from workhorse.problems.metrics import Scrape

    scrape = Scrape(lambda: operator_app(ctx))
    if file:
        scrape.write_to(file)
    else:
        print(scrape.as_text(), end="")
    if scrape.error:
        raise scrape.error
