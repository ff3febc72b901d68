"""What the silence run plays on: a database of its own, `workhorse run`, a mail server, and an operator."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile

from sqlalchemy import NullPool, create_engine, make_url, text

from tests.support.project import Project
from tests.support.receivers import MailServer
from tests.support.servers import SERVERS
from tests.support.waiting import wait_for_state, wait_until
from workhorse import Workhorse
from workhorse.model.errors import DatabaseError

POOL_SIZE = 3
ACCOUNT, PASSWORD = "shop", "the-right-one"
_OPERATOR = "ops@example.com"

_SHOP = """
    import ctypes, os, pathlib, resource, time
    from sqlalchemy import text
    from sqlalchemy.exc import DBAPIError
    from workhorse import Workhorse, current_job

    app = Workhorse()
    app.queue("billing", max_wait=6)

    @app.job(retries=100)
    def sell(size: int = 10):
        try:
            current_job().session.execute(text("INSERT INTO sales VALUES (:note)"), {"note": os.urandom(size).hex()})
        except DBAPIError as error:  # This keeps the stored traceback short; see `full_disk`.
            raise RuntimeError(repr(error.orig)) from None

    @app.job
    def hang(writes: bool = False):
        writes and sell()
        time.sleep(600)

    @app.job(retries=100, retry_delay=lambda attempt, error: 1)
    def charge():
        if pathlib.Path("provider-is-down").exists():
            raise ConnectionError("the provider is down")

    @app.job
    def crash():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    @app.job(transaction=False)
    def order():
        time.sleep(0.5)
        sell.wait(sell.enqueue())
"""


def why_no_small_disk():
    """Returns why this process cannot mount a file system of its own, or None if it can."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            with _small_disk(folder):
                return None
        except (OSError, subprocess.CalledProcessError):
            return "it needs the right to mount a tmpfs, which root has on Linux outside most containers"


@contextlib.contextmanager
def _small_disk(folder):
    owner = os.stat(folder)
    options = f"size=48m,mode=700,uid={owner.st_uid},gid={owner.st_gid}"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "silence", folder], check=True, capture_output=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Stage(contextlib.ExitStack):
    def __init__(self, database, folder):
        super().__init__()
        self.database, self.folder = database, folder
        self.server = self.disk = self.supervisor = None

    def set_up(self, *, on_a_small_disk):
        self.url = self._create_database(on_a_small_disk)
        self.app = self.enter_context(contextlib.closing(Workhorse(self.url)))
        self.app.migrate()
        with self.app.engine.begin() as connection:
            connection.execute(text("CREATE TABLE sales (note TEXT)"))
        self.jobs = {
            "sell": self.app.job(lambda size=10: None, name="sell", retries=100),
            "hang": self.app.job(lambda writes=False: None, name="hang"),
            "charge": self.app.job(lambda: None, name="charge", retries=100),
            **{name: self.app.job(lambda: None, name=name) for name in ("crash", "order")},
        }
        self._mail = self.enter_context(MailServer())
        self.project = self.enter_context(Project(self.folder))
        settings = {"app": "shop:app", "database": self.url, "state_dir": str(self.folder / "state")}
        settings |= {"alert_to": self._mail.address(_OPERATOR), "pool_size": POOL_SIZE}
        # These only shorten the times after which something counts as a problem.
        settings |= {"dead_after": 3, "max_wait": 6, "polling_interval": 0.3}
        self.project.write("workhorse.toml", "".join(f"{key} = {json.dumps(one)}\n" for key, one in settings.items()))
        self.project.write("shop.py", _SHOP)
        self.start_worker()

    def _create_database(self, on_a_small_disk):
        """The account has no special rights, since an administrator is exempt from most limits."""
        if self.database == "sqlite":
            place = self.folder / "data"
            place.mkdir(parents=True)
            self._mount(place, on_a_small_disk)
            return f"sqlite:///{place}/jobs.db"
        self.server = server = self.enter_context(SERVERS[self.database]())
        self.callback(lambda: self.folder.joinpath("server.log").write_text(server.log()))
        self._admin = create_engine(server.create_database("admin"), poolclass=NullPool, isolation_level="AUTOCOMMIT")
        if self.database == "postgres":
            place = server.folder / "space"
            place.mkdir()
            shutil.chown(place, server.folder.stat().st_uid)
            self._mount(place, on_a_small_disk)
            self.as_admin(f"CREATE ROLE {ACCOUNT} LOGIN PASSWORD '{PASSWORD}'")
            self.as_admin(f"CREATE TABLESPACE small LOCATION '{place}'")
            self.as_admin(f"CREATE DATABASE shop OWNER {ACCOUNT} TABLESPACE small")
        else:
            server.create_database("shop")
            self._mount(server.folder / "data" / "shop", on_a_small_disk)
            self.as_admin(f"CREATE USER {ACCOUNT} IDENTIFIED BY '{PASSWORD}'")
            self.as_admin(f"GRANT ALL ON shop.* TO {ACCOUNT}")
        return make_url(server.url("shop")).set(username=ACCOUNT, password=PASSWORD).render_as_string(False)

    def _mount(self, place, is_wanted):
        if is_wanted:
            self.enter_context(_small_disk(place))
            self.disk = place

    def as_admin(self, statement):
        with self._admin.connect() as connection:
            result = connection.execute(text(statement))
            return result.scalars().all() if result.returns_rows else None

    def sessions(self):
        """The server's ids of the application's sessions."""
        if self.database == "postgres":
            return set(self.as_admin(f"SELECT pid FROM pg_stat_activity WHERE usename = '{ACCOUNT}'"))
        return set(self.as_admin(f"SELECT id FROM information_schema.processlist WHERE user = '{ACCOUNT}'"))

    def end_sessions(self, ids):
        for id in ids:
            with contextlib.suppress(Exception):  # It may have just left by itself.
                self.as_admin(f"SELECT pg_terminate_backend({id})" if self.database == "postgres" else f"KILL {id}")

    def start_worker(self):
        self.supervisor = self.project.start("run")
        wait_for_state(self.app, self.jobs["sell"].enqueue(), "succeeded")

    def stop_worker(self):
        self.supervisor.terminate()
        assert self.supervisor.wait(30) == 0

    def kinds(self):
        """The kinds of the problems that are no notices, worst first."""
        try:
            return [problem.kind for problem in self.app.problems() if problem.severity != "notice"]
        except DatabaseError:
            return ["unreachable"]

    def check(self):
        """Runs `check --alert`, as cron would. Returns the first problem, or else the error."""
        result = self.project.run("check", "--alert", "--json")
        problems = json.loads(result.stdout or "[]")
        if not problems and result.returncode:
            return {"kind": "unreachable", "summary": result.stderr, "cause": "", "remedy": ""}
        assert bool(result.returncode) == any(one["severity"] != "notice" for one in problems), result
        return problems[0] if result.returncode else None

    def follow(self, problem, beginning):
        """Types the command of the remedy that begins so."""
        (command,) = re.findall(rf"`workhorse ({beginning}[^`]*)`", problem["remedy"])
        result = self.project.run(*shlex.split(command))
        assert result.returncode == 0, (command, result.stderr)

    def subjects(self):
        return self._mail.subjects(_OPERATOR)

    def wait_for_mails(self, count, *, by_check, timeout):
        def have_come():
            if by_check and len(self.subjects()) < count:
                self.check()
                with contextlib.suppress(AssertionError):  # A pause between two checks, as each costs a second of CPU.
                    wait_until(lambda: len(self.subjects()) >= count, 3)
            return len(self.subjects()) >= count

        wait_until(have_come, timeout, f"mail number {count}")
