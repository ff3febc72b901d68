"""How each database is told to change its tables without holding up those who use them."""

import itertools
from typing import Any

from sqlalchemy import Column, Index, Inspector, Table, text
from sqlalchemy.engine import Dialect as Compiler
from sqlalchemy.schema import CreateColumn, CreateIndex, CreateTable

from workhorse.db.connection import Connection
from workhorse.tables.schema import jobs, queue_locks

_POSTGRES_LOCK = int.from_bytes(b"workhors")  # It is larger than any key of a worker's presence lock.
_TRIES_PER_WAIT = 20


class Ddl:
    """Spells and sends DDL. As it stands, it suits SQLite, where one transaction holds the whole upgrade."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler

    def spelled(self, element: Any) -> str:
        return str(element.compile(dialect=self.compiler)).strip()

    def add_table(self, table: Table) -> list[str]:
        return [self.spelled(CreateTable(table))]

    def add_column(self, column: Column[Any]) -> list[str]:
        return [f"ALTER TABLE {column.table.name} ADD {self.spelled(CreateColumn(column))}"]

    def add_index(self, index: Index, *, in_use: bool) -> list[str]:
        """With `in_use`, others may be writing to its table."""
        create, where = self.spelled(CreateIndex(index)), index.info.get(self.compiler.name)
        return [f"{create} WHERE {where}" if where else create]

    def table_options(self) -> list[str]:
        """Returns the statements that follow the creation of the tables."""
        return []

    def for_a_script(self, statements: list[str]) -> list[str]:
        """Adds what keeps their waits for locks short when someone else sends them."""
        return statements

    def columns(self, conn: Connection, inspector: Inspector, table: Table) -> set[str]:
        return {column["name"] for column in inspector.get_columns(table.name)}

    def usable_indexes(self, conn: Connection, inspector: Inspector, table: Table) -> set[str | None]:
        return {index["name"] for index in inspector.get_indexes(table.name)}

    def prepare(self, conn: Connection) -> None:
        """Lifts the time limit of a connection that serves the upgrade alone."""

    def try_lock(self, conn: Connection) -> bool:
        """Tries to shut out other hosts' upgrades until this connection closes. Returns False if one is running."""
        return True

    def send(self, conn: Connection, statement: str, try_number: int) -> None:
        conn.command(statement)


class PostgresDdl(Ddl):
    def add_index(self, index: Index, *, in_use: bool) -> list[str]:
        (create,) = super().add_index(index, in_use=in_use)
        if not in_use:
            return [create]
        # An interrupted build leaves an invalid index of this name behind.
        return [f"DROP INDEX CONCURRENTLY IF EXISTS {index.name}", create.replace("INDEX", "INDEX CONCURRENTLY", 1)]

    def table_options(self) -> list[str]:
        # By default, dead rows pile up at the front of the queue in proportion to the whole history.
        options = "autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000"
        return [f"ALTER TABLE {jobs.name} SET ({options})"]

    def for_a_script(self, statements: list[str]) -> list[str]:
        script = []
        for is_concurrent, group in itertools.groupby(statements, _is_concurrent):
            script += [f"SET lock_timeout = '{0 if is_concurrent else 1}s'", *group]
        return script

    def usable_indexes(self, conn: Connection, inspector: Inspector, table: Table) -> set[str | None]:
        query = text(
            "SELECT relname FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid"
            " WHERE indrelid = to_regclass(:name) AND indisvalid"
        )
        return set(conn.execute(query, {"name": table.name}).scalars())

    def prepare(self, conn: Connection) -> None:
        if not conn.pooled:  # A concurrent build waits for older transactions, and holds up no one meanwhile.
            conn.command("SET statement_timeout = 0; SET lock_timeout = 0")

    def try_lock(self, conn: Connection) -> bool:
        if not conn.pooled:
            return bool(conn.scalar(text(f"SELECT pg_try_advisory_lock({_POSTGRES_LOCK})")))
        conn.sql.begin(conn)  # Behind a pooler, only an open transaction can hold a lock.
        is_ours = bool(conn.scalar(text(f"SELECT pg_try_advisory_xact_lock({_POSTGRES_LOCK})")))
        conn.command("SET LOCAL idle_in_transaction_session_timeout = 0" if is_ours else "ROLLBACK")
        return is_ours

    def send(self, conn: Connection, statement: str, try_number: int) -> None:
        # The statements of one message form a transaction.
        conn.command(statement if _is_concurrent(statement) else f"SET LOCAL lock_timeout = '100ms'; {statement}")


def _is_concurrent(statement: str) -> bool:
    return " INDEX CONCURRENTLY " in statement


class MySQLDdl(Ddl):
    def add_table(self, table: Table) -> list[str]:
        return [f"{create}ENGINE=InnoDB CHARSET=utf8mb4" for create in super().add_table(table)]

    def add_index(self, index: Index, *, in_use: bool) -> list[str]:
        (create,) = super().add_index(index, in_use=in_use)
        return [f"{create} ALGORITHM=INPLACE LOCK=NONE" if in_use else create]

    def for_a_script(self, statements: list[str]) -> list[str]:
        return ["SET SESSION lock_wait_timeout = 1", *statements]

    def try_lock(self, conn: Connection) -> bool:
        return bool(conn.scalar(text("SELECT GET_LOCK(CONCAT('workhorse-upgrade-', CRC32(DATABASE())), 0)")))

    def send(self, conn: Connection, statement: str, try_number: int) -> None:
        # While DDL waits for a table's lock, all who use the table wait behind it, and MySQL waits at least a second.
        # MariaDB can refuse at once instead, but might then never get a busy table, so it waits now and then. An index
        # always waits: it needs the lock again at its end, where a refusal would waste the build.
        is_mariadb = getattr(conn.sqlalchemy.dialect, "is_mariadb", False)
        waits = not is_mariadb or try_number % _TRIES_PER_WAIT == 0 or " INDEX " in statement
        conn.command(f"SET SESSION lock_wait_timeout = {int(waits)}")
        conn.command(statement)


class OracleDdl(Ddl):
    """Oracle's DDL fails at once on a busy table. ONLINE indexes are left out, as only one edition has them."""

    # It takes no lock against other hosts, since DBMS_LOCK needs a grant that an owner of tables may lack.

    def table_options(self) -> list[str]:
        # Each transaction that locks a row needs room in its block, and these blocks hold hundreds of rows.
        return [f"ALTER TABLE {queue_locks.name} PCTFREE 50 INITRANS 16"]

    def columns(self, conn: Connection, inspector: Inspector, table: Table) -> set[str]:
        names = conn.execute(text(f"SELECT * FROM {table.name} WHERE 1 = 0")).keys()
        return {name.lower() for name in names}

    def prepare(self, conn: Connection) -> None:
        conn.raw.call_timeout = 0


def ddl_for(compiler: Compiler) -> Ddl:
    kinds = {"sqlite": Ddl, "postgresql": PostgresDdl, "mysql": MySQLDdl, "mariadb": MySQLDdl, "oracle": OracleDdl}
    return kinds[compiler.name](compiler)
