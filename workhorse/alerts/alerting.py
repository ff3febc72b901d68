"""Who is told of problems and output: `alert_to`, `mail_output` and `heartbeat_url`."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from workhorse.alerts.addresses import checked_heartbeat_url, recipients_at, scheme_of
from workhorse.model.errors import InvalidInput

Addresses = str | Sequence[str]

_PASSWORD = re.compile(r"(?<=:)[^/@]*(?=@)|(?<=[?&]pass=)[^&]*|(?<=[?&]password=)[^&]*")


@dataclass(frozen=True)
class Target:
    """One receiver. Each recipient of a mail is one, so that a refusal of one repeats no mail to the others."""

    id: str  # Rows hold this in place of the address.
    label: str  # Messages show this in place of the address.
    address: str = field(repr=False)
    recipient: int = 0


class Alerting:
    def __init__(self) -> None:
        self.for_all: tuple[Target, ...] = ()
        self.heartbeat: Target | None = None
        self.mails_output: set[str] = set()  # Keys of schedules.
        self._by_schedule: dict[str, tuple[Target, ...]] = {}
        self._owners: dict[str, str] = {}  # The address that has each id.

    def set_for_all(self, alert_to: Addresses | None = None, heartbeat_url: str | None = None) -> None:
        """Sets what is given, and leaves the rest as it is."""
        if alert_to is not None:
            self.for_all = self._targets(alert_to, "alert_to")
        if heartbeat_url is not None:
            url = checked_heartbeat_url(heartbeat_url)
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

    @property
    def is_used(self) -> bool:
        return bool(self.heartbeat or self.targets())

    def targets_of(self, schedule: str | None) -> tuple[Target, ...]:
        return self._by_schedule.get(schedule or "", self.for_all)

    def targets(self) -> dict[str, Target]:
        """Returns all targets by id. One that is named several times has the label of its first place."""
        lists = [self.for_all, *self._by_schedule.copy().values()]
        return {target.id: target for targets in reversed(lists) for target in targets}

    def _targets(self, given: object, where: str) -> tuple[Target, ...]:
        addresses = [given] if isinstance(given, str) else given
        if not isinstance(addresses, list | tuple) or not all(isinstance(one, str) for one in addresses):
            raise InvalidInput('alert_to must be an address or a list of addresses, such as ["mailto://..."]')
        found: dict[str, Target] = {}
        for number, address in enumerate(addresses, 1):
            label = f"address {number} ({scheme_of(address)}) of {where}"
            try:
                count = recipients_at(address)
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
