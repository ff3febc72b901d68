import json

import pytest
from sqlalchemy import update

from workhorse.tables.schema import jobs

pytestmark = pytest.mark.databases("sqlite")


def test_neither_the_text_nor_the_user_of_a_command_comes_from_its_row(app, tmp_path):
    app.command("task", "touch declared", cron="@yearly", cwd=tmp_path, show_command=True)
    app.worker().drain()
    job = app.schedules.run("task")
    edited = json.dumps({"program": "touch", "command": "touch edited", "user": "no-such-user"})
    with app.engine.begin() as connection:
        connection.execute(update(jobs).values(meta=edited, arguments=edited))

    app.worker().drain()

    assert app.jobs.get(job.id).state == "succeeded"
    assert (tmp_path / "declared").exists() and not (tmp_path / "edited").exists()
