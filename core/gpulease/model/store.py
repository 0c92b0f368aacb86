"""Parsed objects by key, with listeners. A watch cache is a store, and so is a list that was read once."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")
Listener = Callable[[T | None, T | None], None]


def key_of(namespace: str | None, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name


class Store(Generic[T]):
    """The objects of one resource, by `key_of`."""

    def __init__(self) -> None:
        self.items: dict[str, T] = {}
        self.complete = False  # it has been filled from a list, so an object that it lacks did not exist
        self._listeners: list[Listener[T]] = []

    def get(self, name: str, namespace: str | None = None) -> T | None:
        return self.items.get(key_of(namespace, name))

    def values(self) -> Iterable[T]:
        return self.items.values()

    def listen(self, listener: Listener[T]) -> None:
        """Calls `listener(old, new)` after each change. It must not block."""
        self._listeners.append(listener)

    def put(self, key: str, new: T | None) -> None:
        """Stores an object and tells the listeners. None removes the object."""
        old = self.items.get(key)
        if new is not None:
            self.items[key] = new
        elif self.items.pop(key, None) is None:
            return
        for listener in self._listeners:
            listener(old, new)

    def fill(self, source: "Store[T] | None") -> None:
        """Copies another store's objects. Without one, this store stays incomplete."""
        if source is not None:
            for key, item in source.items.items():
                self.put(key, item)
            self.complete = True


class Index(Generic[T]):
    """A store's objects, grouped by a value of theirs."""

    def __init__(self, store: Store[T], group: Callable[[T], str], member: Callable[[T], str]) -> None:
        self.groups: dict[str, dict[str, T]] = {}
        self._group, self._member = group, member
        store.listen(self._update)

    def __getitem__(self, group: str) -> list[T]:
        return list(self.groups.get(group, {}).values())

    def _update(self, old: T | None, new: T | None) -> None:
        if old is not None:
            members = self.groups[self._group(old)]
            del members[self._member(old)]
            if not members:
                del self.groups[self._group(old)]
        if new is not None:
            self.groups.setdefault(self._group(new), {})[self._member(new)] = new
