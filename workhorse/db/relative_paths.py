"""Where the relative path of a SQLite file starts.

That is usually the working folder. But cron starts a command in the home folder and systemd in /, where the same path
would name a new, empty database. So while the app of a settings file is imported, it starts in that file's folder.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sqlalchemy import Engine, event

from workhorse.model.errors import InvalidInput

_start: ContextVar["Start | None"] = ContextVar("workhorse_relative_paths", default=None)


def resolved(name: str) -> Path:
    path, start = Path(name).expanduser(), _start.get()
    if start and not path.is_absolute():
        start.enter_folder_for(path)
    return path.resolve()


@contextlib.contextmanager
def starting_in(folder: Path, *, except_for: Path | None = None) -> Iterator[contextlib.ExitStack]:
    """A relative path in the block starts in `folder`, unless it leads to `except_for` as it is.

    It yields the way back to the working folder, which is taken at the end of the block.
    """
    start = Start(folder, except_for)
    token = _start.set(start)
    try:
        with start.way_back:
            yield start.way_back
    finally:
        _start.reset(token)


class Start:
    """Changes the working folder at the first relative path, so that the application's own use of that path agrees.

    An application that names no such path is never moved, since it may read other files from the working folder.
    """

    def __init__(self, folder: Path, except_for: Path | None) -> None:
        self._folder, self._except_for = folder, except_for
        self.way_back = contextlib.ExitStack()

    def enter_folder_for(self, path: Path) -> None:
        here, there = path.resolve(), (self._folder / path).resolve()
        if here in (there, self._except_for):
            return
        if here.exists() and (not there.exists() or _may_hold_jobs(here)):
            raise InvalidInput(
                f"the path {path} starts in the folder of the settings and so names {there}, but {here} is in use:"
                " write the absolute path of the one that you mean, or move the other away"
            )
        self.way_back.enter_context(contextlib.chdir(self._folder))
        _redirect_engines(here, there)


def _may_hold_jobs(path: Path) -> bool:
    try:
        with contextlib.closing(sqlite3.connect(f"file:{quote(str(path))}?mode=rw", uri=True)) as database:
            return database.execute("SELECT 1 FROM workhorse_jobs LIMIT 1").fetchone() is not None
    except sqlite3.Error as error:
        return "no such table" not in str(error)


def _redirect_engines(here: Path, there: Path) -> None:
    """An Engine makes its path absolute when it is created, which the application may have done before we moved."""

    def redirect(dialect: Any, _record: object, arguments: list[Any], _options: object) -> None:
        if dialect.name == "sqlite" and os.path.realpath(arguments[0]) == str(here):
            arguments[0] = str(there)

    event.listen(Engine, "do_connect", redirect, insert=True)
