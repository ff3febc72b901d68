"""A connection, and the two ways to send it SQL.

A *statement* is a function of the dialect that builds its SQL once, with named parameters. Frequent work sends
statements, through `rows`, `run` and `insert`. Any other SQL is built for the occasion and goes through `execute`.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, cached_property
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

import sqlalchemy
from sqlalchemy import CursorResult, Engine, Executable

from workhorse.db.bare_connection import BareConnection
from workhorse.db.dialects.base import Dialect
from workhorse.db.dialects.syntax import ListType

# This is Oracle's limit for an IN list, and a good size for one short transaction.
BATCH = 1_000

Builder: TypeAlias = Callable[..., Any]
# A statement is a builder alone, or a builder with the arguments that shape its SQL.
Statement: TypeAlias = Builder | tuple[Builder, *tuple[Hashable, ...]]

T = TypeVar("T")


def batches(values: Sequence[T], size: int = BATCH) -> Iterator[Sequence[T]]:
    return (values[start : start + size] for start in range(0, len(values), size))


class Statements(dict[Statement, Any]):
    """Builds and compiles each statement at its first use."""

    def __init__(self, sql: Dialect, engine: Engine) -> None:
        self.sql, self.engine = sql, engine
        self.compiled = cache(self._compile)

    def __missing__(self, statement: Statement) -> Any:
        build, *shape = statement if isinstance(statement, tuple) else (statement,)
        return self.setdefault(statement, self.sql.with_safe_plan(build(self.sql, *shape)))

    def forget(self) -> None:
        """Has each statement built anew, after a change to the dialect."""
        self.clear()
        self.compiled.cache_clear()

    def _compile(self, statement: Statement) -> tuple[str, Callable[[dict[str, Any]], Any]]:
        """Returns the SQL for the driver, and a function that arranges named values as the driver wants them."""
        compiled = self[statement].compile(dialect=self.sql.direct_compiler(self.engine))
        binds = {name: bind for bind, name in compiled.bind_names.items()}
        fixed = {name: bind.value for name, bind in binds.items() if not bind.required}
        lists = [(name, bind.type.convert) for name, bind in binds.items() if isinstance(bind.type, ListType)]
        computed = [(name, bind.callable) for name, bind in binds.items() if bind.callable]
        order = compiled.positiontup if compiled.positional else None
        pick = itemgetter(*order) if order and len(order) > 1 else None

        def arrange(values: dict[str, Any]) -> Any:
            if fixed or lists:
                values = {**fixed, **values}
                for name, convert in lists:
                    values[name] = convert(values[name])
                for name, compute in computed:
                    values[name] = compute()
            return pick(values) if pick else values if order is None else [values[name] for name in order]

        return compiled.string, arrange


class Connection(BareConnection):
    """One of Workhorse's own connections, or one that is borrowed from the application."""

    def __init__(self, connection: sqlalchemy.Connection, statements: Statements, *, direct: bool = False) -> None:
        super().__init__(connection, direct=direct)
        self.sql = statements.sql
        self.statements_sent = 0  # `ReplyTimeout` tells one long wait from many short ones by this.
        self._statements = statements

    @cached_property
    def cursor(self) -> Any:
        return self.sql.direct_cursor(self.raw) if self.direct else self.raw.cursor()

    def _send(self, statement: Statement, values: dict[str, Any]) -> Any:
        self.statements_sent += 1
        if not self.direct:
            return self.sqlalchemy.execute(self._statements[statement], values)
        sql, arrange = self._statements.compiled(statement)
        cursor = self.cursor
        cursor.execute(sql, arrange(values))
        return cursor

    def text_of(self, statement: Statement) -> str:
        """Returns the SQL of a statement that has no parameters."""
        return self._statements.compiled(statement)[0]

    def rows(self, statement: Statement, /, **values: Any) -> Sequence[Any]:
        return self._send(statement, values).fetchall()  # type: ignore[no-any-return]

    def only_value(self, statement: Statement, /, **values: Any) -> Any:
        """Returns the one value of a statement. If that is a compound one, the connection must be direct."""
        cursor = self._send(statement, values)
        (value,) = cursor.fetchone()
        if self.direct:
            cursor.nextset()  # MariaDB sends one more reply for the statement as a whole.
        return value

    def run(self, statement: Statement, /, **values: Any) -> int:
        """Returns the number of rows matched."""
        return self._send(statement, values).rowcount  # type: ignore[no-any-return]

    def insert(self, statement: Statement, values: dict[str, Any]) -> int:
        """Inserts one row and returns its id."""
        result = self._send(statement, values)
        if not self.direct:
            return int(result.inserted_primary_key[0])
        return result.lastrowid if hasattr(result, "lastrowid") else result.fetchone()[0]  # type: ignore[no-any-return]

    def execute(self, element: Executable, values: Any = None) -> CursorResult[*tuple[Any, ...]]:
        self.statements_sent += 1
        return self.sqlalchemy.execute(self.sql.with_safe_plan(element), values)
