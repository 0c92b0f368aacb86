"""Keeps the Secret, the webhook configuration's caBundles and this process's TLS context in step.

Every replica runs this, with no leader. Both writes are resourceVersion-checked, and the configuration is read before
the Secret, so a replica with an outdated Secret cannot overwrite a newer bundle.
"""

import asyncio
import base64
import contextlib
import logging
import os
import ssl
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from msgspec import Struct

from gpulease.kube.api import SECRETS, Api, Resource
from gpulease.kube.cache import Cache
from gpulease.kube.errors import ApiError, Conflict, NotFound
from gpulease.model.names import NO_BACKUP_LABEL, Json
from gpulease.service import running
from gpulease_webhook.certificates import Identity, ca_bundle, from_secret_data, renewed, to_secret_data

log = logging.getLogger(__name__)

CONFIGURATIONS = Resource("admissionregistration.k8s.io", "v1", "mutatingwebhookconfigurations", False)

# A new certificate waits this long before it is served, so that every API server has the new bundle.
PROPAGATION = timedelta(seconds=30)
_POLL_SECONDS = 30.0
_RETRY_SECONDS = 1.0


class Installation(Struct, frozen=True):
    """The objects that hold the certificates, and the names that those must cover."""

    namespace: str
    secret: str
    configuration: str
    dns_names: frozenset[str]


class _Version(NamedTuple):
    version: int


class TrustKeeper:
    """Makes and renews the certificate, and serves one that the API server trusts."""

    def __init__(
        self, api: Api, installation: Installation, clock: Callable[[], datetime] = lambda: datetime.now(UTC)
    ) -> None:
        self.ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.trusted = False
        self.serving: Identity | None = None
        self._api = api
        self._installation = installation
        self._clock = clock

    async def run(self) -> None:
        changed = asyncio.Event()
        configurations = Cache(
            self._api,
            CONFIGURATIONS,
            lambda body: _Version(int(body["metadata"]["resourceVersion"])),
            fields=f"metadata.name={self._installation.configuration}",
        )
        configurations.listen(lambda _old, _new: changed.set())
        complaint = ""
        async with running(configurations.run()):
            while True:
                changed.clear()
                try:
                    await self.reconcile()
                    pause, complaint = _POLL_SECONDS, ""
                except ApiError as error:
                    pause = _RETRY_SECONDS
                    if not isinstance(error, Conflict) and error.message != complaint:
                        complaint = error.message
                        log.warning("cannot keep the certificate trusted, and will retry: %s", complaint)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), pause)

    async def reconcile(self) -> None:
        configuration = await self._api.get(CONFIGURATIONS, self._installation.configuration)
        identities = await self._stored_identities()
        clients = [webhook["clientConfig"] for webhook in configuration.get("webhooks", ())]
        known = [identity for identity in identities if all(_trusts(client, identity) for client in clients)]
        self._serve(self._choice(identities, known))
        self.trusted = self.serving in known
        bundle = ca_bundle(identities)
        if any(client.get("caBundle") != bundle for client in clients):
            for client in clients:
                client["caBundle"] = bundle
            await self._api.replace(CONFIGURATIONS, configuration)
            log.info("wrote the caBundle of %s", self._installation.configuration)
            self.trusted = True

    async def _stored_identities(self) -> list[Identity]:
        place = self._installation
        try:
            secret = await self._api.get(SECRETS, place.secret, place.namespace)
        except NotFound:
            metadata = {"namespace": place.namespace, "name": place.secret}
            labels = {"app.kubernetes.io/name": "gpulease", "app.kubernetes.io/component": "webhook"}
            labels[NO_BACKUP_LABEL] = "true"
            secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {**metadata, "labels": labels}}
        stored = from_secret_data(secret.get("data") or {})
        wanted = renewed(stored, self.serving, place.dns_names, self._clock())
        if wanted != stored:
            write = self._api.replace if "resourceVersion" in secret["metadata"] else self._api.create
            await write(SECRETS, {**secret, "data": to_secret_data(wanted)})
        return wanted

    def _choice(self, identities: list[Identity], known: list[Identity]) -> Identity:
        newest, oldest = identities[0], identities[-1]
        propagated = newest in known and self._clock() - newest.made >= PROPAGATION
        can_wait = oldest in known and self._installation.dns_names <= oldest.names
        return oldest if can_wait and not propagated else newest

    def _serve(self, identity: Identity) -> None:
        if identity == self.serving:
            return
        # The ssl module loads keys only from paths. This one is in memory, so the key never reaches a disk.
        with os.fdopen(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(identity.certificate + identity.key)
            self.ssl_context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        self.serving = identity
        log.info("serving a certificate that is valid until %s", identity.expires.date())


def _trusts(client: Json, identity: Identity) -> bool:
    return identity.certificate in base64.b64decode(client.get("caBundle") or "")
