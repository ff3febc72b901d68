"""How a dialect works within a transaction in which the user's code also writes. workhorse/transactions calls these."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

from sqlalchemy import PoolProxiedConnection, Table

from workhorse.db.bare_connection import BareConnection


class UserTransactions:
    # These statements would commit the transaction behind our back.
    commits_implicitly: ClassVar[tuple[str, ...]] = ("COMMIT", "END")
    # This matches the parts of a statement in which a semicolon or a keyword means nothing.
    comments_and_quotes: ClassVar[str] = r"""--.*|/\*[\s\S]*?\*/|'[^']*'|"[^"]*"|`[^`]*`"""
    # `update_and_commit` works, given a direct driver.
    commits_with_update = False
    # At REPEATABLE READ, locking a row that has just been committed aborts the transaction.
    refuses_rows_newer_than_snapshot = False
    # A savepoint hides an older one of its name, which must be released or they pile up.
    nests_savepoints = True
    # A statement discards what has not been read of a streamed result.
    streams_one_result = False
    # Another thread ends a transaction by `cut` and `end_session`. Otherwise it calls `interrupt` and rolls back.
    can_end_sessions = False

    def mark_session(self, pooled: PoolProxiedConnection, label: str) -> str | None:
        """Names a connection as its transaction begins. Returns the mark by which `end_session` finds it."""
        return None

    def unmark_session(self, raw: Any) -> None:
        """Removes the name before the connection returns to its pool."""

    def labelled(self, statement: Any, label: str) -> Any:
        """Returns the statement with the label in it, if the server has no other place for one."""
        return statement

    def end_session(self, conn: BareConnection, mark: str) -> None:
        """Ends the session with this mark, if it is still there. Its id alone may be another's by now."""

    def interrupt(self, raw: Any) -> None:
        """Makes the running statement fail. Any thread may call this."""

    def sees_latest_commits(self, conn: BareConnection) -> bool:
        """Returns True if the connection is known to read past the snapshot of its transaction's start."""
        return False

    def update_and_commit(self, raw: Any, update: str) -> bool:
        """Sends both in one message. Returns False, with nothing committed, if the UPDATE matched no row."""
        raise NotImplementedError

    def has_rolled_back(self, raw: Any, error: BaseException) -> bool:
        """Returns whether this error undid the whole transaction, so that the next statement would begin another."""
        return False

    def mark_transaction(self, raw: Any) -> object:
        """Returns what `has_lasted` knows the open transaction by."""
        raise NotImplementedError

    def has_lasted(self, raw: Any, mark: object) -> bool:
        """Returns whether the marked transaction is still the open one. Call it once for a mark."""
        raise NotImplementedError

    # --- These are for a `single_writer`.

    def holds_write_lock(self, raw: Any) -> bool:
        return False

    def begin_if_write(self, raw: Any, statement: str, before: Callable[[], None]) -> None:
        """Calls `before` and takes the write lock, unless the statement only reads. It raises on contention."""

    def has_stale_snapshot(self, error: BaseException) -> bool:
        """Returns whether this contention lasts for as long as the connection's open result does."""
        return False

    def reserve_ids(self, conn: BareConnection, table: Table, count: int) -> range:
        """Returns ids for rows that will be inserted later."""
        raise NotImplementedError


def plain_label(label: str) -> str:
    """Returns the label with only characters that are safe in a literal or a comment, and that every server keeps."""
    return re.sub(r"[^A-Za-z0-9 .:_-]", "_", label)
