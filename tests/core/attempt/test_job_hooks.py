"""`on_enqueue`, `around_job` and `meta`."""

import asyncio
import contextlib
from contextvars import ContextVar

import pytest
from sqlalchemy import text

from workhorse import InvalidInput, Snooze, Workhorse, current_job

tenant = ContextVar("tenant", default=None)


@pytest.fixture
def notes(app):
    """Returns a function that reads what has been committed."""
    with app.engine.begin() as connection:
        connection.execute(text("CREATE TABLE notes (n INTEGER)"))

    def read():
        with app.engine.connect() as connection:
            return sorted(connection.scalars(text("SELECT n FROM notes")))

    return read


@pytest.fixture
def writers(app, notes):
    """A job in a thread and one on the loop, which write their id and then may raise."""

    def thread(error=None):
        current_job().session.execute(text("INSERT INTO notes VALUES (:n)"), {"n": current_job().id})
        if error:
            raise {"key": KeyError, "stop": StopIteration}[error]

    async def loop(error=None):
        await asyncio.sleep(0)
        thread(error)

    return app.job(thread), app.job(loop)


def test_hooks_nest_around_the_commit_and_set_the_jobs_context(app, notes):
    steps = {}

    def step(word):
        steps.setdefault(current_job().id, []).append((word, tenant.get(), current_job().id in notes()))

    app.on_enqueue(lambda new: new.meta.update(tenant=tenant.get()))

    @app.around_job
    def outer(job):
        token = tenant.set(job.meta["tenant"])
        yield
        tenant.reset(token)
        step("outer ends")

    @app.around_job
    async def inner(job):
        await asyncio.sleep(0)
        token = tenant.set(tenant.get() + "!")
        yield
        step("inner ends")
        tenant.reset(token)

    @app.job
    def thread():
        step("job")
        current_job().session.execute(text("INSERT INTO notes VALUES (:n)"), {"n": current_job().id})

    @app.job
    async def loop():
        thread()

    expected = {}
    for name, handle in zip("abcd", [thread, loop] * 2, strict=True):
        token = tenant.set(name)
        id = handle.enqueue().id
        tenant.reset(token)
        expected[id] = [("job", f"{name}!", False), ("inner ends", f"{name}!", True), ("outer ends", None, True)]
    app.worker().drain()
    assert steps == expected


def swallows(job):
    with contextlib.suppress(BaseException):
        yield


async def swallows_async(job):
    with contextlib.suppress(BaseException):
        yield


def never_yields(job):
    return
    yield


def yields_twice(job):
    with contextlib.suppress(KeyError):
        yield
    yield


def raises_before(job):
    raise PermissionError
    yield


def replaces(job):
    try:
        yield
    except KeyError as error:
        raise Snooze("1h") from error


@pytest.mark.parametrize(
    ("hook", "error", "state", "message"),
    [
        (swallows, "key", "failed", "KeyError"),
        (swallows_async, "key", "failed", "KeyError"),
        (replaces, "stop", "failed", "StopIteration"),
        (replaces, "key", "waiting", "snoozed"),
        (never_yields, None, "failed", "never_yields returned without a yield"),
        (yields_twice, "key", "failed", "yields_twice has a second yield"),
        (raises_before, None, "failed", "PermissionError"),
    ],
)
@pytest.mark.databases("sqlite")
def test_no_hook_turns_a_failure_into_a_success(app, writers, notes, hook, error, state, message):
    app.around_job(hook)
    jobs = [handle.enqueue(error) for handle in writers]
    app.worker().drain()
    for job in (app.jobs.get(job.id) for job in jobs):
        assert job.state == state and message in job.error
    assert notes() == []


def test_an_error_after_the_commit_is_only_reported(app, writers, notes):
    reported = []
    app.on_exception(lambda error, job: reported.append((job.id, type(error), job.state, job.will_retry)))

    @app.around_job
    def raises_after(job):
        yield
        raise PermissionError

    ids = [handle.options(retries=1).enqueue().id for handle in writers]
    plain = app.job(lambda: None, name="plain").enqueue().id  # Nothing of this one has been committed by then.
    app.worker(retry_delay=0).drain()
    assert notes() == ids
    assert sorted(reported) == [
        *((id, PermissionError, "succeeded", False) for id in ids),
        (plain, PermissionError, "failed", False),
    ]


def test_each_job_gets_its_own_meta_by_every_way_to_enqueue(app):
    seen = {}
    app.on_enqueue(lambda new: new.meta.update(n=new.arguments.get("n")))
    work = app.job(lambda n: seen.update({n: current_job().meta}), name="work").options(meta={"from": "ü'%s"})

    def enqueue(first, **options):
        work.options(**options).enqueue_many({"n": n} for n in range(first, first + 3))
        work.options(**options, unique_key=str(first)).enqueue(first + 3)

    @app.job
    def thread():
        enqueue(0)
        enqueue(4, session=current_job().session)

    @app.job
    async def loop():
        await work.enqueue_many_async([{"n": 8}, {"n": 9}])

    thread.enqueue(), loop.enqueue()
    enqueue(10, queue="q")
    with app.engine.begin() as connection:
        enqueue(14, session=connection)
    asyncio.run(work.enqueue_many_async([{"n": 18}, {"n": 19}]))
    work.enqueue_many({"n": n} for n in range(20, 1_100))
    app.worker().drain()
    assert seen == {n: {"from": "ü'%s", "n": n} for n in range(1_100)}


def test_meta_of_the_largest_size_lasts_through_retry_and_reset(app):
    seen, meta = [], {"m": "\N{HORSE}" * 2_046}

    @app.job(retries=1)
    def work():
        seen.append(current_job().meta)
        raise KeyError

    job = work.options(meta=meta).enqueue()
    app.worker(retry_delay=0).drain()
    app.jobs.reset(job.id)
    app.worker(retry_delay=0).drain()
    assert seen == [meta] * 4 and app.jobs.get(job.id).meta == meta


@pytest.mark.databases("sqlite")
def test_bad_meta_or_a_hooks_error_refuses_the_whole_enqueue(app):
    work, cycle = app.job(lambda n=0: None, name="work"), []
    cycle.append(cycle)
    for bad in ({"m": "x" * 8_190}, {"m": cycle}, {"m": {1}}, {"m": float("nan")}, {1: 1}, {"m": "\ud800"}, ["m"]):
        with pytest.raises(InvalidInput, match="meta"):
            work.options(meta=bad)

    @app.on_enqueue
    def grow(new):
        new.meta["m"] = "x" * (9_000 // new.arguments["n"])

    for last, error in ((1, InvalidInput), (0, ZeroDivisionError)):
        with pytest.raises(error):
            work.enqueue_many([{"n": 2}, {"n": last}])
    assert app.jobs.count() == 0


def test_a_hook_of_the_wrong_kind_is_refused_where_it_is_declared():
    app = Workhorse()
    for hook in (lambda job: None, contextlib.contextmanager(swallows), asyncio.sleep):
        with pytest.raises(InvalidInput, match="yield"):
            app.around_job(hook)
    for hook in (asyncio.sleep, swallows, None):
        with pytest.raises(InvalidInput, match="plain function"):
            app.on_enqueue(hook)


@pytest.mark.databases("sqlite")
def test_a_hook_learns_that_a_job_whose_arguments_do_not_fit_will_come_back(app, url):
    seen = []

    @app.around_job
    def watch(job):
        try:
            yield
        except Exception as error:
            seen.append(job.will_retry(error))

    app.job(lambda old: None, name="work")
    with contextlib.closing(Workhorse(url)) as newer:
        job = newer.job(lambda new: None, name="work").enqueue(1)
    app.worker().drain()
    assert seen == [True] and app.jobs.get(job.id).state == "waiting"
