"""Who is told of what: the targets that `alert_to`, `mail_output`, `heartbeat_url` and the callbacks make.

Any part of an address but its scheme may be a secret, so it is never shown or stored.
"""

import contextlib
import functools
import getpass
import hashlib
import logging
import re
import socket
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from workhorse.model.errors import InvalidInput
from workhorse.problems.kinds import Problem

Addresses = str | Sequence[str]

_SCHEME = re.compile(r"[a-z][a-z0-9]{1,19}://", re.I)
_LOCAL_USER = re.compile(r"\w[\w.+-]*", re.A)
_THIS_HOST = ("localhost", "127.0.0.1", "[::1]")
_PASSWORD = re.compile(r"(?<=:)[^/@]*(?=@)|(?<=[?&]pass=)[^&]*|(?<=[?&]password=)[^&]*")

_muting = threading.Lock()


@dataclass(frozen=True)
class Target:
    """One receiver. Each recipient of a mail is one, so that a refusal of one repeats no mail to the others."""

    id: str  # Rows hold this in place of the address.
    label: str = field(compare=False)  # Messages show this in place of the address.
    address: str = field(repr=False)
    recipient: int = 0


# All `on_problem` callbacks are one target, and `alert_command` is one of them.
CALLBACKS = Target("delivery", "alert_command or an on_problem callback", "")


class Alerting:
    """An application's addresses."""

    def __init__(self) -> None:
        self.for_all: tuple[Target, ...] | None = None
        self.state_dir: Path | None = None  # That of the settings file, if there is one.
        self.heartbeat: Target | None = None
        self.mails_output: set[str] = set()  # Keys of schedules.
        self._by_schedule: dict[str, tuple[Target, ...]] = {}
        self._owners: dict[str, str] = {}  # The address that has each id.

    def set_for_all(self, alert_to: Addresses | None = None, heartbeat_url: str | None = None) -> None:
        """Sets what is given, and leaves the rest as it is."""
        if alert_to is not None:
            self.for_all = self._targets(alert_to, "alert_to")
        if heartbeat_url is not None:
            url = _checked_heartbeat_url(heartbeat_url)
            self.heartbeat = Target(self._id_of(url), "heartbeat_url", url)

    def set_for_schedule(self, key: str, alert_to: Addresses | None = None, mail_output: bool | None = None) -> None:
        """A schedule's own addresses take the place of those for all. An empty list means that nobody is told."""
        if mail_output is not None and not isinstance(mail_output, bool):
            raise InvalidInput(f"mail_output must be true or false, not a {type(mail_output).__name__}")
        if alert_to is not None:
            self._by_schedule[key] = self._targets(alert_to, f"the alert_to of {key}")
        if mail_output:
            self.mails_output.add(key)

    def check(self) -> None:
        """Raises for output that has nowhere to go. Call it once everything is declared."""
        if not self.for_all and (lost := self.mails_output - self._by_schedule.keys()):
            raise InvalidInput(f"the schedule {min(lost)} has mail_output, which needs alert_to")

    def targets_of(self, schedule: str | None) -> tuple[Target, ...]:
        return self._by_schedule.get(schedule or "", self.for_all or ())

    def audience_of(self, problem: Problem) -> list[Target]:
        """Returns the addresses that hear of a problem."""
        if problem.severity == "notice":
            return []
        # Without workers no schedule runs, so that concerns the addresses of every schedule too. Where there are no
        # others, those also hear of whatever else can stop the work.
        means_no_worker = problem.kind == "no_worker" or problem.key == "unserved:"
        can_stop_work = not problem.schedule and (problem.severity == "critical" or problem.worker_id is not None)
        if means_no_worker or (can_stop_work and self.for_all is None):
            return list(self.targets().values())
        return list(self.targets_of(problem.schedule))

    def targets(self) -> dict[str, Target]:
        """Returns all targets by id. One that is named several times has the label of its first place."""
        lists = [self.for_all or (), *self._by_schedule.copy().values()]
        return {target.id: target for targets in reversed(lists) for target in targets}

    def coverage(self, schedules: Collection[str], *, has_callbacks: bool) -> list[str]:
        """Says who is told of what, and of what nobody is. `schedules` are the keys of all that are declared."""
        lines = [f"{CALLBACKS.label} is told of every problem"] * has_callbacks
        for target in self.targets().values():
            hears = [key for key in schedules if target in self.targets_of(key)]
            if target in (self.for_all or ()):
                others = [key for key in schedules if key not in hears]
                what = "all but notices" + (f" and {_named(others)}" if others else "")
            else:
                rest = "what stops the work" if self.for_all is None else "it if no worker runs"
                what = f"{_named(hears)}, and of {rest}"
            lines.append(f"{target.label} is told of {what}")
        if has_callbacks:
            return lines
        if not lines:
            return ["nobody is told of any problem: set alert_to or alert_command"]
        unheard = [_named(keys)] if (keys := [key for key in schedules if not self.targets_of(key)]) else []
        if not self.for_all:
            what = "warnings about other jobs and queues" if self.for_all is None else "other problems"
            unheard.append(f"{what}: an alert_to for those must stand above the first [header]")
        return lines + [f"nobody is told of {', or of '.join(unheard)}"] * bool(unheard)

    def _targets(self, given: object, where: str) -> tuple[Target, ...]:
        addresses = [given] if isinstance(given, str) else given
        if not isinstance(addresses, list | tuple) or not all(isinstance(one, str) for one in addresses):
            raise InvalidInput('alert_to must be an address or a list of addresses, such as ["mailto://..."]')
        found: dict[str, Target] = {}
        for number, address in enumerate(addresses, 1):
            label = f"address {number} ({scheme_of(address)}) of {where}"
            try:
                count = _recipients_at(address)
            except InvalidInput as error:
                raise InvalidInput(f"{label} {error}") from None
            for index in range(count):
                id, name = f"{self._id_of(address)}.{index}", f"recipient {index + 1} of {label}"
                found.setdefault(id, Target(id, name if count > 1 else label, address, index))
        return tuple(found.values())

    def _id_of(self, address: str) -> str:
        """The password is left out, so that an id confirms no guess, and waiting messages outlast a new password."""
        id = hashlib.sha256(ascii(_PASSWORD.sub("", address)).encode()).hexdigest()[:10]
        while self._owners.setdefault(id, address) != address:
            id += "x"
        return id


def _named(schedules: list[str]) -> str:
    return f"the schedule{'s' * (len(schedules) > 1)} {', '.join(schedules)}"


def scheme_of(address: str) -> str:
    return match[0].lower() if (match := _SCHEME.match(address)) else "no scheme"


def service_at(address: str) -> Any:
    """Returns Apprise's service for an address. The text of an `InvalidInput` goes after the address's name."""
    try:
        import apprise
        from apprise.plugins.email import NotifyEmail
        from apprise.utils.parse import is_email, parse_emails
    except ImportError:
        raise InvalidInput("needs Apprise: pip install apprise") from None
    if scheme_of(address) == "mailto://" and not re.search(r"^[^?]*//[^/?]*@|[?&](from|user)=", address):
        address += f"{'&' if '?' in address else '?'}from={_local_sender()}"
    if scheme_of(address) in ("mailto://", "mailtos://") and not re.search(r"[?&]format=", address):
        address += f"{'&' if '?' in address else '?'}format=text"  # Apprise 1 would make HTML of it.
    with _without_apprises_log():
        service: Any = apprise.Apprise.instantiate(address) if address.isprintable() else None
        is_mail = isinstance(service, NotifyEmail)
        given = type(service).parse_url(address)["targets"] if is_mail else []
        given = [part for one in given for part in one.split(",")]  # Apprise 1 splits only between whole addresses.
        dropped = [name for name in parse_emails(given) if not is_email(name)]  # type: ignore[no-untyped-call]
    if service is None:
        raise InvalidInput("is not one that Apprise can use: its scheme is unknown, or a part is missing or wrong")
    if is_mail:
        _add_local_users(service, dropped)
    return service


@contextlib.contextmanager
def _without_apprises_log() -> Iterator[None]:
    """Apprise logs the parts of an address, and so its password."""
    logger = logging.getLogger("apprise")
    with _muting:
        before, logger.propagate = logger.propagate, False
        try:
            yield
        finally:
            logger.propagate = before


def _add_local_users(mail: Any, dropped: list[str]) -> None:
    """Gives a recipient such as `root` a domain. Apprise would drop it, and Exim takes none without one."""
    if not mail.smtp_host:
        raise InvalidInput("names no mail server")
    for name in dropped:
        if mail.smtp_host not in _THIS_HOST or not _LOCAL_USER.fullmatch(name):
            raise InvalidInput("has a recipient that is no mail address; only localhost takes one without a domain")
        mail.targets.append((False, f"{name}@localhost"))


@functools.cache
def _local_sender() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = ""
    host = socket.gethostname()
    host = host if re.fullmatch(r"([a-z0-9-]+\.)+[a-z]{2,}", host, re.I) else "localhost"
    return f"{user if re.fullmatch(r'[a-z0-9_-]+', user) else 'workhorse'}@{host}"


@functools.cache
def _recipients_at(address: str) -> int:
    """Returns how many mails one message to this address makes. That is 1 for any other service."""
    service = service_at(address)
    return len(service.targets) if scheme_of(address) in ("mailto://", "mailtos://") else 1


def _checked_heartbeat_url(url: object) -> str:
    try:
        if isinstance(url, str) and re.fullmatch(r"https?://[!-~]+", url, re.I):
            parts = urlsplit(url)
            if parts.hostname and parts.port != 0:
                return url
    except ValueError:
        pass
    raise InvalidInput("heartbeat_url must be an http:// or https:// address with a host, in ASCII and without spaces")
