"""Makes a job's session from the application's `session_factory`, which may be scoped, async or both."""

from functools import partial
from typing import TYPE_CHECKING, Any

from workhorse.db.database import Database
from workhorse.model.errors import InvalidInput

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


def async_class(factory: object) -> Any:
    """Returns the class of an `async_sessionmaker`'s sessions, or None for any other factory."""
    kind = getattr(_taken_apart(factory)[0], "class_", None)
    return kind if hasattr(kind, "sync_session_class") else None


def new_session(factory: object, database: Database, **bind: Any) -> "Session":
    """Makes a synchronous session, from any kind of factory.

    From an `async_sessionmaker` it takes the options, but not the engines: an async driver's connections work only on
    the event loop that opened them.
    """
    (maker, given), kind = _taken_apart(factory), async_class(factory)
    if kind is None:
        return maker(**given | bind)  # type: ignore[no-any-return]
    options = {**maker.kw, "info": dict(maker.kw.get("info", {})), **given}
    for one in filter(None, [options.pop("bind", None), *(options.pop("binds", None) or {}).values()]):
        if not database.is_at(url := one.engine.url):
            raise InvalidInput(f"the async session_factory leads to {url.database}, but the jobs live in {database}")
    sync_class = options.pop("sync_session_class", None) or kind.sync_session_class
    return sync_class(**options, bind=bind.get("bind", database.engine))  # type: ignore[no-any-return]


def _taken_apart(factory: object) -> tuple[Any, dict[str, Any]]:
    """Returns what makes a new session, and its arguments.

    A `scoped_session` is unwrapped to its own factory. It keeps one session for each thread, and all async jobs run in
    one thread, so they would share it.
    """
    if isinstance(factory, partial) and not factory.args:
        return factory.func, factory.keywords
    return getattr(factory, "session_factory", factory), {}
