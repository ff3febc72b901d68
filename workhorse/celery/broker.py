"""What Celery takes for its broker. Celery makes each message and sends its signals as ever, then calls `publish`."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import kombu
from celery.exceptions import QueueNotFound
from kombu.transport import virtual

from workhorse.celery.messages import Message
from workhorse.model.errors import DatabaseError, Refused


def _refuse(what: str) -> NoReturn:
    raise Refused(f"{what} needs a broker, and this application's tasks go to Workhorse")


class _Channel(virtual.Channel):
    do_restore = False

    def basic_publish(self, message: Any, exchange: str, routing_key: str, **_: Any) -> None:
        """Drops events, for which nobody listens. Tasks never come this far."""
        if exchange != self.connection.client.transport_options["event_exchange"]:
            _refuse("a message that is no task")

    def basic_consume(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("Celery's own worker, like any consumer,")

    def _get(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("reading a queue")

    _purge = _size = _get


class Transport(virtual.Transport):
    Channel = _Channel
    driver_type = driver_name = "workhorse"
    connection_errors = (DatabaseError,)  # Celery turns these into the `OperationalError` of a broker that is down.


class _Producer(kombu.Producer):
    """All threads share one, so it is its own pool."""

    def __init__(self, amqp: "Amqp", connection: Any) -> None:
        super().__init__(connection, auto_declare=False)
        self._amqp = amqp

    @property
    def connections(self) -> "_Producer":
        """Celery looks for the transport under `producer_pool.connections.connection`."""
        return self

    def acquire(self, *_: Any, **__: Any) -> "_Producer":
        return self

    def __exit__(self, *_: object) -> None: ...

    def publish(
        self,
        body: Any,
        routing_key: str | None = None,
        exchange: Any = None,
        headers: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not (headers and "task" in headers and "id" in headers):
            if getattr(exchange, "name", exchange) != self._amqp.app.conf.event_exchange:
                _refuse("a message that is no task")
            return
        args, kwargs, links = body
        queue = self._queue(getattr(exchange, "name", exchange), routing_key or "", options.get("declare") or ())
        reprs = {name: str(options[name]) for name in ("argsrepr", "kwargsrepr") if options.get(name) is not None}
        serializer, priority = options.get("serializer") or "json", options.get("priority")
        name, id = headers["task"], str(headers["id"])
        self._amqp.send(Message(name, id, args, dict(kwargs), links, headers, queue, priority, serializer, reprs))

    def _queue(self, exchange: str | None, key: str, declared: Sequence[Any]) -> str:
        """Returns the queue to which a broker would deliver the message."""
        if not exchange:
            return key
        known = {queue.name: queue for queue in (*self._amqp.queues.values(), *declared)}
        bound = [name for name, queue in known.items() if _is_bound(queue, exchange, key)]
        if len(bound) > 1 or (bound and known[bound[0]].exchange.type == "fanout"):
            _refuse(f"the exchange {exchange!r}, which copies a task to several queues,")
        if not bound:
            raise QueueNotFound(f"no queue in task_queues takes the routing key {key!r} of the exchange {exchange!r}")
        return str(bound[0])


def _is_bound(queue: Any, exchange: str, key: str) -> bool:
    for binding in (queue, *queue.bindings):
        if binding.exchange is not None and binding.exchange.name == exchange:
            if binding.exchange.type == "topic":
                words = ({"*": r"\.[^.]+", "#": r"(\..*)?"}.get(one) or re.escape(f".{one}") for one in _words(binding))
                if re.fullmatch("".join(words), f".{key}"):
                    return True
            elif binding.exchange.type == "fanout" or key in (binding.routing_key, binding.routing_key or queue.name):
                return True
    return False


def _words(binding: Any) -> list[str]:
    return str(binding.routing_key).split(".")


class Amqp:
    """It goes in front of the application's `amqp` class."""

    app: Any
    queues: Any
    access: Any
    send: Callable[[Message], None]
    _producer: _Producer | None = None

    def Connection(self, *_: Any, **__: Any) -> Any:
        """Ignores the broker's address."""
        options = {"event_exchange": self.app.conf.event_exchange}
        return kombu.Connection(hostname="workhorse", transport=Transport, transport_options=options)

    def Producer(self, *_: Any, **__: Any) -> _Producer:
        return self.producer_pool

    @property
    def producer_pool(self) -> _Producer:
        if self._producer is None:
            self._producer = _Producer(self, self.Connection())
        return self._producer

    publisher_pool = producer_pool


class Control:
    """It goes in front of the application's `control` class."""

    revoke_one: Callable[[str, bool], None]

    def revoke(self, task_id: Any, destination: Any = None, terminate: bool = False, *_: Any, **__: Any) -> None:
        for one in task_id if isinstance(task_id, list | tuple | set) else [task_id]:
            self.revoke_one(str(one), terminate)

    def broadcast(self, command: str, *_: Any, **__: Any) -> NoReturn:
        _refuse(f"the remote command {command!r}")
