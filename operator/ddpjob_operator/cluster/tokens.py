"""Finds out which pod a token belongs to, and has the API server confirm it."""

import asyncio
import base64
import hashlib
import json
import time
from collections.abc import Callable

from ddpjob_operator.cluster.api import Api, ApiError
from ddpjob_operator.cluster.cache import Cache, owner_uid
from ddpjob_operator.cluster.pods import TOKEN_AUDIENCE
from ddpjob_operator.rendezvous.hub import Caller
from ddpjob_operator.rendezvous.server import CannotAuthenticate

_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_POD_UID = "authentication.kubernetes.io/pod-uid"
_SWEEP_SECONDS = 600


class Tokens:
    def __init__(self, api: Api, jobs: Cache, pods: Cache, on_delay: Callable[[Caller], None]) -> None:
        """`on_delay` is told of a caller whose review is still open. That silence is ours, and not the node's."""
        self._api = api
        self._jobs = jobs
        self._pods = pods
        self._on_delay = on_delay
        # Both by the token's hash. A confirmed token holds until it expires, or until its pod is gone.
        self._expiries: dict[bytes, float] = {}
        self._reviews: dict[bytes, asyncio.Task[bool]] = {}
        self._swept_at = time.time()

    async def authenticate(self, token: str) -> Caller | None:
        try:
            claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
            pod_uid, expiry = str(claims["kubernetes.io"]["pod"]["uid"]), float(claims["exp"])
        except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
            return None
        if (caller := self._caller_for(pod_uid)) is None:
            return None
        key = hashlib.sha256(token.encode(errors="replace")).digest()
        if self._expiries.get(key, 0) > time.time():
            return caller
        self._on_delay(caller)
        if key not in self._reviews:
            self._reviews[key] = asyncio.create_task(self._review(key, token, pod_uid, expiry))
        # Shielded, since an agent hangs up after a few seconds, and its next call should find the answer.
        return caller if await asyncio.shield(self._reviews[key]) else None

    def _caller_for(self, pod_uid: str) -> Caller | None:
        pod = self._pods.by_uid.get(pod_uid)
        job_uid = owner_uid(pod) if pod else None
        if pod is None or job_uid is None or (job := self._jobs.by_uid.get(job_uid)) is None:
            return None
        # Anyone who may create a pod can name any owner in it, but only within their own namespace.
        if pod["metadata"]["namespace"] != job["metadata"]["namespace"] or "deletionTimestamp" in job["metadata"]:
            return None
        return Caller(job_uid, pod["metadata"]["name"])

    async def _review(self, key: bytes, token: str, pod_uid: str, expiry: float) -> bool:
        try:
            review = await self._api.request(
                "POST", _REVIEWS, {"spec": {"token": token, "audiences": [TOKEN_AUDIENCE]}}
            )
        except ApiError as error:
            raise CannotAuthenticate(f"the API server cannot review the token: {error}") from None
        finally:
            del self._reviews[key]
        result, now = review.get("status", {}), time.time()
        is_for_us = result.get("authenticated") and TOKEN_AUDIENCE in result.get("audiences", [])
        if not is_for_us or result["user"].get("extra", {}).get(_POD_UID) != [pod_uid]:
            return False
        if now - self._swept_at > _SWEEP_SECONDS:
            self._swept_at, self._expiries = now, {key: when for key, when in self._expiries.items() if when > now}
        self._expiries[key] = expiry
        return True
