"""Calls the Kubernetes API with plain dictionaries, cheaply enough for polling."""

import datetime
import json

import requests
from kubernetes import client, config


def timestamp(timespec="seconds"):
    """Returns the current time in the format of Kubernetes objects."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec=timespec).replace("+00:00", "Z")


class NotFound(LookupError):
    """Reports that the API server answered 404."""


class Api:
    """A small synchronous Kubernetes client that finds resources by kind or plural name."""

    def __init__(self, kubeconfig):
        settings = client.Configuration()
        config.load_kube_config(str(kubeconfig), client_configuration=settings)
        self._url = settings.host
        self._resources = {}
        self._http = requests.Session()
        self._http.trust_env = False
        self._http.verify = settings.ssl_ca_cert
        if settings.cert_file:
            self._http.cert = settings.cert_file, settings.key_file
        for bearer in settings.api_key.values():
            self._http.headers["Authorization"] = bearer

    def get(self, kind, name, namespace=None):
        return self._request("GET", self._path(kind, namespace, name)).json()

    def list(self, kind, namespace=None, **query):
        return self._request("GET", self._path(kind, namespace), params=query).json()["items"]

    def create(self, kind, body, namespace=None, under=None):
        """Creates an object, or posts to the subresource `under`, such as NAME/eviction."""
        return self._request("POST", self._path(kind, namespace, under), json=body).json()

    def patch(self, kind, name, body, namespace=None, style="merge"):
        """Patches an object or NAME/status. `style` is "merge" or "strategic-merge"."""
        headers = {"Content-Type": f"application/{style}-patch+json"}
        path = self._path(kind, namespace, name)
        return self._request("PATCH", path, json=body, headers=headers).json()

    def delete(self, kind, name, namespace=None, **options):
        """Deletes an object, or the whole collection if `name` is None."""
        self._request("DELETE", self._path(kind, namespace, name), json=options)

    def follow(self, kind, **query):
        """Yields all matching objects by UID, now and after each change, until the watch ends."""
        path = self._path(kind)
        listing = self._request("GET", path, params=query).json()
        objects = {each["metadata"]["uid"]: each for each in listing["items"]}
        yield dict(objects)
        version = listing["metadata"]["resourceVersion"]
        query |= {"watch": "true", "resourceVersion": version, "timeoutSeconds": 50}
        with self._request("GET", path, params=query, stream=True) as response:
            for line in response.iter_lines(chunk_size=None):
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return
                uid = event["object"]["metadata"]["uid"]
                objects[uid] = event["object"]
                if event["type"] == "DELETED":
                    del objects[uid]
                yield dict(objects)

    def _request(self, method, path, **options):
        response = self._http.request(method, self._url + path, timeout=60, **options)
        if response.status_code == 404:
            raise NotFound(f"{path} not found")
        if not response.ok:
            raise requests.HTTPError(f"{method} {path}: {response.text}", response=response)
        return response

    def _path(self, kind, namespace=None, name=None):
        if kind.lower() not in self._resources:
            self._discover()
        if kind.lower() not in self._resources:
            raise ValueError(f"the API server has no resource called {kind}")
        root, resource = self._resources[kind.lower()]
        scope = f"namespaces/{namespace}" if namespace and resource["namespaced"] else None
        return "/".join(filter(None, [root, scope, resource["name"], name]))

    def _discover(self):
        groups = self._request("GET", "/apis").json()["groups"]
        roots = [f"/apis/{group['preferredVersion']['groupVersion']}" for group in groups]
        for root in ["/api/v1", *roots]:
            for resource in self._request("GET", root).json()["resources"]:
                if "/" not in resource["name"]:
                    for name in resource["name"], resource["kind"].lower():
                        self._resources.setdefault(name, (root, resource))
