"""Posts a job's events, in the background: a recovery does not wait for them."""

import asyncio
import logging
from datetime import datetime, timezone

from ddpjob_operator.cluster import rate
from ddpjob_operator.cluster.api import Api, ApiError
from ddpjob_operator.lifecycle.situation import Event
from ddpjob_operator.spec.job import API_VERSION, KIND
from ddpjob_operator.spec.kubernetes import Object, core_path

_MAX_WAITING = 10_000
_MAX_MESSAGE = 1000
_log = logging.getLogger(__name__)


class Events:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._waiting: asyncio.Queue[Object] = asyncio.Queue(_MAX_WAITING)

    def post(self, job: Object, event: Event) -> None:
        about = {key: job["metadata"][key] for key in ("namespace", "name", "uid")}
        _log.info("%s/%s %s: %s", about["namespace"], about["name"], event.reason, event.message)
        now = f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
        body = {
            "metadata": {"generateName": f"{about['name']}-", "namespace": about["namespace"]},
            "involvedObject": {"apiVersion": API_VERSION, "kind": KIND, **about},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message[:_MAX_MESSAGE],
            "source": {"component": "ddpjob-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        if not self._waiting.full():
            self._waiting.put_nowait(body)

    async def deliver(self) -> None:
        rate.priority.set(rate.Priority.BACKGROUND)
        while True:
            body = await self._waiting.get()
            try:
                await self._api.create(core_path("events", body["metadata"]["namespace"]), body)
            except ApiError as error:
                _log.warning("cannot post an event: %s", error)
