"""How settings are found: the command line, then the environment, then workhorse.toml."""

import importlib
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from sqlalchemy import URL

from workhorse.alerts.command import command_callback
from workhorse.app import NO_DATABASE, Workhorse
from workhorse.db import relative_paths
from workhorse.db.database import Database
from workhorse.db.dialects import dialect_for
from workhorse.model import settings_files
from workhorse.model.errors import InvalidInput, WorkhorseError
from workhorse.model.settings import (
    NOT_SET,
    Processes,
    WorkerOptions,
    WorkerSettings,
    checked_keep_finished,
    checked_processes,
)
from workhorse.model.settings_files import LogFormat, Source, working_folder
from workhorse.model.text import checked_name, refuse_unknown
from workhorse.model.times import optional_seconds, seconds
from workhorse.model.tracebacks import where_and_what
from workhorse.model.values import LogLevel, read_log_level, read_path
from workhorse.notifiers import FileNotifier, Notifier, RedisNotifier
from workhorse.schedules import schedule_tables
from workhorse.schedules.commands import Command, read_cwd
from workhorse.schedules.schedule_tables import COMMAND_KEYS, DEFAULT_KEYS, JOB_KEYS

FILE_NAME = "workhorse.toml"
_IN_DJANGO = "no database is named: in a Django project, begin the command with `python manage.py workhorse`"
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")

# At the top of the file, [queues] holds the queues' rules. Only a group can say which queues it serves.
_WORKER_KEYS = WorkerOptions.__annotations__.keys() - {"queues"}
_QUEUE_KEYS = ("concurrency", "ordered", "rate", "burst", "max_wait")
_INCLUDED_KEYS = ("schedules", "defaults", "alert_to")


class _File(msgspec.Struct):
    database: str | None = None
    app: str | None = None
    name: str | None = None
    release: str | None = None
    max_wait: float | str | None = None
    keep_finished: Any = None
    log_file: str | None = None
    log_format: LogFormat = "text"
    log_level: LogLevel = "info"
    state_dir: str | None = None
    notifier: str | None = None
    notifier_path: str | None = None
    redis_url: str | None = None
    alert_command: str | list[str] | None = None
    alert_to: str | list[str] | None = None
    heartbeat_url: str | None = None
    include: Any = None
    defaults: dict[str, Any] = {}
    processes: Any = None
    boot_timeout: float | str = 60
    metrics_port: Annotated[int, msgspec.Meta(ge=0, le=65_535)] | None = None
    metrics_host: str = "127.0.0.1"
    queues: dict[str, Any] = {}
    schedules: dict[str, Any] = {}
    workers: dict[str, Any] = {}


_TOP_KEYS = {*_File.__struct_fields__, *_WORKER_KEYS}


@dataclass(frozen=True)
class Group:
    """A [workers.NAME] table: `options` go to `app.worker()`."""

    name: str
    processes: Processes
    options: dict[str, Any]


@dataclass
class Config:
    path: Path | None = None  # It is None if there is no file.
    database: URL | None = None
    app: str | None = None
    file: _File = field(default_factory=_File)
    worker_options: dict[str, Any] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    boot_timeout: float = 60
    max_wait: float | None = None
    keep_finished: float = NOT_SET
    sources: list[Source] = field(default_factory=list)  # The file, and then those that it includes.
    # These came from the command line or the environment, and are passed on to other processes.
    given_database: str | None = None
    given_app: str | None = None

    @classmethod
    def find(cls, *, database: str | None = None, app: str | None = None, config: Path | None = None) -> "Config":
        """Reads and checks the file. Imports no application and opens no database."""
        self = cls.unread(config)
        if self.path:
            self._read(self.path)
        if database := database or os.environ.get("WORKHORSE_DATABASE_URL"):
            self.database = cls().url(database)
            self.given_database = self.database.render_as_string(hide_password=False)
            if self.database.drivername == "sqlite" and not self.database.query:  # Its path will be read again.
                self.given_database = self.given_database.replace("$", "$$")
        self.given_app = app or os.environ.get("WORKHORSE_APP") or None
        self.app = self.given_app or self.file.app
        return self

    @classmethod
    def unread(cls, config: Path | None = None) -> "Config":
        """Locates the file, but leaves every key at its default."""
        named = config or os.environ.get("WORKHORSE_CONFIG")
        path = working_folder() / Path(named or FILE_NAME).expanduser()
        return cls(path if named or path.exists() else None)

    def read_state_dir(self) -> Path:
        """Reads this one key, so that a mistake in another does not keep a daemon from being stopped."""
        with self._at(""):
            self.file.state_dir = _typed(settings_files.read(self.path).keys, "state_dir", str) if self.path else None
        return self.state_dir

    @property
    def folder(self) -> Path:
        """Relative paths in the file start here."""
        return self.path.parent if self.path else working_folder()

    @property
    def state_dir(self) -> Path:
        return self.resolved(self.file.state_dir or ".workhorse")

    @property
    def alert_command(self) -> Command | None:
        with self._at("alert_command"):
            return None if self.file.alert_command is None else Command.of(self.file.alert_command, self.folder)

    @property
    def version(self) -> tuple[str, str] | None:
        """The file's path, and a digest of what was read from it and from the files that it includes."""
        return (str(self.path), settings_files.digest(self.sources)) if self.sources else None

    def check(self) -> Workhorse:
        """Raises for every mistake that can be found without importing the application. Returns what it declared."""
        if self.app is None:
            app = self.full_app()
        else:
            self._declare_all(app := Workhorse(), with_jobs=False)
        with self._at(""):
            app.registry.check_users()
        return app

    def operator_app(self) -> Workhorse:
        """Returns an app to look and steer with. It imports the application only if nothing else names the database."""
        if self.database is None and self.app:
            return self._bound(self._import_app())
        return self._bound(Workhorse())

    def full_app(self, *, stay: bool = False) -> Workhorse:
        """Returns the application with all that the file declares, to run and enqueue jobs with.

        With `stay`, the process stays in the folder where the app's relative SQLite path starts, as its jobs expect.
        """
        app = self._bound(self._import_app(stay=stay) if self.app else Workhorse())
        self._declare_all(app, with_jobs=True)
        return app

    def file_app(self) -> Workhorse:
        """Returns an app with only what the file declares, for when the application cannot be imported."""
        self._declare_all(app := self._bound(Workhorse()), with_jobs=False)
        return app

    def _declare_all(self, app: Workhorse, *, with_jobs: bool) -> None:
        app.worker_settings = app.worker_settings.updated(self.worker_options)
        with self._at("name"):
            if self.file.name and app.registry.name not in (None, self.file.name):
                raise InvalidInput(f"the app is named {app.registry.name!r}, not {self.file.name!r}: make them agree")
            app.registry.name = app.registry.name or self.file.name
        app.registry.release = self.file.release or app.registry.release
        app.registry.max_wait = self.max_wait or app.registry.max_wait
        app.registry.keep_finished = self.keep_finished or app.registry.keep_finished
        self._add_alert_targets(app)
        for name, table in self.file.queues.items():
            with self._at(f"queues.{name}"):
                _refuse_unknown_in_table("key", table, _QUEUE_KEYS)
                app.queue(name, **{**table, "ordered": bool(_typed(table, "ordered", bool))})
        app.settings_for({})  # This declares Celery's tasks, which the schedules may name.
        self._declare_schedules(app, with_jobs=with_jobs)
        if with_jobs:  # The application may name the addresses.
            with self._at(""):
                app.registry.alerting.check()

    def _declare_schedules(self, app: Workhorse, *, with_jobs: bool) -> None:
        declared_in: dict[str, Path] = {}
        for_all, names_a_user = self._defaults(self.sources[0]) if self.sources else {}, False
        for source in self.sources:
            own = self._defaults(source)
            defaults = schedule_tables.over(for_all, own)
            for key, table in source.keys.get("schedules", {}).items():
                with self._at(f"schedules.{key}", source.path):
                    if declared_in.setdefault(key, source.path) != source.path:
                        raise InvalidInput(f"this key is declared twice, here and in {declared_in[key]}")
                    _check_schedule_keys(key, _table(table))
                    # A relative cwd starts in the folder of the file that gives it.
                    folder = self.folder if "cwd" in for_all.keys() - {*own, *table} else source.path.parent
                    table = schedule_tables.over(defaults, table)
                    names_a_user |= "user" in table
                    if "command" in table:
                        cwd = read_cwd(_typed(table, "cwd", str) or ".", _typed(table, "user", str))
                        table["cwd"] = folder / cwd
                        app.command(key, **table)
                    elif with_jobs:
                        _declare_job(app, key, table)
        if names_a_user:
            with self._at("user"):
                settings_files.refuse_if_others_can_write(self.sources)

    def _defaults(self, source: Source) -> dict[str, Any]:
        with self._at("defaults", source.path):
            table = _table(source.keys.get("defaults", {}))
            for key in sorted(table.keys() & {"command", "job", "params"}):
                raise InvalidInput(f"{key} belongs under a [schedules.KEY]")
            schedule_tables.refuse_mistakes(table)
            _refuse_unknown_in_table("option", table, DEFAULT_KEYS)
            is_included = source is not self.sources[0]
            own_alerts = {key: source.keys[key] for key in source.keys.keys() & {"alert_to"} if is_included}
            defaults = own_alerts | dict(table)
            # A trial blames a bad value on this table. The options left out are only whole with a schedule's own.
            trial = {key: defaults[key] for key in defaults.keys() - {"catch_up", "grace", "cwd"}}
            if trial:
                trial.setdefault("every", None if "cron" in trial else 1)
                Workhorse().command("defaults", "true", **trial)
            return defaults

    def _add_alert_targets(self, app: Workhorse) -> None:
        """Gives the app every target of alerts that the top of the file names."""
        with self._at(""):
            app.registry.alerting.set_for_all(alert_to=self.file.alert_to, heartbeat_url=self.file.heartbeat_url)
        if command := self.alert_command:
            app.on_problem(command_callback(command))
        if self.path:
            app.registry.alerting.state_dir = self.state_dir

    def _read(self, path: Path) -> None:
        with self._at(""):
            main = settings_files.read(path)
            raw = dict(main.keys)
            for key in sorted(raw.keys() & {"retries", "timeout"}):  # A job takes its defaults when it is imported.
                raise InvalidInput(f"{key} belongs under a [schedules.KEY], or for all jobs in Workhorse({key}=...)")
            for key in sorted(raw.keys() & DEFAULT_KEYS - _TOP_KEYS):
                raise InvalidInput(f"{key} belongs under a [schedules.KEY], or for all of them under [defaults]")
            refuse_unknown("key", raw, _TOP_KEYS)
            self.worker_options = {name: raw.pop(name) for name in _WORKER_KEYS & raw.keys()}
            WorkerSettings().updated(self.worker_options)
            raw["log_level"] = read_log_level(raw.get("log_level", "info"))
            raw["log_format"] = str(raw.get("log_format", "text")).lower()
            refuse_unknown("log_format", [raw["log_format"]], get_args(LogFormat))
            self.file = msgspec.convert(raw, _File)
            self.file.processes = checked_processes(raw["processes"]) if "processes" in raw else None
            for key in raw.keys() & {"name", "release"}:
                checked_name(raw[key], key)
            self.max_wait = optional_seconds(self.file.max_wait, "max_wait", positive=True)
            self.keep_finished = checked_keep_finished(self.file.keep_finished)
            self.boot_timeout = seconds(self.file.boot_timeout, "boot_timeout", positive=True)
        for key in sorted(raw.keys() & {"log_file", "state_dir", "notifier_path"}):
            with self._at(key):
                read_path(raw[key])
        with self._at("database"):
            self.database = None if self.file.database is None else self.url(self.file.database)
        self.groups = [self._group(name, table) for name, table in self.file.workers.items()]
        with self._at("include"):
            included = settings_files.included_by(main)
        self.sources = [main, *map(self._read_included, included)]

    def _read_included(self, path: Path) -> Source:
        with self._at("", path):
            source = settings_files.read(path)
            for key in sorted(source.keys.keys() & _TOP_KEYS - set(_INCLUDED_KEYS)):
                raise InvalidInput(f"{key} belongs in {self.path}: an included file holds schedules and their defaults")
            refuse_unknown("key", source.keys, _INCLUDED_KEYS)
            _typed(source.keys, "schedules", dict[str, Any])
            return source

    def _group(self, name: str, table: Any) -> Group:
        with self._at(f"workers.{name}"):
            _refuse_unknown_in_table("key", table, {"processes", *WorkerOptions.__annotations__})
            options = {key: value for key, value in table.items() if key != "processes"}
            _typed(table, "queues", list[str] | str)
            WorkerSettings().updated(options)
            if not re.fullmatch(r"\w[\w-]{0,49}", name):  # It becomes part of files' names.
                raise InvalidInput("a group's name has up to 50 letters, digits, _ and -")
            return Group(name, checked_processes(table.get("processes", 1)), options)

    def _bound(self, app: Workhorse) -> Workhorse:
        database = self.database
        if database is None and not app.has_database:
            if self.path is None:
                raise InvalidInput(_IN_DJANGO if os.path.exists("manage.py") else NO_DATABASE)
            database = self.url("workhorse.db")
        if database is not None and app.has_database and not app.uses_database(database):
            ours, theirs = Database(database), app.database_name
            raise InvalidInput(f"the app uses the database {theirs}, but the settings name {ours}: make them agree")
        app.bind(database)
        with self._at("notifier"):
            app.bind(notifier=self._notifier())
        return app

    def _notifier(self) -> str | Notifier | None:
        file = self.file
        if file.redis_url and file.notifier in (None, "redis"):
            return RedisNotifier(file.redis_url)
        if file.notifier_path and file.notifier in (None, "file"):
            return FileNotifier(self.resolved(file.notifier_path))
        return file.notifier

    def url(self, text: str) -> URL:
        """Parses a database's URL, or the bare path of a SQLite file. A relative path starts in `folder`."""
        text = text.strip()
        if text.startswith("sqlite") and ":///" in text and "?" not in text and not text.endswith(":memory:"):
            text = text.partition(":///")[2].replace("$", "$$")  # A URL has no variables.
        elif not text.endswith(_SQLITE_SUFFIXES) or ":" in text or "@" in text:
            return dialect_for(text).url  # Any other word is more likely a slip than the name of a new file.
        return URL.create("sqlite", database=str(self.resolved(text)))

    def resolved(self, path: str) -> Path:
        return self.folder / read_path(path)

    def _import_app(self, *, stay: bool = False) -> Workhorse:
        given, _, attribute = str(self.app).strip().partition(":")
        # Links are resolved, so that an old worker's late imports stay in its release after a deploy switches one.
        folders = [os.path.realpath(one) for one in (self.folder, working_folder()) if one.is_absolute()]
        module_name, own_folder = _module_of(given, folders)
        folders[:0] = filter(None, [own_folder])
        sys.path[:0] = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
        start = Path(own_folder) if own_folder and not self.path else self.folder
        named = Path(self.database.database or "") if self.database else Path()
        with relative_paths.starting_in(start, except_for=named.resolve() if named.is_absolute() else None) as way_back:
            try:
                module = importlib.import_module(module_name)
            except (Exception, SystemExit) as error:
                raise InvalidInput(f"cannot import the app {self.app}: {where_and_what(error)}") from None
            if stay:
                way_back.pop_all()
        app = getattr(module, attribute or "app", None)
        if not isinstance(app, Workhorse):
            found = [f"{module_name}:{name}" for name, value in vars(module).items() if isinstance(value, Workhorse)]
            advice = f"did you mean {' or '.join(found)}?" if found else "give the app as module:attribute"
            raise InvalidInput(f"{module_name} has no Workhorse named {attribute or 'app'!r}: {advice}")
        return app

    @contextmanager
    def _at(self, key: str, path: Path | None = None) -> Iterator[None]:
        """Puts the file and the key in front of an error's message."""
        try:
            yield
        except (WorkhorseError, msgspec.ValidationError) as error:
            cause = str(error).replace("`$.", "`").removeprefix(f"schedule {key.partition('.')[2] or key!r}: ")
            raise InvalidInput(": ".join(filter(None, (str(path or self.path or ""), key, cause)))) from None


def _module_of(given: str, folders: list[str]) -> tuple[str, str | None]:
    """Takes a module's name or a file's path. Returns the name, and its folder if it lies in none of `folders`."""
    if given and not given.startswith((".", "/", "~")):
        return given.removesuffix(".py").replace("/", "."), None
    for start in folders:
        file = Path(start, os.path.expanduser(given.removesuffix(".py") + ".py"))
        if file.is_file():
            file = file.parent.resolve() / file.stem
            if inside := next((folder for folder in folders if file.is_relative_to(folder)), None):
                return ".".join(file.relative_to(inside).parts), None
            return file.name, str(file.parent)
    raise InvalidInput(f"cannot import the app: {given!r} is neither a module's name nor a Python file")


def has_password(url: URL) -> bool:
    return bool(url.password or "password" in url.query)


def _check_schedule_keys(key: str, table: Mapping[str, Any]) -> None:
    if "command" not in table and "job" not in table:
        _refuse_dotted_key(key, table)
    schedule_tables.refuse_mistakes(table)
    if ("command" in table) == ("job" in table):
        _refuse_unknown_in_table("option", table, COMMAND_KEYS | JOB_KEYS)
        raise InvalidInput("give either command or job")
    _refuse_unknown_in_table("option", table, COMMAND_KEYS if "command" in table else JOB_KEYS)
    _typed(table, "env", dict[str, str | int])
    _typed(table, "host", str)


def _declare_job(app: Workhorse, key: str, table: Mapping[str, Any]) -> None:
    definition = app.registry.find(_typed(table, "job", str))
    # The params pass through JSON, so that a text can become the date or enum that the job asks for.
    params = definition.codec.decode(msgspec.json.encode(_typed(table, "params", dict[str, Any]) or {}))
    app.schedule(key, **{**table, "job": definition.name, "params": params})


def _refuse_dotted_key(key: str, table: Mapping[str, Any]) -> None:
    """TOML reads [schedules.backup.sh] as a table `sh` inside the schedule `backup`."""
    for name, inner in table.items():
        if isinstance(inner, dict) and name not in ("env", "params"):
            _refuse_dotted_key(f"{key}.{name}", inner)
            raise InvalidInput(f'a key with a dot needs quotes: [schedules."{key}.{name}"]')


def _table(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise InvalidInput("must be a table, with a [header] of its own")
    return value


def _refuse_unknown_in_table(what: str, table: Any, known: Collection[str]) -> None:
    for key in sorted(_table(table).keys() & _TOP_KEYS - set(known)):
        raise InvalidInput(f"{key} is a key of the whole file, so it must stand above the first [header]")
    refuse_unknown(what, table, known)


def _typed(table: Mapping[str, Any], key: str, kind: Any) -> Any:
    try:
        return msgspec.convert(table.get(key), kind | None)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{key}: {error}") from None
