"""Makes a store from an entry of DATABASES. Its own connections use Django's driver and options."""

from typing import Any

from django.core.exceptions import ImproperlyConfigured
from sqlalchemy import URL, event

from workhorse.tables.store import Store

# Django adds these to shape values and cursors for its ORM, and leaves its own `pool` among Oracle's.
_FOR_THE_ORM = ("context", "cursor_factory", "prepare_threshold", "conv", "isolation_level", "client_flag", "pool")


def store_for(connection: Any) -> Store:
    if connection.vendor == "sqlite":
        name = str(connection.settings_dict["NAME"])
        path, is_uri = (name.partition("?")[0], {"uri": "true"}) if name.startswith("file:") else (name, {})
        return Store(URL.create("sqlite", database=path, query=is_uri))
    if connection.vendor not in _SERVERS:
        supported = "SQLite, PostgreSQL, MySQL, MariaDB or Oracle"
        raise ImproperlyConfigured(f"DATABASES[{connection.alias!r}]: Workhorse needs {supported}")
    options = {name: value for name, value in connection.get_connection_params().items() if name not in _FOR_THE_ORM}
    store = Store(_SERVERS[connection.vendor](connection, options))

    # The URL holds only texts, but an option may be any object, such as an SSLContext.
    @event.listens_for(store.engine, "do_connect", insert=True)
    def add_options(_dialect: object, _record: object, _arguments: object, given: dict[str, Any]) -> None:
        given.update(options)

    return store


def _postgres(connection: Any, options: dict[str, Any]) -> URL:
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        options["options"] = f"{options.get('options', '')} -c role={escaped}".strip()
    return _url(f"postgresql+{connection.Database.__name__}", options, "dbname")


def _mysql(connection: Any, options: dict[str, Any]) -> URL:
    options["charset"] = "utf8mb4"
    url = _url(f"mysql+{connection.Database.__name__.lower()}", options, "database")
    tls = options["ssl"] if isinstance(options.get("ssl"), dict) else {}
    files = {f"ssl_{name}": str(tls[name]) for name in ("ca", "capath", "cert", "key", "cipher") if tls.get(name)}
    return url.update_query_dict(files)


def _oracle(connection: Any, options: dict[str, Any]) -> URL:
    from django.db.backends.oracle.utils import dsn

    given = connection.settings_dict
    options.update(user=given["USER"], password=given["PASSWORD"], dsn=dsn(given))
    place = {"host": given["HOST"] or "localhost", "port": given["PORT"], "sid": given["NAME"]}
    login = {"user": given["USER"], "password": given["PASSWORD"]}
    return _url("oracle+oracledb", login | (place if given["PORT"] else {"host": given["NAME"]}), "sid")


def _url(driver: str, options: dict[str, Any], database_key: str) -> URL:
    """Returns the URL by which a supervisor, which imports no project, finds the database."""
    query = {name: str(value) for name, value in options.items() if type(value) in (str, int)}
    host = None if query.get("host", "").startswith("/") or "," in query.get("host", "") else query.pop("host", None)
    port = int(query.pop("port")) if host and "port" in query else None
    user, password, database = (query.pop(name, None) for name in ("user", "password", database_key))
    return URL.create(driver, user, password, host, port, database, query)


_SERVERS = {"postgresql": _postgres, "mysql": _mysql, "oracle": _oracle}
