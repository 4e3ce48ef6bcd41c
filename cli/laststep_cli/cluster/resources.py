"""Describes the Kubernetes resources that the commands use, for the dynamic client.

The client could discover them, but that costs every command several requests and a cache file.
"""

# mypy: allow-untyped-calls

from kubernetes.dynamic.resource import Resource, Subresource

from laststep_operator.api import names


def _resource(api_version: str, kind: str, namespaced: bool = True) -> Resource:
    group, _, version = api_version.rpartition("/")
    prefix = "apis" if group else "api"
    return Resource(prefix, group, version, kind, namespaced, name=f"{kind.lower()}s")


JOBS = _resource(names.API_VERSION, names.KIND)
PODS = _resource("v1", "Pod")
POD_LOGS = Subresource(PODS, kind="Pod", name="pods/log", namespaced=True)
EVENTS = _resource("v1", "Event")
NODES = _resource("v1", "Node", namespaced=False)
NAMESPACES = _resource("v1", "Namespace", namespaced=False)
LEASES = _resource("coordination.k8s.io/v1", "Lease")
WORKLOADS = [_resource("apps/v1", kind) for kind in ("Deployment", "StatefulSet", "DaemonSet")]
ACCESS_REVIEWS = _resource("authorization.k8s.io/v1", "SelfSubjectAccessReview", namespaced=False)
