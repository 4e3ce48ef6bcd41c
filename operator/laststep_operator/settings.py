"""Reads the operator's settings from the environment variables that the Helm chart sets."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from laststep_operator.kube.network_policy import Isolation
from laststep_operator.kube.notice_sources import Rules
from laststep_operator.kube.prices import PriceList
from laststep_store.kv.etcd.connection import Connection
from laststep_store.kv.etcd.usage import DEFAULT_QUOTA_BYTES

MAX_RUNNING_JOBS = 2000
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_PEERS = TypeAdapter(list[dict[str, Any]])


@dataclass(frozen=True)
class Settings:
    """The configuration of one operator process."""

    image: str
    """The laststep image, from which worker pods get the library and the sidecar."""
    image_pull_policy: str
    namespace: str
    """The operator's own namespace, which holds its Lease."""
    identity: str
    """The name of this replica's pod, under which it holds the Lease."""
    notices: Rules
    """The Node taints and conditions that count as notices."""
    metrics_address: str | None
    """The address that serves /metrics, or `None` for every IPv4 and IPv6 address."""
    metrics_port: int
    kubeconfig: str | None
    """The path of a kubeconfig file, or `None` to use the pod's service account."""
    store: Connection
    manages_store: bool
    """Whether etcd is the bundled one, whose authentication and compaction the operator runs."""
    namespaces: frozenset[str] = frozenset()
    """The namespaces whose jobs the operator runs. If there are none, it serves them all."""
    max_running_jobs: int = MAX_RUNNING_JOBS
    store_quota_bytes: int = DEFAULT_QUOTA_BYTES
    """The space quota of etcd, of which each namespace gets a share."""
    isolation: Isolation = field(default_factory=Isolation)
    prices: PriceList = field(default_factory=PriceList)

    @classmethod
    def from_environ(cls, environ: Mapping[str, str] = os.environ) -> Self:
        """Returns the settings in `environ`. Raises a `ValueError` that names a bad variable."""

        def read(name: str, default: str = "", choices: tuple[str, ...] = ()) -> str:
            value = environ.get(name, "").strip() or default
            if not value:
                raise ValueError(f"{name} is not set; set it in the operator's environment")
            if not choices:
                return value
            for choice in choices:
                if choice.lower() == value.lower():
                    return choice
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")

        def read_count(name: str, default: int) -> int:
            value = read(name, str(default))
            if not value.isdecimal() or int(value) < 1:
                raise ValueError(f"{name} must be 1 or more, not {value!r}")
            return int(value)

        port = read("LASTSTEP_METRICS_PORT", "8080")
        if not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"LASTSTEP_METRICS_PORT must be a port number, not {port!r}")
        namespaces = environ.get("LASTSTEP_NAMESPACES", "").replace(",", " ").split()
        for name in namespaces:
            if not _NAMESPACE.fullmatch(name):
                raise ValueError(f"LASTSTEP_NAMESPACES: {name!r} is not a namespace's name")
        isolates = read("LASTSTEP_ISOLATE_JOBS", "true", ("true", "false")) == "true"
        try:
            peers = _PEERS.validate_json(read("LASTSTEP_METRICS_FROM", "[]"))
        except ValidationError as error:
            raise ValueError(
                "LASTSTEP_METRICS_FROM must be a JSON list of NetworkPolicy peers"
            ) from error
        store = Connection.from_environ(environ)
        manages_store = read("LASTSTEP_STORE_MANAGE_AUTH", "false", ("true", "false")) == "true"
        if manages_store and store.username != "root":
            raise ValueError("LASTSTEP_STORE_MANAGE_AUTH needs LASTSTEP_STORE_USERNAME=root")
        return cls(
            image=read("LASTSTEP_IMAGE"),
            image_pull_policy=read(
                "LASTSTEP_IMAGE_PULL_POLICY", "IfNotPresent", ("Always", "IfNotPresent", "Never")
            ),
            namespace=read("LASTSTEP_OPERATOR_NAMESPACE"),
            identity=read("LASTSTEP_OPERATOR_POD"),
            notices=Rules.from_json(environ.get("LASTSTEP_NOTICES")),
            metrics_address=environ.get("LASTSTEP_METRICS_ADDRESS", "").strip() or None,
            metrics_port=int(port),
            kubeconfig=environ.get("KUBECONFIG") or None,
            store=store,
            manages_store=manages_store,
            namespaces=frozenset(namespaces),
            max_running_jobs=read_count("LASTSTEP_MAX_RUNNING_JOBS", MAX_RUNNING_JOBS),
            store_quota_bytes=read_count("LASTSTEP_STORE_QUOTA_BYTES", DEFAULT_QUOTA_BYTES),
            isolation=Isolation(isolates, peers),
            prices=PriceList.from_json(environ.get("LASTSTEP_COST")),
        )
