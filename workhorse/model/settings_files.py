"""Reads workhorse.toml and the files that it includes."""

import glob
import hashlib
import os
import re
import stat
import tomllib
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from workhorse.model.errors import InvalidInput
from workhorse.model.text import masked
from workhorse.model.values import read_path

LogFormat = Literal["text", "json"]

# `manage.py` passes its search path on in this variable, since a worker's process does not start as that script.
DJANGO_PATH = "WORKHORSE_DJANGO_PATH"


class Source(NamedTuple):
    path: Path
    text: str
    keys: dict[str, Any]


def read(path: Path) -> Source:
    try:
        return Source(path, text := path.read_text(encoding="utf-8-sig"), tomllib.loads(text))
    except OSError as error:
        raise InvalidInput(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput("is not UTF-8 text: save it again as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"is not valid TOML: {error}{_explain_syntax_error(text, error)}") from None


def included_by(main: Source) -> list[Path]:
    """Lists each file once. A pattern may match none, but a file that is named is listed even if it is missing."""
    found = {os.path.realpath(main.path): main.path}
    for folder, pattern in _patterns(main):
        for name in sorted(glob.glob(pattern, root_dir=folder, recursive=True)) if pattern else [""]:
            found.setdefault(os.path.realpath(folder / name), folder / name)
    return list(found.values())[1:]


def _patterns(main: Source) -> Iterator[tuple[Path, str]]:
    """Splits each entry of `include` into the path before its first wildcard, and the rest."""
    given = main.keys.get("include", [])
    entries = [given] if isinstance(given, str) else given
    if not isinstance(entries, list) or not all(isinstance(one, str) and one and "\0" not in one for one in entries):
        raise InvalidInput('must be a list of files or patterns, such as ["conf.d/*.toml"]')
    for entry in entries:
        parts = read_path(entry).parts
        fixed = next((n for n, part in enumerate(parts) if glob.escape(part) != part), len(parts))
        yield main.path.parent.joinpath(*parts[:fixed]), "/".join(parts[fixed:])


def digest(sources: list[Source]) -> str:
    return hashlib.sha256(repr([(one.path.name, one.text) for one in sources]).encode()).hexdigest()


def has_changed(path: Path, since_digest: str) -> bool:
    try:
        main = read(path)
        return digest([main, *map(read, included_by(main))]) != since_digest
    except InvalidInput:
        return True


def refuse_if_others_can_write(sources: list[Source]) -> None:
    """Raises unless only root and this process's user can change these files, or add one to them."""
    for source in sources:
        _refuse_if_open(source.path.absolute())
    for folder, pattern in _patterns(sources[0]):
        if pattern:
            _refuse_if_open(next(one for one in (folder.absolute(), *folder.absolute().parents) if one.exists()))
            for inner in glob.glob(os.path.dirname(pattern), root_dir=folder, recursive=True):
                _refuse_if_open(folder.absolute() / inner)


def _refuse_if_open(path: Path, *, may_be_sticky: bool = False) -> None:
    """In a sticky folder such as /tmp, others can add a file but not replace one."""
    found = path.lstat()
    if found.st_uid not in (0, os.geteuid()):
        raise InvalidInput(f"others can write {path}, which belongs to another user: give it to root with chown")
    if stat.S_ISLNK(found.st_mode):
        _refuse_if_open(path.parent / path.readlink(), may_be_sticky=may_be_sticky)
    elif found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not (may_be_sticky and found.st_mode & stat.S_ISVTX):
        raise InvalidInput(f"others can write {path}, and so run commands as anyone: close it with chmod go-w")
    if path != path.parent:
        _refuse_if_open(path.parent, may_be_sticky=True)


def working_folder() -> Path:
    """Returns the folder as the shell spells it, so that a soft restart follows a link such as `current` anew."""
    try:
        spelled, real = os.environ.get("PWD", ""), os.getcwd()
    except FileNotFoundError:  # The folder was deleted, but absolute paths must go on working.
        return Path(os.curdir)
    return Path(spelled if os.path.isabs(spelled) and os.path.realpath(spelled) == real else real)


_HINTS = {
    r"^\s*MAILTO\s*=": "in place of MAILTO, set alert_command",
    r"^\s*(@[a-z]+\s|[\d*][\d*/,-]*(\s+[\w*/,-]+){4}\s)": (
        "a crontab line becomes a [schedules.NAME] table with cron and command"
    ),
    r"\\%": "only a crontab needs \\%: write a plain %",
}


def _explain_syntax_error(text: str, error: Exception) -> str:
    place = re.search(r"line (\d+), column (\d+)", str(error))
    if not place:
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    hint = next((f"; {hint}" for pattern, hint in _HINTS.items() if re.search(pattern, line)), "")
    return f"{_lookalike(line[int(place[2]) - 1 :][:1])}: `{_without_secrets(line.strip())[:200]}`{hint}"


def _lookalike(found: str) -> str:
    """Names a no-break space or a curly quote from a web page, which looks right in an editor."""
    return "" if found.isascii() else f", where there is a {unicodedata.name(found, 'strange character').lower()}"


def _without_secrets(line: str) -> str:
    """In a broken line nobody can tell where a secret ends, so all that follows its start is left out."""
    line = re.sub(r"(://[^\s:/@]*:).*@", r"\1***@", line)
    line = re.sub(r"""([\s"'](-p(?=\w)|-u\b|--user\b)).*""", r"\1 ***", line)  # As mysql and curl take them.
    for word in re.finditer(r"[\w-]+", line):
        if masked({word[0]: None})[word[0]]:
            return f"{line[: word.end()]} ***"
    return line
