"""A new Django project on one of our databases."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from sqlalchemy import make_url

from tests.support.project import Project

DJANGO_6 = Path(__file__).parents[2] / ".venv-django/bin/python"


@functools.cache
def _new_project(python):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([python, "-m", "django", "startproject", "mysite", folder], check=True)
        return {path.relative_to(folder): path.read_text() for path in Path(folder).rglob("*.py")}


class DjangoProject(Project):
    settings = "mysite/settings.py"

    def __init__(self, folder, python, url):
        super().__init__(folder)
        self.python, url = python, make_url(url)
        self.start_project()
        entry = {"ENGINE": f"django.db.backends.{url.get_backend_name().replace('sqlite', 'sqlite3')}"}
        entry |= {"NAME": url.database, "USER": url.username, "PASSWORD": url.password}
        entry |= {"HOST": url.host, "PORT": url.port}
        self.set(f"DATABASES = {{'default': { ({name: value for name, value in entry.items() if value})!r}}}")
        if url.get_backend_name() == "mysql":
            self.set("import importlib.util, pymysql")
            self.set("importlib.util.find_spec('MySQLdb') or pymysql.install_as_MySQLdb()")

    def start_project(self):
        for name, text in _new_project(self.python).items():
            self.write(name, text)

    def set(self, line):
        self.write(self.settings, f"{self.read(self.settings)}\n{line}\n")

    def manage(self, *arguments, status=0, timeout=100):
        """Runs `manage.py` to its end, and returns all that it printed."""
        done = subprocess.run(
            [self.python, "manage.py", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def shell(self, code):
        return self.manage("shell", "-v0", "-c", code)

    def start_workhorse(self, *arguments):
        return self.start("manage.py", "workhorse", *arguments, program=self.python)
