"""Throw-away real servers on loopback ports, in temporary folders, without TLS.

    with Postgres() as postgres:
        url = postgres.create_database("shop")

Each server runs under a keeper (this file, run as a script) that ends it and removes its folder
if the process that started it goes away. Drivers are imported late, so the keeper starts quickly
and a missing one is only a reason to skip.
"""

import contextlib
import glob
import importlib.util
import os
import pwd
import select
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HOST = "127.0.0.1"
USER = "workhorse"
PASSWORD = "s3cret-pw"
MAX_CONNECTIONS = 400
PATIENCE = 90  # seconds for a server to start or stop on a busy machine

# By kind of server. The archives have no name, so they go with this process however it ends.
_installed = {}


def reserve_port():
    """A bound socket that does not listen: on Linux it keeps a port for a listener that comes and goes."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((HOST, 0))
    port = reservation.getsockname()[1]
    if sys.platform != "linux":  # elsewhere it would lock the listener out too
        reservation.close()
    return reservation, port


def find_program(name):
    versions = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", *versions]))


def _unprivileged():
    """Popen's arguments for running a server: most of them refuse to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _make_folder(prefix):
    parent, account = Path(tempfile.gettempdir()), _unprivileged()
    if account and not all(path.stat().st_mode & stat.S_IXOTH for path in (parent, *parent.parents)):
        parent = Path("/tmp")  # the server's account could not reach root's private one
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    if account:
        os.chown(folder, account["user"], account["group"])
    return folder


class Server:
    """Subclasses give `_command()` and `_answers()`, and `_install()` if the folder needs contents."""

    programs = ()
    driver = None
    stop_signal = signal.SIGTERM
    crash_signal = signal.SIGKILL

    def __init__(self):
        self._reservation, self.port = reserve_port()
        self.folder = None
        self._keeper = None

    @classmethod
    def missing(cls):
        """Why this server cannot run here, or None."""
        for program in cls.programs:
            if not find_program(program):
                return f"{program} is not installed"
        if cls.driver and not importlib.util.find_spec(cls.driver):
            return f"the Python package {cls.driver} is not installed"
        return None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def start(self):
        """Return once it answers. After a stop it comes back on the same port, with the same data."""
        if self._keeper and self._keeper.poll() is None:
            return
        if reason := self.missing():
            raise RuntimeError(reason)
        if self.folder is None:
            self.folder = _make_folder(f"workhorse-{type(self).__name__.lower()}-")
            self._install_or_copy()
        self._keeper = self._launch(*self._command())
        deadline = time.monotonic() + PATIENCE
        while not self._answers():
            if self._keeper.poll() is not None or time.monotonic() > deadline:
                self.stop(crash=True)
                raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log()[-3000:]}")
            time.sleep(0.02)

    def stop(self, crash=False):
        """Return once it is gone. With `crash` it gets no chance to tidy up, and recovers when started."""
        keeper, self._keeper = self._keeper, None
        if keeper is None:
            return
        with keeper.stdin:
            with contextlib.suppress(BrokenPipeError):
                keeper.stdin.write(bytes([self.crash_signal if crash else self.stop_signal]))
            keeper.wait(PATIENCE)

    def close(self):
        """Stop for good and remove the data."""
        self.stop(crash=True)
        self._reservation.close()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder = None

    def log(self):
        return (self.folder / "server.log").read_text(errors="replace")

    def _install(self):
        pass

    def _install_or_copy(self):
        """Installing takes seconds, so later servers of a kind get a copy of the first one's untouched folder."""
        if packed := _installed.get(type(self)):
            packed.seek(0)
            subprocess.run(["tar", "-xpf", "-"], stdin=packed, cwd=self.folder, check=True)
        else:
            self._install()
            packed = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            subprocess.run(["tar", "-cf", "-", "."], stdout=packed, cwd=self.folder, check=True)
            _installed[type(self)] = packed

    def _launch(self, program, *arguments):
        keeper = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(int(self.crash_signal))]
        with open(self.folder / "server.log", "ab") as log:
            return subprocess.Popen(
                [*keeper, str(self.folder), find_program(program), *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,  # a signal to the tests' process group must leave it to tidy up
            )

    def _run(self, *command):
        keeper = self._launch(*command)
        with keeper.stdin:
            if keeper.wait(PATIENCE) != 0:
                raise RuntimeError(f"{command[0]} failed:\n{self.log()[-3000:]}")

    def _write(self, name, text):
        path = self.folder / name
        path.write_text(text)
        path.chmod(0o644)  # the server's account reads it, whatever the umask
        return path


class SqlServer(Server):
    scheme = None

    def url(self, name):
        return f"{self.scheme}://{USER}:{PASSWORD}@{HOST}:{self.port}/{name}"


def _connect_to_postgres(port):
    import psycopg

    return psycopg.connect(host=HOST, port=port, user=USER, password=PASSWORD, dbname="postgres", autocommit=True)


def _postgres_answers(port):
    import psycopg

    try:
        _connect_to_postgres(port).close()
    except psycopg.OperationalError:
        return False
    return True


class Postgres(SqlServer):
    programs = ("initdb", "postgres")
    driver = "psycopg"
    scheme = "postgresql+psycopg"
    stop_signal = signal.SIGINT  # TERM would wait for every client to leave
    crash_signal = signal.SIGQUIT  # no checkpoint; KILL would leave backends and shared memory behind

    def __init__(self, durable=False):
        super().__init__()
        self.durable = durable

    def create_database(self, name):
        self._execute(f'CREATE DATABASE "{name}"')
        return self.url(name)

    def copy_database(self, source, name):
        self._execute(f'CREATE DATABASE "{name}" TEMPLATE "{source}"')
        return self.url(name)

    def drop_database(self, name):
        self._execute(f'DROP DATABASE IF EXISTS "{name}" WITH (FORCE)')

    def _execute(self, statement):
        with _connect_to_postgres(self.port) as connection:
            connection.execute(statement)

    def _install(self):
        self._run(
            "initdb",
            f"--pgdata={self.folder / 'data'}",
            f"--username={USER}",
            f"--pwfile={self._write('password', PASSWORD)}",
            "--auth=password",  # SCRAM would take longer than the rest of a connection.
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        )

    def _command(self):
        # synchronous_commit stays on without fsync, so that a crash of the server alone loses no commit.
        quick = ["--fsync=off", "--full_page_writes=off"]
        return [
            "postgres",
            f"-D{self.folder / 'data'}",
            f"--listen_addresses={HOST}",
            f"--port={self.port}",
            "--unix_socket_directories=",
            "--ssl=off",
            f"--max_connections={MAX_CONNECTIONS}",
            *(["--shared_buffers=1GB"] if self.durable else quick),
        ]

    def _answers(self):
        return _postgres_answers(self.port)


class PgBouncer(SqlServer):
    """A pooler in front of every database of a running `Postgres`."""

    programs = ("pgbouncer", *Postgres.programs)
    driver = Postgres.driver
    scheme = Postgres.scheme

    def __init__(self, postgres, mode="transaction", round_robin=False):
        super().__init__()
        self.postgres, self.mode, self.round_robin = postgres, mode, round_robin

    def create_database(self, name):
        self.postgres.create_database(name)
        return self.url(name)

    def drop_database(self, name):
        self.postgres.drop_database(name)

    def _command(self):
        users = self._write("users.txt", f'"{USER}" "{PASSWORD}"\n')
        settings = [
            "[databases]",
            f"* = host={HOST} port={self.postgres.port}",
            "[pgbouncer]",
            f"listen_addr = {HOST}",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            f"pool_mode = {self.mode}",
            f"server_round_robin = {self.round_robin:d}",
            "auth_type = scram-sha-256",
            f"auth_file = {users}",
            f"max_client_conn = {MAX_CONNECTIONS}",
            "server_login_retry = 1",  # the default keeps clients out for 15 s after an outage
        ]
        return ["pgbouncer", str(self._write("pgbouncer.ini", "\n".join(settings) + "\n"))]

    def _answers(self):
        return _postgres_answers(self.port)


class MariaDB(SqlServer):
    """Its default character set is the built-in one (latin1 before 11.6), so tables must declare theirs."""

    programs = ("mariadb-install-db", "mariadbd")
    driver = "pymysql"
    scheme = "mysql+pymysql"
    quick = ("--debug-no-sync", "--innodb-log-file-size=32M")
    options = ("--skip-ssl",)

    def __init__(self, durable=False):
        super().__init__()
        self.durable = durable

    def create_database(self, name):
        with self._connect() as connection, connection.cursor() as cursor:
            cursor.execute(f"CREATE DATABASE `{name}`")
        return self.url(name)

    def copy_database(self, source, name):
        with self._connect() as connection, connection.cursor() as cursor:
            cursor.execute(f"CREATE DATABASE `{name}`")
            cursor.execute(f"SHOW TABLES FROM `{source}`")
            for (table,) in cursor.fetchall():
                cursor.execute(f"CREATE TABLE `{name}`.{table} LIKE `{source}`.{table}")
                cursor.execute(f"INSERT INTO `{name}`.{table} SELECT * FROM `{source}`.{table}")
        return self.url(name)

    def drop_database(self, name):
        import pymysql

        with self._connect() as connection, connection.cursor() as cursor:
            # An open transaction would hold the DROP back with its metadata locks.
            cursor.execute("SELECT id FROM information_schema.processlist WHERE db = %s", [name])
            for (session,) in cursor.fetchall():
                with contextlib.suppress(pymysql.MySQLError):  # it has just left by itself
                    cursor.execute(f"KILL {session}")
            cursor.execute("SET lock_wait_timeout = %s", [PATIENCE])
            cursor.execute(f"DROP DATABASE IF EXISTS `{name}`")

    def _connect(self):
        import pymysql

        return pymysql.connect(
            host=HOST, port=self.port, user=USER, password=PASSWORD, autocommit=True, ssl_disabled=True
        )

    def _storage_options(self, durable):
        # The log is still written at each commit, so that a crash of the server alone loses none.
        return [
            "--no-defaults",
            f"--datadir={self.folder / 'data'}",
            f"--tmpdir={self.folder / 'tmp'}",  # a starting server deletes the temporary tables it finds there
            "--skip-name-resolve",
            *(["--innodb-buffer-pool-size=1G"] if durable else ["--innodb-flush-log-at-trx-commit=2", *self.quick]),
        ]

    def _install(self):
        (self.folder / "tmp").mkdir()
        shutil.chown(self.folder / "tmp", self.folder.stat().st_uid)
        self._run(*self._installer())

    def _installer(self):
        return ["mariadb-install-db", *self._storage_options(durable=False), self._base(), "--skip-test-db"]

    def _base(self):
        """Where the server's own files are, which it does not find by itself if it was only unpacked."""
        return f"--basedir={Path(find_program(self.programs[-1])).resolve().parents[1]}"

    def _command(self):
        grants = (
            f"CREATE USER IF NOT EXISTS {USER}@'%' IDENTIFIED BY '{PASSWORD}';\n"
            f"GRANT ALL ON *.* TO {USER}@'%' WITH GRANT OPTION;\n"
        )
        return [
            self.programs[-1],
            *self._storage_options(self.durable),
            self._base(),
            f"--bind-address={HOST}",
            f"--port={self.port}",
            "--socket=mariadb.sock",  # relative, since a socket's path must be short
            *self.options,
            f"--max-connections={MAX_CONNECTIONS}",
            f"--init-file={self._write('grants.sql', grants)}",
        ]

    def _answers(self):
        import pymysql

        try:
            self._connect().close()
        except pymysql.OperationalError:
            return False
        return True


class MySQL(MariaDB):
    programs = ("mysqld",)
    quick = ("--sync-binlog=0", "--innodb-doublewrite=0", "--innodb-flush-method=nosync")
    options = ("--tls-version=", "--mysqlx=0", "--secure-file-priv=NULL")

    def _installer(self):
        return ["mysqld", *self._storage_options(durable=False), self._base(), "--initialize-insecure"]


# The two speak one dialect, so with this variable MySQL takes MariaDB's place in every test.
ON_MYSQL = "WORKHORSE_TEST_MYSQL" in os.environ
SERVERS = {"mariadb": MySQL if ON_MYSQL else MariaDB, "postgres": Postgres}


class Redis(Server):
    programs = ("redis-server",)
    driver = "redis"

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}/0"

    def _command(self):
        return [
            "redis-server",
            *("--bind", HOST, "--port", str(self.port), "--dir", str(self.folder)),
            *("--save", "", "--appendonly", "yes", "--appendfsync", "no"),
        ]

    def _answers(self):
        try:
            with socket.create_connection((HOST, self.port), timeout=5) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(16).startswith(b"+PONG")
        except OSError:
            return False


def _keep(owner, crash_signal, folder, *command):
    """Run a server and pass it the signals that arrive as bytes on stdin, for as long as `owner` lives."""
    server = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, start_new_session=True, **_unprivileged())
    # The end of stdin alone would not do: the owner's forked children keep the pipe open.
    while server.poll() is None and os.getppid() == int(owner):
        if select.select([0], [], [], 0.03)[0]:
            if not (order := os.read(0, 1)):
                break
            server.send_signal(order[0])
    if server.returncode is None:
        os.killpg(server.pid, int(crash_signal))  # the group, since installers start servers of their own
        server.wait()
        shutil.rmtree(folder, ignore_errors=True)
    return server.returncode


if __name__ == "__main__":
    sys.exit(_keep(*sys.argv[1:]))
