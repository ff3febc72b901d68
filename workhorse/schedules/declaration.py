"""Schedule declarations, checked before anything starts."""

import random
import socket
import zlib
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from workhorse.model.errors import InvalidInput
from workhorse.model.options import CommonOptions, JobOptions
from workhorse.model.text import MAX_SUMMARY, checked_number, refuse_unknown, storable, unknown
from workhorse.model.times import Duration, brief, optional_seconds
from workhorse.schedules.commands import Command as Command
from workhorse.schedules.commands import CommandOptions

if TYPE_CHECKING:
    from workhorse.schedules.cron import Cron

COMMAND_PREFIX = "command:"
AT_BOOT = "@reboot"

# The bits of a fingerprint that stand for the command, which no row holds.
_COMMAND_BITS = 20


def name_on_host(name: str, host: str) -> str:
    """Returns the name of an @reboot command's run, or the key of a `per_host` schedule. Only that host knows it."""
    return f"{name}@{host}"


def host_of_its_own(options: Mapping[str, Any]) -> str | None:
    """Returns this host's name if the command is to have a schedule for each host.

    One with `host` runs on that host alone, and @reboot already runs on each.
    """
    per_host = options.get("per_host", False)
    if not isinstance(per_host, bool):
        raise InvalidInput(f"per_host must be true or false, not {per_host!r:.60}")
    is_at_boot = str(options.get("cron")).strip().lower() == AT_BOOT
    return socket.gethostname() if per_host and options.get("host") is None and not is_at_boot else None


class ScheduleOptions(CommonOptions, total=False):
    """The keywords of `app.schedule` and `app.schedules.set`. A job's option that is not given is the job's own."""

    cron: str
    """A cron expression. A command may also have "@reboot"."""
    every: Duration
    """Instead of `cron`: run this long after the previous run has ended."""
    timezone: str | None
    """The zone of `cron`, such as "Europe/Zurich". The default is the host's."""
    dst_gap: Literal["skip", "run"]
    """What to do about a time that daylight saving skips. The default, "run", runs just after the gap."""
    catch_up: Literal["run_once", "run", "skip"]
    """Which missed occurrences run: the latest ("run_once", the default), several ("run"), or none ("skip")."""
    max_catch_up: int
    """With `catch_up="run"`, how many of the latest missed occurrences run. The default is 10."""
    grace: Duration | None
    """With `catch_up="skip"`, which needs it: how late an occurrence may be and still run."""
    overlap: Literal["wait", "allow", "skip"]
    """If the last run has not ended, the next waits ("wait", the default), starts ("allow") or is dropped ("skip")."""
    jitter: Duration | None
    """Start each run up to this much later, but before the next occurrence."""
    expires_after: Duration | None
    """A run expires if it has not started this long after it was due."""
    alert_after: int | None
    """Report a problem after this many failed runs in a row: by default 2, or 1 if runs are a day or more apart."""
    expect_success_within: Duration | None
    """Report a problem if no run has succeeded for this long."""
    alert_to: str | Sequence[str] | None
    """The addresses that get its alerts, in place of the application's."""


class CommandScheduleOptions(ScheduleOptions, CommandOptions, total=False):
    """The keywords of `app.command`. The application's default `retries` and `timeout` do not apply to commands."""

    mail_output: bool
    """Whether to send the output of each run that has any to `alert_to`. By default it is not sent."""
    per_host: bool
    """Whether each host that declares it has a schedule of its own. By default one of them runs each occurrence."""


# A new option needs a default, which is left out of the row and the fingerprint. The fields that have none must stay
# so, and in this order, or released workers would take the same declaration for another.
class ScheduleDeclaration(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a schedule runs and when, as it is stored. Durations are in seconds."""

    job: str
    """The name of its job. That of a command begins with "command:"."""
    arguments: str
    """The job's arguments, as JSON."""
    options: JobOptions
    cron: str | None
    """Its cron expression, if it has one."""
    every: float | None
    """The time from the end of one run to the next, if it has no `cron`."""
    timezone: str
    """The zone of `cron`."""
    stored_dst_gap: Literal["skip", "run"] = msgspec.field(name="dst_gap")  # Read `dst_gap` instead.
    catch_up: Literal["run_once", "run", "skip"]
    """Which missed occurrences run."""
    max_catch_up: int
    """How many of them run with `catch_up="run"`."""
    grace: float | None
    """How late an occurrence may be with `catch_up="skip"`."""
    overlap: Literal["wait", "allow", "skip"]
    """What happens if the last run has not ended."""
    expires_after: float | None
    """How long after it was due a run expires."""
    alert_after: int | None
    """After how many failed runs in a row it is a problem, if that was given."""
    expect_success_within: float | None
    """After how long without a success it is a problem."""
    jitter: float | None = None
    """By how much a run may start later."""
    # Version 0.2 stored "skip" for a Python job that gave no `dst_gap`. So do we, or workers of the two versions would
    # take the same declaration for a conflict. This says that it was not given, and is no part of the fingerprint.
    has_default_dst_gap: bool = False
    for_host: str | None = None
    """With `per_host`, the one host that declares it."""
    own_options: tuple[str, ...] = ()  # If it was set at run time: those of `options` that are not the job's.
    # These two are only displayed. Nothing is ever run from a row.
    program: str | None = None
    """The name of a command's program."""
    command: str | None = None
    """The whole command, with `show_command`."""

    @property
    def dst_gap(self) -> Literal["skip", "run"]:
        """What happens at a time that daylight saving skips."""
        return "run" if self.has_default_dst_gap else self.stored_dst_gap

    @property
    def is_at_boot(self) -> bool:
        return self.cron == AT_BOOT

    @property
    def calendar(self) -> "Cron | None":
        return _calendar(self.cron, self.timezone, self.dst_gap) if self.cron and not self.is_at_boot else None

    @property
    def timing(self) -> tuple[object, ...]:
        return (self.cron, self.timezone, self.dst_gap) if self.cron else (self.every,)

    @property
    def expression(self) -> str:
        """When it runs, for display: its `cron`, or a text such as "every 5m"."""
        return self.cron or (f"every {brief(self.every)}" if self.every else "?")

    @property
    def waits_for_runs(self) -> bool:
        """Whether an unfinished run keeps the next occurrence from becoming a job."""
        return self.overlap == "wait" or self.every is not None

    @property
    def runs_alone(self) -> bool:
        """Whether its runs never overlap."""
        return self.waits_for_runs or self.overlap == "skip"

    def delay(self, key: str, occurrence: datetime) -> timedelta:
        """Returns the jitter of one occurrence. It is the same on every worker, and ends before the next one."""
        if not self.jitter:
            return timedelta()
        most, calendar = timedelta(seconds=self.jitter), self.calendar
        share = random.Random(f"{key} {occurrence.timestamp()}").random()
        return share * (min(most, calendar.after(occurrence) - occurrence) if calendar else most)

    def following(self, of_job: JobOptions) -> "ScheduleDeclaration":
        """Returns a copy with the options that its job has now, except for its own."""
        own = {name: getattr(self.options, name) for name in self.own_options}
        return msgspec.structs.replace(self, options=msgspec.structs.replace(of_job, **own))

    def showing(self, command: Command) -> "ScheduleDeclaration":
        """Returns a copy with as much of the command as may be displayed."""
        whole = storable(command.whole, MAX_SUMMARY) if command.is_shown else None
        return msgspec.structs.replace(self, program=storable(command.program, MAX_SUMMARY), command=whole)

    def fingerprint(self, command: Command | None) -> int:
        program = zlib.crc32(repr(command and command.identity).encode())
        declared = msgspec.json.encode(
            msgspec.structs.replace(self, program=None, command=None, has_default_dst_gap=False)
        )
        return zlib.crc32(declared) << _COMMAND_BITS | program % (1 << _COMMAND_BITS)

    def matches(self, fingerprint: int) -> bool:
        """Whether a worker with this fingerprint declares the same, as far as a row can tell."""
        return self.fingerprint(None) >> _COMMAND_BITS == fingerprint >> _COMMAND_BITS


@lru_cache(maxsize=4096)
def _calendar(expression: str, timezone: str | None, dst_gap: Literal["skip", "run"]) -> "Cron":
    from workhorse.schedules.cron import Cron  # Applications that only enqueue do not pay for croniter.

    return Cron(expression, timezone, dst_gap=dst_gap)


def declare(job: str, arguments: str, defaults: JobOptions, given: Mapping[str, Any]) -> ScheduleDeclaration:
    refuse_unknown("option", given, ScheduleOptions.__annotations__)
    cron, timezone = given.get("cron"), given.get("timezone")
    if (cron is None) == (given.get("every") is None):
        raise InvalidInput("give either cron or every")
    for name in ("cron", "timezone"):
        if not isinstance(given.get(name), str | None):
            raise InvalidInput(f"{name} must be a text, not {given[name]!r:.60}")
    dst_gap = _choice(given, "dst_gap", ("run", "skip"))
    has_default_dst_gap = "dst_gap" not in given and not job.startswith(COMMAND_PREFIX)
    is_at_boot = cron is not None and cron.strip().lower() == AT_BOOT
    if cron is None or is_at_boot:  # UTC is stored, so that workers in different zones declare the same.
        from workhorse.model.zones import load_zone

        expression, timezone = cron and AT_BOOT, load_zone(timezone or "UTC").key
    else:
        calendar = _calendar(cron, timezone, dst_gap)
        expression, timezone = calendar.expression, calendar.timezone
    catch_up = _choice(given, "catch_up", ("run_once", "run", "skip"))
    overlap = _choice(given, "overlap", ("wait", "allow", "skip"))
    if overlap == "skip" and catch_up == "run":
        raise InvalidInput('overlap="skip" would drop the runs that catch_up="run" makes up for: give one of them')
    if catch_up == "skip" and given.get("grace") is None:
        raise InvalidInput('catch_up="skip" needs grace: how late a run may still start')
    if catch_up != "skip" and given.get("grace") is not None:
        raise InvalidInput('grace has an effect only with catch_up="skip"')
    alert_after = given.get("alert_after")

    def duration(name: str) -> float | None:
        return optional_seconds(given.get(name), name, positive=True)

    return ScheduleDeclaration(
        job=job,
        arguments=arguments,
        options=defaults.updated({name: given[name] for name in CommonOptions.__annotations__ if name in given}),
        cron=expression,
        timezone=timezone,
        stored_dst_gap="skip" if has_default_dst_gap else dst_gap,
        has_default_dst_gap=has_default_dst_gap and cron is not None,
        catch_up=catch_up,
        max_catch_up=checked_number(given.get("max_catch_up", 10), "max_catch_up", 1, 10_000),
        overlap=overlap,
        jitter=optional_seconds(given.get("jitter"), "jitter") or None,
        alert_after=None if alert_after is None else checked_number(alert_after, "alert_after", 1, 1_000_000),
        every=duration("every"),
        grace=duration("grace"),
        expires_after=duration("expires_after"),
        expect_success_within=duration("expect_success_within"),
    )


def blank_declaration() -> ScheduleDeclaration:
    """Returns the declaration that is shown for a row that cannot be read."""
    return msgspec.structs.replace(declare("?", "{}", JobOptions(), {"every": 1}), every=None)


def _choice(given: Mapping[str, Any], name: str, choices: Sequence[str]) -> Any:
    value = given.get(name, choices[0])
    if value not in choices:
        raise InvalidInput(unknown(name, str(value), choices))
    return value
