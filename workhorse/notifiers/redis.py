"""Redis's publish and subscribe, for several hosts on MySQL or Oracle."""

import threading
from collections.abc import Callable

from workhorse.model.errors import InvalidInput
from workhorse.notifiers.base import CHANNEL, BackgroundNotifier


class RedisNotifier(BackgroundNotifier):
    """Wakes the workers of all hosts through a Redis channel. It needs the extra `redis`."""

    def __init__(self, url: str = "redis://localhost:6379", channel: str = CHANNEL) -> None:
        super().__init__()
        try:
            import redis
        except ImportError:
            raise InvalidInput("the redis notifier needs its driver: pip install redis") from None
        try:
            self._redis = redis.Redis.from_url(
                url, socket_connect_timeout=1, socket_timeout=2, health_check_interval=10
            )
        except ValueError:
            raise InvalidInput("the Redis URL cannot be read; write redis://host:6379") from None
        self._channel = channel

    def send(self) -> None:
        self._redis.publish(self._channel, "")

    def listen(self, wake: Callable[[], None], stopped: threading.Event) -> None:
        with self._redis.pubsub() as subscription:
            subscription.subscribe(self._channel)
            while not stopped.is_set():
                # The reply to the subscription wakes too, for what came while nobody listened.
                if subscription.get_message(timeout=1):
                    wake()
