"""What is healthy under cron stays so after the import, and what fails is still seen."""

import socket
import tomllib

import psutil
import pytest

from tests.support.schedules import DAY, age_schedule, daily, drain, is_running
from tests.support.waiting import wait_until
from workhorse.config import Config
from workhorse.crontabs.reader import read_crontab
from workhorse.crontabs.writer import as_toml


def toml_of(lines):
    return as_toml(read_crontab("".join(f"{line}\n" for line in lines).encode(), None))


def keys_of(*commands):
    return list(tomllib.loads(toml_of(f"@daily {command}" for command in commands))["schedules"])


@pytest.fixture
def import_here(project, url, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder))
    apps = []

    def import_here(*lines, top=""):
        monkeypatch.setenv("WORKHORSE_DATABASE_URL", url)
        apps.append(Config.find(config=project.write("workhorse.toml", top + toml_of(lines))).full_app())
        apps[-1].migrate()
        return apps[-1]

    yield import_here
    [app.close() for app in apps]


@pytest.mark.databases("sqlite")
def test_finding_nothing_is_healthy_and_failing_is_not(import_here):
    healthy = [
        "echo noise | grep -v noise",
        "echo noise 2>&1 | /bin/grep -E -v 'a|noise' >> log # quiet",
        "cd / && echo fine | egrep ERROR | sort",
        "grep ERROR /dev/null",
        "echo a | diff - /dev/null",
        "test -e /missing && false",
        'cd / && [ "$(echo a; echo b)" = c ] && false',
        "[ -x /missing ] && if true; then false; fi",
        "echo a | grep -q b && false",
        "true; ! true && false",
        "echo a | grep b && false || true",
    ]
    failing = [
        "false | grep -v noise",
        "grep ERROR /missing | sort",
        "test -d / && false",
        "cd /missing && true",
        "echo a | grep -q b",
        "echo a | grep b || false",
        "if echo a | grep b; then true; else false; fi",
        "case a in a) test -d / && false;; esac",
    ]
    app = import_here(*(f"@yearly {line}" for line in healthy + failing))
    drain(app)
    jobs = [app.schedules.run(key) for key in app.registry.schedules]
    drain(app)
    errors = {line: app.jobs.get(job.id).error for line, job in zip(healthy + failing, jobs, strict=True)}
    assert [line for line, error in errors.items() if error] == failing
    assert not any("syntax" in errors[line].lower() for line in failing) and "false, stage 1" in errors[failing[0]]


@pytest.mark.databases("sqlite")
def test_a_service_outlives_its_run_and_the_worker(import_here, project):
    project.write("service.sh", "while [ ! -e speak ]; do sleep 0.01; done; echo hello; echo $$ > pid; exec sleep 60\n")
    app = import_here("@reboot cd ~ && nohup sh 'service.sh' & # the service")
    drain(app)
    assert [job.state for job in app.jobs.list()] == ["succeeded"]
    project.write("speak", "")
    wait_until(lambda: project.read("pid").endswith("\n"))
    service = psutil.Process(int(project.read("pid")))
    assert is_running(service)
    service.kill()
    assert "setsid" in toml_of(["* * * * * pgrep x || x &"]) and "setsid" not in toml_of(["@reboot a & b & wait"])


def test_each_host_runs_its_own_lines(import_here, monkeypatch):
    line, apps = f"{daily().removesuffix(' UTC')} true", {}
    for host in ("web-1", "web-2"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        apps[host] = import_here("CRON_TZ=UTC", line, top='name = "shop"\n')
        drain(apps[host])
        age_schedule(apps[host], apps[host].schedules.get("command").key, DAY)
    assert [one.removed_at for one in apps[host].schedules.list()] == [None, None]
    for host, app in apps.items():
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        drain(app)
    ran = sorted((job.schedule, job.owner.partition(":")[0], job.state) for job in app.jobs.list())
    assert ran == [(f"command@{host}", host, "succeeded") for host in apps]


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("cd /srv && venv/bin/python manage.py clearsessions --settings prod", "manage-clearsessions"),
        ("php /srv/artisan schedule:run >> /dev/null", "artisan-schedule-run"),
        ("su - backup -c '/opt/dump.sh nightly'", "dump"),
        ('su -s /bin/sh -c "cd /srv && bundle exec rake mail:send" deploy', "rake-mail-send"),
        ("bash -lc 'poetry run flask --app shop prune'", "flask-prune"),
        ("docker exec -u www cloud php occ files:scan --all", "occ-files-scan"),
        ("restic --password-file secret backup /home", "restic-backup"),
        ("mysqldump secret", "mysqldump"),
    ],
)
def test_a_key_names_the_subcommand(command, key):
    assert keys_of(command) == [key]


def test_namesakes_are_told_apart_by_a_plain_first_argument():
    assert keys_of("./save.sh daily", "./save.sh weekly") == ["save-daily", "save-weekly"]
    assert not any("hunter" in key for key in keys_of("./save.sh -p hunter", "./save.sh hunter2"))
