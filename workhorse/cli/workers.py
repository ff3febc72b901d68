"""`workhorse workers`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context

from workhorse.cli import output
from workhorse.cli.common import AsJson, Commands, Limit, operator_app

if TYPE_CHECKING:
    from workhorse.core.liveness.records import WorkerInfo

commands = Commands("List, drain and replace the workers of all hosts.", "workers list", "workers drain ops-2:411")

Worker = Annotated[str, Argument(metavar="WORKER", help="Its id, or host:pid.")]


@commands.add("list", "workers list --json")
def list_workers(ctx: Context, limit: Limit = 100, as_json: AsJson = False) -> None:
    """List workers, with the age of their last heartbeat and poll."""
    from workhorse.ops.words import restarts_in_words, worker_word

    app = operator_app(ctx)
    found, now = app.workers.list(limit=limit + 1), app.reports.now()
    has_several = len({worker.application for worker in found}) > 1

    def row(worker: "WorkerInfo") -> tuple[object, ...]:
        ages = output.age(worker.heartbeat_at, now), output.age(worker.polled_at, now)
        busy, detail = f"{worker.busy}/{worker.pool_size}", worker.error or f"serves {worker.queues}"
        if worker.alive and worker.abandoned:
            detail = f"abandoned threads of jobs {', '.join(map(str, worker.abandoned))}; {detail}"
        application = f"of {worker.application}" if worker.application and has_several else None
        detail = "; ".join(filter(None, (application, restarts_in_words(worker), detail)))
        word = worker_word(worker, found)
        return worker.id, worker.label, worker.slot or "-", word, busy, worker.memory_mb, *ages, detail

    output.show_listing(
        found,
        ctx,
        "ID WORKER SLOT STATE BUSY MB BEAT POLL DETAIL",
        row,
        lambda worker: output.plain(worker, label=worker.label, schedules=sorted(worker.schedules)),
        empty="there are no workers: start one with `workhorse run` or `workhorse start`",
    )


@commands.add("drain", "workers drain 7", "workers drain ops-2:411")
def drain(ctx: Context, worker: Worker) -> None:
    """Let a worker finish its jobs and exit, or clear a dead one away.

    A supervisor starts a fresh one in its place.
    """
    workers = operator_app(ctx).workers
    found = workers.drain(worker)
    stays = found.alive or any(one.id == found.id for one in workers.list())
    output.say(f"worker {found.label}: {'asked to finish its jobs and exit' if stays else 'cleared away'}")


@commands.add("replace", "workers replace 7", "workers replace ops-2:411")
def replace(ctx: Context, worker: Worker) -> None:
    """Have a worker's supervisor kill it, and start a fresh one.

    Its jobs get 30 s to finish, unless it is stalled. Those that do not are retried as after a crash.
    """
    found = operator_app(ctx).workers.replace(worker)
    outcome = "is killed unless its jobs finish soon" if found.alive else "was killed"
    output.say(f"worker {found.label} {outcome}, and a fresh one takes its place")
