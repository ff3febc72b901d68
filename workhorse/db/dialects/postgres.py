"""PostgreSQL."""

import secrets
from collections.abc import Callable
from typing import Any

import msgspec
from sqlalchemy import (
    ARRAY,
    JSON,
    URL,
    BigInteger,
    Column,
    ColumnElement,
    Engine,
    Insert,
    PoolProxiedConnection,
    Select,
    String,
    TableValuedAlias,
    Text,
    TextClause,
    any_,
    bindparam,
    cast,
    column,
    event,
    func,
    literal,
    select,
    text,
    type_coerce,
)
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.engine import Dialect as Compiler

from workhorse.db.bare_connection import BareConnection
from workhorse.db.dialects import url_options
from workhorse.db.dialects.base import IDLE_TRANSACTION, LOCK_WAIT, STATEMENT_WAIT, Dialect
from workhorse.db.dialects.connecting import NETWORK_TIMEOUT, process_name
from workhorse.db.dialects.syntax import JSON_LIST, ListType
from workhorse.db.dialects.user_transactions import plain_label
from workhorse.model.errors import InvalidInput

_TRANSACTION_SETTINGS = {
    "lock_timeout": f"{LOCK_WAIT}s",
    "statement_timeout": f"{STATEMENT_WAIT}s",
    "idle_in_transaction_session_timeout": f"{IDLE_TRANSACTION}s",
    # Each of our queries has one index that bounds its cost. A queue's statistics are always stale,
    # so leave the planner nothing else to choose.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "enable_incremental_sort": "off",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
}
_SESSION_SETTINGS = {
    **_TRANSACTION_SETTINGS,
    "default_transaction_isolation": "read committed",
    "plan_cache_mode": "force_generic_plan",
    "idle_session_timeout": "0",
    "tcp_keepalives_idle": "5",
    "tcp_keepalives_interval": "5",
    "tcp_user_timeout": f"{NETWORK_TIMEOUT}s",
}
_SET_SESSION = "; ".join(f"SET {name} = '{value}'" for name, value in _SESSION_SETTINGS.items())
_LONGEST_NAME = 63
_NOTIFICATION_WAIT = 2  # Seconds
_POOLED_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED" + "".join(
    f"; SET LOCAL {name} = '{value}'" for name, value in _TRANSACTION_SETTINGS.items()
)
_CONNECTION_LIMITS = """
SELECT (SELECT sum(CASE name WHEN 'max_connections' THEN 1 ELSE -1 END * CAST(setting AS INTEGER)) FROM pg_settings
         WHERE name IN ('max_connections', 'superuser_reserved_connections', 'reserved_connections')),
       (SELECT count(*) FROM pg_stat_activity WHERE datid IS NOT NULL)
UNION ALL
SELECT rolconnlimit, (SELECT count(*) FROM pg_stat_activity WHERE usename = session_user)
  FROM pg_roles WHERE rolname = session_user AND rolconnlimit >= 0
UNION ALL
SELECT datconnlimit, (SELECT count(*) FROM pg_stat_activity WHERE datname = current_database())
  FROM pg_database WHERE datname = current_database() AND datconnlimit >= 0
"""


class Postgres(Dialect):
    kind = "postgres"
    title = "PostgreSQL"
    driver = "postgresql+psycopg"
    install_hint = 'pip install "psycopg[binary]"'
    default_port = 5432
    now_sql = "CAST(date_part('epoch', statement_timestamp()) * 1000000 AS BIGINT)"
    oldest_version = (14,)
    buffers_results = True
    direct_drivers = ("psycopg",)
    insert = insert
    contention_codes = ("40001", "40P01", "55P03")
    duplicate_codes = ("23505",)
    has_insert_both = True
    oldest_transaction_sql = (
        "SELECT pid, usename, application_name, state, date_part('epoch', statement_timestamp() - xact_start) "
        "FROM pg_stat_activity WHERE backend_type = 'client backend' AND xact_start IS NOT NULL "
        "AND (backend_xid IS NOT NULL OR (backend_xmin IS NOT NULL AND datname = current_database())) "
        "ORDER BY xact_start LIMIT 1"
    )
    read_only_codes = ("25006",)
    missing_table_code = "42P01"
    claims_by = "returning"
    combines_updates = True
    commits_with_update = True
    compares_pairs = True
    can_end_sessions = True
    refuses_rows_newer_than_snapshot = True
    commits_implicitly = ("COMMIT", "END", r"PREPARE\s+TRANSACTION")
    # Comments can be nested, a backslash escapes only in E'...', and a text can stand between two $tags$.
    comments_and_quotes = (
        r"--.*|/\*(?:/\*[\s\S]*?\*/|[\s\S])*?\*/|\b[Ee]'(?:[^'\\]|\\[\s\S]|'')*+'|'[^']*'|\"[^\"]*\""
        r"|(?<![\w$])(\$(?:[^\W\d]\w*)?\$)[\s\S]*?\1"
    )

    def __init__(self, url: URL) -> None:
        super().__init__(url)
        if not (driver := url.get_driver_name()).startswith("psycopg"):
            raise InvalidInput(f"the driver {driver} is not supported: write postgresql://, and {self.install_hint}")

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        kind = Text if isinstance(column.type, String) else BigInteger
        return column == any_(cast(cast(bindparam(parameter, type_=ListType(_array)), Text), ARRAY(kind)))

    def among_rows(self, column: ColumnElement[Any], rows: Select[Any]) -> ColumnElement[bool]:
        # ARRAY() runs the subquery exactly once. Under IN it may be rescanned, and lock more than its limit.
        return column == any_(type_coerce(func.array(rows.scalar_subquery()), ARRAY(BigInteger)))

    def each(self, parameter: str) -> TextClause:
        source = text(f"json_array_elements_text(CAST(CAST(:{parameter} AS TEXT) AS JSON)) AS each_one (value)")
        return source.bindparams(bindparam(parameter, type_=JSON_LIST))

    def records(self, parameter: str, *columns: Column[Any]) -> TableValuedAlias:
        rows = func.json_to_recordset(cast(cast(bindparam(parameter, type_=JSON_LIST), Text), JSON))
        return rows.table_valued(*(column(one.name, one.type) for one in columns)).render_derived(with_types=True)

    def insert_both(self, first: Insert, second: Callable[[Any], Insert]) -> Any:
        inserted = first.returning(first.table.c.id).cte("inserted")
        return select(inserted.c.id).add_cte(second(select(inserted.c.id).scalar_subquery()).cte("also"))

    # --- Connecting

    def engine_options(self) -> dict[str, Any]:
        return {**super().engine_options(), "client_encoding": "utf8"}

    def equip(self, engine: Engine) -> None:
        if engine.dialect.driver.startswith("psycopg"):
            event.listen(engine, "do_connect", _fit_options)

    def adopt(self, engine: Engine) -> None:
        super().adopt(engine)
        hook = _never_prepare if self.pool_mode == "transaction" else _never_prepare_behind_pooler
        if engine.dialect.driver == "psycopg" and not event.contains(engine, "connect", hook):
            event.listen(engine, "connect", hook)

    def set_up(self, conn: BareConnection) -> None:
        super().set_up(conn)
        if self.pool_mode is None:
            conn.pooled = _has_pooler(conn.raw)
        if conn.direct:
            conn.raw.prepare_threshold = None if conn.pooled else 1
            conn.command_options = {"prepare": False}
            if conn.raw.info.encoding != "utf-8":  # The application's Engine may have chosen another.
                conn.command("SET client_encoding = 'UTF8'")
        if not conn.raw.info.parameter_status("application_name"):  # Poolers keep this setting for each client.
            conn.execute(select(func.set_config("application_name", process_name(), False)))
        if not conn.pooled:
            conn.command(_SET_SESSION)

    def look_past_pooler(self, conn: BareConnection, on_another: Callable[..., Any]) -> None:
        if conn.pooled and conn.direct and self.pool_mode is None and _keeps_its_session(conn, on_another):
            conn.pooled = False
            conn.command(_SET_SESSION)

    def direct_compiler(self, engine: Engine) -> Compiler:
        return type(engine.dialect)(paramstyle="numeric_dollar")  # type: ignore[call-arg]

    def direct_cursor(self, raw: Any) -> Any:
        import psycopg

        return psycopg.RawCursor(raw)

    def begin(self, conn: BareConnection) -> None:
        conn.command(_POOLED_BEGIN if conn.pooled else "BEGIN")

    def unfitness(self, conn: BareConnection) -> str | None:
        encoding = conn.scalar(select(func.current_setting("server_encoding")))
        if encoding != "UTF8":
            return f"the database's encoding is {encoding}: create it with ENCODING 'UTF8'"
        return super().unfitness(conn)

    def connection_limits(self, conn: BareConnection) -> list[tuple[int, int]]:
        return [(limit, used) for limit, used in conn.execute(text(_CONNECTION_LIMITS))]

    def error_code(self, error: BaseException) -> object:
        return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)

    # --- Users' transactions

    def mark_session(self, pooled: PoolProxiedConnection, label: str) -> str:
        raw: Any = pooled.dbapi_connection
        # The name is the mark, since a pooler hides the pid. Its random end tells two uses of one label apart.
        given = raw.info.parameter_status("application_name") or "workhorse"
        first = "workhorse" if given.startswith("workhorse ") else plain_label(given)[:20]
        name = f"{first} " + f"{label} #{secrets.token_hex(4)}".lstrip()[len(first) + 1 - _LONGEST_NAME :]
        naming = f"SET LOCAL application_name = '{name}'"
        if hasattr(raw, "pgconn") and not raw.info.transaction_status:
            # This takes the place of psycopg's own BEGIN, so the name costs no round trip.
            raw.pgconn.exec_(f"{_begin_of(raw)}; {naming}".encode())
        else:
            with raw.cursor() as cursor:
                cursor.execute(naming)
        return name

    def end_session(self, conn: BareConnection, mark: str) -> None:
        conn.command("SET LOCAL ROLE NONE")  # A role that a connect hook has set may not end its user's sessions.
        ending = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = :mark"
        conn.execute(text(ending), {"mark": mark})

    def sees_latest_commits(self, conn: BareConnection) -> bool:
        return bool(conn.scalar(text("SHOW transaction_isolation")) == "read committed")

    def update_and_commit(self, raw: Any, update: str) -> bool:
        # Plain SQL has no RAISE, so a division by zero keeps the COMMIT from running.
        both = f"WITH owned AS ({update} RETURNING 1) SELECT 1 / count(*) FROM owned; COMMIT"
        return self.succeeds(lambda: raw.execute(both, prepare=False), unless="22012")

    def mark_transaction(self, raw: Any) -> object:
        return raw.info.transaction_status  # It is 0 outside a transaction. A procedure cannot commit within one.

    def has_lasted(self, raw: Any, mark: object) -> bool:
        return bool(raw.info.transaction_status or not mark)

    # --- Presence

    def hold_presence(self, conn: BareConnection, token: int) -> bool:
        return not conn.pooled and conn.scalar(select(func.pg_try_advisory_lock(literal(token, BigInteger))))

    def is_present(self, conn: BareConnection, token: int) -> bool:
        return not conn.scalar(select(func.pg_try_advisory_xact_lock_shared(literal(token, BigInteger))))


def _array(values: Any) -> str:
    if values and isinstance(values[0], str):
        return "{" + ",".join(['"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"' for value in values]) + "}"
    return "{" + msgspec.json.encode(values)[1:-1].decode() + "}"


def _fit_options(_dialect: object, _record: object, _arguments: object, options: dict[str, Any]) -> None:
    url_options.for_psycopg(options)
    options.setdefault("fallback_application_name", process_name())


def _begin_of(raw: Any) -> str:
    """Returns the BEGIN that psycopg would send on this connection."""
    words = ["BEGIN"]
    if raw.isolation_level is not None:
        words.append(f"ISOLATION LEVEL {raw.isolation_level.name.replace('_', ' ')}")
    if raw.read_only is not None:
        words.append("READ ONLY" if raw.read_only else "READ WRITE")
    if raw.deferrable is not None:
        words.append("DEFERRABLE" if raw.deferrable else "NOT DEFERRABLE")
    return " ".join(words)


def _has_pooler(raw: Any) -> bool:
    """Returns whether the pid in the handshake is made up, as a pooler's is."""
    with raw.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        pid = cursor.fetchone()[0]
    raw.rollback()
    return bool(pid != raw.info.backend_pid)


def _keeps_its_session(conn: BareConnection, on_another: Callable[..., Any]) -> bool:
    """Returns whether the pooler leaves an idle connection its session, as a notification to it proves."""

    def pid_of(one: BareConnection) -> Any:
        return one.scalar(select(func.pg_backend_pid()))

    pid, channel = pid_of(conn), f"workhorse_probe_{secrets.token_hex(8)}"
    if pid in (on_another(pid_of), on_another(pid_of)) or pid_of(conn) != pid:
        return False  # This shows most transaction poolers, with no wait and nothing left on their sessions.
    conn.command(f"LISTEN {channel}")
    on_another(lambda other: other.command(f"NOTIFY {channel}"))
    heard = [one.channel for one in conn.raw.notifies(timeout=_NOTIFICATION_WAIT, stop_after=1)]
    conn.command(f"UNLISTEN {channel}")
    return channel in heard and pid_of(conn) == pid


def _never_prepare_behind_pooler(raw: Any, record: object) -> None:
    if _has_pooler(raw):
        _never_prepare(raw, record)


def _never_prepare(raw: Any, _record: object) -> None:
    raw.prepare_threshold = None
