"""A project as `django-admin startproject` makes it, with the app in shop/."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support.django_project import DJANGO_6, DjangoProject


@pytest.fixture
def python(request, require):
    """Django 6, unless the test asks for "main": the Django beside pytest, which is 5.2 on Python 3.11."""
    if getattr(request, "param", None) == "main":
        return Path(sys.executable)
    require(not DJANGO_6.exists() and "Django 6 needs Python 3.12 or newer; with one, `make test` installs it")
    return DJANGO_6


@pytest.fixture
def needs(python, require):
    def needs(module):
        is_installed = any(python.parents[1].glob(f"lib/*/site-packages/{module}"))
        require(not is_installed and f"{module} is not installed beside {python}")

    return needs


@pytest.fixture
def site(python, url, tmp_path):
    with DjangoProject(tmp_path / "site", python, url) as site:
        shutil.copytree(Path(__file__).with_name("shop"), site.folder / "shop")
        # Of the usual apps, only auth and contenttypes stay. The admin would slow each command down.
        site.set('INSTALLED_APPS = [*INSTALLED_APPS[1:3], "workhorse.django", "shop"]')
        site.write("mysite/urls.py", "urlpatterns = []")
        site.set('TASKS = {"default": {"BACKEND": "workhorse.django.Backend"}}')
        yield site
