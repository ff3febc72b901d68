"""The session of a job with `transaction=False`: an ordinary one, whose waits do not stop the event loop."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, event

from workhorse.db.database import Database
from workhorse.model.attempts import Claim
from workhorse.transactions.acquire import acquire
from workhorse.transactions.job_abort import interrupt
from workhorse.transactions.job_connection import Waiting
from workhorse.transactions.session_factories import new_session
from workhorse.transactions.transaction import T, Transaction

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

# Every other method that talks to the database goes through one of these.
_SESSION_CALLS = ("execute", "scalar", "scalars", "connection", "flush", "commit", "rollback", "close")
_CONNECTION_CALLS = ("execute", "scalar", "exec_driver_sql")


class PlainSession(Transaction):
    session: "Session"

    def __init__(self, database: Database, factory: Callable[..., "Session"] | None, waiting: Waiting) -> None:
        from sqlalchemy.orm import Session

        self._database, self._waiting = database, waiting
        self._connections: list[Connection] = []
        # The session takes its connections by itself. This sees to it that the pool has one that works.
        waiting.blocking(lambda: acquire(database, waiting.raise_if_cancelled).close())
        self.session = new_session(factory, database) if factory else Session(database.engine)
        self._wait_aside(self.session, _SESSION_CALLS)
        event.listen(self.session, "after_begin", self._note_connection)
        event.listen(self.session, "after_transaction_create", self._note_transaction)

    def open_session(self) -> "Session":
        return self.session

    def _note_connection(self, _session: object, _transaction: object, connection: Connection) -> None:
        if connection not in self._connections:
            self._connections = [one for one in self._connections if not one.closed] + [connection]
            self._wait_aside(connection, _CONNECTION_CALLS)

    def _note_transaction(self, _session: object, transaction: Any) -> None:
        if transaction.parent is None:
            # `with session.begin()` commits through the transaction object, past the session's methods that we have
            # wrapped. So its methods are wrapped too.
            self._wait_aside(transaction, ("commit", "rollback"))

    def _wait_aside(self, target: object, methods: Iterable[str]) -> None:
        def call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return self._waiting.blocking(lambda: method(*args, **kwargs), self.abort)

        for name in methods:
            setattr(target, name, functools.partial(call, functools.partial(getattr(type(target), name), target)))

    def abort(self) -> None:
        for connection in self._connections:
            if not (connection.closed or connection.invalidated):
                interrupt(self._database, connection.connection.dbapi_connection)

    def holds_write_lock(self) -> bool:
        session = self.session
        return session.in_transaction() and self._database.sql.holds_write_lock(session.connection().connection)

    def call(self, function: Callable[[], T]) -> T:
        return self._waiting.blocking(function)

    def commit_with_success(self, claim: Claim, result: str | None = None) -> None:
        self.session.commit()

    def close(self) -> None:
        self.session.close()
