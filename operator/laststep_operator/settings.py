"""The operator's environment."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from laststep_operator.cluster.notices import Rules
from laststep_store.connection import Connection

MAX_RUNNING_JOBS = 2000
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


@dataclass(frozen=True)
class Settings:
    image: str
    image_pull_policy: str
    namespace: str
    identity: str
    notices: Rules
    metrics_address: str | None
    """`None` for every address, of IPv4 and of IPv6."""
    metrics_port: int
    kubeconfig: str | None
    store: Connection
    manages_store: bool
    """The etcd is the bundled one: the operator turns its auth on, and frees its space."""
    namespaces: frozenset[str] = frozenset()
    """Those whose jobs it runs; all, if empty."""
    max_running_jobs: int = MAX_RUNNING_JOBS

    @classmethod
    def from_environ(cls, environ: Mapping[str, str] = os.environ) -> Self:
        """Raises `ValueError`, naming the variable."""

        def read(name: str, default: str = "", choices: tuple[str, ...] = ()) -> str:
            value = environ.get(name, "").strip() or default
            if not value:
                raise ValueError(f"{name} is not set")
            if not choices:
                return value
            for choice in choices:
                if choice.lower() == value.lower():
                    return choice
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")

        port = read("LASTSTEP_METRICS_PORT", "8080")
        if not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"LASTSTEP_METRICS_PORT must be a port number, not {port!r}")
        namespaces = environ.get("LASTSTEP_NAMESPACES", "").replace(",", " ").split()
        for name in namespaces:
            if not _NAMESPACE.fullmatch(name):
                raise ValueError(f"LASTSTEP_NAMESPACES: {name!r} is not a namespace's name")
        most = read("LASTSTEP_MAX_RUNNING_JOBS", str(MAX_RUNNING_JOBS))
        if not most.isdecimal() or int(most) < 1:
            raise ValueError(f"LASTSTEP_MAX_RUNNING_JOBS must be 1 or more, not {most!r}")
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
            max_running_jobs=int(most),
        )
