"""What an attempt has logged and reported so far."""

from typing import Any

from workhorse.model.attempts import Notes
from workhorse.model.text import Secrets, Tail


class Notebook:
    # Most attempts note nothing. As class attributes, these cost nothing when a notebook is made.
    notes: Notes | None = None
    has_news = False  # Whether the notes have changed since they were last written.
    _log: Tail | None = None

    def note(self, **values: Any) -> None:
        self.notes = self.notes or Notes()
        for name, value in values.items():
            setattr(self.notes, name, value)
        self.has_news = True

    def add_to_log(self, text: str) -> None:
        self._log = self._log or Tail()
        self._log.add(text)
        self.note()

    @property
    def has_log(self) -> bool:
        return self._log is not None

    def read(self, secrets: Secrets) -> Notes | None:
        """Returns the notes with the log in them. The log may quote the job's `secrets`, which are masked."""
        if self.notes and self._log:
            self.notes.log = secrets.hide(str(self._log))
        return self.notes
