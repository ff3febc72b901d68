import json
import re
import shlex
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import reserve_port
from workhorse import Workhorse
from workhorse.problems import metrics

on_sqlite = pytest.mark.databases("sqlite")


def remedies(result):
    return [shlex.split(command) for command in re.findall(r"`workhorse ([^`]*)`", result.out)]


def samples(text):
    families = text_string_to_metric_families(text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


@on_sqlite
def test_check_exits_by_the_worst_problem(operator, app, failed):
    assert operator("check")[:2] == (0, f"OK: no problems in {app.database_name}, but no worker is running\n")
    with app.worker():
        assert operator("check")[:2] == (0, f"OK: no problems in {app.database_name}\n")
    app.queues.pause("mail")
    assert operator("check").status == 0
    failed()
    assert operator("check").status == 1
    app.workers.report_boot_failure("worker.1", "no module named shop")
    result = operator("check", "--json", "--limit", 1)
    assert (result.status, [problem["kind"] for problem in result.json]) == (2, ["boot_failed"])
    assert "`d`" in app.problems()[0].console_remedy


@on_sqlite
def test_check_gives_a_cause_only_if_the_summary_lacks_it(operator, app):
    app.command("backup", "echo the disk is full; false", cron="@yearly")
    app.worker().drain()
    app.schedules.run("backup")
    app.worker().drain()
    app.queues.pause("mail")
    app.queues.pause("reports")
    text = operator("check").out
    assert text.startswith("CRITICAL: 1 critical, 2 notices in ")
    assert text.count("the disk is full") == 1 and text.count("  cause ") == 2


@on_sqlite
@pytest.mark.parametrize("choice", [0, 1])
def test_the_remedies_for_failures_work_as_written(operator, app, failed, choice):
    failed()
    assert operator(*remedies(operator("check"))[choice], input="y\n").status == 0
    assert app.jobs.count(state="failed") == 0


@on_sqlite
def test_the_remedies_for_pauses_and_a_failed_boot_work_as_written(operator, app):
    app.command("it's late", "true", cron="@yearly")
    app.worker().drain()
    app.schedules.pause("it's late")
    app.queues.pause("a b")
    app.workers.report_boot_failure("worker.1", "no module named shop")
    assert [operator(*remedy).status for remedy in remedies(operator("check"))] == [0, 0, 0]
    assert app.problems() == []


@on_sqlite
def test_check_alerts_once_without_a_worker_and_even_without_the_app(project, app, url):
    project.write("workhorse.toml", f'database = "{url}"\napp = "shop:app"\nalert_command = "cat >> alerts"')
    project.write("shop.py", "raise ImportError('a broken deploy')")
    app.workers.report_boot_failure("worker.1", "a broken deploy")
    assert [project.run("check", "--alert").returncode for _ in range(2)] == [2, 2]
    assert json.loads(project.read("alerts"))["kind"] == "boot_failed"
    app.workers.drain(app.workers.list()[0].id)
    app.queues.pause("mail")
    project.write("workhorse.toml", f'database = "{url}"\nalert_command = "false"')
    undelivered = project.run("check", "--alert")
    assert undelivered.returncode == 3 and "could not be delivered" in undelivered.stderr
    assert undelivered.stdout.startswith("UNKNOWN: ")
    assert project.run("check").returncode == 2


@pytest.mark.parametrize("options", [["--db", "sqlite:///nowhere/jobs.db"], ["--limit", "many"], []])
def test_check_prints_a_status_line_on_an_error(cli, options):
    result = cli("check", *options)
    assert result.status == 3 and re.fullmatch(r"UNKNOWN: .+\n", result.out) and result.complaint


@on_sqlite
def test_the_metrics_file_is_replaced_whole_and_tells_of_an_outage(cli, operator, project):
    unreachable = ("workhorse_problems", "unreachable", "critical")
    assert operator("metrics", "--output", "jobs.prom") == (0, "", "")
    with (project.folder / "jobs.prom").open() as before:
        assert cli("metrics", "--output", "jobs.prom", "--db", "sqlite:///nowhere/jobs.db").complaint
        assert samples(before.read())[unreachable] == 0
    assert samples(project.read("jobs.prom")) == {unreachable: 1}
    assert "not a regular file" in operator("metrics", "--output", ".").complaint


def test_a_scrape_tells_of_an_outage(tmp_path):
    reservation, port = reserve_port()
    reservation.close()
    app = Workhorse(f"sqlite:///{tmp_path}/nowhere/jobs.db")
    metrics.Endpoint("127.0.0.1", port, lambda: str(app.reports.now()), lambda: None)
    with urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
        assert samples(answer.read().decode()) == {("workhorse_problems", "unreachable", "critical"): 1}


def test_metrics_parse_and_count(operator, app, failed):
    failed()
    app.find_job("explode").options(queue='say "\\hi"').enqueue("x")
    found = samples(operator("metrics").out)
    assert found["workhorse_jobs", "failed"] == found["workhorse_jobs", "due"] == 1
    assert found["workhorse_attempts_total", "failed"] == found["workhorse_problems", "failures", "warning"] == 1
    assert found["workhorse_queue_due", 'say "\\hi"'] == 1


@on_sqlite
def test_labels_are_bounded(operator, app):
    job = app.job(name="job")(lambda: None)
    for number in range(metrics.MOST_SCHEDULES + 5):
        app.schedule(f"schedule-{number}", job, cron="@yearly")
    app.worker().drain()
    for number in range(metrics.MOST_QUEUES + 5):
        job.options(queue=f"customer-{number}").enqueue()
    names = [name for name, *_ in samples(operator("metrics").out)]
    assert names.count("workhorse_queue_due") == metrics.MOST_QUEUES
    assert names.count("workhorse_schedule_paused") == metrics.MOST_SCHEDULES
