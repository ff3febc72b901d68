"""Runs applications from PyPI, with none of their source changed and with no broker: `make test-celery-apps`.

Each gets a settings file that adds Workhorse, as the manual says. The mail server is one of ours, on loopback.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from aiosmtpd.controller import Controller

from tests.support.django_project import DjangoProject
from tests.support.project import Project
from tests.support.servers import reserve_port
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until
from workhorse import Workhorse

NO_BROKER = "redis://127.0.0.1:1"
PATIENCE = 600  # Seconds

PRETALX_SETTINGS = """
from pretalx.settings import *

INSTALLED_APPS += ["workhorse.django"]
WORKHORSE_CELERY_APP = "pretalx.celery_app:app"
"""
USE_PRETALX = """
import datetime, django

django.setup()
from django_scopes import scope, scopes_disabled
from pretalx.event.models import Event, Organiser
from pretalx.mail.models import QueuedMail

today = datetime.date.today()
with scopes_disabled():
    organiser = Organiser.objects.create(name="Us", slug="us")
    event = Event.objects.create(
        name="Conf", slug="conf", organiser=organiser, date_from=today, date_to=today, email="team@conf.test"
    )
with scope(event=event):
    event.feature_flags["export_html_on_release"] = True
    event.save()
    QueuedMail.objects.create(event=event, to="speaker@conf.test", subject="Your talk", text="It is on.").send()
    event.release_schedule("1.0")
"""
USE_POST_OFFICE = """
from django_celery_results.models import TaskResult
from mysite import app
from post_office import mail, tasks

mail.send("reader@blog.test", "us@blog.test", subject="Our news", message="There is some.")
result = (tasks.cleanup_mail.si(days=1) | app.signature("celery.accumulate", [7], immutable=True)).delay()
assert result.get(timeout=300) == [7]
assert TaskResult.objects.get(task_id=result.id).task_name == "celery.accumulate"
"""

SCHEDULE_IN_A_TABLE = """
from django_celery_beat.models import IntervalSchedule, PeriodicTask

daily = IntervalSchedule.objects.create(every=1, period="days")
PeriodicTask.objects.create(name="tidy up", task="post_office.tasks.cleanup_mail", interval=daily)
"""


class MailServer:
    """It turns the first mails away, with an answer that asks for another try."""

    def __init__(self, refusals):
        self.refusals, self.mails = refusals, []
        self._reservation, self.port = reserve_port()
        self._controller = Controller(self, hostname="127.0.0.1", port=self.port, ready_timeout=60)

    def __enter__(self):
        self._controller.start()
        return self

    def __exit__(self, *_):
        self._controller.stop()
        self._reservation.close()

    async def handle_DATA(self, server, session, envelope):
        if self.refusals:
            self.refusals -= 1
            return "452 Too many mails just now"
        self.mails.append(envelope.content.decode())
        return "250 OK"


def ended(app, name):
    """Waits for the one job of this name, which must succeed."""
    (job,) = wait_until(lambda: app.jobs.list(name=name, state="finished"), PATIENCE, name)
    assert job.state == "succeeded", app.jobs.detail(job.id).attempts[-1].traceback
    return job


def run_pretalx(folder):
    with MailServer(refusals=1) as smtp, Project(folder) as site:
        site.write("site_settings.py", PRETALX_SETTINGS)
        options = {"DATA_DIR": folder / "data", "FILESYSTEM_STATIC": folder / "static", "MAIL_PORT": smtp.port}
        options |= {"MAIL_HOST": "127.0.0.1", "CELERY_BROKER": NO_BROKER, "CELERY_BACKEND": "workhorse"}
        site.env = {f"PRETALX_{name}": str(value) for name, value in options.items()}
        site.env |= {"DJANGO_SETTINGS_MODULE": "site_settings", "PYTHONPATH": str(folder)}

        def python(*arguments):
            subprocess.run([sys.executable, *arguments], cwd=folder, env=os.environ | site.env, check=True)

        python("-m", "pretalx", "migrate", "-v0")
        python("-m", "pretalx", "collectstatic", "-v0", "--noinput")
        site.start("-m", "pretalx", "workhorse", "run", program="python")
        python("-c", USE_PRETALX)
        app = Workhorse(f"sqlite:///{folder}/data/db.sqlite3")
        mail = ended(app, "pretalx.common.send_mail")
        assert mail.attempt == 2 and len(smtp.mails) == 1 and "Your talk" in smtp.mails[0]
        ended(app, "pretalx.agenda.export_schedule_html")
        assert "conf/conf/schedule/index.html" in zipfile.ZipFile(folder / "data/htmlexport/conf.zip").namelist()
        tui = [sys.executable, "-m", "pretalx", "workhorse", "tui"]
        with Terminal(*tui, size=(160, 48), env=site.env, cwd=folder) as console:
            console.wait_for("Types", timeout=PATIENCE)
            console.send("7")
            console.wait_for("pretalx.common.send_mail", "pretalx.agenda.export_schedule_html", timeout=120)
    print("pretalx sends a mail after one refusal and makes an export, and the console shows both tasks.")


def run_post_office(folder):
    url = f"sqlite:///{folder}/db.sqlite3"
    with MailServer(refusals=0) as smtp, DjangoProject(folder, sys.executable, url) as site:
        site.write("mysite/__init__.py", "from mysite.celery import app")
        site.write(
            "mysite/celery.py",
            """
            from celery import Celery

            app = Celery("mysite")
            app.config_from_object("django.conf:settings", namespace="CELERY")
            app.autodiscover_tasks()
            """,
        )
        site.set('INSTALLED_APPS += ["post_office", "django_celery_beat", "django_celery_results", "workhorse.django"]')
        site.set(f'EMAIL_HOST, EMAIL_PORT, POST_OFFICE = "127.0.0.1", {smtp.port}, {{"CELERY_ENABLED": True}}')
        site.set(f'CELERY_BROKER_URL, CELERY_RESULT_BACKEND, CELERY_RESULT_EXTENDED = "{NO_BROKER}", "django-db", True')
        site.set('WORKHORSE_CELERY_APP = "mysite.celery:app"')
        site.manage("migrate", timeout=PATIENCE)
        site.start_workhorse("run")
        site.manage("shell", "-v0", "-c", USE_POST_OFFICE, timeout=PATIENCE)
        ended(Workhorse(url), "post_office.tasks.send_queued_mail")
        assert len(smtp.mails) == 1 and "Our news" in smtp.mails[0]
        site.shell(SCHEDULE_IN_A_TABLE)
        assert "would never run, such as 'tidy up'" in site.manage("workhorse", "run", "--dry-run", status=1)
    print("django-post-office sends a mail, and django-celery-results stores a result.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="workhorse-applications-") as scratch:
        for name, run in (("post-office", run_post_office), ("pretalx", run_pretalx)):
            if name in (sys.argv[1:] or [name]):
                (folder := Path(scratch, name)).mkdir()
                run(folder)
