"""Which statements bring a database up to date."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Column, Table, func, insert, inspect, select, union_all, update

from workhorse.db.connection import Connection
from workhorse.db.dialects.base import Dialect
from workhorse.model.errors import InvalidInput, SchemaError
from workhorse.tables import first_format, steps
from workhorse.tables.ddl import Ddl, ddl_for
from workhorse.tables.schema import LOCK_COUNT, VERSION, const, jobs, meta, queue_locks
from workhorse.tables.steps import Step


def stored_revision(conn: Connection) -> int | None:
    """Returns None if there are no tables yet. Raises if this code may not use the server or its tables."""
    if cause := conn.sql.unfitness(conn):
        raise SchemaError(cause)
    if not conn.sqlalchemy.dialect.has_table(conn.sqlalchemy, meta.name):
        return None
    query = select(meta.c.name, meta.c.amount).where(meta.c.name.in_(["version", "revision"]))
    stored: dict[str, int] = {row.name: row.amount for row in conn.execute(query)}
    if "version" not in stored:
        return None
    if not 1 <= stored["version"] <= VERSION:
        raise SchemaError(
            f"the tables have format {stored['version']}, but this Workhorse reads up to format {VERSION}: "
            "install the version that the other users of this database run"
        )
    return stored.get("revision", 0)


def pending(conn: Connection) -> list[str]:
    """Returns the statements that this database still needs.

    It looks at the tables themselves and not at their revision, so an upgrade goes on wherever it was interrupted.
    """
    revision, ddl = stored_revision(conn), ddl_for(conn.sqlalchemy.dialect)
    missing = list(_missing(conn, ddl))
    statements = _additions(ddl, missing, in_use=revision is not None)
    if revision is None or {jobs, queue_locks} & set(missing) or _lacks_locks(conn):
        statements += _first_rows(ddl, conn.sql)
    if revision is None or revision < steps.revision():
        statements += _stamps(ddl, conn.sql, revision)
    return statements


def script(sql: Dialect, since: int | None) -> str:
    """Returns the statements for an empty database, or for tables of the revision `since`. It needs no driver."""
    if since is not None and not 0 <= since <= steps.revision():
        raise InvalidInput(f"there is no revision {since}: this Workhorse knows 0 to {steps.revision()}")
    ddl = ddl_for(sql.url.get_dialect()())
    statements = _additions(ddl, steps.after(since), in_use=since is not None)
    if since is None:
        statements += _first_rows(ddl, sql)
    else:
        statements = ddl.for_a_script(statements)
    return "".join(f"{statement};\n\n" for statement in [*statements, *_stamps(ddl, sql, since)])


def _missing(conn: Connection, ddl: Ddl) -> Iterator[Step]:
    inspector = inspect(conn.sqlalchemy)
    for step in steps.after(None):
        table = step if isinstance(step, Table) else step.table
        assert isinstance(table, Table)
        if not inspector.has_table(table.name):
            yield step
        elif step is not table:
            look = ddl.columns if isinstance(step, Column) else ddl.usable_indexes
            if step.name not in look(conn, inspector, table):
                yield step


def _additions(ddl: Ddl, missing: list[Step], *, in_use: bool) -> list[str]:
    new_tables, statements = {step for step in missing if isinstance(step, Table)}, []
    for step in missing:
        if isinstance(step, Table):
            statements += ddl.add_table(step)
        elif not isinstance(step, Column):
            statements += ddl.add_index(step, in_use=in_use and step.table not in new_tables)
        elif step.table not in new_tables:  # A new table comes with all its columns.
            statements += ddl.add_column(step)
    return statements


def _lacks_locks(conn: Connection) -> bool:
    return bool(conn.scalar(select(func.count()).select_from(queue_locks)) < LOCK_COUNT)


def _first_rows(ddl: Ddl, sql: Dialect) -> list[str]:
    """Returns the statements that add the fixed rows. Three lists of 16 numbers give the 4,096 queue locks' ids."""
    a, b, c = (union_all(*(select(const(n).label("n")) for n in range(16))).subquery(name) for name in "abc")
    number = a.c.n * const(256) + b.c.n * const(16) + c.c.n
    always = const(1) == const(1)  # Oracle takes no truth value for a join's condition.
    numbers = a.join(b, always).join(c, always).outerjoin(queue_locks, queue_locks.c.id == number)
    absent = select(number).select_from(numbers).where(queue_locks.c.id.is_(None))
    rows = [insert(queue_locks).from_select(["id"], absent), _note(sql, "queue_settings"), _note(sql, "alert_lease")]
    return [*ddl.table_options(), *map(ddl.spelled, rows)]


def _stamps(ddl: Ddl, sql: Dialect, since: int | None) -> list[str]:
    """These come last: the version says that the tables are there, and the revision that they are complete."""
    latest = steps.revision()
    # Without this row, a process of version 0.2 would set `version` back to 1, and so let version 0.1 in again.
    stamps = [_note(sql, "stays_newest")]
    if steps.may_hold_first_format(since):
        stamps += [first_format.owners_of_rules(), _raise("version", VERSION)]
    if since is None:
        stamps += [_default_retention(), _note(sql, "version", VERSION), _note(sql, "revision", latest)]
    else:
        stamps += [_note(sql, "revision", latest), _raise("revision", latest)]
    return list(map(ddl.spelled, stamps))


def _default_retention() -> Any:
    """Makes new tables keep finished jobs for 30 days.

    It adds nothing to tables that have a version already, since somebody may run the whole script on those.
    """
    is_old = select(meta.c.name).where(meta.c.name.in_([const("version"), const("keep_finished")])).exists()
    once = select(const("keep_finished"), const(30 * 86_400)).where(queue_locks.c.id == const(0), ~is_old)
    return insert(meta).from_select(["name", "amount"], once)


def _raise(name: str, amount: int) -> Any:
    return update(meta).where(meta.c.name == const(name), meta.c.amount < const(amount)).values(amount=const(amount))


def _note(sql: Dialect, name: str, amount: int = 0) -> Any:
    return sql.insert_if_absent(meta).inline().values(name=const(name), amount=const(amount), holder=sql.now)
