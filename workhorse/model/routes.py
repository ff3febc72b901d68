"""Routes: options for the jobs whose name matches a pattern, over those of their definition."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from workhorse.model import celery_names
from workhorse.model.errors import InvalidInput
from workhorse.model.options import JobOptions, RouteOptions
from workhorse.model.retries import RetryRule
from workhorse.model.text import checked_name, refuse_unknown

_RETRY_FIELDS = {"retry_on": "on", "retry_delay": "delay"}


class Route:
    """In its pattern, a * stands for any text, and every other character for itself."""

    def __init__(self, pattern: str, given: Mapping[str, Any]) -> None:
        self.pattern, self.given = checked_name(pattern, "a route's pattern"), dict(given)
        try:
            celery_names.refuse_options("option", given)
            refuse_unknown("option", given, RouteOptions.__annotations__)
            if not given:
                raise InvalidInput('give it an option, such as queue="mail"')
            self._of_jobs = {name: value for name, value in given.items() if name not in _RETRY_FIELDS}
            JobOptions().updated(self._of_jobs)
            rule = RetryRule.of(given.get("retry_on"), given.get("retry_delay"))
        except InvalidInput as error:
            raise InvalidInput(f"route {pattern!r}: {error}") from None
        self._of_retries = {field: getattr(rule, field) for name, field in _RETRY_FIELDS.items() if name in given}
        self._regex = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))), re.S)

    @property
    def precedence(self) -> tuple[bool, int, str]:
        """A whole name beats any pattern, and one that spells out more of the name beats one that spells less."""
        return "*" not in self.pattern, len(self.pattern.replace("*", "")), self.pattern

    def matches(self, name: str) -> bool:
        return self._regex.fullmatch(name) is not None

    def over(self, options: JobOptions, rule: RetryRule) -> tuple[JobOptions, RetryRule]:
        return options.updated(self._of_jobs), msgspec.structs.replace(rule, **self._of_retries)

    def __str__(self) -> str:
        return ", ".join(
            f"{name}={getattr(value, '__name__', None) or repr(value)}" for name, value in self.given.items()
        )


def routed(name: str, routes: Iterable[Route], options: JobOptions, rule: RetryRule) -> tuple[JobOptions, RetryRule]:
    """Returns what the routes that match a job's name make of its options."""
    for route in sorted((one for one in routes if one.matches(name)), key=lambda one: one.precedence):
        options, rule = route.over(options, rule)
    return options, rule
