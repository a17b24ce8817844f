"""Finds out which pod a token belongs to, by asking the API server."""

import hashlib
import time

from ddpjob_operator.cluster.api import Api, ApiError
from ddpjob_operator.cluster.cache import Cache, owner_uid
from ddpjob_operator.cluster.pods import TOKEN_AUDIENCE
from ddpjob_operator.rendezvous.hub import Caller
from ddpjob_operator.rendezvous.server import CannotAuthenticate

_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_POD_UID = "authentication.kubernetes.io/pod-uid"
_TRUST_SECONDS = 600


class Tokens:
    def __init__(self, api: Api, jobs: Cache, pods: Cache) -> None:
        self._api = api
        self._jobs = jobs
        self._pods = pods
        # A token's hash, its pod's uid, and when the API server said so.
        self._reviewed: dict[bytes, tuple[str, float]] = {}
        self._swept_at = time.monotonic()

    async def authenticate(self, token: str) -> Caller | None:
        pod = self._pods.by_uid.get(await self._pod_uid(token) or "")
        job_uid = owner_uid(pod) if pod else None
        if pod is None or job_uid is None or (job := self._jobs.by_uid.get(job_uid)) is None:
            return None
        # Anyone who may create a pod can name any owner in it, but only within their own namespace.
        if pod["metadata"]["namespace"] != job["metadata"]["namespace"] or "deletionTimestamp" in job["metadata"]:
            return None
        return Caller(job_uid, pod["metadata"]["name"])

    async def _pod_uid(self, token: str) -> str | None:
        key, now = hashlib.sha256(token.encode(errors="replace")).digest(), time.monotonic()
        known = self._reviewed.get(key)
        if known is not None and now - known[1] < _TRUST_SECONDS:
            return known[0]
        try:
            review = await self._api.request(
                "POST", _REVIEWS, {"spec": {"token": token, "audiences": [TOKEN_AUDIENCE]}}
            )
        except ApiError as error:
            if known is not None:  # or an outage of the API server would make every node look silent
                return known[0]
            raise CannotAuthenticate(f"the API server cannot review the token: {error}") from None
        self._reviewed.pop(key, None)
        result = review.get("status", {})
        if not result.get("authenticated") or TOKEN_AUDIENCE not in result.get("audiences", []):
            return None
        pod_uid: str | None = result["user"].get("extra", {}).get(_POD_UID, [None])[0]
        if pod_uid is not None:
            self._reviewed[key] = pod_uid, now
        if now - self._swept_at > _TRUST_SECONDS:
            self._swept_at = now
            self._reviewed = {
                key: entry for key, entry in self._reviewed.items() if now - entry[1] < 2 * _TRUST_SECONDS
            }
        return pod_uid
