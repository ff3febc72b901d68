"""Workhorse's own connections, and the transactions on them: `read`, `write` and `run_on`.

They stand apart from the application's pool: they need other settings, and users' code may use that pool up.
"""

import random
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, Concatenate, ParamSpec, TypeVar, TypeVarTuple

import sqlalchemy
from sqlalchemy import URL, Engine, NullPool, create_engine, event
from sqlalchemy.exc import ArgumentError, DBAPIError, NoSuchModuleError

from workhorse.db import forks
from workhorse.db.connection import Connection, Statements
from workhorse.db.dialects import dialect_for
from workhorse.db.group_commit import GroupCommit
from workhorse.db.idle import Idle, ShrinkingPool, kept
from workhorse.db.lent import lent
from workhorse.db.reply_timeout import ReplyTimeout
from workhorse.host import private_names
from workhorse.model.errors import DatabaseError, InvalidInput, SchemaError, WorkhorseError
from workhorse.model.text import Secrets, storable

P = ParamSpec("P")
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# A transaction is repeated for this many seconds while others hold what it needs.
PATIENCE = 30.0


class Contention(DatabaseError):
    """Others held a lock for longer than the caller would wait."""


class ReadOnly(DatabaseError):
    """The connection leads to a server, or has a session, that takes no writes."""


class Duplicate(DatabaseError):
    """A row with that key exists."""


class Database(forks.ForkAware):
    def __init__(self, source: str | URL | Engine) -> None:
        engine = getattr(source, "sync_engine", source)
        if isinstance(engine, Engine) and engine.dialect.is_async:
            raise InvalidInput("an AsyncEngine works only on its own event loop: give Workhorse its .url instead")
        if not isinstance(source, str | URL | Engine):
            raise InvalidInput(f"the database must be a URL or an Engine, not {type(source).__name__}")
        self.sql = dialect_for(source.url if isinstance(source, Engine) else source)
        self.url = self.sql.url
        self._given = source if isinstance(source, Engine) else None
        self._inherited: list[Idle[Connection]] = []
        self._start_afresh()
        forks.watch(self)

    def _start_afresh(self) -> None:
        self._idle: Idle[Connection] = Idle(Connection.close)
        self._reply_timeout = ReplyTimeout(self.distrust_connections)
        self.group_commit = GroupCommit()

    def __str__(self) -> str:
        """Names the database without its password."""
        url = self.url
        if self.sql.single_writer:
            return url.database or ""
        user, port = f"{url.username}@" if url.username else "", f":{url.port}" if url.port else ""
        return f"{user}{url.host or 'localhost'}{port}/{url.database or url.query.get('service_name', '')}"

    def is_at(self, url: str | URL) -> bool:
        try:
            return dialect_for(url).identity == self.sql.identity
        except InvalidInput:
            return False

    @cached_property
    def password(self) -> str | None:
        return self.url.password or next(iter(self.url.normalized_query.get("password", ())), None)

    @cached_property
    def engine(self) -> Engine:
        """The application's engine, or one made from the URL. Users' sessions come from it."""
        try:
            # The pool has no limit: the number of threads bounds it.
            engine = self._given or create_engine(
                self.url, poolclass=ShrinkingPool, pool_size=0, **self.sql.engine_options()
            )
        except (ImportError, NoSuchModuleError):
            default = self.url.get_driver_name() == self.sql.driver.partition("+")[2]
            advice = self.sql.install_hint if default else f"install it, or write {self.sql.driver}://"
            raise InvalidInput(f"the driver for {self.url.drivername} is not installed: {advice}") from None
        except (ArgumentError, TypeError, ValueError) as error:
            raise InvalidInput(f"an option in the URL of {self} is wrong: {self._one_line(error)}") from None
        if not self._given:
            self.sql.equip(engine)
        self.sql.adopt(engine)
        return engine

    @cached_property
    def _own_engine(self) -> Engine:
        # A copy of the pool connects as the application does: same arguments, same event hooks.
        source = self.engine.pool.recreate()
        event.listen(source, "connect", lambda raw, _: self._reply_timeout.has_logged_in(raw), insert=True)

        def connect() -> Any:
            proxy = source.connect()
            raw = proxy.dbapi_connection
            proxy.detach()
            self.sql.before_first_use(raw)
            return raw

        engine = create_engine(
            self.url,
            creator=connect,
            poolclass=NullPool,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            enable_from_linting=False,
        )
        private_names.hide_statements(engine)
        return engine

    @cached_property
    def statements(self) -> Statements:
        return Statements(self.sql, self._own_engine)

    @cached_property
    def errors(self) -> tuple[type[Exception], ...]:
        return DBAPIError, self._own_engine.dialect.loaded_dbapi.Error

    @cached_property
    def _is_direct(self) -> bool:
        return self.engine.dialect.driver in self.sql.direct_drivers

    def borrow(self, connection: sqlalchemy.Connection, *, past_its_hooks: bool = False) -> Connection:
        """Wraps a connection of the application's, so that statements can be sent in its transaction."""
        return Connection(connection, self.statements, direct=past_its_hooks and self._is_direct)

    def adopt(self, raw: Any) -> Connection:
        """Like `borrow`, for a driver's connection that belongs to another library."""
        conn = self.borrow(lent(raw, self.statements.engine), past_its_hooks=True)
        conn.raw, conn.in_wal = raw, True
        return conn

    def connect(self) -> Connection:
        """Opens a connection for the caller to keep. Unless it is `pooled`, it can hold a presence lock or LISTEN."""
        return self._prepared(self._open(), lambda conn: self.sql.look_past_pooler(conn, self.read))

    def _open(self) -> Connection:
        engine = self._own_engine
        try:
            with self.sql.connecting(), self._reply_timeout.opening(self.sql):
                connection = engine.connect()
        except InvalidInput:
            raise
        except Exception as error:  # Drivers also raise TypeError and the like for a bad option in the URL.
            if self.sql.is_contention(getattr(error, "orig", error)):
                raise self.translated(error) from None
            raise DatabaseError(f"cannot connect to {self}: {self._one_line(error)}") from None
        kept.add(connection.connection)
        conn = Connection(connection, self.statements, direct=self._is_direct)
        forks.keep_from_children(self.sql.socket_of(conn.raw))
        return self._prepared(conn, self.sql.set_up)

    def _prepared(self, conn: Connection, prepare: Callable[[Connection], None]) -> Connection:
        self._reply_timeout.add(conn)
        try:
            prepare(conn)
        except BaseException as error:
            conn.close()
            raise self.translated(error) if isinstance(error, self.errors) else error from None
        finally:
            self._reply_timeout.discard(conn)
        return conn

    def read(self, work: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `work` with a connection, outside a transaction."""
        return self._repeat(lambda conn: self.run_on(conn, lambda conn: work(conn, *args, **kwargs)), PATIENCE)

    def write(
        self, work: Callable[[Connection, *Ts], T], /, *args: *Ts, patience: float = PATIENCE, atomic: bool = True
    ) -> T:
        """Calls `work` in one transaction. Without `atomic`, each of its statements commits by itself.

        While others hold what it needs, it is called again for `patience` seconds.
        """

        def run(conn: Connection) -> T:
            result = self.run_on(conn, lambda conn: work(conn, *args), atomic=atomic)
            self.sql.after_write(conn)
            return result

        return self._repeat(run, patience)

    def _repeat(self, run: Callable[[Connection], T], patience: float) -> T:
        """Calls `run` with an idle connection: again after contention, and once more after a failover."""
        give_up_at, has_reconnected = None, False
        while True:
            conn = None
            try:
                conn = self._take()
                return run(conn)
            except Contention:
                give_up_at = give_up_at or time.monotonic() + patience
                if time.monotonic() >= give_up_at:
                    raise
                time.sleep(random.uniform(0, 0.004))
            except ReadOnly:
                if has_reconnected:
                    raise
                has_reconnected = True
            except WorkhorseError:
                raise
            except BaseException:
                if conn:  # A signal handler may have raised in mid-reply, and the next user would read the rest.
                    conn.close()
                raise
            finally:
                if conn and not conn.closed:
                    self._idle.put(conn)

    def run_on(self, conn: Connection, work: Callable[[Connection], T], *, atomic: bool = False) -> T:
        """Calls `work` once, on a connection that the caller keeps."""
        conn.statements_sent += 1
        self._reply_timeout.add(conn)
        try:
            if not (atomic or conn.pooled):
                return work(conn)
            self.sql.begin(conn)
            result = work(conn)
            self.sql.end(conn, "COMMIT")
        except BaseException as error:
            self._roll_back(conn, error)
            if not isinstance(error, self.errors):
                raise
            if isinstance(translated := self.translated(error), ReadOnly):
                conn.close()  # After a failover, only a new connection leads to the new primary.
                self.distrust_connections()
            raise translated from None
        finally:
            self._reply_timeout.discard(conn)
            self.sql.transaction_is_over(conn.raw)
        return result

    def _roll_back(self, conn: Connection, error: BaseException) -> None:
        try:
            if not (isinstance(error, Exception) or self.sql.single_writer) or conn.sqlalchemy.invalidated:
                raise error  # It was interrupted in mid-reply or cut off, so its state is unknown.
            if not self.sql.single_writer or self.sql.holds_write_lock(conn.raw):
                self.sql.end(conn, "ROLLBACK")
        except BaseException:
            conn.close()

    def translated(self, error: Exception) -> DatabaseError:
        cause = getattr(error, "orig", None) or error
        if self.sql.is_contention(cause):
            return Contention(f"{self} is busy: {self._one_line(cause)}{self.sql.contention_cause}")
        code = self.sql.error_code(cause)
        if code in self.sql.duplicate_codes:
            return Duplicate(f"{self}: {self._one_line(cause)}")
        if code in self.sql.read_only_codes:
            return ReadOnly(f"{self}: {self._one_line(cause)}")
        if code == self.sql.missing_table_code:
            return SchemaError(f"a Workhorse table is missing in {self}: run `workhorse db upgrade`")
        return DatabaseError(f"{self}: {self._one_line(cause)}")

    def _one_line(self, error: BaseException) -> str:
        lines = str(getattr(error, "orig", None) or error).strip().splitlines() or [type(error).__name__]
        return storable(Secrets(password=self.password).hide(self.sql.gist(lines)), 400)

    def _take(self) -> Connection:
        while conn := self._idle.take():
            if not self.sql.was_closed(conn.raw, self._own_engine):
                return conn
            conn.close()
        return self._open()

    def distrust_connections(self) -> None:
        """Replaces the idle connections after one has broken, since the others have likely broken too."""
        self._idle.close_all()
        private_names.distrust_pool(self.engine.pool)

    def close(self) -> None:
        """Closes the idle connections. The next use connects again."""
        self._idle.close_all()
        if not self._given and "engine" in vars(self):
            self.engine.dispose()

    def before_fork(self) -> None:
        self._idle.close_all()

    def after_fork_in_child(self) -> None:
        # The parent's connections are kept, since collecting one would close it for the parent too.
        self._inherited.append(self._idle)
        self._start_afresh()
        if "engine" in vars(self):
            self.engine.dispose(close=False)
