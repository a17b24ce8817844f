"""Elects one replica of the operator as the leader, through a Lease, and points the agents' Service at that replica.

We do this ourselves because kopf has no Lease support, and the Kubernetes client's leader election has no request
timeout and never releases the Lease.
"""

import asyncio
import contextlib
import logging
import time
from datetime import datetime, timezone

from ddpjob_operator.cluster.api import Api, ApiError
from ddpjob_operator.spec.job import GROUP
from ddpjob_operator.spec.kubernetes import Object, core_path

# The Service selects on this. Readiness could not do that job: a standby that is never ready blocks every rollout.
LEADER_LABEL = f"{GROUP}/leader"

_NAME = "ddpjob-operator"
_LEASE_SECONDS = 12
# The leader gives up well before a standby may take over.
_RENEW_WITHIN_SECONDS = 8
_RENEW_EVERY_SECONDS = 2
_log = logging.getLogger(__name__)


class LeaseLost(Exception):
    pass


class Lease:
    def __init__(self, api: Api, namespace: str, pod_name: str) -> None:
        self._api = api
        self._namespace = namespace
        self._identity = pod_name
        self._folder = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._renewed_at = 0.0

    async def acquire(self) -> None:
        """A Lease has expired when it has not changed for long enough on our own clock. Others' clocks may be off."""
        version, unchanged_since = None, time.monotonic()
        while True:
            try:
                lease = await self._api.get(f"{self._folder}/{_NAME}")
                if lease is not None and lease["metadata"]["resourceVersion"] != version:
                    version, unchanged_since = lease["metadata"]["resourceVersion"], time.monotonic()
                is_free = lease is None or lease["spec"].get("holderIdentity") in (None, "", self._identity)
                if is_free or time.monotonic() > unchanged_since + _LEASE_SECONDS:
                    await self._write(lease, self._identity)
                    return
            except ApiError as error:
                if error.status != 409:
                    _log.warning("cannot read or take the Lease: %s", error)
            await asyncio.sleep(1)

    async def hold(self) -> None:
        """Ends only by raising LeaseLost."""
        while (left := self._renewed_at + _RENEW_WITHIN_SECONDS - time.monotonic()) > 0:
            try:
                await asyncio.wait_for(self._renew(), min(left, 2 * _RENEW_EVERY_SECONDS))
            except (ApiError, asyncio.TimeoutError) as error:
                _log.warning("cannot renew the Lease: %r", error)
            await asyncio.sleep(_RENEW_EVERY_SECONDS if left > _RENEW_WITHIN_SECONDS / 2 else 0.5)
        raise LeaseLost(f"the Lease could not be renewed for {_RENEW_WITHIN_SECONDS} s")

    async def release(self) -> None:
        with contextlib.suppress(ApiError, LeaseLost, asyncio.TimeoutError):
            await asyncio.wait_for(self._renew(holder=""), _RENEW_EVERY_SECONDS)

    async def attract_agents(self) -> None:
        pods = core_path("pods", self._namespace)
        labelled = await self._api.request("GET", pods, labelSelector=LEADER_LABEL)
        for name in {pod["metadata"]["name"] for pod in labelled["items"]} | {self._identity}:
            label = "true" if name == self._identity else None
            await self._api.patch(f"{pods}/{name}", {"metadata": {"labels": {LEADER_LABEL: label}}})

    async def _renew(self, holder: str | None = None) -> None:
        lease = await self._api.get(f"{self._folder}/{_NAME}")
        if lease is None or lease["spec"].get("holderIdentity") != self._identity:
            raise LeaseLost("the Lease was taken or deleted")
        await self._write(lease, self._identity if holder is None else holder)

    async def _write(self, lease: Object | None, holder: str) -> None:
        started, now = time.monotonic(), f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%S.%fZ}"
        spec = {"holderIdentity": holder, "leaseDurationSeconds": _LEASE_SECONDS, "renewTime": now}
        if lease is None:
            await self._api.request("POST", self._folder, {"metadata": {"name": _NAME}, "spec": spec})
        else:  # with its resourceVersion, so that only one of two replicas succeeds
            await self._api.request("PUT", f"{self._folder}/{_NAME}", {**lease, "spec": spec})
        self._renewed_at = started
