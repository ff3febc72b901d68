import os

import django

from shop import jobs
from workhorse.django import app

app.schedule("tick", jobs.version, every="1s")

if django.VERSION >= (6,) or "TASKS_LIBRARY" in os.environ:
    from shop.library_tasks import *  # noqa: F403
