"""`gpulease device-plugin`: joins the hardware, the node agent and the kubelet."""

import asyncio
import contextlib
import logging
import os
import resource
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

import click

from gpulease.kube.client import connect
from gpulease.kube.errors import ApiError
from gpulease.model.names import SLOT_RESOURCES
from gpulease.service import health_options, run, running, serve_health, service_options, stop_signal
from gpulease.settings import Settings
from gpulease_device_plugin.agent import NodeAgent
from gpulease_device_plugin.delivery.courier import Courier
from gpulease_device_plugin.delivery.store import Store
from gpulease_device_plugin.hardware.machine import NvmlMachine
from gpulease_device_plugin.hardware.report import print_probe
from gpulease_device_plugin.kubelet.registration import Registration
from gpulease_device_plugin.kubelet.slot_owners import SlotOwners
from gpulease_device_plugin.parking.checkpointer import CudaCheckpointer
from gpulease_device_plugin.parking.helpers import Helpers
from gpulease_device_plugin.selftest import history
from gpulease_device_plugin.selftest.report import print_self_test
from gpulease_device_plugin.selftest.trial import CudaSelfTester, remove_leftovers
from gpulease_device_plugin.watch import NodeWatch

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT = 10.0
# A pod that reaches the kubelet after we have unregistered fails for good, so binds in flight get this long.
_LAST_BINDS = 2.0


@click.command()
@service_options
@click.option("--node-name", envvar="NODE_NAME", show_envvar=True, help="The Node that this machine is.")
@click.option(
    "--kubelet-dir",
    type=click.Path(path_type=Path),
    default="/var/lib/kubelet",
    show_default=True,
    help="The folder that holds device-plugins/ and pod-resources/.",
)
@click.option(
    "--proc", type=click.Path(path_type=Path), default="/proc", show_default=True, help="The host's process table."
)
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    default="/var/lib/gpulease",
    show_default=True,
    help="For the cap and the delivery of cards. The host must have it at the same path.",
)
@click.option(
    "--cap-library",
    type=click.Path(path_type=Path),
    default="/opt/gpulease/libgpulease.so",
    show_default=True,
    help="Without it, the node does not offer the cap.",
)
@click.option(
    "--cgroups",
    type=click.Path(path_type=Path),
    default="/sys/fs/cgroup",
    show_default=True,
    help="The host's cgroups, where parking looks for RAM.",
)
@click.option("--probe", is_flag=True, help="Print the cards and who uses them, and exit. Needs no cluster.")
@click.option("--selftest", is_flag=True, help="Try the cap and parking on these cards, and exit. Needs no cluster.")
@health_options(9404)
def command(
    kubeconfig: Path | None,
    settings: Settings,
    node_name: str | None,
    kubelet_dir: Path,
    proc: Path,
    state_dir: Path,
    cap_library: Path,
    cgroups: Path,
    probe: bool,
    selftest: bool,
    health_host: str,
    health_port: int,
) -> None:
    """Publish this node's GPUs, and let only containers with a grant start."""
    machine = NvmlMachine(settings, proc)
    helpers, state_dir = Helpers(lambda: machine.library("libcuda.so")), state_dir.absolute()
    if probe or selftest:
        logging.disable(logging.WARNING)  # the report says it all
    if probe:
        run(print_probe(machine))
    if selftest:
        if not cap_library.is_file():
            raise click.UsageError(f"there is no {cap_library}; run this in gpulease's image, or give --cap-library")
        folder = state_dir if os.access(state_dir, os.W_OK) else Path(tempfile.gettempdir())
        tester = CudaSelfTester(cap_library, folder, machine, helpers, proc, cgroups, settings)
        run(_closing(helpers, print_self_test(machine, tester)))
    if probe or selftest:
        return
    if not node_name:
        raise click.UsageError("name this node with --node-name or NODE_NAME, or look at its cards with --probe")
    if not (kubelet_dir / "device-plugins").is_dir():
        raise click.UsageError(f"{kubelet_dir} has no folder device-plugins; give the kubelet's root as --kubelet-dir")
    _allow_many_files()
    remove_leftovers(state_dir)
    store = _open_store(state_dir, cap_library, machine, settings)
    checkpointer = CudaCheckpointer(store.caps.of, helpers, proc, cgroups)
    tester = CudaSelfTester(
        cap_library if store.caps.available else None, state_dir, machine, helpers, proc, cgroups, settings
    )
    results = history.SelfTestHistory(state_dir / history.FILE_NAME if store.caps.available else None)

    def agent_for(watch: NodeWatch) -> NodeAgent:
        return NodeAgent(watch, node_name, machine, store.caps, checkpointer, tester, results, settings)

    health_address = health_host, health_port
    serving = _serve(kubeconfig, settings, node_name, machine, store, agent_for, kubelet_dir.absolute(), health_address)
    run(_closing(helpers, serving))


async def _closing(helpers: Helpers, work: Awaitable[None]) -> None:
    async with contextlib.aclosing(helpers):
        await work


def _allow_many_files() -> None:
    """Each capped pod has three pipes open here, and some runtimes allow a container only 1,024 files at first."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _open_store(folder: Path, library: Path, machine: NvmlMachine, settings: Settings) -> Store:
    if not folder.is_dir():
        raise click.UsageError(f"there is no {folder}; mount the host's folder at that path, or give --state-dir")
    usable = library.is_file() and not os.statvfs(folder).f_flag & os.ST_NOEXEC
    if not usable:
        log.warning("no pod can be capped here: there is no %s, or %s is mounted noexec", library, folder)
    return Store(folder, library if usable else None, machine.host, settings)


async def _serve(
    kubeconfig: Path | None,
    settings: Settings,
    node_name: str,
    machine: NvmlMachine,
    store: Store,
    agent_for: Callable[[NodeWatch], NodeAgent],
    kubelet_dir: Path,
    health_address: tuple[str, int],
) -> None:
    stop = stop_signal()
    async with connect(kubeconfig, settings) as api:
        watch = NodeWatch(api, node_name)
        agent = agent_for(watch)
        agent.set_registered(False)
        owners = SlotOwners(kubelet_dir / "pod-resources" / "kubelet.sock")
        courier = Courier(store, owners, agent.gate, watch, node_name, machine.device_nodes)

        def registered() -> bool:
            return all(registration.ready for registration in registrations)

        registrations = [
            Registration(kubelet_dir, slot, settings.slots, courier, lambda: agent.set_registered(registered()))
            for slot in SLOT_RESOURCES
        ]
        health = serve_health(*health_address, lambda: registered() and agent.ready and watch.current)
        # Registering waits for nothing: until then, a restarted kubelet fails pods or starts them ungated.
        async with health, running(*(registration.run() for registration in registrations), watch.run(), courier.run()):
            async with running(agent.run()):
                await stop.wait()
            await _close_ledger(agent)


async def _close_ledger(agent: NodeAgent) -> None:
    try:
        async with asyncio.timeout(_CLOSE_TIMEOUT):
            await agent.close()
    except (ApiError, TimeoutError) as error:
        log.warning("leaving without closing the ledger: %r", error)
    else:
        await asyncio.sleep(_LAST_BINDS)
