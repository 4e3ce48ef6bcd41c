"""Calls the Kubernetes API with objects as plain JSON.

The `kubernetes` package supplies the credentials. Its generated models are not used: they are slow,
and drop the fields of a pod template that are newer than they are.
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
# This timeout is for long lists, and for pods, over which an admission webhook may take 30 s.
SLOW_REQUEST_SECONDS = 35.0
# Whatever breaks a watch may break idle connections too. This closes them before the watch resumes.
_IDLE_SECONDS = 2.0
# Pages are small, because each is decoded in one go on the event loop.
PAGE_OBJECTS = 100
# No object has such a name. A list with this field selector still has the current resource version.
NO_OBJECTS = "metadata.name=-"
# Without this parameter, the API server would silently drop a misspelt field of the template.
STRICT = {"fieldValidation": "Strict"}


class ApiError(Exception):
    """A failed request, with the API server's message. `status` is 0 if there was no answer."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed: no answer, a stale token, throttling or a race."""
        return self.status in (0, 401, 429) or self.reason == "Conflict"

    @property
    def names_quota(self) -> bool:
        """Whether the request was refused because of a quota."""
        # A ResourceQuota's refusal has the reason Forbidden, like many others.
        return "quota" in str(self).lower()


async def load_configuration(kubeconfig: str | None) -> Configuration:
    """Returns the credentials in a kubeconfig file, or else those of the pod's service account."""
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
    """Returns an HTTP session that authenticates to the API server.

    `connector` has keyword arguments for `aiohttp.TCPConnector`.
    """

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
    """Returns the API path of a TrainingJob."""
    return f"/apis/{API_VERSION}/namespaces/{key.namespace}/{PLURAL}/{key.name}"


def core_path(namespace: str, plural: str) -> str:
    """Returns the API path of a namespace's objects of a core kind, such as `pods`."""
    return f"/api/v1/namespaces/{namespace}/{plural}"


def leases_path(namespace: str) -> str:
    """Returns the API path of a namespace's Leases."""
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


class Api:
    """A client of the API server, with a connection pool that it shares with no other instance."""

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
        """Sends one request and returns the decoded answer. Raises `ApiError` on any failure."""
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
        """Returns the object at a path, or `None` if it does not exist."""
        try:
            return await self.request("GET", path, seconds=seconds)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def delete(self, path: str, uid: str, **options: object) -> Body | None:
        """Deletes the object with this UID. Returns its new state, or `None` if it is gone."""
        try:
            body = await self.request("DELETE", path, {"preconditions": {"uid": uid}, **options})
        except ApiError as error:
            if error.status in (404, 409):
                return None
            raise
        # Even for a pod the answer is a Status, if another deleter got there at the same time.
        return None if body["kind"] == "Status" else body

    async def pages(self, path: str, params: Mapping[str, str]) -> AsyncIterator[Body]:
        """Yields the pages of a list, which all have the same resource version."""
        params = {**params, "limit": str(PAGE_OBJECTS)}
        while True:
            page = await self.request("GET", path, params=params, seconds=SLOW_REQUEST_SECONDS)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            params["continue"] = token
