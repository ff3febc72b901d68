"""Users' text on its way into the database and onto a terminal."""

import difflib
import json
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus

from workhorse.model.errors import InvalidInput

MAX_NAME = 190
MAX_SUMMARY = 900
MAX_TEXT = 32_000

# PostgreSQL can store neither NUL nor a lone surrogate.
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
# Control codes, and the marks that reorder or break a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET_NAME = "passw|passphrase|pwd|secret|token|credential|authorization|cookie|(?:api|access|private).?key"
_SECRET_KEY = re.compile(_SECRET_NAME, re.I)
# Looking for these words is much quicker than a search with the patterns, and most texts have none of them.
_PARTS_OF_SECRET_NAMES = ("pass", "pwd", "secret", "token", "credential", "authorization", "cookie", "key")
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)[^\s/]+@")
_QUOTED = r"""b?(?P<quote>\\?['"])(?P<quoted>(?:(?!(?P=quote))(?:\\.|.))++)"""
# In each of these, the group `quoted` or `bare` is a secret. A colon alone does not count, since "bad token: it has
# expired" is a sentence. Nor do `token=token` and `token={token}`, which are lines of source in a traceback.
_NAMED_SECRETS = [
    re.compile(pattern, re.I)
    for pattern in (
        # As in a URL's query, an option, a variable, or a call: api_key=VALUE
        rf"(?<![\w.-])(?=[\w.-]{{0,80}}?(?:{_SECRET_NAME}))(?P<name>[\w.-]++)\]?=(?!=|(?P=name)[,)]|\{{\w+\}})"
        rf"""(?:{_QUOTED}|(?P<bare>[^\s&'"]*[^\s&'",;.:)\]}}>\\]))""",
        # As in a dict or in JSON: "api_key": "VALUE"
        rf"""(?:{_SECRET_NAME})[\w.-]{{0,80}}\\?['"]: ?{_QUOTED}""",
        # As in an HTTP header: X-Api-Key: VALUE
        rf"\b(?:authorization|cookie|\w{{1,20}}-(?:{_SECRET_NAME})|api-key)"
        r""": (?P<bare>[^\r\n'"\\]+)""",
    )
]
_SHORTEST_SECRET = 8  # A shorter value would also be found where it is no secret, and masking it there gives it away.
_LONGEST_WORD = 11
# What other schedulers call our options. A likeness of letters would suggest the wrong one.
_OUR_WORDS = {
    theirs: ours
    for ours, words in {
        "timezone": "tz zone cron_tz",
        "cron": "schedule when at crontab expression",
        "every": "interval period",
        "command": "cmd run exec script",
        "cwd": "dir directory chdir workdir working_dir working_directory",
        "env": "environment",
        "params": "args kwargs arguments",
        "database": "db url dsn",
        "alert_to": "mailto email",
    }.items()
    for theirs in words.split()
}
_SWITCHES = ("enabled", "enable", "disabled", "disable", "active", "paused")


def shown(value: object) -> str:
    """The start of a value's `repr`, for a message. It is quick however big the value is."""
    if isinstance(value, str | bytes | bytearray):
        return f"{value[:60]!r:.60}"
    if isinstance(value, int) and value.bit_length() > 200:
        return "a number of over 60 digits"
    try:
        return f"{reprlib.repr(value) if isinstance(value, Collection) else repr(value):.60}"
    except ValueError:  # It holds a number that is too long to print.
        return f"a {type(value).__name__}"


def refuse_long(value: object, what: str, limit: int) -> None:
    if isinstance(value, str) and len(value) > limit:
        raise InvalidInput(f"{what} has {len(value):,} characters; the limit is {limit:,}")


def checked_name(value: object, what: str) -> str:
    refuse_long(value, what, MAX_NAME)
    if not isinstance(value, str) or not value.strip():
        raise InvalidInput(f"{what} must be a text that is not blank, not {shown(value)}")
    if _UNSTORABLE.search(value):
        raise InvalidInput(f"{what} holds a NUL or a lone surrogate: {value!r}")
    return str.__str__(value)  # The plain text, also of a subclass such as Django's SafeString.


def checked_number(value: object, what: str, lowest: int, highest: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not lowest <= value <= highest:
        raise InvalidInput(f"{what} must be a whole number from {lowest:,} to {highest:,}, not {shown(value)}")
    return int(value)


def unknown(what: str, given: str, known: Iterable[str]) -> str:
    """The message for a name that is not among the known ones."""
    choices, given = sorted(known), given[:200] if isinstance(given, str) else shown(given)
    if given.lower() in _SWITCHES and "cron" in choices:
        return f"unknown {what} {given!r}; to turn a schedule off, remove it or use `workhorse schedules pause`"
    ours = [word for word in (_OUR_WORDS.get(given.lower()), given.lower()) if word in choices]
    if close := ours or difflib.get_close_matches(given, choices, n=1):
        return f"unknown {what} {given!r:.200}; did you mean {close[0]!r}?"
    listed = ", ".join(choices[:16]) + (", ..." if len(choices) > 16 else "")
    return f"unknown {what} {given!r:.200}; known: {listed or 'none'}"


def refuse_unknown(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    for name in sorted(set(given).difference(known)):
        raise InvalidInput(unknown(what, name, known))


def _escaped(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def storable(text: str, limit: int = MAX_TEXT) -> str:
    """Text that every database accepts. A long one loses its middle, with a mark."""
    if len(text) > limit:
        side = limit // 2 - 20
        text = f"{text[:side]} [... {len(text) - 2 * side:,} characters cut ...] {text[-side:]}"
    escaped = _UNSTORABLE.sub(_escaped, text)
    return escaped if len(escaped) <= limit else storable(escaped, limit)


def printable(value: object, *, multiline: bool = False) -> str:
    """Text that cannot move the cursor, change colours or otherwise drive a terminal."""
    if multiline:
        lines = str(value).replace("\r\n", "\n").split("\n")
        return "\n".join(printable(line.expandtabs(4)) for line in lines)
    return _UNPRINTABLE.sub(_escaped, str(value))


def without_url_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1***@", text) if "://" in text else text


def without_passwords(text: str) -> str:
    """Masks the passwords in URLs, and each value that follows a name such as `api_key`."""
    text, lower = without_url_passwords(text), text.lower()
    if any(part in lower for part in _PARTS_OF_SECRET_NAMES):
        for pattern in _NAMED_SECRETS:
            text = pattern.sub(_name_and_mask, text)
    return text


def _name_and_mask(match: re.Match[str]) -> str:
    start = match.start("quoted" if match.groupdict().get("quoted") else "bare")
    return f"{match.string[match.start() : start]}***"


class Secrets:
    """The secrets that an error or a log may quote without their names.

    These are the texts in `values` that `masked` hides by their keys, and the database's password.
    """

    def __init__(self, values: object = None, password: str | None = None) -> None:
        spellings = {
            spelling
            for secret in _texts_under_secret_keys(values)
            if len(secret) >= _SHORTEST_SECRET
            for spelling in _spellings(secret)
        }
        self._texts = sorted(spellings, key=len, reverse=True)  # One may be a part of another.
        self._password = password

    def hide(self, text: str) -> str:
        """Masks these secrets, and all that `without_passwords` masks."""
        for secret in self._texts:
            text = text.replace(secret, "***")
        if self._password and self._password in text:
            text = _without_password(text, self._password)
        return without_passwords(text)


def _texts_under_secret_keys(values: object) -> Iterator[str]:
    left = [(values, False)]
    while left:
        value, is_secret = left.pop()
        if isinstance(value, dict):
            left += [(item, is_secret or bool(_SECRET_KEY.search(key))) for key, item in value.items()]
        elif isinstance(value, list):
            left += [(item, is_secret) for item in value]
        elif is_secret and isinstance(value, str):
            yield value


def _spellings(secret: str) -> set[str]:
    """Returns the text as it stands by itself, in a `repr`, in JSON and in a URL."""
    encoded = secret.encode(errors="replace")
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(encoded), quote_plus(encoded)}


def _without_password(text: str, password: str) -> str:
    """Masks a password only where it stands as one. With the password "shop", "work***.csv" would give it away."""
    exact = re.escape(password)
    places = [rf"(?<=[:/])(?<!//){exact}(?=@)", rf"""((?i:passw\w*|identified by)[ :='"]{{1,4}}|\s-p){exact}(?!\w)"""]
    may_be_a_word = password.isalpha() and len(password) <= _LONGEST_WORD
    if len(password) >= _SHORTEST_SECRET and not may_be_a_word:
        places.append(rf"(?<![\w/.@-]){exact}(?![\w/@-]|\.\w)")
    return re.sub("|".join(places), r"\1***", text)


def masked(value: Any) -> Any:
    """Arguments for display, with the values under keys such as "password" hidden."""
    if isinstance(value, dict):
        return {key: "***" if _SECRET_KEY.search(key) else masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return without_passwords(value) if isinstance(value, str) else value


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Tail:
    """The beginning and the end of a growing text, in bounded memory."""

    def __init__(self) -> None:
        self._beginning = self._text = ""
        self._cut = 0

    def add(self, text: str) -> None:
        room = MAX_TEXT // 4 - len(self._beginning)
        self._beginning, whole = self._beginning + text[:room], self._text + text[room:]
        self._text = whole[-(MAX_TEXT * 3 // 4 - 100) :]
        self._cut += len(whole) - len(self._text)

    def __str__(self) -> str:
        mark = f"\n[... {self._cut:,} earlier characters cut ...]\n" if self._cut else ""
        # Escapes make a text longer, so each part is fitted by itself, and the mark stays.
        return storable(self._beginning, MAX_TEXT // 4) + mark + storable(self._text, MAX_TEXT * 3 // 4 - 100)
