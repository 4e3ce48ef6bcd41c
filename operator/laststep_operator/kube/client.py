"""The Kubernetes API as plain JSON.

The `kubernetes` package supplies the credentials. Its generated models are left out: they are
slow, and drop the fields of a pod template that are newer than they are.
"""

import json
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject

from laststep_operator.api.names import API_VERSION, PLURAL
from laststep_store.schema.keys import JobKey

Body = dict[str, Any]

REQUEST_SECONDS = 15.0
# For long lists, and for pods, over which an admission webhook may take 30 s.
SLOW_REQUEST_SECONDS = 35.0
# Whatever silences a watch may silence idle connections too. They are gone before it is mended.
_IDLE_SECONDS = 2.0
# A page is decoded in one go, on the event loop.
PAGE_OBJECTS = 100
# No object has such a name. A list with this field selector still has the current resource version.
NO_OBJECTS = "metadata.name=-"
# Otherwise a misspelt field of the template would be dropped without a word.
STRICT = {"fieldValidation": "Strict"}


class ApiError(Exception):
    """The API server's refusal, in its words. `status` is 0 if there was no answer."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason

    @property
    def is_transient(self) -> bool:
        """Whether it says nothing of the request: no answer, a stale token, throttling, a race."""
        return self.status in (0, 401, 429) or self.reason == "Conflict"

    @property
    def names_quota(self) -> bool:
        """Whether the request was refused because of a quota."""
        # A ResourceQuota's refusal has the reason Forbidden, like many others.
        return "quota" in str(self).lower()


async def load_configuration(kubeconfig: str | None) -> Configuration:
    configuration = Configuration()
    if kubeconfig:
        await config.load_kube_config(  # type: ignore[no-untyped-call]
            kubeconfig, client_configuration=configuration, persist_config=False
        )
    else:
        config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    return configuration


def open_session(
    configuration: Configuration, *traces: aiohttp.TraceConfig, **connector: Any
) -> aiohttp.ClientSession:
    async def authorize(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        # Asked for on each request, since a service account's token is rotated.
        if token := await configuration.get_api_key_with_prefix("BearerToken", "authorization"):
            request.headers["Authorization"] = token.strip()
        request.server_hostname = configuration.tls_server_name
        return await send(request)

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            ssl=RESTClientObject(configuration).ssl_context, **connector
        ),
        headers={"User-Agent": "laststep-operator"},
        middlewares=(authorize,),
        trace_configs=list(traces),
    )


def job_path(key: JobKey) -> str:
    return f"/apis/{API_VERSION}/namespaces/{key.namespace}/{PLURAL}/{key.name}"


def core_path(namespace: str, plural: str) -> str:
    return f"/api/v1/namespaces/{namespace}/{plural}"


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


class Api:
    """Each has its own connections, so that one kind of work cannot hold up another."""

    def __init__(self, configuration: Configuration, connections: int = 64) -> None:
        self._host = str(configuration.host).rstrip("/")
        self._session = open_session(
            configuration, limit=connections, keepalive_timeout=_IDLE_SECONDS
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        body: Body | None = None,
        *,
        params: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        seconds: float = REQUEST_SECONDS,
    ) -> Body:
        try:
            async with self._session.request(
                method,
                self._host + path,
                params=params,
                data=None if body is None else json.dumps(body),
                headers={"Content-Type": content_type},
                timeout=aiohttp.ClientTimeout(total=seconds),
            ) as response:
                data = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(0, "", f"{method} {path}: {str(error) or 'no answer'}") from error
        try:
            answer: Body = json.loads(data)
        except ValueError:
            text = data[:200].decode(errors="replace").strip()
            raise ApiError(0, "", f"{method} {path}: {response.status} {text}") from None
        if not response.ok:
            raise ApiError(response.status, answer.get("reason", ""), answer.get("message", ""))
        return answer

    async def find(self, path: str, seconds: float = REQUEST_SECONDS) -> Body | None:
        try:
            return await self.request("GET", path, seconds=seconds)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def delete(self, path: str, uid: str, **options: object) -> Body | None:
        """The object as it now is, or `None` if the one of that UID is gone."""
        try:
            body = await self.request("DELETE", path, {"preconditions": {"uid": uid}, **options})
        except ApiError as error:
            if error.status in (404, 409):
                return None
            raise
        # Even for a pod the answer is a Status, if another deleter got there at the same time.
        return None if body["kind"] == "Status" else body

    async def pages(self, path: str, params: Mapping[str, str]) -> AsyncIterator[Body]:
        params = {**params, "limit": str(PAGE_OBJECTS)}
        while True:
            page = await self.request("GET", path, params=params, seconds=SLOW_REQUEST_SECONDS)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            params["continue"] = token
