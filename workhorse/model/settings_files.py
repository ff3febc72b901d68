"""Reads workhorse.toml and the files that it includes."""

import glob
import hashlib
import os
import stat
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from workhorse.model import toml_hints
from workhorse.model.errors import InvalidInput
from workhorse.model.values import read_path

LogFormat = Literal["text", "json"]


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
        raise InvalidInput(f"is not valid TOML: {error}{toml_hints.explain(text, error)}") from None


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
