"""MySQL and MariaDB."""

import contextlib
import functools
import secrets
from collections.abc import Callable
from typing import Any

import sqlalchemy
from sqlalchemy import (
    Column,
    ColumnElement,
    Delete,
    Engine,
    FromClause,
    Index,
    Insert,
    PoolProxiedConnection,
    Select,
    Table,
    TextClause,
    Update,
    bindparam,
    func,
    select,
    text,
)
from sqlalchemy.dialects.mysql import insert, pymysql

from workhorse.db.bare_connection import BareConnection
from workhorse.db.dialects import url_options
from workhorse.db.dialects.base import IDLE_TRANSACTION, LOCK_WAIT, Dialect
from workhorse.db.dialects.connecting import process_name
from workhorse.db.dialects.syntax import JSON_LIST, ListType, Query, new_values
from workhorse.host import private_names

_SMALLEST_PACKET = 8 * 2**20
_GREETING_WAIT = 10  # Seconds. The server may first look up our host name.
_YEAR = 365 * 86_400
_BY_KEY = "FORCE INDEX (PRIMARY)"
_MARK = "workhorse_mark"
_ACCESS_DENIED, _UNKNOWN_SESSION, _UNKNOWN_VARIABLE, _UNKNOWN_SAVEPOINT = 1045, 1094, 1193, 1305
_MISSED = 30_999  # The server does not use this error number.
# MariaDB would turn a long IN list into a join, which may scan the table.
_MARIADB_SETTINGS = f", idle_transaction_timeout = {IDLE_TRANSACTION}, in_predicate_conversion_threshold = 0"


class MySQL(Dialect):
    kind = "mysql"
    title = "MySQL or MariaDB"
    driver = "mysql+pymysql"
    install_hint = 'pip install "PyMySQL[rsa]"'
    default_port = 3306
    now_sql = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    buffers_results = True
    direct_drivers = ("pymysql", "mysqldb")
    claims_by = "locking"
    nests_savepoints = False
    streams_one_result = True
    can_end_sessions = True
    commits_implicitly = (
        *("COMMIT", "BEGIN", "START", "LOCK", "ALTER", "RENAME", "TRUNCATE", "ANALYZE", "OPTIMIZE", "GRANT"),
        *("REVOKE", "FLUSH", "REPAIR", "CHECK"),
        *(rf"{verb}(?!\s+(OR\s+REPLACE\s+)?TEMPORARY)" for verb in ("CREATE", "DROP")),
    )
    # The server runs what stands in /*! ... */, so only its opening is passed over.
    comments_and_quotes = (
        r"(?:--(?=\s)|#).*|/\*M?!\d*|/\*[\s\S]*?\*/|`[^`]*`|'(?:[^'\\]|\\[\s\S])*+'|\"(?:[^\"\\]|\\[\s\S])*+\""
    )
    contention_codes = (1020, 1205, 1213, 1412, 1684)  # With the last two, another host is changing the table.
    duplicate_codes = (1062,)
    read_only_codes = (1290, 1792, 1836)
    missing_table_code = 1146
    has_each = False
    _has_snapshot_isolation = False

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        if self.url.get_driver_name() not in self.direct_drivers:
            return super().among(column, parameter)
        # These drivers write a tuple as a list.
        return column.bool_op("IN")(bindparam(parameter, type_=ListType(tuple)))

    def union_member(self, limited: Query) -> Any:
        return limited  # A subquery would cost a temporary table.

    def each(self, parameter: str) -> TextClause | None:
        if not self.is_mariadb:
            return None  # MySQL has no RETURNING, and does not promise consecutive ids.
        columns = "COLUMNS (value LONGTEXT CHARACTER SET utf8mb4 PATH '$')"
        source = text(f"JSON_TABLE(:{parameter}, '$[*]' {columns}) AS each_one")
        return source.bindparams(bindparam(parameter, type_=JSON_LIST))

    def insert_if_absent(self, table: Table) -> Insert:
        # INSERT IGNORE would take a shared lock, and two of those deadlock when both go on to update.
        key = next(iter(table.primary_key))
        return insert(table).on_duplicate_key_update({key.name: key})

    def upsert(self, table: Table, rows: list[dict[str, Any]]) -> Insert:
        new = insert(table).values(rows)
        return new.on_duplicate_key_update(new_values(table, rows, new.inserted))

    def insert_both(self, first: Insert, second: Callable[[Any], Insert]) -> Any:
        both = f"{_named(first)}; {_named(second(func.last_insert_id()))}"
        return text(f"BEGIN NOT ATOMIC START TRANSACTION; {both}; COMMIT; SELECT LAST_INSERT_ID(); END")

    def using(self, query: Query, index: Index) -> Query:
        assert index.table is not None
        return query.with_hint(index.table, f"FORCE INDEX ({index.name})")

    def with_safe_plan(self, statement: Any) -> Any:
        """Holds whatever locks rows to the primary key, unless it names an index.

        The server would scan a small table, and a scan waits for every row that another transaction has written.
        """
        if isinstance(statement, Update):
            return statement.with_hint(_BY_KEY)
        if isinstance(statement, Delete):  # Only the form `DELETE t FROM t` takes a hint.
            return (
                statement.prefix_with(statement.table.description).with_hint(_BY_KEY).where(*_past_key(statement.table))
            )
        if isinstance(statement, Select) and private_names.locks_without_hint(statement):
            for table in statement.columns_clause_froms:
                statement = statement.with_hint(table, _BY_KEY).where(*_past_key(table))
        return statement

    def past_snapshot(self, statement: Any) -> Any:
        if not self._has_snapshot_isolation:
            return statement
        # With the setting on, as it is from MariaDB 11.6, such a row would roll the whole transaction back.
        return text(f"SET STATEMENT innodb_snapshot_isolation = OFF FOR {_named(self.with_safe_plan(statement))}")

    def leads_with(self, column: Column[str], value: ColumnElement[str]) -> ColumnElement[bool]:
        return column.like(value)  # For an equality, MariaDB sorts all groups before the LIMIT.

    def distinct(
        self, column: Column[str], where: ColumnElement[bool], index: Index, after: ColumnElement[str], most: Any
    ) -> Select[Any]:
        # GROUP BY on an index's leading columns jumps by itself.
        leading = list(index.columns)[: list(index.columns).index(column) + 1]
        query = select(column).where(where, column > after).group_by(*leading).order_by(*leading).limit(most)
        return self.using(query, index)

    # --- Connecting

    def engine_options(self) -> dict[str, Any]:
        arguments = {**super().engine_options()["connect_args"], "charset": "utf8mb4"}
        if self.url.get_driver_name() == "pymysql" and "read_timeout" not in self.url.query:
            # PyMySQL's connect_timeout does not cover the wait for a frozen server's greeting.
            greeting = {"connect_args": {**arguments, "read_timeout": _GREETING_WAIT}}
            return {**greeting, "pool_events": [(_lift_read_timeout, "connect")]}
        return {"connect_args": arguments}

    def equip(self, engine: Engine) -> None:
        if engine.dialect.driver == "pymysql":
            # As a hook of `do_connect`, it would keep all later hooks from running, such as one that fetches a token.
            engine.dialect.connect = functools.partial(_connect, engine.dialect.connect)  # type: ignore[method-assign]

    def before_first_use(self, raw: Any) -> None:
        # SQLAlchemy chooses its quotes and escapes by the mode that it finds.
        with contextlib.closing(raw.cursor()) as cursor:
            cursor.execute("SET SESSION sql_mode = 'STRICT_ALL_TABLES'")

    def set_up(self, conn: BareConnection) -> None:
        super().set_up(conn)
        own_dialect: Any = conn.sqlalchemy.dialect
        self.is_mariadb, own_dialect.has_table = own_dialect.is_mariadb, self.has_table
        self.has_each = self.is_mariadb
        # MySQL has compound statements only in stored programs.
        self.commits_with_update = self.has_insert_both = self.is_mariadb
        self.oldest_version = (10, 6) if self.is_mariadb else (8, 0, 17)
        if conn.direct:  # The application's Engine may have chosen one that cannot carry every text.
            conn.raw.set_character_set("utf8mb4")
        # Under REPEATABLE READ, a claim's gap locks would block those who enqueue.
        conn.command("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        conn.command(
            f"SET SESSION innodb_lock_wait_timeout = {LOCK_WAIT}, lock_wait_timeout = {LOCK_WAIT},"
            f" wait_timeout = {_YEAR}, net_write_timeout = {IDLE_TRANSACTION}"
            + (_MARIADB_SETTINGS if self.is_mariadb else "")
        )
        # SHOW VARIABLES would need the server's temporary folder.
        self._has_snapshot_isolation = self.is_mariadb and self.succeeds(
            lambda: conn.command("DO @@innodb_snapshot_isolation"), unless=_UNKNOWN_VARIABLE
        )

    def socket_of(self, raw: Any) -> int | None:
        return super().socket_of(private_names.holder_of_socket(raw))

    def has_table(self, connection: sqlalchemy.Connection, name: str, *_: object, **__: object) -> bool:
        # SQLAlchemy would send DESCRIBE, which fails where the server cannot write to its temporary folder.
        return name in connection.dialect.get_table_names(connection)

    def unfitness(self, conn: BareConnection) -> str | None:
        logs, log_format, packet, engine = conn.execute(
            text(
                "SELECT @@log_bin, @@binlog_format, @@max_allowed_packet, (SELECT MAX(engine)"
                " FROM information_schema.tables WHERE table_schema = DATABASE()"
                " AND table_name LIKE 'workhorse!_%' ESCAPE '!' AND engine <> 'InnoDB')"
            )
        ).one()
        if logs and log_format == "STATEMENT":
            return "binlog_format is STATEMENT, which forbids READ COMMITTED: set it to ROW or MIXED"
        if packet < _SMALLEST_PACKET:
            return f"max_allowed_packet is {packet:,}: raise it to 8M or more"
        if engine:
            return f"a workhorse table uses {engine}, which has no row locks: ALTER TABLE ... ENGINE=InnoDB"
        return super().unfitness(conn)

    def connection_limits(self, conn: BareConnection) -> list[tuple[int, int]]:
        ours = "SELECT COUNT(*) FROM information_schema.processlist WHERE user = SUBSTRING_INDEX(USER(), '@', 1)"
        for_all, for_us, used = conn.execute(text(f"SELECT @@max_connections, @@max_user_connections, ({ours})")).one()
        _, used_by_all = conn.execute(text("SHOW GLOBAL STATUS LIKE 'Threads_connected'")).one()
        return [(for_all, int(used_by_all)), *([(for_us, used)] if for_us > 0 else [])]

    def error_code(self, error: BaseException) -> object:
        return error.args[0] if error.args else None

    def gist(self, lines: list[str]) -> str:
        if "GET_LOCK" not in lines[0]:
            return lines[0]
        advice = "add pool_mode=transaction to the URL, and make the tables with `workhorse db sql`"
        return f"{lines[0]}; on a cluster without named locks, {advice}"

    # --- Users' transactions

    def mark_session(self, pooled: PoolProxiedConnection, label: str) -> str | None:
        if self.pool_mode == "transaction":
            return None  # The session may be serving another client by the time that we end it.
        # The mark is a named lock, taken once for each connection, since ids begin again when the server restarts.
        if _MARK not in pooled.info:
            mark = f"workhorse-session-{secrets.token_hex(8)}"
            with contextlib.closing(pooled.cursor()) as cursor:
                cursor.execute(f"DO GET_LOCK('{mark}', 0)")
            pooled.info[_MARK] = mark
        return str(pooled.info[_MARK])

    def labelled(self, statement: Any, label: str) -> Any:
        return f"/* workhorse {label} */ {statement}" if label and isinstance(statement, str) else statement

    def end_session(self, conn: BareConnection, mark: str) -> None:
        if session := conn.scalar(select(func.is_used_lock(mark))):
            self.succeeds(lambda: conn.command(f"KILL {session:d}"), unless=_UNKNOWN_SESSION)

    def update_and_commit(self, raw: Any, update: str) -> bool:
        refusal = f"SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = {_MISSED}"
        both = f"BEGIN NOT ATOMIC {update}; IF ROW_COUNT() = 0 THEN {refusal}; END IF; COMMIT; END"
        with raw.cursor() as cursor:
            return self.succeeds(lambda: cursor.execute(both), unless=_MISSED)

    def has_rolled_back(self, raw: Any, error: BaseException) -> bool:
        return self.error_code(error) in (1020, 1213)

    def mark_transaction(self, raw: Any) -> object:
        # A procedure may commit and then begin another transaction. Only a savepoint tells the two apart.
        with contextlib.closing(raw.cursor()) as cursor:
            cursor.execute(f"SAVEPOINT {_MARK}")
        return _MARK

    def has_lasted(self, raw: Any, mark: object) -> bool:
        with contextlib.closing(raw.cursor()) as cursor:
            return self.succeeds(lambda: cursor.execute(f"RELEASE SAVEPOINT {mark}"), unless=_UNKNOWN_SAVEPOINT)

    # --- Presence

    def hold_presence(self, conn: BareConnection, token: int) -> bool:
        return bool(conn.scalar(select(func.get_lock(_lock_name(token), 0))))

    def is_present(self, conn: BareConnection, token: int) -> bool:
        return conn.scalar(select(func.is_used_lock(_lock_name(token)))) is not None


def _named(statement: Any) -> str:
    return str(statement.compile(dialect=pymysql.dialect(paramstyle="named")))


def _past_key(table: FromClause) -> list[ColumnElement[bool]]:
    """Returns a true condition on another column: a statement that reads only the key scans despite the hint."""
    return [column.is_not_distinct_from(column) for column in table.columns if not column.primary_key][:1]


def _connect(connect: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    options.setdefault("program_name", process_name())
    if isinstance(options.get("ssl"), dict):
        options["ssl"] = dict(options["ssl"])
    url_options.for_pymysql(options)
    password = options.pop("password", "")
    try:  # The server's own client sends UTF-8, where PyMySQL would send Latin-1.
        return connect(*arguments, **options, password=password.encode())
    except Exception as error:
        if error.args[:1] != (_ACCESS_DENIED,) or not "\x7f" < max(password, default="") <= "\xff":
            raise
    return connect(*arguments, **options, password=password)  # It may have been set in Latin-1.


def _lift_read_timeout(raw: Any, _record: object) -> None:
    private_names.lift_read_timeout(raw)


def _lock_name(token: int) -> str:
    # Names are server-wide, hence a random token and not the worker's id.
    return f"workhorse-{token}"
