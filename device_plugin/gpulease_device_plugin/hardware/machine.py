"""The Machine of a real node. Each card is read in a thread of its own, so a sick one takes out no other."""

import asyncio
import ctypes
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import pynvml
from msgspec.structs import replace

from gpulease.model.card import Health
from gpulease.model.links import Link, links_from
from gpulease.settings import Settings
from gpulease_device_plugin import metrics
from gpulease_device_plugin.delivery.host import CannotDeliver, Host
from gpulease_device_plugin.hardware.nvml import CardFacts, Driver
from gpulease_device_plugin.hardware.processes import ProcessTable
from gpulease_device_plugin.hardware.readings import Owners, instances_of, reading_of, unreadable
from gpulease_device_plugin.hardware.worker import Hung, Worker
from gpulease_device_plugin.hardware.xids import Fault, XidLog
from gpulease_device_plugin.machine import CardReading, ProbeFailed

log = logging.getLogger(__name__)

_FATAL_ERRORS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_FIXES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "install the NVIDIA driver, and run containers with the NVIDIA runtime",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "load the nvidia kernel module",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the driver was upgraded; restart the plugin, or reboot the node",
}


class NvmlMachine:
    """Joins NVML's readings to the node's processes, and remembers cards that stop answering."""

    def __init__(self, settings: Settings, proc: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._settings = settings
        # CUDA takes this for the size of a card that shares the host's memory.
        self._host_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        self._xids = XidLog(settings, clock)
        self._driver = Driver(self._xids.record, self._load_nvml)
        self.host = Host(proc / "1/root")
        self._processes = ProcessTable(proc, clock)
        self._driver_worker = Worker("nvml", settings.probe_timeout)
        self._process_worker = Worker("proc", settings.probe_timeout)
        self._card_workers: dict[int, Worker] = {}
        self._probing = asyncio.Lock()
        self._cards: dict[str, CardReading] = {}
        self._last_owners: Owners = {}
        self._link_worker = Worker("nvml-links", settings.probe_timeout)
        self._links: dict[int, dict[int, Link]] = {}
        self._linked: dict[int, str] = {}  # the cards that those were read for
        self.nameless: dict[int, str] = {}  # why, by index, for cards that have not answered since we started

    async def probe(self) -> list[CardReading]:
        async with self._probing:
            with metrics.PROBE_SECONDS.time(), metrics.PROBE_FAILURES.count_exceptions(ProbeFailed):
                answers = await self._read_cards()
                await self._read_links(answers)
                self._update(answers, await self._owners())
                if not self._cards:
                    raise ProbeFailed(self.nameless[0])
            return sorted(self._cards.values(), key=lambda card: card.index)

    async def memory_of_process(self, card: CardReading, pid: int) -> int | None:
        """Returns the process's MiB, or None if the driver lists it and cannot tell. Raises ProbeFailed.

        It is no probe, and leaves the samples of GPU work for the next one to read.
        """
        try:
            async with self._probing:
                processes = await self._driver_worker.call(partial(self._driver.processes, card.index))
        except (Hung, pynvml.NVMLError) as error:
            raise ProbeFailed(_explain(error)) from error
        if processes is None:
            raise ProbeFailed("NVML does not list the card's processes")
        return next((process.memory_mib for process in processes if process.pid == pid), 0)

    def device_nodes(self, uuid: str) -> list[str]:
        """A card's own, by their paths under /dev. Raises CannotDeliver."""
        if (card := self._cards.get(uuid)) is None or card.minor is None:
            raise CannotDeliver("the driver has not told the device node of its card yet")
        return [f"nvidia{card.minor}", *(self.host.mig_nodes(card.minor, *card.instance_ids) if card.instance else ())]

    async def live_pods(self) -> set[str]:
        return {pod for pod in (await self._scan()).values() if pod}

    def library(self, name: str) -> str:
        """What to load for one of the driver's. Under `env`, NVIDIA's runtime has mounted it."""
        delivery, driver_dir = self._settings.delivery, self._settings.driver_dir
        try:
            on_host = delivery != "env" and self.host.library(name, driver_dir if delivery == "devices" else "")
        except (CannotDeliver, OSError) as error:
            raise ProbeFailed(f"cannot load the node's {name}: {error}") from error
        return str(on_host or f"{name}.1")

    def _load_nvml(self) -> None:
        """pynvml finds one that is loaded by its name."""
        if self._settings.delivery != "env":
            try:
                ctypes.CDLL(self.library("libnvidia-ml.so"))
            except OSError as error:
                raise ProbeFailed(f"cannot load the node's NVML: {error}") from error

    async def _read_cards(self) -> list[CardFacts | Fault]:
        answers: list[CardFacts | Fault] = []
        try:
            count = await self._driver_worker.call(self._driver.count)
            if not count:
                raise ProbeFailed("the NVIDIA driver lists no GPU")
            answers = await asyncio.gather(*(self._read_card(index) for index in range(count)))
        except (Hung, pynvml.NVMLError) as error:
            raise ProbeFailed(_explain(error)) from error
        finally:
            if not any(isinstance(answer, CardFacts) for answer in answers):
                await self._let_go_of_driver()
        return answers

    async def _read_card(self, index: int) -> CardFacts | Fault:
        if index not in self._card_workers:
            self._card_workers[index] = Worker(f"nvml-{index}", self._settings.probe_timeout)
        try:
            return await self._card_workers[index].call(
                partial(self._driver.read, index, with_instances=self._settings.mig_enabled)
            )
        except (Hung, pynvml.NVMLError) as error:
            fatal = getattr(error, "value", None) in _FATAL_ERRORS
            return Health.FAILED if fatal else Health.UNKNOWN, _explain(error)

    async def _read_links(self, answers: list[CardFacts | Fault]) -> None:
        """Reads the links between the cards, but only when the cards have changed.

        If it fails, what was known stays and the next probe tries again.
        """
        cards = {
            at: answer.uuid for at, answer in enumerate(answers) if isinstance(answer, CardFacts) and not answer.mig
        }
        if cards and cards != self._linked:
            with suppress(Hung, pynvml.NVMLError):
                self._links = await self._link_worker.call(partial(self._driver.links, list(cards)))
                self._linked = cards

    async def _let_go_of_driver(self) -> None:
        """A reloaded driver needs a new session. Ending one under a call that is still inside it could crash us."""
        if not any(worker.busy for worker in (*self._card_workers.values(), self._link_worker)):
            with suppress(Hung):
                await self._driver_worker.call(self._driver.close)

    async def _scan(self) -> Owners:
        try:
            return await self._process_worker.call(self._processes.scan)
        except Hung as error:
            raise ProbeFailed(f"cannot read the node's processes: {error}") from error

    async def _owners(self) -> Owners | None:
        """Includes the last probe's processes, since the driver also reports the work of those that have ended."""
        try:
            now = await self._scan()
        except ProbeFailed:
            return None
        before, self._last_owners = self._last_owners, now
        return {**before, **now}

    def _update(self, answers: list[CardFacts | Fault], owners: Owners | None) -> None:
        cards: dict[str, CardReading] = {}
        faults: dict[int, Fault] = {}
        for index, answer in enumerate(answers):
            if isinstance(answer, CardFacts):
                fault = self._xids.fault(answer.uuid)
                card = reading_of(index, answer, owners, fault, self._settings, self._host_mib)
                cards[answer.uuid] = replace(card, links=links_from(self._links.get(index, {})))
                cards |= {
                    instance.uuid: instance for instance in instances_of(index, answer, owners, fault, self._settings)
                }
            else:
                faults[index] = answer
        # While some card cannot say its name, a missing one may be that card under a new index.
        unlisted = (Health.UNKNOWN if faults else Health.FAILED, "the driver no longer lists this card")
        silent = {
            uuid: faults.pop(last.index, unlisted)
            for uuid, last in self._cards.items()
            if uuid not in cards and not last.instance
        }
        # An instance that its GPU no longer lists belongs to an earlier layout, and is forgotten.
        for uuid, last in self._cards.items():
            if fault_of_gpu := silent.get(last.instance.parent if last.instance else uuid):
                cards[uuid] = unreadable(last, *fault_of_gpu)
        self._log_changes(cards)
        self._cards = cards
        self.nameless = {index: reason for index, (_, reason) in faults.items()}

    def _log_changes(self, cards: dict[str, CardReading]) -> None:
        for uuid, card in cards.items():
            if uuid not in self._cards or self._cards[uuid].health != card.health:
                level = logging.INFO if card.health is Health.HEALTHY else logging.WARNING
                log.log(level, "GPU %d (%s): %s %s", card.index, uuid, card.health, card.reason)


def _explain(error: Exception) -> str:
    fix = _FIXES.get(getattr(error, "value", None))
    return f"NVML: {error}; {fix}" if fix else f"NVML: {error}"
