"""Makes a store from an entry of DATABASES. Its own connections use Django's driver and options."""

import contextlib
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from sqlalchemy import URL, event

from workhorse.tables.store import Store

# Django adds these to shape values and cursors for its ORM, and leaves its own `pool` among Oracle's.
_FOR_THE_ORM = ("context", "cursor_factory", "prepare_threshold", "conv", "isolation_level", "client_flag", "pool")
# The options that say which database is meant. On Oracle, a user is a schema.
_NAMING = {"postgresql": ("dbname",), "mysql": ("database",), "oracle": ("user", "dsn")}


def name_of(alias: str) -> object:
    """Returns what a test runner changes in the settings to lead to its own database."""
    given = connections.settings[alias]
    return given["NAME"], given["USER"] if connections[alias].vendor == "oracle" else None


def store_for(connection: Any, pool_mode: str | None) -> Store:
    if connection.vendor == "sqlite":
        name = str(connection.settings_dict["NAME"])
        path, is_uri = (name.partition("?")[0], {"uri": "true"}) if name.startswith("file:") else (name, {})
        return Store(URL.create("sqlite", database=path, query=is_uri))
    if connection.vendor not in _NAMING:
        supported = "SQLite, PostgreSQL, MySQL, MariaDB or Oracle"
        raise ImproperlyConfigured(f"DATABASES[{connection.alias!r}]: Workhorse needs {supported}")
    alias, first = connection.alias, _options(connection)
    url = _URLS[connection.vendor](connection, first)
    store = Store(url.update_query_dict({"pool_mode": pool_mode} if pool_mode else {}))
    naming = {name: first[name] for name in _NAMING[connection.vendor] if name in first}

    @event.listens_for(store.engine, "do_connect")
    def read_settings(_dialect: object, _record: object, _arguments: object, given: dict[str, Any]) -> None:
        """Asks for each connection, since a password may be a token that lasts minutes.

        The database stays the same, so that what a test leaves running never reaches the real one.
        """
        now = _options(connections.create_connection(alias)) | naming
        for name in first.keys() - now.keys():
            given.pop(name, None)
        given.update(now)
        store.password = now.get("password")  # Errors are searched for it.

    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        statement = 'SET ROLE "{}"'.format(role.replace('"', '""'))

        @event.listens_for(store.engine, "connect", insert=True)
        def assume_role(raw: Any, _record: object) -> None:
            with contextlib.closing(raw.cursor()) as cursor:
                cursor.execute(statement)
            raw.commit()

    return store


def _options(connection: Any) -> dict[str, Any]:
    """Returns the arguments of the driver's `connect`."""
    options = {name: value for name, value in connection.get_connection_params().items() if name not in _FOR_THE_ORM}
    if connection.vendor == "mysql":
        options["charset"] = "utf8mb4"
    elif connection.vendor == "oracle":
        from django.db.backends.oracle.utils import dsn

        given = connection.settings_dict
        options.update(user=given["USER"], password=given["PASSWORD"], dsn=dsn(given))
    return options


# --- URLs, by which a process that has not imported the project finds the database


def _postgres(connection: Any, options: dict[str, Any]) -> URL:
    return _url(f"postgresql+{connection.Database.__name__}", options, "dbname")


def _mysql(connection: Any, options: dict[str, Any]) -> URL:
    url = _url(f"mysql+{connection.Database.__name__.lower()}", options, "database")
    tls = options["ssl"] if isinstance(options.get("ssl"), dict) else {}
    files = {f"ssl_{name}": str(tls[name]) for name in ("ca", "capath", "cert", "key", "cipher") if tls.get(name)}
    return url.update_query_dict(files)


def _oracle(connection: Any, options: dict[str, Any]) -> URL:
    """The address is an Easy Connect string such as `host:1521/service`, a descriptor, or an alias of tnsnames.ora."""
    place = {"host": options["dsn"]}
    if any(sign in options["dsn"] for sign in "/:("):
        parsed = connection.Database.ConnectParams()
        parsed.parse_connect_string(options["dsn"])
        place = {name: _first(getattr(parsed, name)) for name in ("host", "port", "sid", "service_name")}
    return _url("oracle+oracledb", {"user": options["user"], "password": options["password"], **place}, "sid")


def _first(value: Any) -> Any:
    """A descriptor with several addresses gives lists."""
    return _first(value[0]) if isinstance(value, list) else value


def _url(driver: str, options: dict[str, Any], database_key: str) -> URL:
    query = {name: str(value) for name, value in options.items() if type(value) in (str, int)}
    host = None if query.get("host", "").startswith("/") or "," in query.get("host", "") else query.pop("host", None)
    port = int(query.pop("port")) if host and "port" in query else None
    user, password, database = (query.pop(name, None) for name in ("user", "password", database_key))
    return URL.create(driver, user, password, host, port, database, query)


_URLS = {"postgresql": _postgres, "mysql": _mysql, "oracle": _oracle}
