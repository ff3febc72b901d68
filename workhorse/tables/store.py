"""A database whose tables have been checked."""

from sqlalchemy import URL, Engine

from workhorse.db.database import Database
from workhorse.tables import check


class Store(Database):
    def __init__(self, source: str | URL | Engine) -> None:
        super().__init__(source)
        self.is_checked = False
        self.other_urls: set[URL] = set()  # Those of callers' sessions that are known to lead here.

    def check(self, *, create: bool = False) -> None:
        """Raises unless the tables are there and up to date. Whoever is first to use them calls this."""
        if not self.is_checked:
            check.check(self, create=create)
            self.is_checked = True
