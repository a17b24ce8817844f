"""The operator's entry point, which wires its parts together.

Several replicas may run. Each waits as a standby until it holds the Lease, and then leads until its process ends.
"""

import asyncio
import logging
import os
import signal
import ssl
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from prometheus_client import start_http_server

from ddpjob.wire.protocol import METRICS_PORT
from ddpjob_operator.cluster import observe
from ddpjob_operator.cluster.api import Api, ApiError
from ddpjob_operator.cluster.cache import Cache, own_uid, owner_uid
from ddpjob_operator.cluster.events import Events
from ddpjob_operator.cluster.lease import Lease, LeaseLost
from ddpjob_operator.cluster.metrics import Metrics
from ddpjob_operator.cluster.queue import Queue
from ddpjob_operator.cluster.rate import RateLimit
from ddpjob_operator.cluster.reconciler import Reconciler
from ddpjob_operator.cluster.settings import SETTINGS_VARIABLE, Settings
from ddpjob_operator.cluster.tokens import Tokens
from ddpjob_operator.cluster.watches import Watches
from ddpjob_operator.rendezvous import server
from ddpjob_operator.rendezvous.hub import Caller, Hub

_CERTIFICATE_SECONDS = 60
_log = logging.getLogger("ddpjob_operator")


class Operator:
    def __init__(self, settings: Settings) -> None:
        # Separate limits, so that neither a flood of jobs nor one of bad tokens can cost the Lease.
        self._apis = [Api(RateLimit(settings.requests_per_second, settings.burst)) for _ in range(3)]
        api, review_api, lease_api = self._apis
        self._settings = settings
        self._queue = Queue()
        jobs, pods = Cache(own_uid, self._queue.wake), Cache(owner_uid, self._queue.wake, observe.trimmed)
        self._hub = Hub(self._queue.wake)
        self._events = Events(api)
        self._metrics = Metrics(jobs)
        self._watches = Watches(api, jobs, pods, settings.namespaces)
        self._tokens = Tokens(review_api, jobs, pods, self._hub)
        self._lease = Lease(lease_api, settings.namespace, os.environ["POD_NAME"])
        self._reconciler = Reconciler(api, jobs, pods, self._hub, self._events, settings)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._leads = False

    async def run(self) -> None:
        start_http_server(METRICS_PORT, registry=self._metrics.registry)
        self._load_certificate()
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        try:
            async with server.serve(
                self._hub,
                self._authenticate,
                self._settings.rendezvous_port,
                self._tls,
                lambda: not self._watches.lag.is_behind,
            ):
                await _until_one_ends(terminated.wait(), self._follow_certificate(), self._stand_by())
        finally:
            self._queue.stop()
            await self._lease.release()
            for api in self._apis:
                await api.close()

    async def _stand_by(self) -> None:
        await self._lease.acquire()
        _log.info("this replica is the leader")
        await _until_one_ends(self._lease.hold(), self._lead())

    async def _lead(self) -> None:
        await self._watches.list_all()
        self._leads = True
        self._metrics.leader.set(1)
        await self._lease.attract_agents()
        self._queue.start(self._reconcile)
        await _until_one_ends(
            self._hub.keep_time(), self._events.deliver(), self._watches.resync(), self._watches.watch()
        )

    async def _reconcile(self, uid: str) -> float | None:
        with self._metrics.reconcile_seconds.time():
            return await self._reconciler.reconcile(uid)

    async def _authenticate(self, token: str, address: str) -> Caller | None:
        if not self._leads:
            raise server.CannotAuthenticate("this replica is a standby")
        return await self._tokens.authenticate(token, address)

    def _load_certificate(self) -> None:
        self._tls.load_cert_chain(Path(self._settings.tls_dir, "tls.crt"), Path(self._settings.tls_dir, "tls.key"))

    async def _follow_certificate(self) -> None:
        """The kubelet updates the files when the Secret is renewed."""
        while True:
            await asyncio.sleep(_CERTIFICATE_SECONDS)
            self._load_certificate()


async def _until_one_ends(*duties: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(duty) for duty in duties]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
    finally:
        for task in tasks:
            task.cancel()


async def _operate() -> None:
    await Operator(Settings.model_validate_json(os.environ[SETTINGS_VARIABLE])).run()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)
    try:
        asyncio.run(_operate())
    except (LeaseLost, ApiError, ssl.SSLError) as error:
        sys.exit(f"the operator stops, and Kubernetes will start it again: {error}")
