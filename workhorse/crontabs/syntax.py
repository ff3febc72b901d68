"""The lines of a crontab, read as Debian's cron reads them."""

import re
from dataclasses import dataclass

from workhorse.model.errors import InvalidInput

BLANKS = " \t"

_VARIABLE = re.compile(r"""(?P<name>"[^"=]+"|'[^'=]+'|[^\s="'*@][^\s=]*)[ \t]*=(?P<value>.*)""")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
_COMMAND_AND_INPUT = re.compile(r"((?:\\.?|[^\\%])*+)%?(.*)")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class CronLine:
    """A line that runs a command."""

    when: str
    user: str | None
    command: str
    stdin: str


def split_variable(line: str) -> tuple[str, str] | None:
    """Returns the name and the value as it is written, if the line sets a variable."""
    match = _VARIABLE.fullmatch(line)
    return (match["name"].strip("\"'"), match["value"].strip(BLANKS)) if match else None


def unquoted(value: str) -> str:
    """Returns a variable's value. Cron removes one pair of quotes, and knows no escapes, comments or expansion."""
    if _QUOTED.fullmatch(value):
        return value[1:-1]
    if value.startswith(("'", '"')):
        raise InvalidInput("a value that begins with a quote must end at the matching one")
    return value


def refuse_other_than_text(line: str) -> None:
    if _NOT_TEXT.search(line):
        raise InvalidInput("it holds a NUL, or bytes that are not UTF-8")


def read_entry(line: str, *, has_user: bool) -> CronLine:
    if not re.match(r"[\d*@]", line):
        raise InvalidInput("it is neither NAME=value nor a time and a command")
    fields = 1 if line.startswith("@") else 5
    *words, rest = re.split(r"[ \t]+", line, maxsplit=fields + has_user)
    command, stdin = _split_at_percent(rest)
    if len(words) < fields + has_user or not command.strip():
        raise InvalidInput(f"it needs five time fields or a macro, {'a user, ' * has_user}and a command")
    if command.startswith(("*", "?")):
        raise InvalidInput("it has more than cron's five time fields")
    return CronLine(" ".join(words[:fields]), words[-1] if has_user else None, command, stdin)


def _split_at_percent(text: str) -> tuple[str, str]:
    r"""Returns the command and its input. The first bare % ends the command, and each later one is a newline.

    Cron turns \% into % in both parts, but \\ into \ only in the command.
    """
    command, rest = _COMMAND_AND_INPUT.findall(text)[0]
    command = re.sub(r"\\([\\%])", r"\1", command)
    if not command.rstrip(BLANKS).endswith("\\"):
        command = command.rstrip(BLANKS)
    stdin = re.sub(r"(?<!\\)%", "\n", rest).replace("\\%", "%")
    lacks_newline = stdin.rstrip("\\")[-1:] not in ("", "\n")
    return command, stdin + "\n" * lacks_newline
