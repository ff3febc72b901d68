"""Oracle."""

from contextlib import AbstractContextManager
from typing import Any, Literal

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Engine,
    Index,
    Insert,
    PoolProxiedConnection,
    Select,
    Table,
    event,
    func,
    insert,
    literal_column,
    select,
    text,
)

from workhorse.db import forks
from workhorse.db.bare_connection import BareConnection
from workhorse.db.dialects import greeting
from workhorse.db.dialects.base import LOCK_WAIT, Dialect
from workhorse.db.dialects.connecting import CONNECT_TIMEOUT, process_name
from workhorse.db.dialects.syntax import Query

# SYSTIMESTAMP is read once for a statement, so the parts belong to one instant.
_SINCE_1970 = "(SYS_EXTRACT_UTC(SYSTIMESTAMP) - TIMESTAMP '1970-01-01 00:00:00')"
_PARTS = {"DAY": 86_400, "HOUR": 3_600, "MINUTE": 60, "SECOND": 1}
_CALL_TIMEOUT_MS = 60_000
_LOGIN_WAIT = 10  # Seconds
_LONGEST_ACTION = 32

# DBMS_LOCK's modes and replies
_SHARED, _EXCLUSIVE = 4, 6
_GRANTED, _ALREADY_OWNED = 0, 4
_NO_GRANT = 6550


class Oracle(Dialect):
    kind = "oracle"
    title = "Oracle"
    driver = "oracle+oracledb"
    install_hint = "pip install oracledb"
    default_port = 1521
    now_sql = "({}) * 1000000".format(
        " + ".join(f"EXTRACT({part} FROM {_SINCE_1970}) * {size}" for part, size in _PARTS.items())
    )
    oldest_version = (12, 2)
    # FETCH FIRST cannot be combined with FOR UPDATE, and ROWNUM counts rows that are then skipped.
    claims_by = "reading"
    has_upsert = has_each = False
    nests_savepoints = False
    contention_codes = (54, 60, 8177, 30006)
    missing_table_code = 942
    commits_implicitly = (
        *("COMMIT", "CREATE", "DROP", r"ALTER(?!\s+(SESSION|SYSTEM))", "RENAME", "TRUNCATE", "GRANT", "REVOKE"),
        *("ANALYZE", "COMMENT", "PURGE", "FLASHBACK", "(NO)?AUDIT", "(DIS)?ASSOCIATE"),
    )
    # In q'[...]' a text stands between two brackets, or two of any other character.
    comments_and_quotes = (
        r"--.*|/\*[\s\S]*?\*/|\b[Nn]?[Qq]'(?:[\[({<][\s\S]*?[\])}>]|(.)[\s\S]*?\1)'|'[^']*'|\"[^\"]*\""
    )

    @property
    def now(self) -> ColumnElement[int]:
        # As a function it also has a name. Else a parameter beside it would be named after its whole text.
        return func.round(super().now, type_=BigInteger())

    def insert_if_absent(self, table: Table) -> Insert:
        key = ", ".join(column.name for column in table.primary_key)
        return insert(table).prefix_with(f"/*+ IGNORE_ROW_ON_DUPKEY_INDEX({table.name} ({key})) */")

    def using(self, query: Query, index: Index) -> Query:
        assert index.table is not None
        return query.with_hint(index.table, f"INDEX(%(name)s {index.name})")

    def distinct(
        self, column: Column[str], where: ColumnElement[bool], index: Index, after: ColumnElement[str], most: Any
    ) -> Select[Any]:
        return self.using(select(column).where(where, column > after).distinct().order_by(column).limit(most), index)

    def before_all_names(self) -> ColumnElement[str]:
        return literal_column("CHR(0)")  # The empty string is NULL.

    # --- Connecting

    def engine_options(self) -> dict[str, Any]:
        defaults = {"tcp_connect_timeout": CONNECT_TIMEOUT, "expire_time": 1}
        return {"connect_args": {name: value for name, value in defaults.items() if name not in self.url.query}}

    def equip(self, engine: Engine) -> None:
        event.listen(engine, "connect", _name_module)

    def adopt(self, engine: Engine) -> None:
        super().adopt(engine)
        forks.keep_alive_in_children(engine.pool)
        if not event.contains(engine, "checkout", _keep_alive_in_children):
            event.listen(engine, "checkout", _keep_alive_in_children)
        # Until it has met the server, SQLAlchemy assumes Oracle 23, and would print `JOIN ... ON 1` in the DDL.
        if engine.dialect.server_version_info is None:
            engine.dialect.supports_native_boolean = False

    def connecting(self) -> AbstractContextManager[None]:
        # The driver's own timeout ends once the listener has accepted.
        given = self.url.normalized_query.get("tcp_connect_timeout", (0,))[0]
        return greeting.awaited_for(max(_LOGIN_WAIT, float(given)))

    def set_up(self, conn: BareConnection) -> None:
        super().set_up(conn)
        forks.keep_alive_in_children(conn)
        conn.sqlalchemy.dialect.supports_native_boolean = False  # For Oracle 23, SQLAlchemy would write `ON 1`.
        # No setting bounds the wait for a row lock. A query can say so itself; for the rest, bound the call.
        event.listen(conn.sqlalchemy, "before_cursor_execute", _bound_lock_wait, retval=True)
        # Connections that another library lends to us share this Engine's dialect, and so its listener.
        if not event.contains(conn.sqlalchemy.engine, "do_execute", _read_lent_results):
            event.listen(conn.sqlalchemy.engine, "do_execute", _read_lent_results)
        conn.raw.call_timeout = _CALL_TIMEOUT_MS
        conn.command("ALTER SESSION SET NLS_COMP = BINARY NLS_SORT = BINARY")
        # The application's Engine, or a logon trigger, may have chosen SERIALIZABLE.
        conn.command("ALTER SESSION SET ISOLATION_LEVEL = READ COMMITTED")

    def begin(self, conn: BareConnection) -> None:
        conn.raw.autocommit = False

    def end(self, conn: BareConnection, how: Literal["COMMIT", "ROLLBACK"]) -> None:
        (conn.raw.commit if how == "COMMIT" else conn.raw.rollback)()
        conn.raw.autocommit = True

    def unfitness(self, conn: BareConnection) -> str | None:
        encoding = conn.scalar(text("SELECT value FROM nls_database_parameters WHERE parameter = 'NLS_CHARACTERSET'"))
        if encoding != "AL32UTF8":
            return f"the database's character set is {encoding}, which cannot hold every name: use one with AL32UTF8"
        return super().unfitness(conn)

    def error_code(self, error: BaseException) -> object:
        return getattr(error.args[0], "code", None) if error.args else None

    def gist(self, lines: list[str]) -> str:
        # The first line of a failure to connect says only that it failed. The cause follows, and then a link.
        return " ".join(line for line in lines if not line.startswith("Help: "))

    # --- Users' transactions

    def mark_session(self, pooled: PoolProxiedConnection, label: str) -> None:
        raw: Any = pooled.dbapi_connection
        raw.action = label[-_LONGEST_ACTION:]  # The driver sends it with the next statement.

    def unmark_session(self, raw: Any) -> None:
        raw.action = None  # For an empty text, the driver sends a stray byte.

    def interrupt(self, raw: Any) -> None:
        raw.cancel()  # Ending another session would take the privilege ALTER SYSTEM.

    def mark_transaction(self, raw: Any) -> object:
        with raw.cursor() as cursor:  # With True it begins a transaction if none is open.
            return cursor.callfunc("DBMS_TRANSACTION.LOCAL_TRANSACTION_ID", str, [True])

    def has_lasted(self, raw: Any, mark: object) -> bool:
        return self.mark_transaction(raw) == mark

    # --- Presence

    def hold_presence(self, conn: BareConnection, token: int) -> bool:
        return self._request(conn, token, _EXCLUSIVE) in (_GRANTED, _ALREADY_OWNED)

    def is_present(self, conn: BareConnection, token: int) -> bool:
        if self._request(conn, token, _SHARED) != _GRANTED:
            return True  # Without the grant nothing can be checked, and nobody is declared dead.
        conn.cursor.callfunc("DBMS_LOCK.RELEASE", int, [_lock_id(token)])
        return False

    def _request(self, conn: BareConnection, token: int, mode: int) -> int | None:
        try:
            return int(conn.cursor.callfunc("DBMS_LOCK.REQUEST", int, [_lock_id(token), mode, 0]))
        except Exception as error:
            if self.error_code(error) == _NO_GRANT:
                return None
            raise


def _keep_alive_in_children(raw: Any, _record: object, pooled: PoolProxiedConnection) -> None:
    forks.keep_alive_in_children(raw)
    forks.keep_alive_in_children(pooled)  # Collecting this one would roll back.


def _name_module(raw: Any, _record: object) -> None:
    raw.module = process_name()


def _bound_lock_wait(_connection: object, _cursor: object, sql: str, values: Any, *_: object) -> tuple[str, Any]:
    return f"{sql} WAIT {LOCK_WAIT}" if sql.endswith(" FOR UPDATE") else sql, values


def _read_lent_results(cursor: Any, *_: object) -> None:
    """SQLAlchemy's handler for a cursor calls that of the connection, which only its own connections have."""
    if cursor.connection.outputtypehandler is None:
        cursor.outputtypehandler = _clob_as_text


def _clob_as_text(cursor: Any, column: Any) -> Any:
    import oracledb  # Only Oracle's users pay for this import.

    is_clob = column.type_code is oracledb.DB_TYPE_CLOB
    return cursor.var(oracledb.DB_TYPE_LONG, arraysize=cursor.arraysize) if is_clob else None


def _lock_id(token: int) -> int:
    return token % 2**30  # We choose the number, since ALLOCATE_UNIQUE commits.
