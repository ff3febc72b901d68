"""How a dialect opens, sets up and ends Workhorse's own connections. The defaults suit a server behind a socket."""

import contextlib
import os
import select
import socket
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import sqlalchemy
from sqlalchemy import URL, Engine, event
from sqlalchemy.engine import Dialect as Compiler

from workhorse.db.bare_connection import BareConnection
from workhorse.model.errors import InvalidInput

# Seconds
CONNECT_TIMEOUT = 3
NETWORK_TIMEOUT = 20


class Connecting:
    kind: ClassVar[Literal["sqlite", "mysql", "postgres", "oracle"]]
    title: ClassVar[str]
    is_mariadb = False
    driver: ClassVar[str]
    install_hint: ClassVar[str]
    default_port: ClassVar[int | None] = None
    oldest_version: tuple[int, ...]
    # The cursors of these drivers take our statements directly.
    direct_drivers: ClassVar[tuple[str, ...]] = ()
    # The first write of a transaction shuts out all other writers.
    single_writer = False
    # The driver's default cursor has all rows of a result in memory once `execute` returns.
    buffers_results = False
    # All who use the database share this folder.
    side_folder: Path | None = None
    # This follows the text of an error of contention, where that would leave the reader guessing.
    contention_cause = ""
    # These are values of `error_code`. After contention, a transaction can simply be repeated.
    contention_codes: ClassVar[tuple[object, ...]]
    duplicate_codes: ClassVar[tuple[object, ...]] = ()
    read_only_codes: ClassVar[tuple[object, ...]] = ()
    missing_table_code: ClassVar[object]

    def __init__(self, url: URL) -> None:
        self.url = url
        self.pool_mode = url.query.get("pool_mode")  # If it is None, we find out whether there is a pooler.
        if self.pool_mode not in (None, "session", "transaction"):
            raise InvalidInput(f"pool_mode={self.pool_mode} in the database URL is unknown: use session or transaction")

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """A value that is equal for two URLs of one database, whatever their driver or user."""
        url = self.url
        host = "localhost" if url.host in (None, "127.0.0.1", "::1") else str(url.host).lower()
        return self.title, host, url.port or self.default_port, url.database or url.query.get("service_name")

    def engine_options(self) -> dict[str, Any]:
        """Returns the arguments of an Engine that we make from a URL."""
        return {"connect_args": {} if "connect_timeout" in self.url.query else {"connect_timeout": CONNECT_TIMEOUT}}

    def equip(self, engine: Engine) -> None:
        """Fits the options of an Engine that we made to its driver, and names its connections after this process."""

    def adopt(self, engine: Engine) -> None:
        """Prepares the Engine that users' sessions come from, be it ours or the application's."""
        if self.pool_mode:
            event.listen(engine, "do_connect", _drop_pool_mode)

    def connecting(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a call that may open a connection, to bound its time where the driver does not."""
        return contextlib.nullcontext()

    def before_first_use(self, raw: Any) -> None:
        """Prepares a new connection before SQLAlchemy reads its settings."""

    def set_up(self, conn: BareConnection) -> None:
        """Gives a new connection its settings."""
        conn.pooled = self.pool_mode == "transaction"
        if (descriptor := self.socket_of(conn.raw)) is not None:
            _notice_dead_peer(descriptor)

    def look_past_pooler(self, conn: BareConnection, on_another: Callable[..., Any]) -> None:
        """Clears `conn.pooled` if the connection proves to keep its session on the server."""

    def direct_compiler(self, engine: Engine) -> Compiler:
        return engine.dialect

    def direct_cursor(self, raw: Any) -> Any:
        return raw.cursor()

    def socket_of(self, raw: Any) -> int | None:
        return int(raw.fileno()) if hasattr(raw, "fileno") else None

    def was_closed(self, raw: Any, engine: Engine) -> bool:
        """Returns whether the server has ended this idle connection: for no other reason would it send anything."""
        try:
            if (descriptor := self.socket_of(raw)) is None:
                return not engine.dialect.do_ping(raw)
        except Exception:
            return True
        waiting = select.poll()
        waiting.register(descriptor, select.POLLIN)
        return bool(waiting.poll(0))

    def cut(self, raw: Any) -> None:
        """Shuts the connection's socket, so that whoever waits for a reply gets an error. Any thread may call this."""
        with contextlib.suppress(Exception):  # It may have been closed meanwhile.
            if (descriptor := self.socket_of(raw)) is not None:
                with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
                    copy.shutdown(socket.SHUT_RDWR)

    def begin(self, conn: BareConnection) -> None:
        conn.command("BEGIN")

    def end(self, conn: BareConnection, how: Literal["COMMIT", "ROLLBACK"]) -> None:
        conn.command(how)

    def transaction_is_over(self, raw: Any) -> None:
        """Frees what the transaction took within this process, however it ended."""

    def after_write(self, conn: BareConnection | None = None) -> None:
        """Does the upkeep that follows a commit."""

    @abstractmethod
    def error_code(self, error: BaseException) -> object: ...

    def gist(self, lines: list[str]) -> str:
        """Returns what matters of the lines of a driver's error."""
        return lines[0]

    def is_contention(self, error: BaseException) -> bool:
        return self.error_code(error) in self.contention_codes

    def succeeds(self, call: Callable[[], object], *, unless: object) -> bool:
        """Makes the call, and returns False if it failed with the code `unless`. Any other error is raised."""
        try:
            call()
        except Exception as error:
            if self.error_code(error) != unless:
                raise
            return False
        return True

    def connection_limits(self, conn: BareConnection) -> list[tuple[int, int]]:
        """Returns each limit on our connections that the server shows to any user, with how many count against it."""
        return []

    def check_exists(self, *, create: bool) -> None:
        """Raises where connecting would create a database that the caller only wants to look at."""

    def files(self) -> Mapping[str, object]:
        """Returns which file is at each of the database's paths, if they are on this host."""
        return {}

    def has_table(self, connection: sqlalchemy.Connection, name: str) -> bool:
        return connection.dialect.has_table(connection, name)

    def unfitness(self, conn: BareConnection) -> str | None:
        """Returns why this server cannot keep the guarantees and what to do about it, or None if it can."""
        version = conn.sqlalchemy.dialect.server_version_info or ()
        if version[:3] < self.oldest_version:
            shown = [".".join(map(str, numbers[:3])) for numbers in (version, self.oldest_version)]
            return f"{self.title} {shown[0]} is too old: upgrade to {shown[1]} or later"
        return None


def process_name() -> str:
    """Returns what servers show for our connections. The host's name is cut to fit their limits."""
    return f"workhorse {socket.gethostname()[:30]}:{os.getpid()}"


def _drop_pool_mode(_dialect: object, _record: object, _arguments: object, options: dict[str, Any]) -> None:
    options.pop("pool_mode", None)


def _notice_dead_peer(descriptor: int) -> None:
    """Turns on TCP's keep-alives, without which a connection across a broken network waits for hours."""
    peer = socket.socket(fileno=descriptor)
    try:
        if peer.family in (socket.AF_INET, socket.AF_INET6):
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            wanted = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": NETWORK_TIMEOUT * 1000}
            for name, value in wanted.items():
                if hasattr(socket, name):
                    peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    finally:
        peer.detach()
