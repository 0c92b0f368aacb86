"""A small blocking client for the sandbox's API server. Objects are plain JSON, and errors are those of the core."""

import http.client
import select
import ssl
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

import orjson

from gpulease.kube.api import Resource
from gpulease.kube.decoding import decode
from gpulease.kube.errors import NotFound, Unavailable, error_for
from gpulease.model.names import Json
from gpulease_sandbox.credentials import Login

SERVICE_ACCOUNTS = Resource("", "v1", "serviceaccounts", True)

_TIMEOUT = 60


class Reply(NamedTuple):
    body: Json
    warnings: list[str]


class Client:
    """Threads may share one: each has a connection of its own."""

    def __init__(self, login: Login, headers: Mapping[str, str] | None = None) -> None:
        self.login = login
        self._headers = {"Authorization": f"Bearer {login.token}", "User-Agent": "gpulease-sandbox", **(headers or {})}
        self._tls = ssl.create_default_context(cadata=login.authority)
        self._local = threading.local()

    def get(self, resource: Resource, name: str, namespace: str | None = None) -> Json:
        return self.request("GET", path_of(resource, namespace, name)).body

    def find(self, resource: Resource, name: str, namespace: str | None = None) -> Json | None:
        try:
            return self.get(resource, name, namespace)
        except NotFound:
            return None

    def items(self, resource: Resource, namespace: str | None = None, labels: str = "", fields: str = "") -> list[Json]:
        path = path_of(resource, namespace, labelSelector=labels, fieldSelector=fields)
        return list(self.request("GET", path).body["items"])

    def create(self, resource: Resource, body: Json, sub: str = "", dry_run: bool = False) -> Json:
        metadata = body["metadata"]
        name = metadata["name"] if sub else ""
        path = path_of(resource, metadata.get("namespace"), name, sub, dryRun="All" if dry_run else "")
        return self.request("POST", path, body).body

    def replace(self, resource: Resource, body: Json, sub: str = "") -> Json:
        metadata = body["metadata"]
        return self.request("PUT", path_of(resource, metadata.get("namespace"), metadata["name"], sub), body).body

    def patch(self, resource: Resource, name: str, namespace: str | None, body: Json, sub: str = "") -> Json:
        return self.request("PATCH", path_of(resource, namespace, name, sub), body, "application/merge-patch+json").body

    def delete(self, resource: Resource, name: str, namespace: str | None = None, grace: int | None = None) -> Json:
        return self.request("DELETE", path_of(resource, namespace, name), {"gracePeriodSeconds": grace}).body

    def delete_all(self, resource: Resource, namespace: str | None = None, labels: str = "") -> None:
        """Deletes them at once, with no grace period."""
        self.request("DELETE", path_of(resource, namespace, labelSelector=labels), {"gracePeriodSeconds": 0})

    def watch(self, resource: Resource, version: str, labels: str = "", seconds: int = 0) -> Iterator[tuple[str, Json]]:
        """Events after `version`, until the server hangs up. It does so after `seconds`, if they are given."""
        query = {"resourceVersion": version, "labelSelector": labels, "timeoutSeconds": str(seconds or "")}
        path = path_of(resource, None, "", "", watch="true", allowWatchBookmarks="true", **query)
        connection = self._connect(timeout=None)
        try:
            connection.request("GET", path, headers=self._headers)
            response = connection.getresponse()
            if response.status >= 400:
                raise error_for(response.status, {"message": response.read().decode(errors="replace")})
            for line in response:
                event = decode(line)
                if event["type"] == "ERROR":
                    raise error_for(event["object"]["code"], event["object"])
                yield event["type"], event["object"]
        except (OSError, http.client.HTTPException, orjson.JSONDecodeError) as error:
            raise Unavailable(0, f"GET {path}: {error}") from error
        finally:
            connection.close()

    def request(self, method: str, path: str, body: Any = None, content_type: str = "application/json") -> Reply:
        connection = self._connection()
        payload = None if body is None else orjson.dumps(body)
        try:
            connection.request(method, path, payload, self._headers | {"Content-Type": content_type})
            response = connection.getresponse()
            data = response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise Unavailable(0, f"{method} {path}: {error}") from error
        is_json = "json" in response.headers.get_content_type()
        answer = decode(data) if is_json else {"message": data.decode(errors="replace")}
        if response.status >= 400:
            raise error_for(response.status, answer)
        return Reply(answer, response.headers.get_all("Warning", []))

    def _connection(self) -> http.client.HTTPSConnection:
        connection: http.client.HTTPSConnection | None = getattr(self._local, "connection", None)
        if connection is None:
            connection = self._local.connection = self._connect(_TIMEOUT)
        elif connection.sock and _closed_by_server(connection.sock):
            connection.close()  # the next request opens it again
        return connection

    def _connect(self, timeout: float | None) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(urlsplit(self.login.server).netloc, timeout=timeout, context=self._tls)


def path_of(resource: Resource, namespace: str | None = None, name: str = "", sub: str = "", **query: str) -> str:
    path = resource.path(namespace, name, sub)
    given = {key: value for key, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


def _closed_by_server(connection: ssl.SSLSocket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))
