"""The text of a cron expression: its spellings, its mistakes, and how Vixie cron reads it."""

import re
from typing import NamedTuple

from croniter import croniter

from workhorse.model.errors import InvalidInput
from workhorse.model.text import shown


class CronField(NamedTuple):
    name: str
    low: int
    high: int
    size: int  # How many different values it has, which is its longest step.
    allowed: str
    names: tuple[str, ...] = ()

    def number(self, word: str) -> str:
        """Returns the digits for a name, and any other word as it is."""
        return str(self.names.index(word) + self.low) if word in self.names else word


_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday"
_MONTHS = "january february march april may june july august september october november december"
_LONG_NAME = re.compile(rf"\b({_WEEKDAYS} {_MONTHS} tues thurs? sept)(?=l?\b)".replace(" ", "|"), re.I | re.A)

DAY = CronField("day of month", 1, 31, 31, "1-31 or L")
WEEKDAY = CronField("day of week", 0, 7, 7, "0-7 or sun-sat", tuple(name[:3] for name in _WEEKDAYS.split()))
FIELDS = (
    CronField("second", 0, 59, 60, "0-59"),
    CronField("minute", 0, 59, 60, "0-59"),
    CronField("hour", 0, 23, 24, "0-23"),
    DAY,
    CronField("month", 1, 12, 12, "1-12 or jan-dec", tuple(name[:3] for name in _MONTHS.split())),
    WEEKDAY,
)
_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_LONGEST = 10_000
_ANY_WEEKDAY = "|".join(WEEKDAY.names)
_FIELD_LIKE = re.compile(rf"[\d*?,#+]|({_ANY_WEEKDAY}|[hlr]|last)l?(?![a-z])", re.I)
_LAST_WEEKDAY = re.compile(rf"\b([0-7]|{_ANY_WEEKDAY})(?:l|#-1|#l|#last)\b", re.I | re.A)
_RANGE = re.compile(r"(?P<low>\w+)-(?P<high>\w+)(/0*[1-9]\d*)?(?P<nth>#\d)?")
_RANDOM = re.compile(r"(?<![a-z])[hr](?![a-z])|~")
_VIXIE_ITEM = re.compile(r"(?P<span>\*|(?P<low>\w+)-(?P<high>\w+))(/(?P<step>\d{1,9}))?|(?P<only>\w+)", re.A)
NOT_A_CRONTAB_LINE = "cron takes only the time of a crontab's line: its user and command have keys of their own"


def split(text: str) -> tuple[str, str | None]:
    """Returns the expression, without a comment and in the spelling that rows hold, and the zone that it names."""
    if len(text) > _LONGEST:
        raise InvalidInput(f"it has over {_LONGEST:,} characters")
    words = re.split(r"\s#(?!-?\d\b)", text, maxsplit=1)[0].split()
    if words and (setting := re.fullmatch(r"(?:CRON_)?TZ=(.+)", words[0])):
        words = [*words[1:], setting[1]]
    is_macro = bool(words) and words[0].startswith("@")
    short = [_LONG_NAME.sub(lambda name: name[0][:3], word) for word in words]
    count = next((n for n in range(1 if is_macro else 5, len(words)) if not _FIELD_LIKE.match(short[n])), len(words))
    fields, rest = short[:count], words[count:]
    if gap := re.search(r"\S*[,/-] \S+|\S+ [,/#-]\S*", " ".join(fields)):
        raise InvalidInput(f"a space ends a field, so remove the one in {shown(gap[0])}")
    if len(rest) > 1 or (rest and rest[0][0] in "/.~$"):
        raise InvalidInput(f"{shown(' '.join(rest))} follows the fields; {NOT_A_CRONTAB_LINE}")
    if len(fields) >= 5:
        fields[-3] = re.sub(r"(?i)\blast\b", "L", fields[-3])
        if fields[-3] == "?" and _LAST_WEEKDAY.match(fields[-1]) and fields[-1][0].isalpha():
            fields[-3] = "*"  # The name becomes cron's number, which must not look like Quartz's.
        fields[-1] = _LAST_WEEKDAY.sub(lambda day: f"L{WEEKDAY.number(day[1].lower())}", fields[-1])
    expression = " ".join(fields)
    return expression.lower() if is_macro else expression, rest[0] if rest else None


def six_fields(expression: str) -> list[str]:
    """Checks each field, and spells it so that croniter reads it as cron does."""
    if expression == "@reboot":
        raise InvalidInput("it runs at each boot, so it has no times")
    if expression.startswith("@") and expression not in _MACROS:
        raise InvalidInput(f"unknown macro; there are {', '.join(_MACROS)}")
    words = _MACROS.get(expression, expression).lower().split()
    if len(words) not in (5, 6):
        year = "; there is no field for the year" * (len(words) == 7)
        raise InvalidInput(f"needs 5 fields, or 6 with seconds first, but has {len(words)}{year}")
    if len(words) == 6 and "?" in (words[2], words[4]):
        raise InvalidInput("six fields begin with the second, and none is the year as on AWS; leave the year out")
    words[-1] = words[-1].removeprefix("+")  # See `needs_both_days`.
    fields = [_checked(field, word) for field, word in zip(FIELDS, ["0", *words][-6:], strict=True)]
    day, weekday = fields[3], fields[5]
    # Cron runs when either day field matches, but for these forms croniter would require both.
    if not {day, weekday} & {"*", "?"} and ("w" in day or "#" in weekday or "l" in weekday):
        raise InvalidInput("W, # and a weekday's L need * in the other day field")
    return fields


def needs_both_days(expression: str) -> bool:
    """A + before the day of week says that the day of month must match too, as it always must under Celery."""
    return expression.rpartition(" ")[2].startswith("+")


def objection(expression: str) -> str | None:
    """Says why an expression that can be read would not do what its writer means."""
    words = expression.lower().split()
    for field, word in zip(reversed(FIELDS), reversed(words), strict=False):
        for step in map(int, re.findall(r"/0*(\d{1,9})", word)):
            if step > field.size:
                return (
                    f"a step counts only within its field ({field.allowed}), so /{step} matches just one {field.name};"
                    " for a longer interval use every, or list the times"
                )
    if len(words) == 6 and words[3] == "?" and re.search(r"(?<![#/\d])0*[1-7]", words[5]):
        return "Quartz, which writes ?, counts Sunday as 1, and cron as 0; write the weekdays by name, as in mon-fri"
    return None


def _checked(field: CronField, text: str) -> str:
    if _RANDOM.search(text):
        raise InvalidInput(f"R, H and ~ (a random {field.name}) are not supported, since all workers must agree")
    items = [_narrow_equal_range(field, item) for item in text.split(",")]
    spelt = ",".join(map(_without_seven, items) if field is WEEKDAY else items)
    if field is DAY and re.search(r"(?<![/\d])0+(?!\d)", text):  # croniter 6 would take it for 1.
        raise _invalid(field, text)
    alone = " ".join(spelt if other is field else "*" for other in FIELDS)
    if text != "*" and not (text.isascii() and croniter.is_valid(alone, second_at_beginning=True)):
        raise _invalid(field, text)
    return spelt


def _invalid(field: CronField, text: str) -> InvalidInput:
    return InvalidInput(f"{shown(text)} is not a valid {field.name} ({field.allowed})")


def _narrow_equal_range(field: CronField, item: str) -> str:
    """Turns `9-9` into `9`: croniter would take it for the whole field."""
    match = _RANGE.fullmatch(item)
    if not match:
        return item
    low, high = (field.number(end).lstrip("0") for end in match.group("low", "high"))
    if field is WEEKDAY and low == "7" and not high:  # Both ends are Sunday, unlike those of 0-7.
        high = low
    return match["low"] + (match["nth"] or "") if low == high else item


def _without_seven(item: str) -> str:
    """Writes Sunday as 0, since croniter 6 knows it as 7 only among five fields."""
    match = re.fullmatch(r"(\w+)-0*7(?:/0*([1-9]\d{0,8}))?", item, re.A)
    if match and re.fullmatch("0*[0-6]", low := WEEKDAY.number(match[1])):
        return ",".join(str(day % 7) for day in range(int(low[-1]), 8, int(match[2] or 1)))
    return re.sub(r"(?<![/#\d])0*7(?!\d)", "0", item)


def from_vixie(expression: str) -> str:
    """Rewrites five fields so that they mean to us what they mean to Vixie cron."""
    if expression.startswith("@"):
        return expression
    words = expression.split()
    if len(words) != 5:
        raise InvalidInput(f"needs 5 fields, but has {len(words)}")
    fields = [
        ",".join(filter(None, (_vixie_item(field, item) for item in word.split(","))))
        for field, word in zip(FIELDS[1:], words, strict=True)
    ]
    day, weekday = fields[2], fields[4]
    if "*" not in (words[2][0], words[4][0]):  # Either day field is enough, so an empty one leaves it to the other.
        if day or weekday:
            fields[2], fields[4] = day or "*", weekday or "*"
        # A star that has moved to the front must not make both fields necessary.
        for place, field, text in ((2, DAY, day), (4, WEEKDAY, weekday)):
            if text.startswith("*"):
                fields[place] = f"{field.low}-{field.high}{text[1:]}"
    if not all(fields):
        raise InvalidInput(f"cron never runs it, since {shown(words[fields.index('')])} runs backwards")
    return " ".join(fields)


def _vixie_item(field: CronField, item: str) -> str:
    """Returns one item of a list as we write it, or "" if it matches nothing."""
    match = _VIXIE_ITEM.fullmatch(item)
    if not match:
        raise InvalidInput(f"cron does not accept {shown(item)} as a {field.name}")
    ends = (match["low"] or match["only"] or str(field.low), match["high"] or match["only"] or str(field.high))
    numbers, step = [field.number(end.lower()) for end in ends], int(match["step"] or 1)
    if not (step and all(re.fullmatch(r"\d{1,9}", one) and field.low <= int(one) <= field.high for one in numbers)):
        raise _invalid(field, item)
    low, high = map(int, numbers)
    if low > high:  # Cron's ranges do not wrap.
        return ""
    if step <= field.size:
        return item
    return f"*/{field.size}" if match["span"] == "*" and field in (DAY, WEEKDAY) else str(low)
