"""`laststep doctor`: gathers what the user may see, and says what it means."""

import time
from dataclasses import asdict

from rich.console import Console
from rich.text import Text

from laststep_cli.cluster.connection import JOBS_API, ApiError, Body, Connection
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
    """Returns the exit code."""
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
    def visible(path: str, **query: object) -> list[Body] | None:
        try:
            return list(connection.items(path, **query))
        except ApiError as error:
            if error.status in (403, 404):
                return None
            raise

    def may(verb: str, group: str, resource: str, subresource: str) -> bool:
        asked = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
        spec = {"resourceAttributes": {**asked, "namespace": connection.namespace}}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool(connection.request("POST", path, {"spec": spec})["status"]["allowed"])

    version = connection.request("GET", "/version")["gitVersion"]
    groups = connection.request("GET", "/apis")["groups"]
    served = {f"/apis/{each['groupVersion']}" for group in groups for each in group["versions"]}
    selector = f"{checks.NAME_LABEL} in ({','.join(checks.PROGRAMS)})"
    kinds = [
        visible(f"/apis/apps/v1/{plural}", labelSelector=selector)
        for plural in ("deployments", "statefulsets", "daemonsets")
    ]
    leases = "/apis/coordination.k8s.io/v1/leases"
    return checks.Facts(
        server=f"{connection.host} is Kubernetes {version}",
        namespace=connection.namespace,
        installed=JOBS_API in served,
        rights={name for name, right in _RIGHTS.items() if may(*right)},
        jobs=visible(connection.path("trainingjobs")),
        workloads=None if None in kinds else [each for kind in kinds for each in kind or ()],
        nodes=visible("/api/v1/nodes"),
        leases=visible(leases, fieldSelector=f"metadata.name={LEASE_NAME}"),
        now=time.time(),
    )
