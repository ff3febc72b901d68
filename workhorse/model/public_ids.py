"""Public ids: the texts by which a client, who must not reach other jobs by counting, names a job."""

import os
import re
import time
from datetime import UTC, datetime, timedelta

from workhorse.model.errors import InvalidInput
from workhorse.model.text import checked_name, shown


def new() -> str:
    """Returns a UUID of version 7, which has 74 random bits.

    It begins with the time, so that new ids go to the end of their index, and the history's size does not matter.
    """
    moment, rest = f"{time.time_ns() // 1_000_000:012x}", os.urandom(10).hex()
    variant = "89ab"[int(rest[3], 16) % 4]
    return f"{moment[:8]}-{moment[8:]}-7{rest[:3]}-{variant}{rest[4:7]}-{rest[8:]}"


def made_at(text: str | None) -> datetime | None:
    """Returns the time that `new` put into an id, or None for any other text."""
    if found := re.fullmatch(r"(0[0-9a-f]{7})-([0-9a-f]{4})-7[0-9a-f-]{21}", text or ""):
        return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=int(found[1] + found[2], 16))
    return None


def checked(value: object) -> str:
    return checked_name(value, "public_id")


def is_possible(text: str) -> bool:
    try:
        return bool(checked(text))
    except InvalidInput:
        return False


def unknown(text: str, likely_cause: str | None = None) -> str:
    if text.isdecimal():
        likely_cause = "a text is always a public id, so give a job's number as an int"
    return f"no job has the public id {shown(text)}" + (f": {likely_cause}" if likely_cause else "")
