"""Rewrites the commands that are healthy under cron, but would fail or be killed here.

Cron ignores exit statuses and never ends a process. `success_codes = [0, 1]` would also hide the failures of the
program that does the work, so only the part that means no harm is changed.
"""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from workhorse.schedules.shell_text import TOKEN

# These exit with 1 to say that they found nothing, or found a difference.
_FILTER = re.compile(r"([\w/]*/)?([efz]?grep|rg|pgrep|diff|cmp)\s")
_TEST = re.compile(r"(!\s|\[\[?\s|command\s+-v\s|([\w/]*/)?(test|which|mountpoint|pidof)\s)")
_IS_QUIET = re.compile(r"\s(-[a-zA-Z]*q[a-zA-Z]*|--quiet|--silent)(\s|$)")
_OPENS, _CLOSES = ("(", "{", "if", "for", "while", "until", "case", "[["), (")", "}", "fi", "done", "esac")
_BEFORE_A_COMMAND = ("(", "{", "if", "while", "until", "then", "elif", "else", "do", "!")


class _Part(NamedTuple):
    """A simple or compound command at the top level of a text, with the operator that follows it."""

    start: int
    end: int
    then: str


def _parts(command: str) -> Iterator[_Part]:
    depth, start, end, is_first_word = 0, None, 0, True
    for match in TOKEN.finditer(command):
        token = match[0].strip()
        is_operator = token in ("||", "&&", "|", "|&", ";", "&")
        if token.startswith("#"):
            break
        if is_operator and not depth and start is not None:
            yield _Part(start, end, token)
            start = None
        elif not is_operator:
            start, end = match.start() if start is None else start, match.end()
            if is_first_word or token in ("(", ")", "]]"):
                depth += (token in _OPENS) - (token in (*_CLOSES, "]]"))
        is_first_word = is_operator or token == ")" or (is_first_word and token in _BEFORE_A_COMMAND)
        if depth < 0:  # The patterns of a `case` close what they did not open.
            yield _Part(0, len(command), ";")
            return
    if start is not None:
        yield _Part(start, end, "")


def _last_chain(command: str) -> list[list[_Part]]:
    """Returns the pipelines, joined by &&, that decide the exit status. Nothing follows that asks how they ended."""
    chain: list[list[_Part]] = [[]]
    for part in _parts(command):
        chain[-1].append(part)
        if part.then in (";", "&", "||"):
            chain = [[]]
        elif part.then == "&&":
            chain.append([])
    return chain if chain[-1] else []


def with_harmless_statuses(command: str) -> str:
    """Lets the run succeed if a test before && says no, or a filter in the last pipeline finds nothing."""
    *guards, last = _last_chain(command) or [[]]
    edits = []
    for pipeline in guards:
        text = command[pipeline[-1].start : pipeline[-1].end]
        if _TEST.match(text) or _FILTER.match(text):
            edits.append((pipeline[0].start, pipeline[-1].end, "exit 0"))
    for part in last:
        text = command[part.start : part.end]
        # A quiet grep at the end has no output, so its status is what the line is for.
        if _FILTER.match(text) and not _IS_QUIET.search(text):
            edits.append((part.start, part.end, "[ $? = 1 ]"))
    for start, end, otherwise in reversed(edits):
        command = f"{command[:start]}{{ {command[start:end]} || {otherwise}; }}{command[end:]}"
    return command


def leaves_a_process(command: str) -> bool:
    tokens = [token for token in TOKEN.findall(command) if not token.startswith("#")]
    return "&" in tokens and "wait" not in tokens


def revives_a_process(command: str) -> bool:
    """Whether it looks like a watchdog's line, such as `pgrep x || nohup x &`."""
    return not {"||", "!", "if", "nohup"}.isdisjoint(token.rpartition("/")[2] for token in TOKEN.findall(command))


def detached(command: str, shell: str) -> str:
    """Runs the text in a session of its own. The run's output closes when it ends, so the text must not write there."""
    return f"setsid -f {shlex.quote(shell)} -c {shlex.quote(command)} >/dev/null 2>&1"
