import grp
import os
import pwd

import pytest

from tests.support.schedules import daily, drain
from workhorse import InvalidInput
from workhorse.model.text import MAX_TEXT
from workhorse.schedules.commands import Command

pytestmark = pytest.mark.databases("sqlite")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def run_all(app, cases):
    """Runs each (command, options) side by side, and returns the details of their jobs."""
    for number, (command, options) in enumerate(cases):
        app.command(str(number), command, cron=daily(), **options)
    drain(app)
    ids = [app.schedules.run(str(number)).id for number in range(len(cases))]
    drain(app)
    return [app.jobs.detail(id) for id in ids]


# Each has its error, or None for a success.
PIPELINES = [
    ("ls /no/such | gzip > /dev/null # a comment", {}, "exit status 2 (ls, stage 1 of 2): ls:"),
    ("trap 'echo tidy' EXIT; exec 2>&- 9>&1; true | false |\n cat", {}, "exit status 1 (false, stage 2 of 3): tidy"),
    ("set -eu; IFS=:; for n in 1; do false | cat; done", {}, "exit status 1 (false, stage 1 of 2)"),
    ("true | true; exit 4", {}, "exit status 4"),
    ("true | true &&", {}, "exit status 2"),
    ("yes | head -1", {}, None),
    ("true | grep -q x || true", {}, None),
    ("if false | false; then exit 1; fi", {}, None),
    ("! false | false", {}, None),
    ("false | true; exit 0", {}, None),
    ("false | true; exec true", {}, None),
    ("false | true; true &", {}, None),
    ("cat <<END | awk 'END { exit NR != 1 }'\none line", {}, None),
    ("false | true", {"env": {"SHELL": "/bin/sh"}}, None),
    ("false | true", {"success_codes": [0, 1]}, None),
    ("true", {"success_codes": [1]}, "exit status 0"),
    ("false &> /dev/null", {"env": {"SHELL": "/bin/bash"}}, "exit status 1"),
    ("sleep 100 &", {"timeout": 1}, "JobTimeout"),
]


def test_the_outcome_of_a_text(app):
    details = run_all(app, [case[:2] for case in PIPELINES])
    for (text, _, error), detail in zip(PIPELINES, details, strict=True):
        assert (error in (detail.job.error or "")) if error else detail.job.state == "succeeded", (
            text,
            detail.job.error,
        )


def test_a_failure_is_logged_with_a_traceback_only_for_python_code(app, caplog):
    app.job(lambda: 1 / 0, name="divide").enqueue()
    run_all(app, [("false", {})])
    failures = {one.job_name: bool(one.exc_info) for one in caplog.records if getattr(one, "outcome", "") == "failed"}
    assert failures == {"divide": True, "command:0": False}


def test_input_output_and_what_is_shown(app):
    text = "first é\n" + "x" * 200_000 + "\nlast"
    cases = [("TOKEN=hunter2 cat", {"stdin": text}), (["true", "-v"], {"stdin": text, "show_command": True})]
    hidden, shown = run_all(app, cases)
    log = hidden.attempts[0].log
    assert log.startswith("first é\n") and log.endswith("\nlast") and len(log) <= MAX_TEXT
    assert hidden.job.meta == {"program": "cat"} and "hunter2" not in repr((hidden, app.schedules.list()))
    assert (shown.job.state, shown.job.meta) == ("succeeded", {"program": "true", "command": "true -v"})


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("cd /srv && PW='a b' X=`echo c d` Y=$(cat e) ./bin/sync.sh -p f", "sync.sh"),
        ("# why\n2>/dev/null >log exec pg_dump shop | gzip", "pg_dump"),
        (["/usr/bin/rsync", "-a"], "rsync"),
        (["mysql -psecret/x"], "mysql"),
    ],
)
def test_the_name_of_the_program_holds_no_argument(command, program):
    assert Command.of(command).program == program


@as_root
def test_a_user_has_nothing_of_root(app, monkeypatch):
    monkeypatch.setenv("OF_ROOT", "secret")
    nobody, before = pwd.getpwnam("nobody"), os.getgroups()
    text = 'id -u; id -G; echo "$HOME $USER [$OF_ROOT]" | cat > /dev/stderr; cat /dev/stdin'
    os.setgroups([0, grp.getgrnam("daemon").gr_gid])
    try:
        [detail] = run_all(app, [(text, {"user": "nobody", "cwd": "/", "stdin": "given"})])
    finally:
        os.setgroups(before)
    assert detail.attempts[0].log == f"{nobody.pw_uid}\n{nobody.pw_gid}\n{nobody.pw_dir} nobody []\ngiven"


@pytest.mark.parametrize(("user", "cause"), [("root", "only root can"), ("no-such-user", "has no user")])
def test_a_worker_that_cannot_become_the_user_does_not_start(app, monkeypatch, user, cause):
    monkeypatch.setattr(os, "geteuid", lambda: 1234)
    app.command("task", "true", cron=daily(), user=user)
    with pytest.raises(InvalidInput, match=cause):
        drain(app)
