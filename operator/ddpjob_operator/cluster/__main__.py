"""The operator's process."""

import asyncio
import logging
import os

from prometheus_client import start_http_server

from ddpjob.protocol import METRICS_PORT
from ddpjob_operator.cluster import watches
from ddpjob_operator.cluster.api import Api
from ddpjob_operator.cluster.cache import Cache, own_uid, owner_uid
from ddpjob_operator.cluster.events import Events
from ddpjob_operator.cluster.metrics import Metrics
from ddpjob_operator.cluster.queue import Queue
from ddpjob_operator.cluster.reconciler import Reconciler
from ddpjob_operator.cluster.settings import SETTINGS_VARIABLE, Settings
from ddpjob_operator.cluster.tokens import Tokens
from ddpjob_operator.rendezvous import server
from ddpjob_operator.rendezvous.hub import Hub


async def operate(settings: Settings) -> None:
    api, queue = Api(), Queue()
    jobs, pods, hub = Cache(own_uid, queue.wake), Cache(owner_uid, queue.wake), Hub(queue.wake)
    events, metrics = Events(api), Metrics(jobs)
    reconciler = Reconciler(api, jobs, pods, hub, events, settings)

    async def reconcile(uid: str) -> float | None:
        with metrics.reconcile_seconds.time():
            return await reconciler.reconcile(uid)

    start_http_server(METRICS_PORT, registry=metrics.registry)
    try:
        await watches.list_all(api, jobs, pods)
        async with server.serve(hub, Tokens(api, jobs, pods).authenticate, None, settings.rendezvous_port):
            queue.start(reconcile)
            duties = [hub.keep_time(), events.deliver(), watches.resync(api, jobs, pods), watches.watch(jobs, pods)]
            # kopf returns on SIGTERM. Any other duty ends only by an error, which should end the process.
            ended, _ = await asyncio.wait(map(asyncio.create_task, duties), return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
    finally:
        await api.close()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)
    asyncio.run(operate(Settings.model_validate_json(os.environ[SETTINGS_VARIABLE])))
