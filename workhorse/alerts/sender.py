"""The program that speaks to one target. It answers each "deliver" with "delivered", or "failed" and why.

It is a process of its own so that a hanging target can be cut off, and so that no log or tracer sees an address.
An answer never quotes a library or a server, since they quote the address.
"""

import base64
import logging
import os
import re
import signal
import smtplib
import socket
import ssl
import sys
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import unquote, urlsplit

from workhorse.alerts.targets import scheme_of, service_at
from workhorse.runners.programs.line import Line

_UNEXPLAINED = "the service did not take the message"


def _reason_in(error: BaseException | None) -> str | None:
    if isinstance(error, urllib.error.HTTPError):
        return f"HTTP status {error.code}"
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        return "the mail server refuses the recipient"
    if isinstance(error, smtplib.SMTPAuthenticationError):
        return "the mail server refuses the login"
    if isinstance(error, smtplib.SMTPResponseException):
        return f"SMTP status {error.smtp_code}"
    if isinstance(error, ssl.SSLError):
        return "its certificate is not trusted" if isinstance(error, ssl.SSLCertVerificationError) else "TLS failed"
    if isinstance(error, socket.gaierror):
        return "its host name is unknown"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return os.strerror(error.errno)
    return None if error is None else _reason_in(error.__cause__ or error.__context__)


class _Listener(logging.Handler):
    """Learns why a delivery failed. Apprise returns only that it did, but logs while it handles the error."""

    reason: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        status = re.search(r"\berror=([1-5]\d\d)\b", record.getMessage() if record.levelno > logging.INFO else "")
        self.reason = _reason_in(sys.exception()) or (f"HTTP status {status[1]}" if status else self.reason)


def _notify(address: str, recipient: int, message: dict[str, Any]) -> str | None:
    import apprise

    service, client, listener = service_at(address), apprise.Apprise(), _Listener()
    if scheme_of(address) in ("mailto://", "mailtos://"):
        service.targets = [service.targets[recipient]]
        service.headers.setdefault("Auto-Submitted", "auto-generated")  # No out-of-office notice answers it.
    body = message["body"]
    if len(body) > service.body_maxlen:  # The cause comes first and the remedy last.
        side = service.body_maxlen // 2 - 4
        body = f"{body[:side]}\n[...]\n{body[-side:]}"
    client.add(service)
    logger = logging.getLogger("apprise")
    logger.handlers = [listener]
    logger.setLevel(logging.DEBUG)
    if client.notify(body, message["title"], message["tone"], body_format="text", interpret_escapes=False):
        return None
    return listener.reason or _UNEXPLAINED


def _request(url: str) -> None:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), headers={"User-Agent": "Workhorse"})
    if login:
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(unquote(login).encode()).decode()}")
    urllib.request.urlopen(request).close()


def _answer(address: str, recipient: int, message: Any) -> str | None:
    try:
        if message:
            return _notify(address, recipient, message)
        _request(address)
    except Exception as error:
        return _reason_in(error) or type(error).__name__
    return None


def main() -> None:
    line, timeout = Line.inherited(0), int(sys.argv[1])
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # The alarm ends the process, even if its parent is gone.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    for _, *order in iter(line.receive, None):
        signal.alarm(timeout)
        reason = _answer(*order)
        line.send(["delivered"] if reason is None else ["failed", reason])
        signal.alarm(timeout)
