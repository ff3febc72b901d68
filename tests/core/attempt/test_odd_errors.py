"""An attempt gets an outcome whatever it raises, and whatever fails while that is handled."""

import contextlib
import dataclasses

import pytest

from workhorse import Retry, Snooze, Workhorse, current_job
from workhorse.testing import sandbox

in_child = Workhorse()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int = 402


class Falsy(Exception):
    def __len__(self):
        return 0


class Exits(Exception):
    def __str__(self):
        raise SystemExit

    __repr__ = __reduce__ = __str__


class Secretive(Exception):
    __cause__ = property(lambda self: 1 / 0)


class FixedArguments(Exception):
    args = property(lambda self: 1 / 0)


class SnoozeOfNoLength(Snooze):
    def __init__(self):
        self.after, self.queue = float("nan"), False


class RetryAfterAWord(Retry):
    def __init__(self):
        self.after = "soon"


def with_a_frozen_cause():
    error = ValueError()
    error.__cause__ = Frozen()
    return error


ERRORS = {
    **{kind.__name__: kind for kind in (Frozen, Falsy, Exits, Secretive, FixedArguments)},
    **{kind.__name__: kind for kind in (SnoozeOfNoLength, RetryAfterAWord, GeneratorExit, KeyboardInterrupt)},
    "ValueError": with_a_frozen_cause,
    "ExceptionGroup": lambda: ExceptionGroup("both", [Frozen(), Falsy()]),
}


def plain(name: str):
    raise ERRORS[name]()


async def coroutine(name: str):
    raise ERRORS[name]()


def wrapped(name: str):
    return coroutine(name)


apart = in_child.job(plain, name="apart", process=True)


@pytest.fixture(autouse=True)
def _no_captured_log(caplog):
    caplog.set_level(100, "workhorse")  # pytest's handler raises where the usual ones print a note.


def assert_all_fail(app, job):
    jobs = {name: job.options(queue="q", retries=1).enqueue(name) for name in ERRORS}
    app.worker(retry_delay=0).drain()
    ended = {name: app.jobs.get(one.id) for name, one in jobs.items()}
    assert {name: (one.state, one.error_type, one.attempt) for name, one in ended.items()} == {
        name: ("failed", name, 2) for name in ERRORS
    }


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("function", [plain, coroutine, wrapped])
@pytest.mark.parametrize("has_hook", [False, True])
def test_the_job_fails_by_its_own_error_and_its_queue_goes_on(app, function, has_hook):
    @contextlib.contextmanager
    def scope():
        yield

    def hook(job):
        with scope():
            yield

    if has_hook:
        app.around_job(hook)
    assert_all_fail(app, app.job(function))


@pytest.mark.databases("sqlite")
def test_so_it_does_in_a_process(url):
    in_child.bind(url)
    in_child.migrate()
    with contextlib.closing(in_child):
        assert_all_fail(in_child, apart)


def test_a_fault_in_our_own_handling_fails_the_job_and_rolls_it_back(app, monkeypatch):
    follow_up = app.job(lambda: None, name="follow_up")

    @app.job
    def charge():
        current_job().session.connection()
        follow_up.enqueue()
        raise ValueError

    monkeypatch.setattr("workhorse.model.attempts.Failure.of", lambda *_: [][0])
    job = charge.enqueue()
    app.worker().drain()
    assert app.jobs.get(job.id).error == "ValueError (handling it raised IndexError)"
    assert app.jobs.count() == 1


def test_a_sandbox_fails_a_job_with_a_frozen_error():
    app = Workhorse()
    job = app.job(plain)
    with sandbox(app) as box:
        enqueued = job.enqueue("Frozen")
        with contextlib.suppress(Frozen):
            box.run()
        assert app.jobs.get(enqueued.id).error_type == "Frozen"
