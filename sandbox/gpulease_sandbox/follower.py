"""Follows every change to one kind of object from a thread, across dropped watches and API server restarts."""

import threading
from collections.abc import Callable

from gpulease.kube.api import Resource
from gpulease.kube.errors import ApiError, Expired
from gpulease.rules.names import Json
from gpulease_sandbox.client import Client, path_of

OnChange = Callable[[Json | None, Json | None], None]

# A blocked read cannot be interrupted, so this is how long the thread may outlive `stop`.
_WATCH_SECONDS = 20


class Follower:
    """Calls `on_change(old, new)` for what exists at the start, and for each change after it."""

    def __init__(self, api: Client, resource: Resource, on_change: OnChange, labels: str = "") -> None:
        self.objects: dict[str, Json] = {}  # by UID
        self.gaps = 0  # how often the server had forgotten changes, so that a list stood in for them
        self._api, self._resource, self._on_change, self._labels = api, resource, on_change, labels
        self._stopped = threading.Event()
        self._version = self._list()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                self._version = self._version or self._list()
                self._watch()
            except Expired:
                self._version = ""
                self.gaps += 1
            except ApiError:
                self._stopped.wait(0.2)

    def _list(self) -> str:
        listing = self._api.request("GET", path_of(self._resource, labelSelector=self._labels)).body
        listed = {each["metadata"]["uid"]: each for each in listing["items"]}
        for uid in [*self.objects.keys() - listed.keys(), *listed]:
            self._store(uid, listed.get(uid))
        return str(listing["metadata"]["resourceVersion"])

    def _watch(self) -> None:
        for kind, body in self._api.watch(self._resource, self._version, self._labels, _WATCH_SECONDS):
            if self._stopped.is_set():
                return
            self._version = body["metadata"]["resourceVersion"]
            if kind != "BOOKMARK":
                self._store(body["metadata"]["uid"], None if kind == "DELETED" else body)

    def _store(self, uid: str, new: Json | None) -> None:
        old = self.objects.get(uid)
        if new is None:
            self.objects.pop(uid, None)
        else:
            self.objects[uid] = new
        self._on_change(old, new)
