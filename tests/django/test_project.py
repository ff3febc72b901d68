"""A Django project, as its developer uses it."""

import contextlib
import os
import shutil
import signal

import psutil
import pytest
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from tests.support.project import Project
from tests.support.terminal import Terminal
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Workhorse

ENQUEUE = """
import contextlib
from django.db import transaction
from shop.tasks import *
from shop.jobs import *
with contextlib.suppress(KeyError), transaction.atomic():
    echo.enqueue("rolled back")
    raise KeyError
with transaction.atomic():
    read.enqueue(Note.objects.create(text="seen").text)
    count.enqueue()
in_process.enqueue("process")
write_async.enqueue("async")
"""


@pytest.fixture
def app(site, url):
    site.manage("migrate", "--run-syncdb")
    app = Workhorse(url)

    @app.job(name="shop.jobs.write")
    def write(text: str, fail: bool = False, until: str = "."): ...

    yield app
    app.close()


def query(app, sql):
    with app.engine.begin() as connection:
        result = connection.execute(text(sql))
        return sorted(result.scalars()) if result.returns_rows else None


def notes(app):
    return query(app, "SELECT text FROM shop_note")


def cut_all_connections(app, database):
    if database == "postgres":
        others = "datname = current_database() AND query LIKE '%shop_note%' AND pid <> pg_backend_pid()"
        query(app, f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {others}")
    elif database == "mariadb":
        others = "db = DATABASE() AND id <> CONNECTION_ID() AND command = 'Sleep'"
        for id in query(app, f"SELECT id FROM information_schema.processlist WHERE {others}"):
            with contextlib.suppress(OperationalError):  # It has just left by itself.
                query(app, f"KILL {id}")


def test_djangos_test_runner(site):
    assert "Ran 23 tests" in site.manage("test", "shop.check_jobs", "shop.check_tasks")


@pytest.mark.databases("sqlite", "postgres")
@pytest.mark.parametrize("python", ["main"], indirect=True)
def test_own_api_and_the_backport_on_the_older_django(site, needs):
    needs("django_tasks")
    site.env["TASKS_LIBRARY"] = "django_tasks"
    assert "Ran 23 tests" in site.manage("test", "shop.check_jobs", "shop.check_tasks")


@pytest.mark.databases("sqlite")
def test_the_backport_beside_djangos_own_tasks(site, needs):
    needs("django_tasks")
    site.env["TASKS_LIBRARY"] = "django_tasks"
    assert "Ran 12 tests" in site.manage("test", "shop.check_tasks", "shop.check_both")


@pytest.mark.databases("sqlite")
def test_without_our_backend_a_task_can_be_scheduled_and_a_missing_setting_is_reported(site):
    site.set("del TASKS")
    site.write("shop/tasks.py", site.read("shop/tasks.py") + "app.schedule('echo', echo, every='1h')")
    assert "(workhorse.W001) TASKS is not set" in site.manage("check")


@pytest.mark.databases("sqlite")
def test_the_option_atomic_takes_back_the_writes_of_a_task_that_fails(site, app):
    for note, options in (("kept", {}), ("taken back", {"atomic": True})):
        site.set(f"TASKS['default']['OPTIONS'] = {options}")
        site.shell(f"from shop.tasks import write_and_fail; write_and_fail.enqueue({note!r})")
        site.start_workhorse("run", "--drain").wait(60)
    assert [job.error for job in app.jobs.list(state="failed")] == ["Oops: no"] * 2 and notes(app) == ["kept"]


def test_a_worker(site, app, database):
    site.set("DATABASES['default']['CONN_MAX_AGE'] = None")
    site.write("workhorse.toml", "dead_after = 3\npolling_interval = 0.1")
    site.shell(ENQUEUE)
    worker, write = site.start_workhorse("run"), app.find_job("shop.jobs.write")
    wait_until(lambda: app.jobs.count(state="succeeded", schedule="-") == 5, what=worker.output)
    assert [app.jobs.get(job.id).result for job in app.jobs.list(name="shop.jobs.read")] == [True, True]
    assert not app.jobs.list(name="shop.library_tasks.echo") and notes(app) == ["async", "process", "seen"]
    wait_until((site.folder / "first").exists)

    cut_all_connections(app, database)
    assert wait_for_state(app, write.enqueue("cut"), "succeeded").result == "cut"
    wait_until(lambda: "cut committed" in notes(app))

    if database != "sqlite":  # There the job has the write lock, which the reset would wait for.
        job = write.enqueue("reset", until="go")
        wait_until((written := site.folder / "reset.written").exists)
        written.unlink()
        app.jobs.reset(job.id, force=True)
        wait_until(written.exists)  # The first attempt still runs, but has lost its lock on the unique text.
        site.write("go", "")
        assert wait_for_state(app, job, "succeeded").claim > 1 and notes(app).count("reset") == 1

    write.enqueue("killed", until="never")
    wait_until((site.folder / "killed.written").exists)
    worker.kill()
    worker.wait()
    assert "killed" not in notes(app) and not app.jobs.list(argument='text="killed"', name="shop.jobs.read")


@pytest.mark.parametrize("python", ["main"], indirect=True)
def test_hung_jobs_lose_their_transactions(site, app, database):
    beside = app.job(lambda file: None, name="shop.jobs.wait_for").enqueue("go")  # It keeps their worker alive.
    in_a_block = app.job(lambda text: None, name="shop.jobs.write_in_a_block", timeout=0.5)
    hung = {"block": in_a_block.enqueue("block")}
    if database != "sqlite":  # There only one can hold a lock.
        hung["atomic"] = app.find_job("shop.jobs.write").options(timeout=0.5).enqueue("atomic", until="never")
    worker = site.start_workhorse("run")
    wait_until(lambda: any(len(one.overrunning) == len(hung) for one in app.workers.list()), what=worker.output)
    for name in hung:
        assert (site.folder / f"{name}.written").exists()
        query(app, f"INSERT INTO shop_note (text) VALUES ('{name}')")
    site.write("go", "")
    assert {wait_for_state(app, job, "failed").error_type for job in hung.values()} == {"JobTimeout"}
    assert app.jobs.get(beside.id).state == "succeeded"


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("python", ["main"], indirect=True)
def test_the_commands(site, app):
    query(app, "DROP TABLE workhorse_results")
    assert "Workhorse's tables" in site.manage("migrate") and query(app, "SELECT 1 FROM workhorse_results") == []
    assert "No changes" in site.manage("makemigrations", "--check")

    worker = site.start_workhorse("run", "--reload", "--processes", 2)
    wait_until((site.folder / "first").exists, what=worker.output)
    assert "manage.py" not in psutil.Process(worker.pid).cmdline()  # The supervisor has let go of the project.
    site.write("shop/jobs.py", site.read("shop/jobs.py").replace('"first"', '"other"'))
    wait_until((site.folder / "other").exists, what=worker.output)
    os.kill(worker.pid, signal.SIGTERM)
    with Terminal(site.python, "manage.py", "workhorse", "tui", cwd=site.folder) as console:
        console.wait_for("jobs.db")
    assert worker.wait(30) == 0

    site.set("TASKS['default']['OPTIONS'] = {'atomik': True}")
    assert "ImproperlyConfigured: TASKS['default']['OPTIONS']: unknown option 'atomik'" in site.manage(
        "check", status=1
    )


@pytest.mark.databases("sqlite")
@pytest.mark.parametrize("python", ["main"], indirect=True)
def test_a_soft_restart_follows_the_link_to_a_release_with_the_project_in_a_subfolder(site, app, tmp_path):
    assert "`python manage.py workhorse run`" in site.manage("workhorse", "init")
    assert "database =" not in site.read("workhorse.toml")
    site.write("shop/jobs.py", site.read("shop/jobs.py") + "app.job(lambda: __file__, name='where', result=True)\n")
    for release in ("old", "new"):
        shutil.copytree(site.folder, tmp_path / release / "src")
        shutil.copy(site.folder / "workhorse.toml", tmp_path / release)
    current, where = tmp_path / "current", app.job(lambda: None, name="where")
    current.symlink_to("old")

    with Project(tmp_path / "elsewhere") as elsewhere:
        command = [current / "src/manage.py", "workhorse", "run", "--config", current / "workhorse.toml"]
        supervisor = elsewhere.start(*command, program=site.python)
        assert wait_for_state(app, where.enqueue(), "succeeded").result == str(tmp_path / "old/src/shop/jobs.py")
        [old] = supervisor.workers()
        current.unlink()
        current.symlink_to("new")
        supervisor.send_signal(signal.SIGUSR1)
        wait_until(lambda: not old.is_running(), what=supervisor.output)
        assert wait_for_state(app, where.enqueue(), "succeeded").result == str(tmp_path / "new/src/shop/jobs.py")
