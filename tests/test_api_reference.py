"""Every public name has a docstring, and is in the committed pages of docs/reference/api/. `make docs` writes those."""

import importlib
import inspect
import re
import tomllib
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
PAGES = tomllib.loads((DOCS / "public_names.toml").read_text())
ENTRIES = {path: entry for about in PAGES.values() for path, entry in about["names"].items()}
HINT = "give it a docstring and run `make docs`, or see docs/public_names.toml"


def sections():
    """Returns the text under each name's heading."""
    texts = "".join((DOCS / f"reference/api/{page}.md").read_text() for page in PAGES)
    return dict(re.findall(r"^## `([^`]+)`\n(.*?)(?=^## |^<!--|\Z)", texts, re.M | re.S))


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"workhorse.{module}"), name)


def members_of(kind, public):
    """Returns its public members, but not those of a base that has a section of its own."""
    described = {owner for base in kind.__mro__[1:] if base in public for owner in base.__mro__}
    owners = [owner for owner in kind.__mro__ if owner.__module__.startswith("workhorse.") and owner not in described]
    return {name for owner in owners for name in (*vars(owner), *inspect.get_annotations(owner)) if name[0] != "_"}


@pytest.mark.parametrize("package", ["workhorse", "workhorse.testing", "workhorse.django", "workhorse.celery"])
def test_each_exported_name_is_described(package):
    """It reads the list of names, since importing `workhorse.django` needs a project."""
    source = (DOCS.parent / package.replace(".", "/") / "__init__.py").read_text()
    exported, titles = re.findall(r'"(\w+)"', re.search(r"__all__ = \[.*?\]", source, re.S)[0]), sections()
    assert [name for name in exported if name not in titles and f"{package}.{name}" not in titles] == [], HINT


def test_each_member_of_a_public_class_is_described():
    """The integrations need their extras to be imported, so of them it checks only that each has a section."""
    public = {path: find(path) for path in ENTRIES if not path.startswith(("django.", "celery.", "sentry.", "otel."))}
    texts, missing = sections(), []
    for path, entry in ENTRIES.items():
        thing, name = public.get(path), path.rpartition(".")[2]
        text, is_class = texts.get(entry.get("title", name), ""), inspect.isclass(thing)
        if not text or ((is_class or inspect.isfunction(thing)) and not thing.__doc__):
            missing.append(path)
        for member in members_of(thing, public.values()) - {*entry.get("inner", ())} if is_class else ():
            value = inspect.getattr_static(thing, member, None)
            has_code = inspect.isfunction(value) or isinstance(value, property | classmethod)
            if not re.search(rf"^(###|\|) `(\S+\.)?{member}`", text, re.M) or (has_code and not value.__doc__):
                missing.append(f"{path}.{member}")
    assert missing == [], HINT
