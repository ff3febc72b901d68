"""Keeps a job's statements from committing its transaction before the job has succeeded.

A statement whose text shows that it would commit is refused. Others can commit out of sight, as the call of a stored
procedure can. After one of those the connection is asked whether the transaction has lasted, and if not, the job fails.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from workhorse.db.dialects.base import Dialect
from workhorse.model.errors import InvalidInput

# A single statement that starts with one of these commits nothing. Most statements do, so they cost one match.
_HARMLESS = ("SELECT", "INSERT", "UPDATE", "DELETE", "WITH", "REPLACE", "MERGE", "SAVEPOINT", "RELEASE", "ROLLBACK")
# The semicolons in the body of a trigger or a function end no statement that runs now.
_HAS_BODY = re.compile(r"\s*CREATE\b.*\bBEGIN\b", re.I | re.S)


@cache
def starts_with(verbs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf"\s*({'|'.join(verbs)})\b", re.I)


class EarlyCommits:
    """Watches one transaction on the driver's connection `raw`."""

    def __init__(self, sql: Dialect, raw: Any, *, way_out: str) -> None:
        """`way_out` names the option with which a job may commit as it likes."""
        self._sql, self._raw, self._way_out = sql, raw, way_out
        self._mark: object = None
        self._culprit: str | None = None
        # A statement that may have committed, and after which `ask` has not checked the connection yet.
        self.suspect: str | None = None

    def screen(self, text: str) -> bool:
        """Refuses a text that would commit. Returns whether it needs watching, since it might all the same."""
        if ";" not in text and starts_with(_HARMLESS).match(text):
            return False
        statements = list(self._statements(text))
        for statement in statements:
            if verb := starts_with(self._sql.commits_implicitly).match(statement):
                raise InvalidInput(f"{verb[1]} would commit the job's transaction early: use {self._way_out}")
        return len(statements) > 1 or not all(map(starts_with(_HARMLESS).match, statements))

    def _statements(self, text: str) -> Iterator[str]:
        for statement in re.sub(self._sql.comments_and_quotes, " ", text).split(";"):
            if statement.strip():
                yield statement
            if _HAS_BODY.match(statement):
                return

    def watch(self, suspect: str) -> None:
        """Call this before the suspect is sent, and `ask` before whatever is sent next."""
        self._mark, self.suspect = self._sql.mark_transaction(self._raw), suspect

    def ask(self) -> None:
        suspect, self.suspect = self.suspect, None
        if suspect is not None and not self._sql.has_lasted(self._raw, self._mark):
            self._culprit = " ".join(suspect.split())

    @property
    def was_seen(self) -> bool:
        return self._culprit is not None

    def raise_if_seen(self) -> None:
        """Raises if a statement has committed early.

        It raises at every call, so that a job that swallows the error still does not succeed.
        """
        if self._culprit is not None:
            raise InvalidInput(
                f"{self._culprit:.80} has ended the job's transaction early, so what the job wrote until then"
                f" may be committed: use {self._way_out}"
            )
