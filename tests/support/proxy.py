"""A loopback proxy between a sandbox's parts and its API server. It records every call, and injects faults."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import ssl
import threading
from collections import deque

import aiohttp
from aiohttp import web
from msgspec.structs import replace
from yarl import URL

from gpulease_sandbox.credentials import CERTIFICATE, KEY, Login
from gpulease_sandbox.part import LOOPBACK, free_port
from tests.support.calls import ANY, Call, matching
from tests.support.faults import Effect, Fault, is_among

CONTROLLERS = ("extender", "operator")
EVERYONE = (*CONTROLLERS, "nodes", "scheduler")

_REQUEST_HEADERS = ("Authorization", "Accept", "Content-Type", "User-Agent")
_REPLY_HEADERS = ("Content-Type", "Retry-After", "Warning")


@dataclasses.dataclass(eq=False)
class _Watch:
    call: Call
    upstream: aiohttp.ClientResponse
    downstream: web.StreamResponse
    sent: deque = dataclasses.field(default_factory=lambda: deque(maxlen=200))


class Proxy:
    """Faults take `picks`, a test for calls (see `calls`); `by`, whose calls; and `times` and `skip`, how many."""

    def __init__(self, sandbox):
        self._sandbox = sandbox
        self._log = deque(maxlen=20_000)
        self._faults = []
        self._watches = set()
        self._runners = []
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._session = self._run(self._open_session())

    def route(self, part):
        """From its next start, the part talks to the API server through here."""
        port, kubeconfig = free_port(), self._sandbox.kubeconfig_of(part)
        self._run(self._listen(part, port))
        replace(Login.load(kubeconfig), server=f"https://{LOOPBACK}:{port}").save(kubeconfig)

    def calls(self, picks=ANY, by=EVERYONE):
        """Those made since the test began, or since `forget_calls`."""
        return [call for call in self._log.copy() if is_among(call.part, by) and picks(call)]

    def forget_calls(self):
        self._log.clear()

    def refuse(self, picks, by=CONTROLLERS, status=403, **how_many):
        """The call never lands. Give 429 or a 5xx as the status to play a busy or broken server."""
        return self._add(Effect.REFUSE, picks, by, status=status, **how_many)

    def lose_reply(self, picks, by=CONTROLLERS, **how_many):
        """The call lands, and then the connection breaks."""
        return self._add(Effect.LOSE_REPLY, picks, by, **how_many)

    def stall(self, picks, by=CONTROLLERS, **how_many):
        """The call lands only when the fault is lifted."""
        return self._add(Effect.STALL, picks, by, **how_many)

    def precede(self, picks, action, by=CONTROLLERS):
        """Runs `action` just before each such call reaches the API server."""
        return self._add(Effect.PRECEDE, picks, by, action=action)

    def stall_reply(self, picks, by=CONTROLLERS, **how_many):
        """The call lands, and its sender learns so only when the fault is lifted."""
        return self._add(Effect.STALL_REPLY, picks, by, **how_many)

    def freeze_watches(self, resource=None, by=CONTROLLERS):
        """Caches go stale: events are held back until the fault is lifted, or lost if it is dropped."""
        return self._add(Effect.FREEZE, matching("watch", resource), by)

    def cut_watches(self, resource=None, by=CONTROLLERS):
        """Like the next two, it returns how many watches it met."""

        async def cut(watch):
            watch.upstream.close()

        return self._each_watch(cut, resource, by)

    def expire_watches(self, resource=None, by=CONTROLLERS):
        """End them with 410 Gone, after which a client must list again."""

        async def expire(watch):
            await watch.downstream.write(_gone_event())
            watch.upstream.close()

        return self._each_watch(expire, resource, by)

    def replay_watches(self, resource=None, by=CONTROLLERS):
        """Send each watch its latest events once more, oldest first."""
        return self._each_watch(lambda watch: watch.downstream.write(b"".join(watch.sent)), resource, by)

    def drop_faults(self):
        faults, self._faults = self._faults, []
        for fault in faults:
            fault.lift() if fault.effect is Effect.FREEZE else fault.drop()

    def close(self):
        self.drop_faults()
        self.cut_watches(by=EVERYONE)
        for runner in self._runners:
            self._run(runner.cleanup())
        self._run(self._session.close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _add(self, effect, picks, by, **options):
        fault = Fault(self._loop, effect, picks, by, **options)
        self._faults = [*(each for each in self._faults if not each.lifted.is_set()), fault]
        return fault

    def _each_watch(self, act, resource, by):
        async def act_on_all():
            chosen = [w for w in self._watches if is_among(w.call.part, by) and resource in (None, w.call.resource)]
            for watch in chosen:
                with contextlib.suppress(ConnectionError):
                    await act(watch)
            return len(chosen)

        return self._run(act_on_all())

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _open_session(self):
        tls = ssl.create_default_context(cadata=self._sandbox.api.login.authority)
        connector = aiohttp.TCPConnector(ssl=tls, limit=0)
        return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=2**22)

    async def _listen(self, part, port):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self._sandbox.folder.private / CERTIFICATE, self._sandbox.folder.private / KEY)
        server = web.Server(functools.partial(self._handle, part), access_log=None)
        self._runners.append(runner := web.ServerRunner(server, shutdown_timeout=0.1))
        await runner.setup()
        await web.TCPSite(runner, LOOPBACK, port, ssl_context=tls).start()

    async def _handle(self, part, request):
        try:
            call = Call.parse(part, request.method, request.path, request.query, await request.content.read())
            self._log.append(call)
            return await self._answer(call, request)
        except (aiohttp.ClientError, ConnectionError):
            return _hang_up(request)

    async def _answer(self, call, request):
        fault = next((each for each in self._faults if each.effect is not Effect.FREEZE and each.strikes(call)), None)
        effect = fault and fault.effect
        if effect is Effect.REFUSE:
            return web.json_response(_status(fault.status), status=fault.status)
        if effect is Effect.PRECEDE:
            await asyncio.to_thread(fault.action)
        if effect is Effect.STALL:
            await fault.lifted.wait()
            if fault.dropped:
                return _hang_up(request)
        async with await self._forward(call, request) as upstream:
            headers = {key: upstream.headers[key] for key in _REPLY_HEADERS if key in upstream.headers}
            if effect is Effect.STALL_REPLY:
                await fault.lifted.wait()
            if effect is Effect.LOSE_REPLY or (fault and fault.dropped):
                return _hang_up(request)
            if call.verb == "watch" and upstream.ok:
                return await self._relay(_Watch(call, upstream, web.StreamResponse(headers=headers)), request)
            return web.Response(status=upstream.status, body=await upstream.read(), headers=headers)

    async def _forward(self, call, request):
        headers = {key: request.headers[key] for key in _REQUEST_HEADERS if key in request.headers}
        url = URL(self._sandbox.api.login.server + request.raw_path, encoded=True)
        try:
            upstream = await self._session.request(request.method, url, data=call.content or None, headers=headers)
        except aiohttp.ClientError:
            call.status = 0
            raise
        call.status = upstream.status
        return upstream

    async def _relay(self, watch, request):
        await watch.downstream.prepare(request)
        content = watch.upstream.content
        self._watches.add(watch)
        try:
            # JSON comes one event to a line. kube-scheduler's protobuf is passed on as it arrives.
            async for event in content if watch.upstream.content_type == "application/json" else content.iter_any():
                frozen = next((f for f in self._faults if f.effect is Effect.FREEZE and f.covers(watch.call)), None)
                if frozen:
                    await self._hold(frozen, watch)
                watch.sent.append(event)
                await watch.downstream.write(event)
        finally:
            self._watches.remove(watch)
        return watch.downstream

    async def _hold(self, fault, watch):
        await fault.lifted.wait()
        if fault.dropped:  # the client must list again, and so never hears of what was made and deleted meanwhile
            await watch.downstream.write(_gone_event())
            raise ConnectionError


def _status(code):
    return {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": f"injected {code}"}


def _gone_event():
    return json.dumps({"type": "ERROR", "object": _status(410)}).encode() + b"\n"


def _hang_up(request):
    if request.transport:
        request.transport.close()
    return web.Response()
