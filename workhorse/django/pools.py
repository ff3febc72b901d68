"""Django's pool of connections to PostgreSQL, as jobs use it.

The pool is made for requests: it hands out dead connections, and refuses whoever has waited for some seconds. A worker
has more slots than the pool has connections, and nobody would repeat a job that was refused.
"""

import functools
import logging
import time
from typing import Any

from django.db import connections

from workhorse.core.attempt.attempt import running

log = logging.getLogger("workhorse.django")

_BETWEEN_TRIES = 0.1  # Seconds


def aliases() -> list[str]:
    return [alias for alias, given in connections.settings.items() if given["OPTIONS"].get("pool")]


def make_patient() -> None:
    """Changes how this thread, which belongs to a job, takes its connections. Requests in other threads keep theirs."""
    for connection in map(connections.__getitem__, aliases()):
        if connection.vendor == "postgresql" and "get_new_connection" not in vars(connection):
            connection.get_new_connection = functools.partial(_wait_for_live_one, connection)


def _wait_for_live_one(connection: Any, params: dict[str, Any]) -> Any:
    from psycopg_pool import PoolTimeout, TooManyRequests

    pool, has_told = connection.pool, False
    while True:
        # The pool would go on with the login that it was made with.
        pool.kwargs.update({name: params[name] for name in params.keys() & {"user", "password"}})
        try:
            raw = type(connection).get_new_connection(connection, params)
        except (PoolTimeout, TooManyRequests):
            if (attempt := running.get()) is None:
                raise
            attempt.raise_if_cancelled()
            if not has_told:
                has_told = True
                log.warning("the job waits for a connection of the pool in DATABASES[%r]", connection.alias)
            time.sleep(_BETWEEN_TRIES)
            params = connection.get_connection_params()
            continue
        try:
            pool.check_connection(raw)
        except connection.Database.Error:  # The server has cut it. The pool replaces it when it comes back.
            pool.putconn(raw)
        else:
            return raw
