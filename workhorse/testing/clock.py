"""Makes a store go by this process's clock, which a test may have frozen or moved, and not by the database's."""

import contextlib
import time
from collections.abc import Iterator

from sqlalchemy import BigInteger, bindparam

from workhorse.model.times import SECOND
from workhorse.tables.store import Store


@contextlib.contextmanager
def on_the_tests_clock(store: Store) -> Iterator[None]:
    sql = store.sql
    before = sql.clock, sql.commits_with_update
    sql.clock = bindparam("test_clock", callable_=lambda: round(time.time() * SECOND), type_=BigInteger())
    sql.commits_with_update = False  # That statement is sent as bare text, which has no room for a parameter.
    store.statements.forget()
    try:
        yield
    finally:
        sql.clock, sql.commits_with_update = before
        store.statements.forget()
