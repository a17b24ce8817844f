"""The HTTP server that passes agents' calls to the hub. It identifies a caller's job and node by its token alone."""

import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web

from ddpjob.wire import protocol
from ddpjob_operator.rendezvous.hub import Caller, Hub

MAX_BODY_BYTES = 256 * 1024
_BACKLOG = 2048

# Gets a token and the address that it came from. Returns None if it belongs to no node of a job.
Authenticate = Callable[[str, str], Awaitable[Caller | None]]


class CannotAuthenticate(Exception):
    """There is no telling just now. The agent should call again."""


@contextlib.asynccontextmanager
async def serve(
    hub: Hub,
    authenticate: Authenticate,
    where: int | socket.socket,
    tls: ssl.SSLContext | None = None,
    is_healthy: Callable[[], bool] = lambda: True,
) -> AsyncIterator[None]:
    """`where` is a port on every address, or a socket that listens already."""

    async def sync(request: web.Request) -> web.Response:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        try:
            caller = await authenticate(token, request.remote or "") if scheme == "Bearer" and token else None
        except CannotAuthenticate as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        if caller is None:
            raise web.HTTPUnauthorized(text="the token is not that of a pod of a DDPJob")
        try:
            call = protocol.decode(protocol.Call, await request.read())
        except protocol.MalformedMessage as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        if call.job_uid != caller.job_uid:
            raise web.HTTPForbidden(text="the token is that of another job's pod")
        return web.Response(text=protocol.encode(await hub.answer(caller, call)), content_type="application/json")

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok") if is_healthy() else web.Response(status=503, text="a watch is dead")

    application = web.Application(client_max_size=MAX_BODY_BYTES)
    application.add_routes([web.post(protocol.SYNC_PATH, sync), web.get("/healthz", health)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
    await runner.setup()
    try:
        if isinstance(where, int):
            await web.TCPSite(runner, None, where, ssl_context=tls, backlog=_BACKLOG).start()
        else:
            await web.SockSite(runner, where, ssl_context=tls, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()
