"""The pieces of SQL that databases write differently."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Index,
    Insert,
    Select,
    Table,
    TableValuedAlias,
    TextClause,
    bindparam,
    func,
    literal_column,
    select,
    tuple_,
)
from sqlalchemy.types import UserDefinedType

Pair = tuple[ColumnElement[int], ColumnElement[int]]
Query = TypeVar("Query", bound="Select[*tuple[Any, ...]]")


class ListType(UserDefinedType[Any]):
    """A parameter that carries a whole list, so that a statement's text does not depend on the list's length."""

    cache_ok = True

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self.convert = convert

    def bind_processor(self, dialect: Any) -> Any:
        return self.convert


JSON_LIST = ListType(lambda values: msgspec.json.encode(values).decode())


class Syntax:
    now_sql: ClassVar[str]
    clock: ColumnElement[int] | None = None  # A sandbox puts the test's time in the place of `now_sql`.
    # This is SQLAlchemy's `insert` for the database, which knows its ON CONFLICT.
    insert: ClassVar[Callable[[Table], Any]]
    # Rows are taken by UPDATE ... RETURNING, by SELECT ... LIMIT ... FOR UPDATE, or by reading ids and locking them.
    claims_by: Literal["returning", "locking", "reading"]
    # UPDATEs can stand in a WITH clause, so that two of them take one round trip.
    combines_updates = False
    # `(a, b) > (x, y)` is valid, and can start an index scan.
    compares_pairs = False
    has_upsert = True
    has_each = True  # `each` returns an item.
    has_insert_both = False
    # Selects the session, user, program, state and seconds of the oldest transaction that keeps dead rows alive.
    oldest_transaction_sql: ClassVar[str | None] = None

    @property
    def now(self) -> ColumnElement[int]:
        return literal_column(self.now_sql, BigInteger()) if self.clock is None else self.clock

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        """Returns `column IN :parameter`, for a list that is not empty and has at most 1,000 values."""
        return column.in_(bindparam(parameter, expanding=True))

    def among_rows(self, column: ColumnElement[Any], rows: Select[Any]) -> ColumnElement[bool]:
        return column.in_(rows)

    def beyond(self, columns: Pair, values: Pair) -> ColumnElement[bool]:
        """Returns `columns > values`, written so that an index scan can start there."""
        if self.compares_pairs:
            return tuple_(*columns) > tuple_(*values)
        return (columns[0] > values[0]) | ((columns[0] == values[0]) & (columns[1] > values[1]))

    def union_member(self, limited: Query) -> Any:
        """Returns a query with its own ORDER BY and LIMIT, in a form that UNION accepts."""
        return select(limited.subquery())

    def each(self, parameter: str) -> TextClause | None:
        """Returns a FROM item whose column `value` holds a list of texts, or None if the database has none."""
        return None

    def records(self, parameter: str, *columns: Column[Any]) -> TableValuedAlias:
        """Returns a FROM item with these columns, whose rows are a list of dicts. It needs `combines_updates`."""
        raise NotImplementedError

    def insert_if_absent(self, table: Table) -> Insert:
        return type(self).insert(table).on_conflict_do_nothing()  # type: ignore[no-any-return]

    def upsert(self, table: Table, rows: list[dict[str, Any]]) -> Insert:
        """Inserts the rows, or updates those whose key exists. It needs `has_upsert`."""
        new = type(self).insert(table).values(rows)
        return new.on_conflict_do_update(index_elements=table.primary_key, set_=new_values(table, rows, new.excluded))  # type: ignore[no-any-return]

    def insert_both(self, first: Insert, second: Callable[[Any], Insert]) -> Any:
        """Returns one statement that inserts two rows or neither, outside a transaction. It needs `has_insert_both`.

        `second` is given the id of the first row, which is also the statement's result.
        """
        raise NotImplementedError

    def using(self, query: Query, index: Index) -> Query:
        """Holds the query to the index that bounds its cost."""
        return query

    def with_safe_plan(self, statement: Any) -> Any:
        """Keeps a statement from waiting for rows that it does not want. Every statement passes through here."""
        return statement

    def past_snapshot(self, statement: Any) -> Any:
        """Lets a statement lock a row that is newer than its transaction's snapshot, where the server can."""
        return statement

    def leads_with(self, column: Column[str], value: ColumnElement[str]) -> ColumnElement[bool]:
        """Returns the condition for `distinct` that the index's first column equals a word without wildcards."""
        return column == value

    def distinct(
        self, column: Column[str], where: ColumnElement[bool], index: Index, after: ColumnElement[str], most: Any
    ) -> Select[Any]:
        """Selects the first distinct values, by jumping through the index from each one to the next."""

        def first(above: ColumnElement[str]) -> Any:
            return select(column).where(where, column > above).order_by(column).limit(1).scalar_subquery()

        found = select(first(after).label("found")).cte("jumps", recursive=True)
        found = found.union_all(select(first(found.c.found)).where(found.c.found.is_not(None)))
        return select(found.c.found).where(found.c.found.is_not(None)).limit(most)

    def before_all_names(self) -> ColumnElement[str]:
        return literal_column("''")

    def first_characters(self, column: ColumnElement[str], count: int) -> ColumnElement[str]:
        return func.substr(column, literal_column("1"), literal_column(str(count)), type_=column.type)


def new_values(table: Table, rows: list[dict[str, Any]], proposed: Any) -> dict[str, Any]:
    """Returns what an upsert writes over a row that exists."""
    return {name: proposed[name] for name in rows[0] if not table.c[name].primary_key}
