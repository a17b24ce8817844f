"""Requests to the API server, with plain dicts.

The client's typed calls validate bodies against its own models. They refuse `nvidia.com/gpu: 1`, and any pod field
that is newer than the client. So only its credentials and its transport are used.
"""

import asyncio
import json

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration

from ddpjob_operator.cluster.rate import RateLimit
from ddpjob_operator.spec.kubernetes import Object

_TIMEOUT_SECONDS = 15


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        """`status` is 0 if there was no answer."""
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """The request itself is at fault, so a user should read why."""
        return self.status in (400, 403, 413, 422)


class Api:
    def __init__(self, limit: RateLimit) -> None:
        self.limit = limit
        configuration = Configuration()
        config.load_incluster_config(configuration)
        self._client = ApiClient(configuration)

    async def request(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        """One try. A failed reconcile is run again as a whole, with back-off, since its request may be outdated."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        await self.limit.acquire()
        try:
            serialized = await self._client.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Accept": "application/json", "Content-Type": content_type},
                auth_settings=["BearerToken"],
            )
            response = await self._client.call_api(*serialized[:3], body, _request_timeout=_TIMEOUT_SECONDS)
            data = await response.read()
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError) as error:
            raise ApiError(0, f"{method} {path}: no answer from the API server: {error!r}") from None
        if response.status == 429:
            asked = response.headers.get("Retry-After", "1")
            self.limit.hold_off(min(int(asked), _TIMEOUT_SECONDS) if asked.isdecimal() else 1)
        try:
            answer: Object = json.loads(data)
        except ValueError:
            raise ApiError(max(response.status, 400), data.decode(errors="replace")[:200]) from None
        if response.status >= 300:
            raise ApiError(response.status, answer.get("message", f"{method} {path}: {response.reason}"))
        return answer

    async def get(self, path: str) -> Object | None:
        return await self._unless(404, "GET", path)

    async def create(self, path: str, body: Object) -> Object | None:
        """None if it exists already. A misspelt field is refused, not dropped."""
        return await self._unless(409, "POST", path, body, fieldValidation="Strict")

    async def patch(self, path: str, patch: Object) -> Object | None:
        return await self._unless(404, "PATCH", path, patch)

    async def delete(self, path: str, options: Object | None = None) -> Object | None:
        return await self._unless(404, "DELETE", path, options)

    async def close(self) -> None:
        await self._client.close()

    async def _unless(
        self, status: int, method: str, path: str, body: Object | None = None, **query: str
    ) -> Object | None:
        try:
            return await self.request(method, path, body, **query)
        except ApiError as error:
            if error.status != status:
                raise
            return None
