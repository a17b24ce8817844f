"""The agent's connection to the operator's rendezvous service.

A thread posts the agent's state again and again. The operator holds each call until it has a new directive, or for a
short time at most (a long poll). So the calls are also the agent's heartbeat.
"""

import contextlib
import dataclasses
import http.client
import itertools
import math
import socket
import ssl
import threading
import time
import urllib.parse
from collections.abc import Callable

from ddpjob.agent.output import say
from ddpjob.wire import protocol
from ddpjob.wire.protocol import AgentConfig, AgentState, Answer, Call, Directive

_TIMEOUT_SECONDS = protocol.POLL_SECONDS + 3
_KILL_SECONDS = 1.0
_COMPLAIN_AFTER_SECONDS = 10
# Longer than any wait of the agent's main loop, such as that for killed workers.
_VOUCH_SECONDS = 45.0


class _Connection(http.client.HTTPConnection):
    """Asks DNS only when the address that worked last has stopped working."""

    def __init__(self, url: str, certificate_authority: str | None) -> None:
        parts = urllib.parse.urlsplit(url)
        super().__init__(parts.netloc, timeout=_TIMEOUT_SECONDS)
        self._tls = ssl.create_default_context(cadata=certificate_authority) if parts.scheme == "https" else None
        self._address: str | None = None

    def connect(self) -> None:
        address, self._address = self._address or self.host, None
        self.sock = socket.create_connection((address, self.port), self.timeout)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls is not None:
            self.sock = self._tls.wrap_socket(self.sock, server_hostname=self.host)
        self._address = self.sock.getpeername()[0]


def wait_for_network(config: AgentConfig) -> None:
    """Until the operator answers. A mesh's sidecar lets nothing out of the pod before it is ready itself."""
    complain_at = time.monotonic() + _COMPLAIN_AFTER_SECONDS
    while True:
        try:
            with contextlib.closing(_Connection(config.rendezvous_url, config.certificate_authority)) as connection:
                return connection.connect()
        except OSError as error:
            if time.monotonic() > complain_at:
                complain_at = math.inf
                say(f"cannot reach the operator at {config.rendezvous_url}: {error}. The set-up waits for it.")
            time.sleep(0.2)


class RendezvousClient:
    def __init__(
        self, config: AgentConfig, token: Callable[[], str], state: AgentState, on_answer: Callable[[], None]
    ) -> None:
        self.directive = Directive("wait")
        # The last call failed.
        self.unreachable = False
        # The last state that the operator is known to have.
        self.acknowledged: AgentState | None = None
        self._config = config
        self._token = token
        self._state = state
        self._on_answer = on_answer
        self._vouches_until = time.monotonic() + _VOUCH_SECONDS
        self._news = threading.Event()
        self._lock = threading.Lock()
        self._waiting_on: socket.socket | None = None
        threading.Thread(target=self._poll, name="ddpjob-rendezvous", daemon=True).start()

    def publish(self, state: AgentState, progress_is_news: bool) -> None:
        """News cuts the held call short. Mere progress travels with the next one."""
        self.allow(0)
        with self._lock:
            before, self._state = self._state, state
            if self._is_killing(state):
                return
            if state != (before if progress_is_news else dataclasses.replace(before, progress=state.progress)):
                self._news.set()
                if self._waiting_on is not None:
                    with contextlib.suppress(OSError):
                        socket.socket.shutdown(self._waiting_on, socket.SHUT_RDWR)  # below TLS, which is in use

    def allow(self, seconds: float) -> None:
        """The main loop is alive, and will be away for up to `seconds`."""
        self._vouches_until = time.monotonic() + seconds + _VOUCH_SECONDS

    def _is_killing(self, state: AgentState) -> bool:
        return self.directive.action == "kill" and state.busy

    def _poll(self) -> None:
        connection = _Connection(self._config.rendezvous_url, self._config.certificate_authority)
        last_success, delay, complained = time.monotonic(), 0.0, False
        for sequence in itertools.count(1):
            # A call is a heartbeat. An agent whose main loop is stuck must fall silent, so that its pod is replaced.
            while time.monotonic() > self._vouches_until:
                time.sleep(0.1)
            try:
                self._call(connection, sequence)
            except (OSError, http.client.HTTPException, protocol.MalformedMessage) as error:
                connection.close()
                if self._news.is_set():
                    continue
                self.unreachable = True
                if not complained and time.monotonic() - last_success > _COMPLAIN_AFTER_SECONDS:
                    url = self._config.rendezvous_url
                    say(f"cannot reach the operator at {url}: {error}. Training goes on, and recovery waits for it.")
                    complained = True
                self._on_answer()
                delay = min(1.0, 2 * delay or 0.05)
                self._news.wait(delay)
            else:
                last_success, delay, complained = time.monotonic(), 0.0, False
                self.unreachable = False
                self._on_answer()

    def _call(self, connection: http.client.HTTPConnection, sequence: int) -> None:
        if self._is_killing(self._state) and not self.unreachable:
            # The next news is moments away. Cutting a call short for it would cost every agent a TLS handshake.
            self._news.wait(_KILL_SECONDS)
        self._news.clear()
        if connection.sock is None:
            connection.connect()
        with self._lock:
            self._news.clear()
            state, self._waiting_on = self._state, connection.sock
        try:
            # An agent that is about to exit wants to know at once that it was heard.
            following = None if state.leaving and state != self.acknowledged else self.directive.gist
            body = protocol.encode(Call(self._config.job_uid, sequence, state, following)).encode()
            headers = {"Authorization": f"Bearer {self._token()}", "Content-Type": "application/json"}
            connection.request("POST", protocol.SYNC_PATH, body, headers)
            response = connection.getresponse()
            text = response.read()
        finally:
            with self._lock:
                self._waiting_on = None
        if response.status != 200:
            raise http.client.HTTPException(f"{response.status} {text.decode(errors='replace')[:200]}")
        self.directive = protocol.decode(Answer, text).directive or self.directive
        self.acknowledged = state
        if self._news.is_set():  # the socket may have been shut down after the answer
            connection.close()
