"""A cursor of a job's connection. It lets the connection see each statement first."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Protocol, Self

from workhorse.transactions.job_gate import Gate

_OTHER_SENDERS = ("callfunc", "callproc", "copy", "copy_expert", "copy_from", "executescript", "stream")


class Sender(Protocol):
    """What a cursor needs of its `JobConnection`."""

    gate: Gate

    def run(self, cursor: "JobCursor", statement: Any, send: Callable[[Any], Any]) -> Any: ...

    def allow_unseen_statements(self, sender: str) -> None: ...


class JobCursor:
    _rest: Iterator[Any] | None = None  # Once the result has been read into memory, the rows come from here.

    def __init__(self, cursor: Any, connection: Sender, *, is_special: bool) -> None:
        """A cursor `is_special` if it is not of the driver's default kind, which is how a result is streamed."""
        vars(self).update(_cursor=cursor, _connection=connection, is_special=is_special)

    def execute(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._connection.run(self, statement, lambda labelled: self._cursor.execute(labelled, *args, **kwargs))
        vars(self)["_rest"] = None
        return result

    def executemany(self, statement: Any, *args: Any, **kwargs: Any) -> Any:
        # It gets no label: the MySQL drivers join the rows into one INSERT only if it has no comment.
        return self._connection.run(self, statement, lambda _: self._cursor.executemany(statement, *args, **kwargs))

    def detach(self) -> None:
        """Reads the rest of the result into memory, so that another statement can be sent."""
        if self._rest is None:
            vars(self)["_rest"] = iter(self._cursor.fetchall())

    def fetchone(self) -> Any:
        with self._connection.gate:
            return self._cursor.fetchone() if self._rest is None else next(self._rest, None)

    def fetchmany(self, size: int | None = None) -> Any:
        size = self._cursor.arraysize if size is None else size
        with self._connection.gate:
            return self._cursor.fetchmany(size) if self._rest is None else list(islice(self._rest, size))

    def fetchall(self) -> Any:
        with self._connection.gate:
            return self._cursor.fetchall() if self._rest is None else list(self._rest)

    def close(self) -> None:
        vars(self)["_rest"] = iter(())
        with contextlib.suppress(Exception):  # On a broken connection, the next statement will say so.
            self._cursor.close()

    def __getattr__(self, name: str) -> Any:
        if name in _OTHER_SENDERS:
            self._connection.allow_unseen_statements(name)
        return getattr(self._cursor, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._cursor, name, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
