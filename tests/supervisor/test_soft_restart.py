import itertools
import shutil
import signal
import threading

import pytest

from tests.support.waiting import wait_for_state, wait_until


def test_under_load_it_loses_and_interrupts_nothing_and_follows_a_switched_link(daemon, project):
    for version in ("old", "new"):
        daemon.write_code(version, folder=version)
        daemon.configure("processes = 2\nshutdown_timeout = 0", folder=version)
    current, options = project.folder / "current", ("--config", "current/workhorse.toml")
    current.symlink_to("old")
    daemon("start", *options)
    old, long_job = daemon.wait_for_workers(2), daemon.hold()
    numbers, enough = itertools.count(), threading.Event()

    def keep_enqueueing():
        while not enough.wait(0.02):
            daemon.note.enqueue_many({"number": next(numbers)} for _ in range(5))

    load = threading.Thread(target=keep_enqueueing)
    load.start()
    try:
        wait_until(daemon.notes)
        current.unlink()
        current.symlink_to("new")
        daemon("soft-restart", *options)
        fresh = daemon.wait_for_workers(2, other_than=old)
    finally:
        enough.set()
        load.join()
    last = next(numbers)
    wait_for_state(daemon.app, daemon.note.enqueue(last), "succeeded")
    daemon.release(long_job)
    wait_until(lambda: {process.pid for process in daemon.processes("work")} == fresh)
    wait_until(lambda: daemon.app.jobs.count(state="succeeded") == last + 2)
    assert sorted(number for number, *_ in daemon.notes()) == list(range(-1, last + 1))
    versions = {number: version for number, version, _ in daemon.notes()}
    assert (versions[-1], versions[0], versions[last]) == ("old", "old", "new")
    assert [entry.action for entry in daemon.app.reports.actions()] == ["soft-restart", "start"]


def test_it_does_not_leave_the_old_releases_database_for_an_empty_one(project):
    for version in ("old", "new"):
        project.write(f"{version}/workhorse.toml", "")
    current = project.folder / "current"
    current.symlink_to("old")
    supervisor = project.start("run", "--config", current / "workhorse.toml", "--log-level", "debug")
    wait_until(lambda: "is ready" in supervisor.output())
    current.unlink()
    current.symlink_to("new")
    supervisor.send_signal(signal.SIGUSR1)
    wait_until(lambda: f"cannot boot: it would leave {project.folder}/old/workhorse.db behind" in supervisor.output())
    assert not (current / "workhorse.db").exists()


def test_it_follows_a_link_that_the_shell_went_through(daemon, project):
    for version in ("old", "new"):
        daemon.write_code(version, folder=version)
        daemon.configure(folder=version)
    home, current = project.folder, project.folder / "current"
    current.symlink_to("old")
    project.folder, project.env["PWD"] = current, str(current)
    supervisor = project.start("run", "--processes", 1)
    project.folder = home
    old = daemon.wait_for_workers(1)
    current.unlink()
    current.symlink_to("new")
    supervisor.send_signal(signal.SIGUSR1)
    daemon.wait_for_workers(1, other_than=old)
    daemon.note.enqueue(1)
    assert wait_until(daemon.notes)[0][1] == "new"


@pytest.mark.parametrize("called_in", ["current", "old"])
def test_it_outlives_the_folder_that_it_was_called_in(daemon, project, called_in):
    for version in ("old", "new"):
        daemon.write_code(version, folder=version)
        daemon.configure(folder=version)
    home, current = project.folder, project.folder / "current"
    current.symlink_to("old")
    project.folder, project.env["PWD"] = home / called_in, str(home / called_in)
    process = project.start("run", "--config", current / "workhorse.toml")
    project.folder = home
    old = daemon.wait_for_workers(1)
    current.unlink()
    current.symlink_to("new")
    shutil.rmtree(home / "old")
    process.send_signal(signal.SIGUSR1)
    (fresh,) = daemon.wait_for_workers(1, other_than=old)
    wait_until(lambda: [worker.pid for worker in daemon.app.workers.list()] == [fresh])
    daemon.note.enqueue(1)
    assert wait_until(daemon.notes) == [(1, "new", fresh)]


def test_it_rereads_the_groups_but_keeps_the_workers_if_the_file_is_broken(daemon, project):
    supervisor = project.start("run", "--processes", 1)
    old = daemon.wait_for_workers(1)
    daemon.configure("pool_sise = 2")
    supervisor.send_signal(signal.SIGUSR1)
    wait_until(lambda: "no soft restart" in supervisor.output())
    assert daemon.wait_for_workers(1) == old
    daemon.configure("[workers.mail]\npool_size = 2")
    supervisor.send_signal(signal.SIGUSR1)
    wait_until(lambda: [(one.slot, one.pool_size) for one in daemon.app.workers.list()] == [("mail.1", 2)])


def test_the_old_workers_go_on_until_a_fresh_one_has_booted(daemon, project):
    process = project.start("run")
    (old,) = daemon.wait_for_workers(1)
    daemon.note.enqueue(0)
    wait_until(daemon.notes)
    daemon.write_code(prologue="import typo")
    process.send_signal(signal.SIGUSR1)
    (problem,) = wait_until(daemon.app.problems)
    assert problem.kind == "boot_failed" and "typo" in problem.summary
    process.send_signal(signal.SIGUSR1)
    wait_for_state(daemon.app, daemon.note.enqueue(1), "succeeded")
    assert daemon.notes()[-1] == (1, "old", old)
    daemon.write_code("new")
    (fresh,) = daemon.wait_for_workers(1, other_than=[old])
    wait_until(lambda: [worker.pid for worker in daemon.app.workers.list()] == [fresh])
    process.terminate()
    assert process.wait(30) == 0


def test_with_reload_an_edit_brings_a_new_worker_also_in_a_linked_folder(daemon, project, tmp_path):
    library = tmp_path / "library"
    library.mkdir()
    (library / "not_yet_imported.py").write_text("RATE = 1")
    (library / "circle").symlink_to(library)
    (library / "root").symlink_to("/")
    (project.folder / "common").symlink_to(library)
    supervisor = project.start("run", "--reload")
    old = daemon.wait_for_workers(1)
    daemon.write_code("new")
    fresh = daemon.wait_for_workers(1, other_than=old)
    daemon.note.enqueue(1)
    assert wait_until(daemon.notes)[0][1] == "new"
    (library / "not_yet_imported.py").write_text("RATE = 2")
    daemon.wait_for_workers(1, other_than=[*old, *fresh])
    supervisor.terminate()
    assert supervisor.wait(30) == 0
