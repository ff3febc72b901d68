"""Walks through one crontab, and gives each command the folder, shell, variables and mail that cron would."""

import os
import pwd
import re
import shutil
from pathlib import Path
from typing import Any

from workhorse.crontabs import mail, rewriting, shell, syntax
from workhorse.crontabs.writer import Item, Remark, ScheduleTable
from workhorse.model.errors import InvalidInput
from workhorse.model.text import shown
from workhorse.schedules.cron import Cron, as_cron_reads

MAX_BYTES = 2_000_000

_CRON_SETS = {"SHELL": "/bin/sh", "PATH": "/usr/bin:/bin"}
_PLAIN_SHELLS = ("/bin/sh", "/usr/bin/sh")
_USED_BY_EVERY_LINE = ("SHELL", "PATH", "HOME", "CRON_TZ")
_SPOOLS = (Path("/var/spool/cron/crontabs"), Path("/var/spool/cron"))
_ABOUT_VARIABLES = {
    "CRON_TZ": "CRON_TZ becomes timezone, as in cronie. Debian's cron ignores it, and goes by the host's zone",
    "TZ": "TZ reaches the commands but moves no time, as in cron. To move the times, set timezone",
    "LOGNAME": "LOGNAME stays the user's name, as in cron",
    "RANDOM_DELAY": 'RANDOM_DELAY delays nothing, as in Debian\'s cron. For a delay, set jitter = "10m"',
}


def read_crontab(data: bytes, path: Path | None, *, is_system: bool = False, user: str | None = None) -> list[Item]:
    """Returns a crontab's comments, schedules and our remarks, in order. `path` is None for standard input."""
    if path and not user and path.absolute().parent in _SPOOLS:
        user = path.name
    return _Reader(path, is_system, user).read(data)


class _Reader:
    def __init__(self, path: Path | None, is_system: bool, user: str | None) -> None:
        self.path, self.is_system, self.user = path, is_system, user
        self.source = self.place = str(path or "stdin")
        self.items: list[Item] = []
        self.variables: dict[str, str] = {}
        self.lost_variables: set[str] = set()
        self.addresses: dict[str, list[str]] = {}
        self.said: set[str] = set()

    def read(self, data: bytes) -> list[Item]:
        text = data.decode("utf-8-sig", "surrogateescape")
        if reason := self._why_unreadable(data):
            return [Remark(self.source, reason, is_loss=True)]
        if "\r\n" in text:
            self._say("its lines end in CRLF. Cron takes the CR for a part of each command, but here it is removed")
        if text and not text.endswith("\n"):
            self._say("its last line has no newline. Debian's cron may have ignored the whole file for that")
        for number, line in enumerate(text.split("\n"), 1):
            self.place = f"{self.source}:{number}"
            self._read_line(line.rstrip("\r").lstrip(syntax.BLANKS))
        if not any(isinstance(item, ScheduleTable) for item in self.items):
            self.items.append(Remark(self.source, "no schedule comes from it"))
        return self.items

    def _why_unreadable(self, data: bytes) -> str | None:
        if self.path and self.path.absolute().parent.name == "cron.d" and not re.fullmatch(r"[\w-]+", self.path.name):
            return "cron ignores a file of such a name in cron.d. To import it all the same, give it as standard input"
        if len(data) > MAX_BYTES:
            return f"it has more than {MAX_BYTES:,} bytes"
        if data.startswith((b"\xff\xfe", b"\xfe\xff")):
            return "it is UTF-16: save it again as UTF-8"
        if b"\r" in data.rstrip() and b"\n" not in data.rstrip():
            return "its lines end in CR alone: save it again with newlines"
        return None

    def _read_line(self, line: str) -> None:
        try:
            if line.startswith("#"):
                self.items.append(line)
            elif variable := syntax.split_variable(line):
                self._set(*variable)
            elif line.strip():
                syntax.refuse_other_than_text(line)
                self.items.append(self._schedule(syntax.read_entry(line, has_user=self.is_system)))
        except InvalidInput as error:
            hint = " (it holds a no-break space, which is no blank to cron)" * ("\xa0" in line)
            self.items += [Remark(self.place, f"{error}{hint}", is_loss=True), f"#   {line}"]

    def _set(self, name: str, written: str) -> None:
        self.lost_variables.add(name)
        self.variables.pop(name, None)
        syntax.refuse_other_than_text(name + written)
        value = syntax.unquoted(written)
        if not name or (name == "SHELL" and not value):
            raise InvalidInput("SHELL is empty" if name else "the variable has no name")
        if name == "CRON_TZ" and value:
            Cron("@daily", value)
        self.variables[name] = value
        self.lost_variables.remove(name)
        if name in ("MAILTO", "MAILFROM"):
            self.addresses[name], bad = mail.addresses(value)
            if bad:
                others = ", so only the others are used" * bool(self.addresses[name])
                raise InvalidInput(f"{shown(bad[0])} is neither a user nor a mail address with a full domain{others}")
        if name in ("CONTENT_TYPE", "CONTENT_TRANSFER_ENCODING"):
            raise InvalidInput(f"{name} reaches the commands, but our mails are always plain text")
        if name in _ABOUT_VARIABLES:
            self._say_once(_ABOUT_VARIABLES[name])
        if re.search(r"(^|[:/])(\$[{A-Z]|~/)", value):
            self._say(f"cron expands neither $ nor ~ in the value of {name}, and nor does Workhorse")
        if value == written and re.search(r"[ \t]#", value):
            self._say(f"the # and what follows are a part of the value of {name}, as in cron")

    def _schedule(self, entry: syntax.CronLine) -> ScheduleTable:
        for name in sorted(self.lost_variables):
            if name in _USED_BY_EVERY_LINE or re.search(rf"\$\{{?{re.escape(name)}\b", entry.command):
                raise InvalidInput(f"it needs {name}, which was not carried over")
        user = entry.user or self.user
        login, home = _account(user)
        env = _CRON_SETS | {"HOME": home} | self.variables | {"LOGNAME": login}
        if not self.is_system:
            self._look_for_user_column(entry.command, env["PATH"])
        options: dict[str, Any] = {"cron": self._when(entry.when), "command": self._command(entry, env)}
        if shell.has_pipe(options["command"]) and env["SHELL"] in _PLAIN_SHELLS:
            env["SHELL"], options["command"] = self._under_bash(options["command"], env["SHELL"])
        self._remark_on(entry)
        options |= {
            "stdin": entry.stdin,
            "overlap": "skip" if shell.skips_if_locked(entry.command) else None,
            "timezone": self.variables.get("CRON_TZ"),
            "user": user,
            "cwd": self._folder(env["HOME"]),
        }
        given = {key: value for key, value in options.items() if value}
        return ScheduleTable(self._name(entry), shell.program_and_argument(entry.command)[1], given | self._mail(), env)

    def _command(self, entry: syntax.CronLine, env: dict[str, str]) -> str:
        """Returns the command, changed where it would otherwise be less healthy than under cron."""
        command, is_at_boot = entry.command, entry.when == "@reboot"
        if os.path.basename(env["SHELL"]) not in ("sh", "dash", "bash", "ksh", "zsh"):
            return command
        if rewriting.leaves_a_process(command):
            if (is_at_boot or rewriting.revives_a_process(command)) and shutil.which("setsid", path=env["PATH"]):
                self._say(
                    "it starts a service, which setsid lets outlive a restart. Its output and status are not kept"
                )
                return rewriting.detached(command, env["SHELL"])
            self._say("a run lasts until what the & leaves in the background has ended, and a restart may end that")
            return command
        if is_at_boot:
            self._say("if this starts a service that never exits, add & and import it again, or a restart ends it")
        if (harmless := rewriting.with_harmless_statuses(command)) != command:
            self._say(
                "|| is added so that a test that says no, or a filter such as grep that finds nothing, fails no run"
            )
        return harmless

    def _remark_on(self, entry: syntax.CronLine) -> None:
        if entry.stdin:
            self._say(r"a bare % ends the command, and the rest is its input, as in cron. A plain % is written \%")
        if shell.discards_errors(entry.command):
            self._say_once("errors that go to /dev/null are not kept, so a failed run shows only its exit status")

    def _when(self, written: str) -> str:
        if written == "@reboot":
            self._say("@reboot also runs when Workhorse first starts, even if cron has run it since the boot")
            return written
        when = as_cron_reads(written)
        if when.lower() != written.lower():
            self._say(f"cron runs {shown(written)} at {shown(when)}, so that is written")
        return when

    def _look_for_user_column(self, command: str, search_path: str) -> None:
        first, *more = command.split()
        if more and _find_user(first) and not shutil.which(first, path=search_path):
            advice = f"{first} is a user, and no program: a file with a user column needs --system"
            if first == "root":  # Other users, such as mail and backup, may be programs that are not installed yet.
                raise InvalidInput(advice)
            self._say_once(advice)

    def _under_bash(self, command: str, own_shell: str) -> tuple[str, str]:
        """Returns the shell and the command for a line with a pipe."""
        bash = shutil.which("bash", path="/bin:/usr/bin:/usr/local/bin")
        if bash is None:
            self._say("this host has no bash, so a failure before the last stage of the pipe goes unseen, as in cron")
            return own_shell, command
        self._say(f"it has a pipe, so it runs under bash instead of {own_shell}: a stage that fails then fails the run")
        if shell.echoes_escapes(command):
            self._say(r"xpg_echo makes bash's echo expand \n and the like, as that of Debian's sh does")
            return bash, f"shopt -s xpg_echo; {command}"
        return bash, command

    def _folder(self, home: str) -> str:
        """Returns the folder in which a command starts. Cron runs a command even if it cannot enter HOME."""
        is_plain = os.path.isabs(home) and "$" not in home
        if is_plain and os.path.isdir(home):
            return home
        if is_plain and "HOME" in self.variables:
            self._say_once(f"the folder {shown(home)} is missing: make it, or the commands fail")
            return home
        self._say_once(f"HOME is {shown(home)}, which cannot be used as the folder, so the commands start in /")
        return "/"

    def _mail(self) -> dict[str, Any]:
        if "MAILTO" not in self.addresses:
            self._say_once("no MAILTO is set, so output is kept with the job. Cron would mail it to the line's user")
            return {}
        if not self.addresses["MAILTO"]:
            return {"alert_to": []}
        self._say_once(
            "MAILTO becomes alert_to, through the mail server on localhost:25. It needs Apprise: pip install apprise"
        )
        url = mail.through_local_server(self.addresses["MAILTO"], self.addresses.get("MAILFROM", []))
        return {"alert_to": [url], "mail_output": True}

    def _name(self, entry: syntax.CronLine) -> str:
        program = shell.program_name(entry.command) or "command"
        package = self.path.name if self.path and self.is_system and self.path.name != "crontab" else ""
        return program if program.startswith(package) else f"{package}-{program}"

    def _say(self, text: str) -> None:
        self.items.append(Remark(self.place, text))

    def _say_once(self, text: str) -> None:
        if text not in self.said:
            self.said.add(text)
            self._say(text)


def _account(user: str | None) -> tuple[str, str]:
    """Returns the name and the home of a user, or of whoever runs the import."""
    if user is None:
        try:
            return pwd.getpwuid(os.getuid()).pw_name, str(Path.home())
        except KeyError:  # A container may run under a number that has no name.
            return str(os.getuid()), os.environ.get("HOME", "/")
    if account := _find_user(user):
        return account.pw_name, account.pw_dir
    raise InvalidInput(f"this host has no user {shown(user)}")


def _find_user(name: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        return None
