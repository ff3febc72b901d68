"""Editors work on a new Wagtail site, set up as the manual says. `make test-wagtail` runs this; CI does not."""

import re
import socket
import struct
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.django_project import DjangoProject
from tests.support.servers import reserve_port
from tests.support.waiting import wait_until
from workhorse import Workhorse

ROOT = Path(__file__).parents[2]
EDITORS, PAGES, IMAGES = 4, 50, 12


class WagtailProject(DjangoProject):
    settings = "mysite/settings/base.py"

    def start_project(self):
        subprocess.run([self.python.with_name("wagtail"), "start", "mysite", self.folder], check=True)


def settings_of_the_manual(heading):
    section = (ROOT / "docs/guides/django.md").read_text().partition(f"## {heading}\n")[2]
    return re.search(r"```python\n(# mysite/settings.*?)```", section, re.S)[1].replace(', "documents"', "")


def picture(shade):
    """Returns a grey PNG."""
    parts = [(b"IHDR", struct.pack(">2I5B", 600, 400, 8, 0, 0, 0, 0))]
    parts += [(b"IDAT", zlib.compress((b"\0" + bytes([shade]) * 600) * 400)), (b"IEND", b"")]
    chunks = (len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4) for kind, data in parts)
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


class Editor(httpx.Client):
    def __init__(self, port):
        super().__init__(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def see(self, path):
        return self.get(path).raise_for_status().text

    def submit(self, path, files=None, **form):
        """Opens the form and sends it. One that is accepted leads to another page, which is opened too."""
        self.see(path)
        answer = self.post(path, data={"csrfmiddlewaretoken": self.cookies["csrftoken"], **form}, files=files)
        assert answer.status_code == 302, f"{path}: {answer.status_code}"
        self.see(answer.headers["location"])

    def publish(self, home, number):
        comments = {"comments-TOTAL_FORMS": 0, "comments-INITIAL_FORMS": 0}
        form = {"title": f"Story word{number}x", "slug": f"story-{number}", "action-publish": "1", **comments}
        self.submit(f"/admin/pages/add/home/homepage/{home[number % EDITORS]}/", **form)

    def upload(self, number):
        self.submit("/admin/images/add/", {"file": (f"{number}.png", picture(number))}, title=f"Picture pic{number}x")


# Wagtail numbers a page's children without a lock, so each editor gets a parent of its own.
SECTIONS = f"""
from django.contrib.auth.models import User
from home.models import HomePage
User.objects.create_superuser("editor", password="secret")
home = HomePage.objects.get()
print(*[home.add_child(instance=HomePage(title="Section", slug=f"section-{{n}}")).pk for n in range({EDITORS})])
"""


@pytest.mark.timeout(1_200)
@pytest.mark.databases("sqlite", "postgres")
@pytest.mark.parametrize("django", ["5", "6"])
def test_editors_publish_pages_and_handle_images(django, url, tmp_path):
    reservation, port = reserve_port()
    with reservation, WagtailProject(tmp_path / "site", ROOT / f".venv-wagtail-{django}/bin/python", url) as site:
        if url.startswith("postgres"):  # Wagtail itself needs this on Django 6.
            site.set("INSTALLED_APPS += ['django.contrib.postgres']")
        site.set(settings_of_the_manual("Setting up"))
        site.set(settings_of_the_manual("Wagtail, and other code that you cannot edit"))
        site.manage("migrate", timeout=600)
        worker, app = site.start_workhorse("run"), Workhorse(url)
        server = site.start("manage.py", "runserver", "--noreload", port, program=site.python)
        sections = site.shell(SECTIONS).split()[-EDITORS:]
        wait_until(lambda: app.workers.list() and accepts(port), 120, server.output)

        def work(first):
            with Editor(port) as editor:
                editor.submit("/admin/login/", username="editor", password="secret")
                for number in range(first, PAGES, EDITORS):
                    editor.publish(sections, number)
                    if number < IMAGES:
                        editor.upload(number)

        def wait_for_tasks():
            wait_until(lambda: app.jobs.count(state="finished") == app.jobs.count(), 300, worker.output)

        with ThreadPoolExecutor(EDITORS) as pool:
            list(pool.map(work, range(EDITORS)))
        wait_for_tasks()

        with Editor(port) as editor:
            editor.submit("/admin/login/", username="editor", password="secret")
            for number in range(PAGES):  # Only a task puts a page into the index.
                path = f"/section-{number % EDITORS}/story-{number}/"
                assert path in editor.see(f"/search/?query=word{number}x") and f"word{number}x" in editor.see(path)
            media = site.folder / "media"
            assert len(list(media.glob("original_images/*"))) == IMAGES and list(media.glob("images/*"))
            for number in range(IMAGES):
                (id,) = set(re.findall(r"/admin/images/(\d+)/", editor.see(f"/admin/images/?q=pic{number}x")))
                editor.submit(f"/admin/images/{id}/delete/")
        wait_for_tasks()
        assert not list(media.glob("original_images/*"))  # Only a task deletes a file.

        jobs = app.jobs.list()
        assert [(job.name, job.error) for job in jobs if (job.state, job.attempt) != ("succeeded", 1)] == []
        assert "Traceback" not in server.output() + worker.output()
        print(f"{len(jobs)} tasks, {server.output().count('HTTP/1.1')} requests")
        app.close()


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
