"""Runs the client's blocking calls for the page's async server.

Some take minutes, so each gets a daemon thread, which does not hold up the server's exit.
"""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from ddpjob_operator.errors import Error

Result = TypeVar("Result")
Send = Callable[[bytes], None]

_SEND_SECONDS = 600


async def in_thread(work: Callable[[], Result]) -> Result:
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="ddpjob-page", daemon=True).start()
    return await asyncio.wrap_future(future)


async def streamed(
    request: web.Request, headers: dict[str, str], produce: Callable[[Send, threading.Event], None]
) -> web.StreamResponse:
    """`produce` also gets an event that is set once the browser has left.

    An Error before its first bytes is the answer. A later one cuts the answer short.
    """
    response, loop, has_left = web.StreamResponse(headers=headers), asyncio.get_running_loop(), threading.Event()

    async def write(data: bytes) -> None:
        await response.prepare(request)
        await response.write(data)

    def send(data: bytes) -> None:
        asyncio.run_coroutine_threadsafe(write(data), loop).result(_SEND_SECONDS)

    try:
        with contextlib.suppress(ConnectionError, concurrent.futures.TimeoutError):
            await in_thread(lambda: produce(send, has_left))
    except Error:
        if not response.prepared:
            raise
    finally:
        has_left.set()
    return response
