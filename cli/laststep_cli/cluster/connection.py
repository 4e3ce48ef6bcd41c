"""The API server that kubectl would talk to, as plain JSON."""

# The `kubernetes` package's loaders have no annotations.
# mypy: allow-untyped-calls

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import urllib3
import yaml
from kubernetes import config
from kubernetes.client.configuration import Configuration
from kubernetes.client.rest import RESTClientObject
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from laststep_cli.terminal import CommandError, print_error
from laststep_operator.api import names

Body = dict[str, Any]

JOBS_API = f"/apis/{names.API_VERSION}"
NOT_INSTALLED = "this cluster has no TrainingJobs: laststep is not installed"
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CONNECT_SECONDS = 10.0
_ANSWER_SECONDS = 60.0
_WATCH_SECONDS = 300
_PAGE_OBJECTS = 500
_BULKY = {"acceptedSpec", "annotations", "managedFields", "chronicle", "conditions", "history"}


class ApiError(CommandError):
    """`status` is 0 if there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Change:
    """`whole` says that these are all the objects, or the first page of them."""

    present: list[Body]
    deleted: list[Body]
    whole: bool = False
    more: bool = False
    """Further pages follow."""


class Connection:
    def __init__(self, kubeconfig: str | None, context: str | None, namespace: str | None) -> None:
        self._settings, usual_namespace = _load(kubeconfig, context)
        self._settings.retries = False
        self._pool = RESTClientObject(self._settings).pool_manager
        self.host: str = self._settings.host.rstrip("/")
        self.namespace = namespace or usual_namespace

    def path(self, plural: str, name: str | None = None, everywhere: bool = False) -> str:
        root = JOBS_API if plural == "trainingjobs" else "/api/v1"
        scope = [] if everywhere else ["namespaces", self.namespace]
        parts = [*scope, plural, *([] if name is None else [name])]
        if bad := [part for part in parts if part in ("", ".", "..") or "/" in part]:
            raise CommandError(f"'{bad[0]}' is not a name")
        return "/".join([root, *(quote(part, safe="", errors="replace") for part in parts)])

    def job(self, name: str) -> Body:
        return self.request("GET", self.path("trainingjobs", name))

    def patch_job(self, job: Body, patch: Body) -> Body:
        """It fails if another job has taken the name meanwhile."""
        metadata = {**patch.get("metadata", {}), "uid": job["metadata"]["uid"]}
        path = self.path("trainingjobs", job["metadata"]["name"])
        return self.request("PATCH", path, {**patch, "metadata": metadata})

    def pods(self, job: Body) -> list[Body]:
        selector = f"{names.JOB_LABEL}={job['metadata']['name']}"
        pods = self.items(self.path("pods"), labelSelector=selector)
        uid = job["metadata"]["uid"]
        own = [
            pod
            for pod in pods
            if any(owner["uid"] == uid for owner in pod["metadata"].get("ownerReferences", []))
        ]
        return sorted(own, key=lambda pod: (worker_of(pod), pod["metadata"]["creationTimestamp"]))

    def request(self, method: str, path: str, body: Body | None = None) -> Body:
        return self._answer(method, path, body, {})

    def items(self, path: str, **query: object) -> Iterator[Body]:
        for page in self._pages(path, query):
            yield from page["items"]

    def lines(self, path: str, patience: float | None = None, **query: object) -> Iterator[bytes]:
        with self._open("GET", path, None, query, patience, compressed=False) as response:
            yield from response

    def changes(
        self, path: str, until: float | None, outlines: bool = False, **query: object
    ) -> Iterator[Change]:
        """The objects, and then each change, up to `until` on the monotonic clock.

        `outlines` is for many jobs. They come from the server's cache, which may be a moment
        behind but spares it most of the work, and their bulky parts are dropped as they are read.
        """
        version = None
        while True:
            if version is None:
                for number, page in enumerate(self._pages(path, query, outlines)):
                    more = bool(page["metadata"].get("continue"))
                    yield Change(page["items"], [], whole=number == 0, more=more)
                    version = page["metadata"]["resourceVersion"]
            left = _WATCH_SECONDS if until is None else round(until - time.monotonic())
            if left <= 0:
                return
            seconds = min(left, _WATCH_SECONDS)
            watch = {"watch": 1, "resourceVersion": version, "timeoutSeconds": seconds}
            try:
                for line in self.lines(path, seconds + _ANSWER_SECONDS, **query, **watch):
                    event = json.loads(line)
                    kind, body = event["type"], event["object"]
                    if kind == "ERROR":  # The version is too old.
                        version = None
                        break
                    version = body["metadata"]["resourceVersion"]
                    yield Change([], [body]) if kind == "DELETED" else Change([body], [])
            except ApiError as error:
                if error.status not in (0, 410):
                    raise
                # Load balancers cut idle connections. If the server is gone, the list says so.
                version = None
            time.sleep(0.2)

    def _pages(self, path: str, query: Body, outlines: bool = False) -> Iterator[Body]:
        query = {**query, "limit": _PAGE_OBJECTS, "resourceVersion": 0 if outlines else None}
        while True:
            page = self._answer("GET", path, None, query, outlines)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query |= {"continue": token, "resourceVersion": None}

    def _answer(
        self, method: str, path: str, body: Body | None, query: Body, outlines: bool = False
    ) -> Body:
        with self._open(method, path, body, query, _ANSWER_SECONDS) as response:
            try:
                answer: Body = json.loads(response.data, object_hook=_outline if outlines else None)
            except ValueError:
                raise ApiError(0, f"{self.host} is no Kubernetes API server") from None
        return answer

    @contextlib.contextmanager
    def _open(
        self,
        method: str,
        path: str,
        body: Body | None,
        query: Mapping[str, object],
        patience: float | None,
        compressed: bool = True,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": kind, "User-Agent": "laststep"}
        headers |= urllib3.make_headers(accept_encoding="gzip" if compressed else None)
        # Asked for on each request, since a credential plugin's token runs out.
        if token := self._settings.get_api_key_with_prefix("BearerToken", "authorization"):
            headers["Authorization"] = token.strip()
        given = urlencode({k: v for k, v in query.items() if v is not None}, errors="replace")
        try:
            response = self._pool.request(
                method,
                f"{self.host}{path}?{given}",
                body=None if body is None else json.dumps(body),
                headers=headers,
                timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=patience),
                preload_content=False,
                redirect=False,
            )
            with contextlib.closing(response):
                if response.status >= 300:
                    raise _refusal(path, response.status, response.data)
                yield response
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(0, f"no answer from {self.host}: {error.__cause__ or error}") from error


def worker_of(pod: Body) -> int:
    return int(pod["metadata"]["labels"][names.WORKER_LABEL])


def context_names(kubeconfig: str | None) -> list[str]:
    with _reading(files := _files(kubeconfig)):
        merged = KubeConfigMerger(files).config
    return [each["name"] for each in merged["contexts"]] if merged else []


def _outline(body: Body) -> Body:
    if body.get("kind") != "TrainingJob" or not isinstance(body.get("spec"), dict):
        return body
    return {
        part: {key: value for key, value in body.get(part, {}).items() if key not in _BULKY}
        for part in ("metadata", "status")
    }


def _files(kubeconfig: str | None) -> str:
    return kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"


@contextlib.contextmanager
def _reading(files: str) -> Iterator[None]:
    try:
        yield
    except (config.ConfigException, yaml.YAMLError, OSError, ValueError) as error:
        raise CommandError(f"cannot use the kubeconfig {files}: {error}") from None
    except (TypeError, KeyError, AttributeError):  # The package checks no file's shape.
        raise CommandError(f"{files} is not a kubeconfig") from None


def _load(kubeconfig: str | None, context: str | None) -> tuple[Configuration, str]:
    settings, files = Configuration(), _files(kubeconfig)
    with _reading(files):
        merger = KubeConfigMerger(files)
        if merger.config is None:
            if kubeconfig or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
                raise CommandError(f"there is no kubeconfig at {files}")
            config.load_incluster_config(settings)
            return settings, _POD_NAMESPACE.read_text().strip()
        # Of several files kubectl obeys the first that names a context, and the package the last.
        named = (merger.config_files[path].get("current-context") for path in merger.paths)
        if not (context := context or next(filter(None, named), None)):
            raise CommandError(f"{files} has no current context: give --context")
        if context not in [each["name"] for each in merger.config["contexts"]]:
            raise CommandError(f"{files} has no context named {context}")
        loader = KubeConfigLoader(
            merger.config, context, config_base_path=None, config_persister=lambda: _save(merger)
        )
        loader.load_and_set(settings)
    return settings, loader.current_context["context"].get("namespace") or "default"


def _save(merger: KubeConfigMerger) -> None:
    """Renewing an OIDC login spends its refresh token, so kubectl needs the new one."""
    try:
        merger.save_changes()
    except OSError as error:
        print_error(f"cannot save the renewed login: {error}")


def _refusal(path: str, status: int, data: bytes) -> ApiError:
    try:
        message = json.loads(data)["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{status}: {data[:200].decode(errors='replace').strip()}"
        if status == 404 and path.startswith(JOBS_API):
            message = NOT_INSTALLED
    if status == 401:
        message = "the cluster does not accept your credentials: log in again"
    return ApiError(status, message)
