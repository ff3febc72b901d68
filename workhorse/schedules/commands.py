"""The programs that schedules run. They live in the declaration; a row only names them."""

import os
import pwd
import shlex
import shutil
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from workhorse.model.errors import InvalidInput
from workhorse.model.text import checked_name, checked_number
from workhorse.model.values import read_path
from workhorse.schedules import shell_text

_PATH_OF_A_USER = "/usr/local/bin:/usr/bin:/bin"


class CommandOptions(TypedDict, total=False):
    cwd: str | os.PathLike[str] | None
    """The folder in which it runs. The default is the worker's."""
    env: Mapping[str, str | int] | None
    """Variables to add to its environment."""
    host: str | None
    """Only workers on the host of this name run it."""
    user: str | None
    """The user to run it as. The default is the worker's."""
    stdin: str | None
    """A text for its standard input."""
    success_codes: Sequence[int]
    """The exit statuses that count as success. The default is 0 alone."""
    show_command: bool
    """Whether to store and show the whole command. It may have secrets, so by default only the program is shown."""


class Command(msgspec.Struct, frozen=True):
    argv: tuple[str, ...]  # For a text, this is how a plain `sh` would run it.
    cwd: str | None = None
    env: dict[str, str] = {}
    host: str | None = None
    user: str | None = None
    stdin: str | None = None
    success_codes: tuple[int, ...] = (0,)
    text: str | None = None
    is_shown: bool = False

    @classmethod
    def of(
        cls,
        command: str | Sequence[str | os.PathLike[str]],
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str | int] | None = None,
        host: str | None = None,
        user: str | None = None,
        stdin: str | None = None,
        success_codes: Sequence[int] = (0,),
        show_command: bool = False,
    ) -> "Command":
        words = [command] if isinstance(command, str) else command
        if not isinstance(words, Sequence) or not all(isinstance(word, str | os.PathLike) for word in words):
            raise InvalidInput("command must be a text, or a list of texts")
        argv = tuple(os.fspath(word) for word in words)
        if not argv or not argv[0].strip():
            raise InvalidInput("command is empty")
        if not isinstance(cwd, str | os.PathLike | None):
            raise InvalidInput(f"cwd must be a path, not {cwd!r:.60}")
        cwd = read_cwd(cwd, user) if isinstance(cwd, str) else cwd
        folder, variables = None if cwd is None else os.path.abspath(cwd), _variables({} if env is None else env)
        if any("\0" in text for text in (*argv, folder or "", *variables, *variables.values())):
            raise InvalidInput("command, cwd and env cannot hold a NUL")
        if not isinstance(stdin, str | None):
            raise InvalidInput("stdin must be a text")
        if not isinstance(show_command, bool):
            raise InvalidInput(f"show_command must be true or false, not {show_command!r:.60}")
        text = command if isinstance(command, str) else None
        return cls(
            argv if text is None else ("/bin/sh", "-c", text),
            folder,
            variables,
            host=None if host is None else checked_name(host, "host").strip(),
            user=None if user is None else checked_name(user, "user").strip(),
            stdin=stdin,
            success_codes=_success_codes(success_codes),
            text=text,
            is_shown=show_command,
        )

    @property
    def identity(self) -> tuple[object, ...]:
        """What workers must agree on. Of `cwd` and `env`, the one differs by host and the other may hold secrets."""
        more = (self.user, self.stdin, self.success_codes)
        return (self.argv, self.host, *(() if more == (None, None, (0,)) else more))

    @property
    def program(self) -> str:
        """The program's name without its arguments, which may hold secrets."""
        if self.text:
            return shell_text.program(self.text)
        return os.path.basename(self.argv[0].partition(" -")[0]).partition(" ")[0]  # It may be a whole line by mistake.

    @property
    def whole(self) -> str:
        return self.text or shlex.join(self.argv)

    def shell(self) -> str:
        """Returns the shell that a scheduled text runs under."""
        return self.env.get("SHELL") or shutil.which("bash") or shutil.which("bash", path=os.defpath) or "/bin/sh"

    def environment(self) -> dict[str, str]:
        """Ours, without the database's URL. A `user` gets none of ours."""
        if self.user is None:
            return {name: value for name, value in os.environ.items() if name != "WORKHORSE_DATABASE_URL"} | self.env
        home, names = _account(self.user).pw_dir, {"USER": self.user, "LOGNAME": self.user}
        return {"HOME": home, **names, "SHELL": self.shell(), "PATH": _PATH_OF_A_USER} | self.env

    def credentials(self) -> dict[str, Any]:
        """Returns the keywords with which `Popen` becomes the `user`. Raises if this process cannot."""
        if self.user is None:
            return {}
        account = _account(self.user)
        if os.geteuid() == 0:
            groups = os.getgrouplist(self.user, account.pw_gid)
            return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}
        if os.geteuid() != account.pw_uid:
            raise InvalidInput(f"only root can run a command as the user {self.user!r}: start the workers as root")
        return {}

    def runs_here(self) -> bool:
        here = socket.gethostname().lower()
        return self.host is None or self.host.lower() in (here, here.partition(".")[0])


def read_cwd(text: str, user: str | None) -> Path:
    """For a command with a `user`, ~ and $HOME are that user's home."""
    start, slash, rest = text.partition("/")
    return read_path(f"~{user}{slash}{rest}" if user and start in ("~", "$HOME", "${HOME}") else text)


def _account(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(user)
    except KeyError:
        raise InvalidInput(f"this host has no user {user!r}") from None


def _success_codes(codes: object) -> tuple[int, ...]:
    if not isinstance(codes, list | tuple | set | frozenset | range) or not codes:
        raise InvalidInput(f"success_codes must be a list of exit statuses, such as [0, 1], not {codes!r:.60}")
    return tuple(sorted({checked_number(code, "each of success_codes", 0, 255) for code in codes}))


def _variables(env: object) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise InvalidInput("env must map names to values")
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name:
            raise InvalidInput(f"env: {name!r:.60} cannot be the name of a variable")
        if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
            raise InvalidInput(f"env: {name} must be a text or a whole number, not a {type(value).__name__}")
    return {name: str(value) for name, value in env.items()}
