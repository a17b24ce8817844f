"""Access control for the page: admits only the browser that was given the address that `ddpjob ui` prints.

Any page on the web can make a browser call 127.0.0.1, and any user of this machine can call it too. So a request needs
the token from that address, and must name this machine as its `Host`, and this page as its `Origin` if it has one.

A browser sends its cookies to every port of a host, and so to other users' servers. The cookie therefore holds a second
secret, which opens only the page's own files. The page's script keeps the token, and sends it with each request for
data.
"""

import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

API = "/api"
_HOSTS = ("127.0.0.1", "localhost")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_NO_TOKEN = "This needs the token. Open the address that `ddpjob ui` has printed: each start has a new one."


class Door:
    def __init__(self, port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        # For the command line that opens the browser, which other users can see. It is good for one request.
        self.ticket = secrets.token_urlsafe(24)
        self._cookie_name, self._cookie = f"ddpjob-{port}", secrets.token_urlsafe(24)

    def guard(self, app: web.Application) -> None:
        app.middlewares.append(self._admit)
        app.on_response_prepare.append(self._add_headers)

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")  # its port may be that of a tunnel
        if host.partition(":")[0] not in _HOSTS or request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="This page answers only to itself, at 127.0.0.1 or localhost.")
        if _matches(request.query.get("ticket"), self.ticket):
            self.ticket = secrets.token_urlsafe(24)
            raise web.HTTPFound(f"/?token={self.token}")
        # The script would keep an outdated token in place of the right one.
        has_cookie = _matches(request.cookies.get(self._cookie_name), self._cookie) and "token" not in request.query
        if not (self._has_token(request) or (has_cookie and not request.path.startswith(API))):
            raise web.HTTPUnauthorized(text=_NO_TOKEN)
        return await handler(request)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)
        if "token" in request.query and self._has_token(request):
            response.headers.add("Set-Cookie", f"{self._cookie_name}={self._cookie}; Path=/; HttpOnly; SameSite=Lax")

    def _has_token(self, request: web.Request) -> bool:
        return _matches(request.headers.get("X-Token") or request.query.get("token"), self.token)


def _matches(given: str | None, secret: str) -> bool:
    return secrets.compare_digest((given or "").encode(errors="replace"), secret.encode())
