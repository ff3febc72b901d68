"""WORKHORSE_CELERY_APP, in a project that is laid out as Celery's manual says."""

import sys

from tests.celery.conftest import NO_BROKER
from tests.support.django_project import DjangoProject

FILES = {
    "mysite/celery.py": """
        from celery import Celery

        app = Celery("mysite")
        app.config_from_object("django.conf:settings", namespace="CELERY")
        app.autodiscover_tasks()
    """,
    "people/__init__.py": "",
    "people/tasks.py": """
        from celery import shared_task
        from django.contrib.auth.models import User
        from django.db import transaction

        @shared_task(bind=True)
        def greet(self, name):
            with transaction.atomic():
                User.objects.filter(username=name).update(first_name="greeted")
                self.update_state(state="PROGRESS", meta={"at": name})
            return User.objects.get(username=name).first_name
    """,
}
SEND = """
import contextlib
from django.contrib.auth.models import User
from django.db import transaction
from people.tasks import greet
from workhorse import Refused
from workhorse.django import app

with contextlib.suppress(KeyError), transaction.atomic():
    greet.delay("nobody")
    raise KeyError
assert app.jobs.count() == 0

with transaction.atomic():
    User.objects.create(username="ann")
    first, steps, revoked = greet.delay("ann"), (greet.si("ann") | greet.si("ann")).delay(), greet.delay("nobody")
    revoked.revoke()
    for result in (first, steps):
        try:
            result.get(timeout=5)
        except Refused as refusal:
            assert "only once this transaction commits" in str(refusal)
    if hasattr(greet, "delay_on_commit"):  # Celery has it since 5.4.
        greet.delay_on_commit("ann")
assert (first.get(timeout=90), steps.get(timeout=90), revoked.state) == ("greeted", "greeted", "REVOKED")
assert app.jobs.count(name="people.tasks.greet") == 4 + hasattr(greet, "delay_on_commit")
"""


def test_tasks_follow_djangos_transactions(url, database, tmp_path):
    with DjangoProject(tmp_path / "site", sys.executable, url) as site:
        for name, text in FILES.items():
            site.write(name, text)
        site.set(
            'INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "workhorse.django", "people"]'
        )
        site.write("mysite/urls.py", "urlpatterns = []")
        site.set(f'WORKHORSE_CELERY_APP, CELERY_BROKER_URL = "mysite.celery:app", "{NO_BROKER}"')
        site.set(f'CELERY_WORKER_POOL = "{"solo" if database == "postgres" else "threads"}"')
        site.manage("migrate")
        site.start_workhorse("run")
        site.shell(SEND)
