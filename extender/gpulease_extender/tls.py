"""Mutual TLS for an existing kube-scheduler. It sends no other credentials to an extender."""

import logging
import ssl
from pathlib import Path

log = logging.getLogger(__name__)


def mutual_tls(certificate: Path, key: Path, client_ca: Path) -> ssl.SSLContext:
    """A context that picks up renewed files at the next handshake."""

    def load() -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the client's CA may be as old as the cluster's
        context.load_cert_chain(certificate, key)
        return context

    def stamps() -> list[int]:
        return [path.stat().st_mtime_ns for path in (certificate, key, client_ca)]

    loaded_at, current = stamps(), load()

    def use_current(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        nonlocal loaded_at, current
        try:
            if (changed_at := stamps()) != loaded_at:
                loaded_at, current = changed_at, load()
        except OSError as error:
            log.warning("keeping the certificate in use, as the new one cannot be loaded: %s", error)
        connection.context = current

    listening = load()
    listening.sni_callback = use_current
    return listening
