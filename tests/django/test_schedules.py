"""Schedules that a view sets."""

from workhorse import Workhorse

SET = """
import contextlib
from django.db import transaction
from shop.jobs import read
from shop.tasks import echo
from workhorse.django import app
with transaction.atomic():
    app.schedules.set("kept", read, cron="0 7 * * mon", params={"text": "a"})
    with contextlib.suppress(KeyError), transaction.atomic():
        app.schedules.set("lost", read, every="1h", params={"text": "b"})
        assert app.schedules.remove("kept")
        raise KeyError
    app.schedules.set("kept", read, cron="0 8 * * mon", params={"text": "a"})
app.schedules.set("task", echo, every="1h")
"""


def test_setting_and_removing_follow_atomic(site, url):
    site.manage("migrate", "--run-syncdb")
    site.shell(SET)
    app = Workhorse(url)
    found = [(one.key, one.declaration.expression) for one in app.schedules.list()]
    app.close()
    assert found == [("kept", "0 8 * * mon"), ("task", "every 60m")]
