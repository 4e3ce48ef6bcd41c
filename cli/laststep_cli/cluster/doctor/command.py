"""Gathers the facts that the user may see in the cluster, and prints the checks' findings."""

import time
from dataclasses import asdict

from kubernetes.dynamic.resource import Resource
from rich.console import Console
from rich.text import Text

from laststep_cli.cluster import resources
from laststep_cli.cluster.connection import ApiError, Body, Connection
from laststep_cli.cluster.doctor import checks
from laststep_cli.cluster.output import print_data
from laststep_cli.terminal import plain
from laststep_operator.api.names import LEASE_NAME

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "unknown": "dim"}
_RIGHTS = {
    "list": ("list", "laststep.dev", "trainingjobs", ""),
    "logs": ("get", "", "pods", "log"),
    "control": ("patch", "laststep.dev", "trainingjobs", ""),
}


def run_doctor(connection: Connection, form: str) -> int:
    """Runs all checks and prints their findings. Returns 1 if any check failed, and otherwise 0."""
    findings = list(checks.findings(_gather(connection)))
    if form in ("json", "yaml"):
        print_data([asdict(finding) for finding in findings], form)
    else:
        console = Console(soft_wrap=True)
        for each in findings:
            verdict = f"{each.verdict:8}", _STYLES[each.verdict]
            console.print(Text.assemble(verdict, f" {each.subject:9} {plain(each.message)}"))
    return int(any(finding.verdict == "failed" for finding in findings))


def _gather(connection: Connection) -> checks.Facts:
    """Reads everything that the checks need from the cluster, as far as the user may."""

    def visible(resource: Resource, everywhere: bool = True, **selectors: str) -> list[Body] | None:
        try:
            return connection.items(resource, everywhere, **selectors)
        except ApiError as error:
            if error.status in (403, 404):
                return None
            raise

    version = connection.server_version()
    selector = f"{checks.NAME_LABEL} in ({','.join(checks.PROGRAMS)})"
    kinds = [visible(resource, label_selector=selector) for resource in resources.WORKLOADS]
    return checks.Facts(
        server=f"{connection.host} is Kubernetes {version}",
        namespace=connection.namespace,
        installed=connection.serves_jobs(),
        rights={name for name, right in _RIGHTS.items() if connection.is_allowed(*right)},
        jobs=visible(resources.JOBS, everywhere=False),
        workloads=None if None in kinds else [each for kind in kinds for each in kind or ()],
        nodes=visible(resources.NODES),
        leases=visible(resources.LEASES, field_selector=f"metadata.name={LEASE_NAME}"),
        now=time.time(),
    )
