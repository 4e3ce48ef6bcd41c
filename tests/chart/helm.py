import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.wait import until

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "laststep"


def helm(*arguments, values=None, check=True):
    given = [] if values is None else ["--values", "-"]
    result = subprocess.run(
        ["helm", *map(str, arguments), *given],
        input=json.dumps(values),
        capture_output=True,
        text=True,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def render(values=None, release="laststep", chart=CHART, flags=()):
    """The chart's objects by (kind, name)."""
    text = helm("template", release, chart, "--namespace", "system", *flags, values=values).stdout
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def create_store_secret(plane, namespace, operator):
    """Runs the init containers of the operator's Deployment, with its service account."""
    found = plane.kubectl("get", "deployment", operator, "-n", namespace, "-o", "json").stdout
    environ = os.environ | {"KUBECONFIG": str(plane.kubeconfig_for(namespace, operator))}
    for container in json.loads(found)["spec"]["template"]["spec"].get("initContainers", []):
        command = [sys.executable, *container["command"][1:]]
        # The API server takes a moment to honour a new role, and a kubelet would try again too.
        until(lambda command=command: subprocess.run(command, env=environ).returncode == 0)


def bundled(**values):
    return {"store": {"bundled": values}}


def external(**values):
    return {"store": {"external": values}}


AGENT = {"nodeAgent": {"enabled": True, "cloud": "aws"}}
EXTERNAL = external(endpoints=["https://a.test:2379", "https://b.test:2379"], existingSecret="mine")
MODES = {
    "default": {},
    "small": bundled(members=1, persistence={"enabled": False}),
    "own-secret": bundled(members=5, existingSecret="mine", persistence={"storageClassName": "x"}),
    "external": EXTERNAL,
    "agent": AGENT | {"imagePullSecrets": [{"name": "registry"}]},
    "scoped": {"namespaces": ["default", "kube-public"], "networkPolicy": {"enabled": True}},
    "locked-down": {
        "global": {"imageRegistry": "mirror.test"},
        "commonLabels": {"team": "ml"},
        "networkPolicy": {"enabled": True, "storeFrom": [{"ipBlock": {"cidr": "10.0.0.0/16"}}]},
    },
}
