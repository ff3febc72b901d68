"""A worker inside the application's own process leaves that process alone."""

import subprocess
import sys

import pytest

PRELUDE = """
import logging, logging.handlers, multiprocessing.spawn, os, subprocess, sys, threading
import psutil

def functions(*modules):
    owners = [*modules, *(one for module in modules for one in vars(module).values() if isinstance(one, type))]
    return {(owner, name): value for owner in owners for name, value in vars(owner).items() if callable(value)}

def others():
    return functions(subprocess, os, threading, multiprocessing, multiprocessing.spawn), [*sys.path], sys.stdout

before, logging_before = others(), functions(logging, logging.handlers)

from workhorse import Workhorse

app = Workhorse("sqlite:///jobs.db", polling_interval=0.05)

@app.job
def look():
    logging.getLogger("shop").warning("looked")
    subprocess.run(["true"], check=True)
    assert others() == before and not psutil.Process().children()

def keeps_a_log():
    job = look.enqueue()
    look.wait(job, timeout=30)
    return app.jobs.detail(job.id).attempts[0].log.count("looked") == 1

def logging_is_its_own():
    return functions(logging, logging.handlers) == logging_before
"""

TWO_WORKERS = """
with app.worker():
    with app.worker():
        assert keeps_a_log()
    assert keeps_a_log()
assert logging_is_its_own() and others() == before
"""

SANDBOX = """
from workhorse.testing import sandbox

with sandbox(app):
    assert keeps_a_log()
assert logging_is_its_own()
"""

ANOTHER_TOOL = """
with app.worker():
    inner = logging.Logger.callHandlers
    theirs = logging.Logger.callHandlers = lambda logger, record: inner(logger, record)
assert logging.Logger.callHandlers is theirs
with app.worker():
    assert keeps_a_log()
assert logging.Logger.callHandlers is theirs
"""


@pytest.mark.parametrize("code", [TWO_WORKERS, SANDBOX, ANOTHER_TOOL], ids=["workers", "sandbox", "another tool"])
def test_it_patches_only_logging_and_undoes_that(tmp_path, code):
    subprocess.run([sys.executable, "-c", PRELUDE + code], cwd=tmp_path, check=True, timeout=60)
