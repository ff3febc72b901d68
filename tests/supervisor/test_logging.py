import json
import re
import subprocess

import pytest

from tests.support.project import BIN
from tests.support.waiting import wait_for_state, wait_until

INI = """
[loggers]
keys = root
[handlers]
keys = own, screen
[formatters]
keys =
[logger_root]
level = WARNING
handlers = own, screen
[handler_own]
class = FileHandler
args = ("own.log",)
[handler_screen]
class = StreamHandler
"""
HANDLERS = {
    "own": {"class": "logging.FileHandler", "filename": "own.log"},
    "screen": {"class": "logging.StreamHandler"},
}
DICT = f"logging.config.dictConfig({ {'version': 1, 'handlers': HANDLERS, 'root': {'handlers': list(HANDLERS)}} })"
BASIC = (
    "logging.basicConfig(format='own %(message)s', handlers=[logging.FileHandler('own.log'), logging.StreamHandler()])"
)


def drain(daemon, body, *options, at_import=""):
    """Runs one job with this body under `workhorse run`."""
    prologue = f"import logging.config, subprocess, sys\n{at_import}\n@app.job\ndef act():\n    {body}"
    daemon.write_code(prologue=prologue)
    job = daemon.app.job(name="act")(lambda: None).enqueue()
    result = daemon("run", "--drain", *options)
    assert daemon.app.jobs.get(job.id).state == "succeeded", result.stderr
    return result


@pytest.mark.parametrize(
    ("at_import", "later", "options"),
    [
        (DICT, "pass", ["--log-format=json"]),
        (BASIC, "pass", []),
        ("", "logging.config.fileConfig('log.ini')", ["--log-file=worker.log"]),
    ],
    ids=["dictConfig", "basicConfig", "fileConfig"],
)
def test_the_workers_log_and_the_applications_handlers_both_work(daemon, project, at_import, later, options):
    project.write("log.ini", INI)
    body = f"{later}; logging.getLogger('shop').warning('low stock')"
    screen = drain(daemon, body, *options, at_import=at_import).stderr
    for log in filter(None, (screen, project.read("worker.log"))):
        assert (log.count("low stock"), log.count("act succeeded")) == (1, 1)
    assert "low stock" in project.read("own.log")
    if "--log-format=json" in options:
        assert "low stock" in [json.loads(line)["message"] for line in screen.splitlines()]
    elif options:
        assert "act: shop: low stock" in project.read("worker.log")
    else:
        assert "own low stock" in screen.splitlines()


def test_a_handler_behind_a_queue_filters_every_log_and_doubles_no_line(daemon):
    queued = """
import atexit, logging.handlers, queue
def redact(record):
    record.msg = record.msg.replace("4111", "****")
    return True
screen, records = logging.StreamHandler(), queue.Queue()
screen.addFilter(redact)
listener = logging.handlers.QueueListener(records, screen)
listener.start()
atexit.register(listener.stop)
logging.root.addHandler(logging.handlers.QueueHandler(records))
"""
    log = drain(daemon, "logging.info('card 4111')", at_import=queued).stderr
    assert (log.count("card"), log.count("card ****"), log.count("act succeeded")) == (1, 1, 1)
    assert "card ****" in daemon.app.jobs.detail(1).attempts[0].log


def test_any_extra_gives_a_json_record(daemon):
    odd = """
class Mute:
    def __str__(self): raise ValueError
loop = []
loop.append(loop)
extra = {1: 2, (3,): float("nan"), "map": {4: 5, "token": "t0p"}, "mute": Mute(), "loop": loop, "big": 10**5000}
"""
    log = drain(daemon, "logging.info('odd', extra=extra)", "--log-format=json", at_import=odd).stderr
    (record,) = (one for one in map(json.loads, log.splitlines()) if one["message"] == "odd")
    assert (record["1"], record["(3,)"], record["mute"], record["big"]) == (2, "nan", "<Mute>", "<int>")
    assert record["map"] == "{'4': 5, 'token': '***'}"


def test_a_job_has_the_standard_streams_of_any_program(daemon):
    use = """
import faulthandler, io
def use():
    out = sys.stdout
    assert out is sys.__stdout__ and sys.stderr is sys.__stderr__ and not out.isatty()
    assert (out.name, out.mode, out.fileno(), out.buffer.mode) == ("<stdout>", "w", 1, "wb")
    out.reconfigure(encoding="utf-8")
    out.buffer.write(b"bytes\\n")
    subprocess.run(["echo", "program"], stdout=out, check=True)
    io.TextIOWrapper(out.buffer).write("wrapped\\n")
    faulthandler.dump_traceback(all_threads=False)
    print("unfinished", end="")
"""
    result = drain(daemon, "use()", at_import=use)
    assert result.stdout == "bytes\nprogram\nwrapped\nunfinished" and " in use\n" in result.stderr


def test_a_burst_reaches_a_reader_whole(daemon):
    assert drain(daemon, "print(('x' * 99 + '\\n') * 30_000, end='')").stdout.count("\n") == 30_000


def test_an_unread_pipe_blocks_nobody_and_the_gap_is_told(daemon, project):
    flood = (
        "@app.job\ndef flood():\n    os.system('yes flood | head -n 500000')\n    print('flood\\n' * 500_000, end='')"
    )
    daemon.write_code(prologue=flood)
    command = [BIN / "workhorse", "run"]
    worker = subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        wait_for_state(daemon.app, daemon.app.job(name="flood")(lambda: None).enqueue(), "succeeded")
        wait_for_state(daemon.app, daemon.talk.enqueue("last"), "succeeded")
        worker.terminate()
        wait_until(lambda: worker.poll() is not None)  # It also exits while nobody reads.
        log = worker.communicate(timeout=30)[0]
    finally:
        worker.kill()
    dropped = sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) lines .* were dropped", log))
    assert worker.returncode == 0 and dropped and abs(dropped + log.count("flood\n") - 1_000_000) < 10
    assert "printed last" in log and " stopped\n" in log


def test_a_jobs_program_can_still_print_once_the_supervisor_is_killed(daemon, project):
    script = "until test -e gate; do sleep 0.01; done; seq 50000"
    daemon.write_code(prologue=f"@app.job\ndef count():\n    assert os.system({script!r}) == 0")
    job = daemon.app.job(name="count")(lambda: None).enqueue()
    with subprocess.Popen([BIN / "workhorse", "run"], cwd=project.folder, stdout=subprocess.PIPE) as supervisor:
        wait_for_state(daemon.app, job, "started")
        supervisor.kill(), supervisor.wait()
        project.write("gate", "")
        assert supervisor.stdout.read().count(b"\n") == 50_000
    assert daemon.app.jobs.get(job.id).state == "succeeded"


@pytest.mark.parametrize(
    "watch",
    [
        "pass",
        "logging.getLogger('workhorse.jobs').addFilter(see)",
        "logging.root.addHandler(type('Own', (logging.Handler,), {'emit': staticmethod(see)})())",
        "logging.setLogRecordFactory(lambda *given, **more: see(logging.LogRecord(*given, **more)))",
        "call = logging.Logger.callHandlers; logging.Logger.callHandlers = lambda self, one: call(self, see(one))",
    ],
    ids=["nobody", "filter", "handler", "factory", "patch"],
)
def test_each_success_gets_one_harmless_line_and_a_record_for_whoever_watches(daemon, watch):
    name = "act\x1b[2J"
    see = "def see(record):\n    print(record.getMessage())\n    return record"
    daemon.write_code(prologue=f"import logging\n{see}\n{watch}\napp.job(name={name!r})(lambda: None)")
    jobs = daemon.app.job(name=name)(lambda: None).enqueue_many([{}] * 300)
    result = daemon("run", "--drain", "--pool-size=200")
    line = r"^[\d-]+T[\d:.]+Z INFO    \[\d+\] job (\d+) act\\x1b\[2J succeeded \(\d+\.\d{3} s\)$"
    assert sorted(map(int, re.findall(line, result.stderr, re.M))) == [job.id for job in jobs]
    assert result.stdout.count(f"{name} succeeded") == (0 if watch == "pass" else 300)
