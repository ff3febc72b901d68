"""Reads the addresses of `alert_to` and `heartbeat_url`. Any part but the scheme may be a secret, and is not shown."""

import functools
import getpass
import re
import socket
from typing import Any
from urllib.parse import urlsplit

from workhorse.model.errors import InvalidInput

_SCHEME = re.compile(r"[a-z][a-z0-9]{1,19}://", re.I)
_LOCAL_USER = re.compile(r"\w[\w.+-]*", re.A)
_THIS_HOST = ("localhost", "127.0.0.1", "[::1]")


def scheme_of(address: str) -> str:
    return match[0].lower() if (match := _SCHEME.match(address)) else "no scheme"


def service_at(address: str) -> Any:
    """Returns Apprise's service for an address. The text of an `InvalidInput` goes after the address's name."""
    try:
        import apprise
        from apprise.logger import quiet_logs
        from apprise.plugins.email import NotifyEmail
    except ImportError:
        raise InvalidInput("needs Apprise: pip install 'workhorse[alerts]'") from None
    if scheme_of(address) == "mailto://" and not re.search(r"^[^?]*//[^/?]*@|[?&](from|user)=", address):
        address += f"{'&' if '?' in address else '?'}from={_local_sender()}"
    with quiet_logs():  # Apprise logs the parts of an address.
        service: Any = apprise.Apprise.instantiate(address) if address.isprintable() else None
    if service is None:
        raise InvalidInput("is not one that Apprise can use: its scheme is unknown, or a part is missing or wrong")
    if isinstance(service, NotifyEmail):
        _add_local_users(service)
    return service


def _add_local_users(mail: Any) -> None:
    """Gives a recipient such as `root` a domain. Apprise would drop it, and Exim takes none without one."""
    if not mail.smtp_host:
        raise InvalidInput("names no mail server")
    for name in mail.invalid_targets:
        if mail.smtp_host not in _THIS_HOST or not _LOCAL_USER.fullmatch(name):
            raise InvalidInput("has a recipient that is no mail address; only localhost takes one without a domain")
        mail.targets.append((False, f"{name}@localhost"))


@functools.cache
def _local_sender() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = ""
    host = socket.gethostname()
    host = host if re.fullmatch(r"([a-z0-9-]+\.)+[a-z]{2,}", host, re.I) else "localhost"
    return f"{user if re.fullmatch(r'[a-z0-9_-]+', user) else 'workhorse'}@{host}"


@functools.cache
def recipients_at(address: str) -> int:
    """Returns how many mails one message to this address makes. That is 1 for any other service."""
    service = service_at(address)
    return len(service.targets) if scheme_of(address) in ("mailto://", "mailtos://") else 1


def checked_heartbeat_url(url: object) -> str:
    try:
        if isinstance(url, str) and re.fullmatch(r"https?://[!-~]+", url, re.I):
            parts = urlsplit(url)
            if parts.hostname and parts.port != 0:
                return url
    except ValueError:
        pass
    raise InvalidInput("heartbeat_url must be an http:// or https:// address with a host, in ASCII and without spaces")
