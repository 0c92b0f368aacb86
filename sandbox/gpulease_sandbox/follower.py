"""Follows every change to one kind of object from a thread, across dropped watches and API server restarts."""

import threading
from collections.abc import Callable

from gpulease.kube.api import Resource
from gpulease.kube.errors import ApiError, Expired
from gpulease.model.names import Json
from gpulease_sandbox.client import Client, path_of

OnChange = Callable[[Json | None, Json | None], None]

# A blocked read cannot be interrupted, so this is how long the thread may outlive `stop`.
_WATCH_SECONDS = 20


class Follower:
    """Calls `on_change(old, new)` for what exists at the start, and for each change after it."""

    def __init__(self, api: Client, resource: Resource, on_change: OnChange, labels: str = "") -> None:
        self.objects: dict[str, Json] = {}  # by UID
        # Inside `on_change`, the change came no earlier than this resourceVersion; from a watch, exactly at it.
        self.version = 0
        self.gaps = 0  # how often the server had forgotten changes, so that a list stood in for them
        self._api, self._resource, self._on_change, self._labels = api, resource, on_change, labels
        self._stopped = threading.Event()
        self._list()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        listed = True
        while not self._stopped.is_set():
            try:
                if not listed:
                    self._list()
                    listed = True
                self._watch()
            except Expired:
                listed = False
                self.gaps += 1
            except ApiError:
                self._stopped.wait(0.2)

    def _list(self) -> None:
        listing = self._api.request("GET", path_of(self._resource, labelSelector=self._labels)).body
        listed = {body["metadata"]["uid"]: body for body in listing["items"]}
        for uid in [*self.objects.keys() - listed.keys(), *listed]:
            self._store(uid, listed.get(uid))
        self.version = int(listing["metadata"]["resourceVersion"])

    def _watch(self) -> None:
        for kind, body in self._api.watch(self._resource, str(self.version), self._labels, _WATCH_SECONDS):
            if self._stopped.is_set():
                return
            self.version = int(body["metadata"]["resourceVersion"])
            if kind != "BOOKMARK":
                self._store(body["metadata"]["uid"], None if kind == "DELETED" else body)

    def _store(self, uid: str, new: Json | None) -> None:
        old = self.objects.get(uid)
        if new is None:
            self.objects.pop(uid, None)
        else:
            self.objects[uid] = new
        self._on_change(old, new)
