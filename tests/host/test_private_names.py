"""The private names of libraries that Workhorse uses. A new version that drops one fails here first."""

import asyncio
import inspect

import pymysql
from sqlalchemy import Connection, QueuePool, column, create_engine, select, table
from sqlalchemy.orm import Session


def test_the_private_names_that_we_use_are_still_there():
    engine, rows = create_engine("sqlite://", poolclass=QueuePool), table("rows", column("id"))

    # db/idle.py and db/database.py
    entry = engine.pool._do_get()
    engine.pool._do_return_conn(entry)
    before = entry.dbapi_connection
    engine.pool._invalidate(None)
    pooled = engine.raw_connection()
    assert pooled.dbapi_connection is not before

    # transactions/job_connection.py and transactions/callers.py
    assert {"_has_events", "_allow_revalidate"} <= inspect.signature(Connection).parameters.keys()
    pooled._close_special(transaction_reset=True)
    assert engine.pool.checkedout() == 0
    session = Session(binds={rows: engine})
    assert (getattr(session, "binds", None) or session._Session__binds)[rows] is engine
    engine.dispose()

    # db/dialects/mysql.py
    query = select(rows)
    assert query._for_update_arg is None and query.with_for_update()._for_update_arg is not None
    assert not query._hints and query.with_hint(rows, "hint")._hints
    unconnected = pymysql.connect(defer_connect=True, read_timeout=7)
    assert (unconnected._sock, unconnected._read_timeout) == (None, 7)

    # runners/coroutine.py
    async def gather():
        child = asyncio.ensure_future(asyncio.sleep(0))
        gathering = asyncio.gather(child)
        await gathering
        assert list(gathering._children) == [child]

    asyncio.run(gather())
