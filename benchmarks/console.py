"""Measure the console through a real pty, on a big database that nothing else uses.

    python -m benchmarks.console [--db sqlite mariadb postgres] [--jobs 2000000] [--json FILE]

A screen's data should show within 1 s, and a key's frame within 100 ms.
The load is taken on each screen in turn while no key is pressed; the table shows the worst screen.
On SQLite the database's work is part of the console's own.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
from rich.console import Console
from rich.table import Table

from benchmarks.big_database import JOB_NAMES, fill
from tests.support.servers import SERVERS
from tests.support.terminal import TUI, Terminal
from workhorse import JobFilter, Workhorse
from workhorse.history.records import Deploy, Run

DATABASES = ("sqlite", *SERVERS)
SIZE = (160, 48)
# Each screen's key, a text that it shows once its data has come, and the keys to press there. They change no job.
SCREENS = {
    "overview": ("1", "report-0", "jjrnkkwwwww??"),
    "jobs": ("2", "number=", "jjjjjkkkxn/ab\x15\r"),
    "queues": ("3", "no worker is running", "jjjkkk"),
    "schedules": ("4", "policy", "jjjkkk!n"),
    "workers": ("5", "No workers", ""),
    "log": ("6", "Actions and recoveries", ""),
    "types": ("7", "Duration of", "jkwwwwwo"),
    "timeline": ("8", "Run of", "jjjkkk[]wwjkwww"),
    "batches": ("9", "No batches", ""),
}
# What is shown, with its goal.
FIGURES = {
    "first_screen_s": ("Problems on screen, from launch (s)", "1"),
    "key_median_ms": ("Key to finished frame, median (ms)", "50"),
    "key_p95_ms": ("Key to finished frame, 95th percentile (ms)", "50"),
    "key_worst_ms": ("Key to finished frame, worst (ms)", ""),
    "console_cpu_percent": ("Console's CPU (% of a core)", "5"),
    "database_cpu_percent": ("Server's CPU (% of a core)", "5"),
    "terminal_kb_per_s": ("Sent to the terminal (KB/s)", "5"),
    "memory_mb": ("Memory at the end (MB)", "120"),
    "memory_growth_mb": ("Memory growth over the second half (MB)", ""),
}
_FRAME_END = b"\x1b[?2026l"
_SUPPORTS_FRAMES = "\x1b[?2026;2$y"


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.console", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--db", choices=DATABASES, nargs="+", action="extend", help="default: all")
    parser.add_argument("--jobs", type=int, default=2_000_000, help="default: 2,000,000")
    parser.add_argument("--seconds", type=float, default=20, help="to watch each screen for (default: 20)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure there")
    arguments = parser.parse_args()
    if arguments.jobs < 1_000 or arguments.seconds <= 0:
        parser.error("--jobs must be at least 1,000, and --seconds more than 0")
    return arguments


@contextlib.contextmanager
def empty_database(kind):
    """Its URL, and its server's folder."""
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/big.db", None
    else:
        with SERVERS[kind](durable=True) as server:
            yield server.create_database("big"), server.folder


def add_history(url, days=30):
    """Summaries of every job name for each hour, and a run of every schedule and a deploy for each day."""
    app, hour = Workhorse(url), timedelta(hours=1)
    now = app.reports.now()
    hours = [now - (ago + 0.1) * hour for ago in reversed(range(days * 24))]
    app.reports.record_past(
        attempts=[(name, at, 0.1 * n, 0.5) for at in hours for name in JOB_NAMES for n in range(1, 6)],
        runs=[
            Run(one.key, at, "succeeded", None, at, at + hour / 60, 60)
            for one in app.schedules.list()
            for at in hours[23::24]
        ],
        deploys=[Deploy(at) for at in hours[23::24]],
    )
    app.close()


def server_seconds(folder):
    """The CPU time of a server's processes, which all work in its folder. Those that ended count too."""
    found = psutil.process_iter(["cwd", "cpu_times"])
    return sum(sum(one.info["cpu_times"][:4]) for one in found if (one.info["cwd"] or "").startswith(str(folder)))


def launch(url):
    return Terminal(TUI, "--db", url, size=SIZE, env={"COLORTERM": "truecolor"})


def first_screen(url):
    began = time.perf_counter()
    with launch(url) as terminal:
        terminal.wait_for("NO WORKER", "FAILING")
        return time.perf_counter() - began


def listen(terminal, seconds):
    until = time.perf_counter() + seconds
    while (left := until - time.perf_counter()) > 0:
        terminal.read(left)


class Time(NamedTuple):
    """Milliseconds. On a busy machine, the CPU time says more. It comes in steps of 10 ms."""

    wall: float
    cpu: float


def stopwatch(pid=None, *, only_main_thread=False):
    """Returns a function that gives the time since now, and how much of it that process has worked."""
    process = psutil.Process(pid)

    def clocks():
        if only_main_thread:
            return time.perf_counter(), next(sum(one[1:]) for one in process.threads() if one.id == process.pid)
        return time.perf_counter(), sum(process.cpu_times()[:2])

    began = clocks()
    return lambda: Time(*(1_000 * (now - then) for now, then in zip(clocks(), began, strict=True)))


def longest(times):
    return Time(*map(max, zip(*times, strict=True)))


def press(terminal, key, *texts):
    """Returns the time until the first frame that changes more than the header, and that until its data shows."""

    def body():
        return terminal.screen.split("\n", 2)[2]

    listen(terminal, 0.15)
    before, pid = body(), terminal.process.pid
    elapsed, drawing = stopwatch(pid), stopwatch(pid, only_main_thread=True)  # Other threads read the database.
    terminal.send(key)
    while terminal.read(5) and (frame := drawing()).wall < 5_000:
        if terminal.received.endswith(_FRAME_END) and body() != before:
            terminal.wait_for(*texts, gone="Reading…")
            return frame, elapsed()
    raise RuntimeError(f"{key!r} changed nothing on\n{terminal.screen}")


def tour(terminal):
    """Yields the screen and the two times of each key, beginning with the key that leads to that screen."""
    first, *others = SCREENS.items()
    for name, (key, text, own_keys) in [*others, first]:
        yield name, *press(terminal, key, text)
        for key in own_keys:
            yield name, *press(terminal, key)


def reads(url):
    """The median times of the reads for which the console shows no "Reading…"."""
    app, month = Workhorse(url), timedelta(days=30)
    now = app.reports.now()

    def timed(read):
        elapsed = stopwatch()
        read()
        return elapsed()

    with contextlib.closing(app):
        return {
            name: sorted(timed(read) for _ in range(5))[2]
            for name, read in {
                "one look for problems": app.problems,
                "types of 30 days": partial(app.types.list, month),
                "timeline of 30 days": partial(app.reports.timeline, now - month, now + month / 5),
            }.items()
        }


def search(terminal, jobs):
    """The times of a search for one of the newest jobs, for one that does not exist, and of the keys meanwhile."""

    def ask(number, *texts):
        terminal.send(f":{number}")
        terminal.wait_for(f"find jobs with {number}")
        elapsed = stopwatch(terminal.process.pid)
        terminal.send("\r")
        terminal.wait_for(*texts)
        return elapsed

    newest = jobs - jobs // 2 - 1
    times = {"search: until a new job shows": ask(newest, f"number={newest}")()}
    times["search: key to frame"] = longest(press(terminal, key)[0] for key in "zzzzzz")
    terminal.send("1")
    times["search: through all jobs"] = ask(10 * jobs, "No jobs match")()
    terminal.send("1")
    return times


def undo(url):
    """The times to cancel the jobs that are due later, up to 100,000, and to take that back."""
    app, times = Workhorse(url), {}

    def timed(name, work):
        elapsed, result = stopwatch(), work()
        times[name] = elapsed()
        return result

    with contextlib.closing(app):
        last = app.jobs.list(state="later", limit=100_000)[-1]
        where = JobFilter(states=("later",), created_before=last.created_at)
        count = timed("cancel: its question", lambda: app.jobs.preview("cancel", where)).total
        entry = timed(f"cancel of {count} jobs", lambda: app.jobs.apply("cancel", where)).action_id
        timed("undo: its question", lambda: app.actions.preview_undo(entry))
        if timed(f"undo of {count} jobs", lambda: app.actions.undo(entry)).changed != count:
            raise RuntimeError("the undo has left some jobs cancelled")
    return times


def load(terminal, folder, seconds):
    process = psutil.Process(terminal.process.pid)

    def counters():
        return sum(process.cpu_times()[:2]), server_seconds(folder) if folder else 0, len(terminal.received)

    before = counters()
    listen(terminal, seconds)
    console, server, sent = ((after - earlier) / seconds for after, earlier in zip(counters(), before, strict=True))
    return {
        "console_cpu_percent": console * 100,
        "database_cpu_percent": server * 100 if folder else None,
        "terminal_kb_per_s": sent / 1_000,
        "memory_mb": process.memory_info().rss / 1e6,
    }


def measure(url, folder, seconds, jobs):
    figures = {"first_screen_s": statistics.median(first_screen(url) for _ in range(5))}
    with launch(url) as terminal:
        terminal.wait_for("NO WORKER", "report-0")
        terminal.send(_SUPPORTS_FRAMES)
        listen(terminal, 1)
        pressed = [*tour(terminal), *tour(terminal)]
        screens = {}
        for name, (key, text, _) in SCREENS.items():
            terminal.send(key)
            terminal.wait_for(text)
            listen(terminal, 1)
            screens[name] = load(terminal, folder, seconds)
        searches = search(terminal, jobs)
    keys, times = [frame.wall for _, frame, _ in pressed], reads(url) | searches | undo(url)
    for name in SCREENS:
        frames, data = zip(*(rest for screen, *rest in pressed if screen == name), strict=True)
        times |= {f"{name}: until its data shows": longest(data), f"{name}: key to frame": longest(frames)}
    memory = [screen["memory_mb"] for screen in screens.values()]
    worst = {name: max(screen[name] or 0 for screen in screens.values()) for name in screens["overview"]}
    return (
        figures
        | worst
        | {
            "database_cpu_percent": worst["database_cpu_percent"] if folder else None,
            "key_median_ms": statistics.median(keys),
            "key_p95_ms": statistics.quantiles(keys, n=20)[-1],
            "key_worst_ms": max(keys),
            "memory_mb": memory[-1],
            "memory_growth_mb": memory[-1] - memory[len(memory) // 2 - 1],
            "screens": screens,
            "keys_ms": keys,
            "times_ms": {name: one._asdict() for name, one in times.items()},
        }
    )


def main():
    arguments, results = parse_arguments(), {}
    os.environ["TZ"] = "Europe/Berlin"  # The key z is timed, which changes nothing where the local zone is UTC.
    for kind in arguments.db or DATABASES:
        if kind in SERVERS and (reason := SERVERS[kind].missing()):
            print(f"Skipping {kind}: {reason}", file=sys.stderr)
            continue
        with empty_database(kind) as (url, folder):
            print(f"{kind}: filling, then measuring", file=sys.stderr, flush=True)
            fill(url, jobs=arguments.jobs, queues=min(10_000, arguments.jobs // 20))
            add_history(url)
            results[kind] = measure(url, folder, arguments.seconds, arguments.jobs)
    table = Table("", "goal", *results, title=f"The console on {arguments.jobs:,} jobs, {SIZE[0]}x{SIZE[1]}")
    for name, (label, goal) in FIGURES.items():
        table.add_row(label, goal, *("-" if one[name] is None else f"{one[name]:.2f}" for one in results.values()))
    times = Table("", *results, title="Reads, and each screen at its worst: ms (CPU)")
    for name in next(iter(results.values()), {}).get("times_ms", ()):
        times.add_row(name, *("{wall:.0f} ({cpu:.0f})".format(**one["times_ms"][name]) for one in results.values()))
    Console().print(table, times)
    if arguments.json:
        arguments.json.write_text(json.dumps({"jobs": arguments.jobs, "databases": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
