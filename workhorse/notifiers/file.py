"""A notifier for one host: each listening process has a named pipe in a shared folder."""

import contextlib
import errno
import hashlib
import os
import secrets
import select
import stat
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from workhorse.db.database import Database
from workhorse.model import private_files
from workhorse.notifiers.base import BackgroundNotifier

_SUFFIX = ".wake"


class FileNotifier(BackgroundNotifier):
    def __init__(self, folder: str | os.PathLike[str], *, is_private: bool = False) -> None:
        """Any user may wake the workers, unless the folder `is_private`. A pipe holds nothing about jobs."""
        super().__init__()
        self.folder = Path(folder).absolute()
        self._is_private = is_private
        self._pipe: Path | None = None

    @classmethod
    def beside(cls, database: Database) -> "FileNotifier":
        if side_folder := database.sql.side_folder:
            return cls(side_folder, is_private=True)
        digest = hashlib.sha256(repr(database.sql.identity).encode()).hexdigest()[:16]
        return cls(_temporary_folder() / f"workhorse-{digest}")

    def send(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(self.folder):
                if name.endswith(_SUFFIX):
                    _poke(f"{self.folder}/{name}")

    def listen(self, wake: Callable[[], None], stopped: threading.Event) -> None:
        if not self.folder.exists():
            self.folder.mkdir(private_files.FOLDER_MODE if self._is_private else 0o777, parents=True, exist_ok=True)
            if self.folder.parent == _temporary_folder() and not self._is_private:
                self.folder.chmod(0o1777)  # The web server and the workers are often different users.
        unopened = self.folder / secrets.token_hex(8)
        os.mkfifo(unopened, 0o600)
        # Opening it for writing too keeps it from reading as closed. It is named once open, or it would look stale.
        with open(os.open(unopened, os.O_RDWR), "rb", buffering=0) as pipe:
            unopened.chmod(0o620 if self._is_private else 0o622)
            self._pipe = path = unopened.rename(unopened.with_suffix(_SUFFIX))
            waiting = select.poll()
            waiting.register(pipe, select.POLLIN)
            try:
                wake()
                while not stopped.is_set():
                    if waiting.poll(5_000):
                        pipe.read(65_536)
                        wake()
                    else:
                        path.stat()  # This raises if a cleaner of temporary files took it, and we begin again.
            finally:
                path.unlink(missing_ok=True)

    def stop(self) -> None:
        super().stop()
        if self._pipe:
            _poke(str(self._pipe))
            self._pipe.unlink(missing_ok=True)


def _temporary_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:  # No folder is writable, as in a read-only container. Only a listener needs to write.
        return Path("/tmp")


def _poke(path: str) -> None:
    try:
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        if error.errno == errno.ENXIO:  # Its worker has died.
            with contextlib.suppress(OSError):
                os.unlink(path)
        return
    with contextlib.suppress(OSError):  # If the pipe is full, its worker has been told often enough.
        if stat.S_ISFIFO(os.fstat(pipe).st_mode):
            os.write(pipe, b"!")
    os.close(pipe)
