"""Authenticates agents: finds the pod that a service account token names, and has the API server review the token.

Anyone can forge a token that names a pod. So until a token is confirmed, it must neither keep a dead node alive nor use
up the reviews that real agents wait for. Each caller's address may have one review open for each pod. An address that
has sent a false token becomes a suspect: its reviews wait behind all others, and do not count as a sign of life.
"""

import asyncio
import base64
import contextlib
import hashlib
import json
import time
from typing import NamedTuple

from ddpjob_operator.cluster import rate
from ddpjob_operator.cluster.api import Api, ApiError
from ddpjob_operator.cluster.cache import Cache, owner_uid
from ddpjob_operator.cluster.pods import TOKEN_AUDIENCE
from ddpjob_operator.rendezvous.hub import Caller, Hub
from ddpjob_operator.rendezvous.server import CannotAuthenticate

_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_POD_UID = "authentication.kubernetes.io/pod-uid"
_SWEEP_SECONDS = 600
# How long an address stays a suspect, and the pause before each of its reviews.
_SUSPECT_SECONDS, _PAUSE_SECONDS = 60, 1.0


class _Claim(NamedTuple):
    address: str
    pod_uid: str


class _Review(NamedTuple):
    key: bytes
    confirms: asyncio.Task[bool]


class Tokens:
    def __init__(self, api: Api, jobs: Cache, pods: Cache, hub: Hub) -> None:
        self._api = api
        self._jobs = jobs
        self._pods = pods
        self._hub = hub
        # By the token's hash. A confirmed token holds until it expires, or until its pod is gone.
        self._expiries: dict[bytes, float] = {}
        self._reviews: dict[_Claim, _Review] = {}
        # Until when, by address.
        self._suspects: dict[str, float] = {}
        self._swept_at = time.time()

    async def authenticate(self, token: str, address: str) -> Caller | None:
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
        if (claim := _Claim(address, pod_uid)) not in self._reviews:
            self._reviews[claim] = _Review(key, asyncio.create_task(self._review(claim, caller, key, token, expiry)))
        if (review := self._reviews[claim]).key != key:
            raise CannotAuthenticate("another token for this pod is being reviewed")
        # Shielded, since an agent hangs up after a few seconds, and its next call should find the answer.
        return caller if await asyncio.shield(review.confirms) else None

    def _caller_for(self, pod_uid: str) -> Caller | None:
        pod = self._pods.by_uid.get(pod_uid)
        job_uid = owner_uid(pod) if pod else None
        if pod is None or job_uid is None or (job := self._jobs.by_uid.get(job_uid)) is None:
            return None
        # Anyone who may create a pod can name any owner in it, but only within their own namespace.
        if pod["metadata"]["namespace"] != job["metadata"]["namespace"] or "deletionTimestamp" in job["metadata"]:
            return None
        return Caller(job_uid, pod["metadata"]["name"])

    async def _review(self, claim: _Claim, caller: Caller, key: bytes, token: str, expiry: float) -> bool:
        # A real token is refused too while the API server's own lookups fail.
        is_its_own = claim.address == self._pods.by_uid.get(claim.pod_uid, {}).get("status", {}).get("podIP")
        is_suspect = not is_its_own and self._suspects.get(claim.address, 0) > time.time()
        rate.priority.set(rate.Priority.BACKGROUND if is_suspect else rate.Priority.START)
        try:
            # A wait for the API server is our silence, and not the node's.
            with contextlib.nullcontext() if is_suspect else self._hub.reviewing(caller):
                await asyncio.sleep(_PAUSE_SECONDS if is_suspect else 0)
                is_true = await self._is_token_of(claim.pod_uid, token)
        except ApiError as error:
            if not is_suspect:
                self._hub.excuse(caller)
            raise CannotAuthenticate(f"the API server cannot review the token: {error}") from None
        finally:
            del self._reviews[claim]
        self._sweep()
        if is_true:
            self._expiries[key] = expiry
            self._hub.excuse(caller)
        else:
            self._suspects[claim.address] = time.time() + _SUSPECT_SECONDS
        return is_true

    async def _is_token_of(self, pod_uid: str, token: str) -> bool:
        review = await self._api.request("POST", _REVIEWS, {"spec": {"token": token, "audiences": [TOKEN_AUDIENCE]}})
        result = review.get("status", {})
        is_for_us = result.get("authenticated") and TOKEN_AUDIENCE in result.get("audiences", [])
        return bool(is_for_us) and result["user"].get("extra", {}).get(_POD_UID) == [pod_uid]

    def _sweep(self) -> None:
        if (now := time.time()) - self._swept_at > _SWEEP_SECONDS:
            self._swept_at = now
            self._expiries = {key: until for key, until in self._expiries.items() if until > now}
            self._suspects = {address: until for address, until in self._suspects.items() if until > now}
