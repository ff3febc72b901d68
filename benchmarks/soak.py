"""Show that the tables level off, and what deleting old jobs costs, on throw-away servers with fsync on.

    python -m benchmarks.soak [--db sqlite]

years    Drains of mixed work under the defaults, each over a year after the last. No table may grow.
steady   Mixed work as fast as one worker goes, with keep_finished = "2s". No table that holds jobs' data may grow.
backlog  The drain rate of no-op jobs while a million old jobs are deleted, and while they are kept.

It exits with 1 if a table grows, or if the drain rate falls by a tenth or more.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import time

from sqlalchemy import func, insert, literal, select

from benchmarks.schedules import DATABASES, empty_databases
from tests.support.mixed_work import MixedWork, counts_by_year, row_counts
from workhorse import Workhorse
from workhorse.model.times import SECOND
from workhorse.tables.schema import attempts, jobs, results

# These keep their rows for a month or a year, so only the part "years" can judge them.
_HISTORY = ("activity", "summaries", "past_runs", "actions", "undo_notes")
_LOT = 100
_PAIRS = 3
_WARM_UP = 1.5  # Seconds. By then the worker leads, and deletes.
_LONGEST_RUN = 85  # Seconds for each database, after which it does not wait for the last old jobs.


@contextlib.contextmanager
def application(url, **settings):
    with contextlib.closing(Workhorse(url, **settings)) as app:
        app.migrate()
        yield app


def years(url):
    with application(url) as app:
        counts = counts_by_year(app, 8)
    return judge(counts[2:5], counts[5:], lambda name, before: before + 2)


def steady(url, seconds):
    with application(url, keep_finished="2s") as app:
        work, counts, enqueued, began_at = MixedWork(app), [], 0, time.monotonic()
        with app.worker():
            while (passed := time.monotonic() - began_at) < seconds:
                if passed > len(counts) / 2:
                    counts.append(row_counts(app))
                if app.jobs.count(state="due", cap=5 * _LOT).capped:
                    time.sleep(0.01)
                else:
                    work.enqueue(_LOT)
                    enqueued += 2 * _LOT + 4
    print(f"  {enqueued:,} jobs, {enqueued / seconds:,.0f} a second")
    # A table that nothing deletes from would be two thirds bigger in the last third than in the middle one.
    third = len(counts) // 3
    middle, last = counts[third : 2 * third], counts[2 * third :]
    return judge(middle, last, lambda name, before: float("inf") if name in _HISTORY else 1.3 * before + 5)


def judge(earlier, later, allowed):
    """Prints the mean size of each table in both spans, and returns whether none has grown past what is allowed."""
    sizes = {name: [statistics.mean(one[name] for one in span) for span in (earlier, later)] for name in earlier[0]}
    grown = [name for name, (before, after) in sizes.items() if after > allowed(name, before)]
    for name, (before, after) in sizes.items():
        if before or after:
            print(f"  {name:16} {before:10,.0f} {after:10,.0f}{'  GROWS' * (name in grown)}")
    return not grown


def add_old_jobs(app, count):
    """They ended in 1970, a millisecond apart. One in ten has a log and a result."""
    job, times = jobs.c, ("sort_key", "created_at", "perform_at", "finished_at")
    fixed = {"phase": "succeeded", "name": "old", "lane": "-old", "arguments": "{}"}
    with app.engine.begin() as connection:
        connection.execute(insert(jobs), fixed | dict.fromkeys(times, 0))
        made = 1
        while made < count:
            more = min(made, count - made)
            copies = select(*(job[name] for name in fixed), *(job[name] + made * 1_000 for name in times))
            connection.execute(insert(jobs).from_select([*fixed, *times], copies.where(job.sort_key < more * 1_000)))
            made += more
        for table, column in ((attempts, "log"), (results, "result")):
            tenth = select(job.id, job.claim, literal('{"result":1}')).where(job.id % 10 == 0)
            connection.execute(insert(table).from_select(["job_id", "claim", column], tenth))


def old_jobs_left(app, count):
    """Counts by the age of the oldest, since they are deleted in order."""
    with app.engine.connect() as connection:
        first = connection.scalar(select(func.min(jobs.c.sort_key)).where(jobs.c.phase == "succeeded"))
    return 0 if first is None or first > 86_400 * SECOND else count - first // 1_000


def drain(url, keep_finished, seconds, supply, old_jobs):
    """Returns the jobs run in a second, the old jobs deleted meanwhile, and whether the due jobs have run out."""
    with application(url, keep_finished=keep_finished) as app:
        done = itertools.count()
        noop = app.job(lambda: next(done), name="noop")
        for _ in range(app.jobs.count(state="due"), supply, 10_000):
            noop.enqueue_many([{}] * 10_000)
        with app.worker():
            time.sleep(_WARM_UP)
            before = old_jobs_left(app, old_jobs)
            first, began_at = next(done), time.perf_counter()
            time.sleep(seconds)
            rate = (next(done) - first) / (time.perf_counter() - began_at)
            deleted = before - old_jobs_left(app, old_jobs)
        return rate, deleted, not app.jobs.count(state="due", cap=1)


def backlog(url, count, seconds, give_up_at):
    with application(url) as app:
        add_old_jobs(app, count)
        rates, supply, deleted = {"forever": [], "1d": []}, 100_000, 0
        for keep_finished in ["forever", "1d"] * _PAIRS:
            while True:
                rate, gone, has_run_dry = drain(url, keep_finished, seconds, supply, count)
                if not has_run_dry:
                    break
                supply *= 2
            rates[keep_finished].append(rate)
            deleted += gone
            supply = round(1.5 * max(rates["forever"]) * (_WARM_UP + seconds))
        kept, deleting = (statistics.median(one) for one in rates.values())
        left = old_jobs_left(app, count)
    print(f"  jobs a second while old ones are kept: {kept:,.0f}; while they are deleted: {deleting:,.0f}")
    print(f"  that is {deleting / kept - 1:+.1%}, with {deleted / (_PAIRS * seconds):,.0f} deleted a second")
    if not (left and deleted):
        print("  that shows nothing: " + ("none was deleted" if left else "the old jobs ran out, so give more"))
        return False
    with application(url, keep_finished="1d") as app:
        app.job(lambda: None, name="noop")
        with app.worker():
            began_at = time.monotonic()
            while (rest := old_jobs_left(app, count)) and time.monotonic() < give_up_at:
                time.sleep(0.5)
            print(f"  {left - rest:,} more were deleted in {time.monotonic() - began_at:.0f} s; {rest:,} are left")
    return deleting > 0.9 * kept


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.soak", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--db", choices=DATABASES, nargs="+", action="extend", help="default: all")
    parser.add_argument("--old-jobs", type=int, default=1_000_000, metavar="N", help="default: 1,000,000")
    parser.add_argument("--seconds", type=float, default=18, help="of the part steady, and of all drains; default: 18")
    given, has_passed = parser.parse_args(), True
    for kind in given.db or DATABASES:
        give_up_at = time.monotonic() + _LONGEST_RUN
        with empty_databases(kind) as create:
            print(f"{kind}, years: mean rows in years 3 to 5, and 6 to 8", flush=True)
            has_passed &= years(create("years"))
            print(f"{kind}, steady: mean rows in the middle third, and the last", flush=True)
            has_passed &= steady(create("steady"), given.seconds)
            print(f"{kind}, backlog", flush=True)
            has_passed &= backlog(create("backlog"), given.old_jobs, given.seconds / (2 * _PAIRS), give_up_at)
    print("passed" if has_passed else "FAILED")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
