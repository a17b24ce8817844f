"""The HTTP server of `ddpjob ui`: its routes, its start, and its end at Ctrl-C.

The URL of every view returns the same empty page. That page's script then polls `/api` for the view's content.
"""

import asyncio
import contextlib
import gc
import io
import shutil
import signal
import socket
import tarfile
import tempfile
import threading
import urllib.parse
import webbrowser
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

import ddpjob_operator.report
from ddpjob_operator.errors import Error, JobNotFound, Refused, Unreachable
from ddpjob_operator.web import logs
from ddpjob_operator.web.actions import Actions
from ddpjob_operator.web.curves import Curves
from ddpjob_operator.web.door import API, Door
from ddpjob_operator.web.places import Place
from ddpjob_operator.web.threads import Send, in_thread, streamed
from ddpjob_operator.web.views import MAX_COMPARED, TABS, Views

_USUAL_PORT = 8720
_TIDY_SECONDS = 10
# A folder's name may have braces, which the default pattern leaves out.
_JOB = "/jobs/{key:[^/]+}"
_STATIC = Path(__file__).with_name("static")
_REPORT_STYLE = Path(ddpjob_operator.report.__file__).with_name("templates") / "report.css"


def serve(place: Place, port: int | None, opens_browser: bool) -> None:
    gc.freeze()  # or reading a long curve would have the collector go through all modules again and again
    with _listen(port) as listener, tempfile.TemporaryDirectory(prefix="ddpjob-ui-") as scratch_dir:
        asyncio.run(_serve(_Routes(place, Path(scratch_dir)), listener, opens_browser))


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        raise Error(
            f"cannot listen on port {port}: {(error.strerror or '').partition(' (')[0]}. Choose another --port"
        ) from None


async def _serve(routes: "_Routes", listener: socket.socket, opens_browser: bool) -> None:
    door, app, stopped = Door(port := listener.getsockname()[1]), web.Application(), asyncio.Event()
    door.guard(app)
    routes.add_to(app)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    print(f"http://127.0.0.1:{port}/?token={door.token}", flush=True)
    if opens_browser:
        threading.Thread(
            target=webbrowser.open, args=(f"http://127.0.0.1:{port}/?ticket={door.ticket}",), daemon=True
        ).start()
    while not stopped.is_set():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stopped.wait(), _TIDY_SECONDS)
        await in_thread(routes.tidy)
    await runner.cleanup()
    routes.curves.forget_idle(0)


class _Routes:
    def __init__(self, place: Place, scratch_dir: Path) -> None:
        self.curves = Curves(place)
        self._place, self._views = place, Views(place)
        self._actions = Actions(place, self._views, scratch_dir)

    def tidy(self) -> None:
        self.curves.forget_idle()
        self._actions.forget_old_files()

    def add_to(self, app: web.Application) -> None:
        app.middlewares.append(_explain_errors)
        tabs = _JOB + "/{tab:" + "|".join(TABS) + "}"
        for path, view in {
            "/": self._jobs,
            "/compare": self._compare,
            _JOB: self._job,
            tabs: self._job,
        }.items():
            app.add_routes([web.get(path, self._shell), web.get(f"{API}/views{path}", view)])
        app.add_routes(
            [
                web.get("/report.css", self._report_style),
                web.static("/static", _STATIC),
                web.get(API + _JOB + "/curves", self._curves),
                web.get(API + _JOB + "/checkpoints", self._checkpoints),
                web.get(API + _JOB + "/log", self._log),
                web.post(API + _JOB + "/{action}", self._act),
                web.get(API + "/files/{name}", self._file),
            ]
        )

    async def _shell(self, _: web.Request) -> web.Response:
        return _html(self._views.render("shell"))

    async def _report_style(self, _: web.Request) -> web.FileResponse:
        return web.FileResponse(_REPORT_STYLE)

    async def _jobs(self, request: web.Request) -> web.Response:
        return _html(await in_thread(lambda: self._views.jobs(request.query)))

    async def _job(self, request: web.Request) -> web.Response:
        key, tab = request.match_info["key"], request.match_info.get("tab", TABS[0])
        return _html(await in_thread(lambda: self._views.job(key, tab, request.query)))

    async def _compare(self, request: web.Request) -> web.Response:
        if len(keys := list(dict.fromkeys(request.query.getall("job", [])))) > MAX_COMPARED:
            raise Error(f"up to {MAX_COMPARED} jobs can be compared, and not {len(keys)}")
        return _html(self._views.render("compare", jobs=await in_thread(lambda: list(map(self._place.get, keys)))))

    async def _curves(self, request: web.Request) -> web.Response:
        return web.json_response(await in_thread(lambda: self.curves.of(self._place.get(request.match_info["key"]))))

    async def _checkpoints(self, request: web.Request) -> web.Response:
        return _html(await in_thread(lambda: self._views.checkpoints(request.match_info["key"])))

    async def _log(self, request: web.Request) -> web.StreamResponse:
        def produce(send: Send, has_left: threading.Event) -> None:
            job = self._place.get(request.match_info["key"])
            logs.stream(self._place.log_of(job, logs.query_of(request.query)), send, has_left)

        return await streamed(request, {"Content-Type": "application/x-ndjson"}, produce)

    async def _act(self, request: web.Request) -> web.Response:
        fields = {name: str(value) for name, value in (await request.post()).items()}
        key, action = request.match_info["key"], request.match_info["action"]
        return web.json_response(await in_thread(lambda: self._actions.do(key, action, fields)))

    async def _file(self, request: web.Request) -> web.StreamResponse:
        if (path := self._actions.files.get(request.match_info["name"])) is None or not path.exists():
            raise JobNotFound("this file is no longer on offer. Ask the page for it again")
        name = urllib.parse.quote(path.name + ".tar" * path.is_dir())
        headers = {
            "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
            "Content-Type": "application/octet-stream",
        }
        if path.is_file():
            return web.FileResponse(path, headers=headers)
        return await streamed(request, headers, lambda send, _: _send_archive(path, send))


def _send_archive(folder: Path, send: Send) -> None:
    class Sink(io.RawIOBase):
        def write(self, data: Any) -> int:
            send(bytes(data))
            return len(data)

    try:
        with tarfile.open(mode="w|", fileobj=Sink(), bufsize=2**20) as archive:
            archive.add(folder, folder.name)
    finally:
        shutil.rmtree(folder)


@web.middleware
async def _explain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Error as error:
        status = {JobNotFound: 404, Unreachable: 503, Refused: 403}.get(type(error), 400)
        return web.Response(status=status, body=_encoded(str(error)), content_type="text/plain", charset="utf-8")


def _html(text: str) -> web.Response:
    return web.Response(body=_encoded(text), content_type="text/html", charset="utf-8")


def _encoded(text: str) -> bytes:
    """JSON can hold half a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace")
