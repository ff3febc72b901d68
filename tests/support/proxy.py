"""A loopback TCP proxy that plays a bad network: delay, outages, and cuts at a chosen statement."""

import contextlib
import queue
import socket
import threading
import time
from urllib.parse import urlsplit

from tests.support.servers import HOST, reserve_port

CHUNK = 256 * 1024


class Proxy:
    """Stands in front of the server on `port`. `delay` is the seconds added to each round trip."""

    def __init__(self, port, delay=0.0):
        self.server_port = port
        self.delay = delay
        self._reservation, self.port = reserve_port()
        self._lock = threading.Lock()
        self._listener = None
        self._links = set()
        self._traps = []

    def __enter__(self):
        self.accept()
        return self

    def __exit__(self, *_):
        self.refuse()
        self._reservation.close()

    def url_for(self, url):
        """The same URL, leading through this proxy."""
        parts = urlsplit(url)
        login, at, _ = parts.netloc.rpartition("@")
        return parts._replace(netloc=f"{login}{at}{HOST}:{self.port}").geturl()

    def cut_all(self):
        """Cut every open connection. New ones are still accepted."""
        with self._lock:
            links = list(self._links)
        for link in links:
            link.cut()

    def go_silent(self):
        """Keep the open connections open, and drop their replies. New ones work."""
        with self._lock:
            for link in self._links:
                link.is_silent = True

    def refuse(self, *, cut=True):
        """Refuse new connections until `accept()`. With `cut`, the open ones end too: an outage."""
        with self._lock:
            listener, self._listener = self._listener, None
        if listener:
            _shut(listener)
            self._acceptor.join()
            listener.close()
        if cut:
            self.cut_all()

    def accept(self):
        with self._lock:
            if self._listener is None:
                self._listener = socket.create_server((HOST, self.port), backlog=512)
                self._acceptor = _spawn(self._accept_clients, self._listener)

    def cut_at(self, pattern, after, once_seen=None):
        """Cut the first connection whose client sends `pattern`; the event is set once that is done.

        The cut comes before the server gets the bytes or, with `after`, in place of its reply. With
        `once_seen`, only a connection that has sent those bytes since this call counts. Matching is on
        raw bytes: b"COMMIT" is also in "READ COMMITTED", and a prepared statement's text is sent only once.
        """
        trap = _Trap(pattern, after, once_seen)
        with self._lock:
            self._traps.append(trap)
        return trap.sprung

    def disarm(self):
        """Take back each `cut_at` that has not cut yet."""
        with self._lock:
            self._traps.clear()

    def _accept_clients(self, listener):
        while self._listener is listener:
            try:
                client, _ = listener.accept()
            except OSError:
                continue
            try:
                link = _Link(self, client, socket.create_connection((HOST, self.server_port)))
            except OSError:
                client.close()
                continue
            with self._lock:
                self._links.add(link)
            _spawn(self._serve, link)

    def _serve(self, link):
        link.run()
        with self._lock:
            self._links.discard(link)

    def _take_trap(self, link, data):
        with self._lock:
            for trap in self._traps:
                if trap.matches(link, data):
                    self._traps.remove(trap)
                    return trap
        return None


class _Trap:
    def __init__(self, pattern, after, once_seen):
        self.after = after
        self.sprung = threading.Event()
        self._sequence = [once_seen, pattern] if once_seen else [pattern]
        self._progress = {}

    def matches(self, link, data):
        awaited, tail = self._progress.get(link, (self._sequence, b""))
        data = tail + data
        while awaited and awaited[0] in data:
            data, awaited = data.partition(awaited[0])[2], awaited[1:]
        if awaited:
            self._progress[link] = awaited, data[-len(awaited[0]) :]  # a match may span two reads
        return not awaited


class _Link:
    """One client's connection. Replies wait in a queue, so a delay never holds up the reading."""

    def __init__(self, proxy, client, server):
        self._proxy, self._client, self._server = proxy, client, server
        self._replies = queue.SimpleQueue()
        self._trap = None
        self.is_silent = False
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run(self):
        with self._client, self._server:
            threads = [_spawn(self._read_replies), _spawn(self._deliver_replies)]
            self._forward_requests()
            for thread in threads:
                thread.join()

    def cut(self):
        _shut(self._client)
        _shut(self._server)

    def _forward_requests(self):
        with contextlib.suppress(OSError):
            while data := self._client.recv(CHUNK):
                self._trap = self._trap or self._proxy._take_trap(self, data)
                if self._trap and not self._trap.after:
                    break
                self._server.sendall(data)
        self.cut()

    def _read_replies(self):
        with contextlib.suppress(OSError):
            while (data := self._server.recv(CHUNK)) and not self._trap:
                if not self.is_silent:
                    self._replies.put((time.monotonic() + self._proxy.delay, data))
        self._replies.put(None)

    def _deliver_replies(self):
        with contextlib.suppress(OSError):
            for due, data in iter(self._replies.get, None):
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                self._client.sendall(data)
        self.cut()
        if self._trap:
            self._trap.sprung.set()


def _shut(end):
    # Unlike close(), this wakes the threads that are blocked on the socket.
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _spawn(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, name="proxy", daemon=True)
    thread.start()
    return thread
