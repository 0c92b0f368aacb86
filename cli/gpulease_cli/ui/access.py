"""Who may read the page. Loopback is open to every user of the machine, and to every site in the browser.

A link has a ticket that works once, since a command line is no secret. The browser gets a key for it, and sends that in
a header. A cookie would go to every port of the host, and with other sites' requests too.
"""

import secrets
from collections.abc import Callable

from starlette.datastructures import Headers

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_OWN_NAMES = ("127.0.0.1", "localhost")


class Access:
    """One unused ticket at a time, and one key."""

    def __init__(self, on_used: Callable[[], None]) -> None:
        self.ticket, self._key, self._on_used = secrets.token_urlsafe(16), secrets.token_urlsafe(32), on_used

    def redeem(self, headers: Headers) -> str | None:
        if not _bears(headers, self.ticket):
            return None
        self.ticket = secrets.token_urlsafe(16)
        self._on_used()
        return self._key

    def admits(self, headers: Headers) -> bool:
        return _bears(headers, self._key)


def names_this_machine(headers: Headers) -> bool:
    """Another site can make its own name resolve to loopback. The port is free, as a tunnel may change it."""
    return headers.get("host", "").partition(":")[0] in _OWN_NAMES


def _bears(headers: Headers, secret: str) -> bool:
    return secrets.compare_digest(headers.get("authorization", "").encode(), f"Bearer {secret}".encode())
