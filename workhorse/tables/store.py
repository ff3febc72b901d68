"""A database with Workhorse's tables, and the check at their first use that they are the ones this code needs."""

from sqlalchemy import URL, Engine

from workhorse.db.connection import Connection
from workhorse.db.database import Contention, Database
from workhorse.model.errors import DatabaseError, SchemaError
from workhorse.tables import steps
from workhorse.tables.plan import stored_revision
from workhorse.tables.upgrade import upgrade, upgrade_in_transaction


class Store(Database):
    def __init__(self, source: str | URL | Engine) -> None:
        super().__init__(source)
        self.is_checked = False
        self.other_urls: set[URL] = set()  # Those of callers' sessions that are known to lead here.

    def check(self, *, create: bool = False) -> None:
        """Raises unless the tables are there and up to date. Whoever is first to use them calls this."""
        if not self.is_checked:
            _check(self, create=create)
            self.is_checked = True


def _check(database: Database, *, create: bool) -> None:
    """Raises unless the tables will do. SQLite's are upgraded here, and with `create` also created."""
    database.sql.check_exists(create=create)
    revision, is_sqlite = database.read(stored_revision), database.sql.single_writer
    if _will_do(revision):
        return
    if revision is None and not (create and is_sqlite):
        raise SchemaError(f"{database} has no Workhorse tables: run `workhorse db upgrade` or app.migrate()")
    behind = f"the tables in {database} have revision {revision}, but this Workhorse needs {steps.revision()}"
    if not is_sqlite:
        raise SchemaError(f"{behind}: run `workhorse db upgrade`, or hand over `workhorse db sql --from {revision}`")
    try:
        upgrade(database)
    except DatabaseError as error:
        if revision is None or isinstance(error, Contention):
            raise
        raise SchemaError(f"{behind}: run `workhorse db upgrade` as a user who may write ({error})") from None


def tables_are_ready(conn: Connection) -> bool:
    return _will_do(stored_revision(conn))


def create_missing(conn: Connection) -> bool:
    """Creates or upgrades SQLite's tables within a caller's transaction. Returns whether it had to."""
    return not tables_are_ready(conn) and upgrade_in_transaction(conn)


def _will_do(revision: int | None) -> bool:
    return revision is not None and revision >= steps.revision()
