"""A new SQLite database with its tables, in a temporary folder."""

import contextlib
import functools
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import URL

from workhorse.tables import plan
from workhorse.tables.store import Store


@contextlib.contextmanager
def fresh_store() -> Iterator[Store]:
    with tempfile.TemporaryDirectory(prefix="workhorse-sandbox-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "jobs.db")
        path.write_bytes(_empty_database())
        with contextlib.closing(Store(URL.create("sqlite", database=str(path)))) as store:
            store.is_checked = True
            yield store


@functools.cache
def _empty_database() -> bytes:
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript(plan.script(Store("sqlite:///never-opened.db").sql, None))
        return database.serialize()
