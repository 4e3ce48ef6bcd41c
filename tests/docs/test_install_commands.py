"""The commands of the guides for clusters work on a control plane that has no nodes.

Nothing becomes ready there, so `--wait` is left out. tests/kubelet has the same steps with nodes.
"""

import json

import pytest

from tests.docs.manual import ROOT, block, line, shell
from tests.support.control_plane import ControlPlane
from tests.support.wait import until

ACCESS = "docs/how-to/cluster/restrict-access.md"
INSTALL = "docs/how-to/cluster/install.md"
STORE = "docs/how-to/cluster/operate-the-store.md"


@pytest.fixture
def plane(tmp_path):
    with ControlPlane(tmp_path, more_controllers=["statefulset-controller"]) as plane:
        yield plane


def test_installing_repairing_upgrading_and_uninstalling(plane, tmp_path):
    def follow(commands):
        without_waits = commands.replace(" --wait ", " ").removesuffix(" --wait")
        shell(without_waits, tmp_path, KUBECONFIG=plane.kubeconfig, PASSWORD="secret")

    def get(*what):
        return json.loads(plane.kubectl("get", *what, "-n", "laststep-system", "-o", "json").stdout)

    def members():
        found = get("pods,pvc", "-l", "app.kubernetes.io/component=etcd")["items"]
        staying = (
            each["metadata"] for each in found if "deletionTimestamp" not in each["metadata"]
        )
        return len(uids := {each["name"]: each["uid"] for each in staying}) == 6 and uids

    for folder in "charts", "crds":
        (tmp_path / folder).symlink_to(ROOT / folder)
    follow(line(INSTALL, "--create-namespace"))

    plane.kubectl("create", "namespace", "vision")
    follow(line(ACCESS, "create rolebinding"))
    asked = "auth can-i create trainingjobs -n vision --as=a --as-group=vision-team"
    until(lambda: plane.kubectl(*asked.split(), check=False).returncode == 0)

    first = until(members)
    follow(block(STORE, "sh", "delete pod laststep-etcd-1"))
    second = until(members)
    replaced = sorted(name for name in first if first[name] != second[name])
    assert replaced == ["data-laststep-etcd-1", "laststep-etcd-1"]
    follow(block(STORE, "sh", "--replicas 0"))
    assert not set(until(members).values()) & set(second.values())

    follow(block(INSTALL, "sh", "helm upgrade"))
    [container] = get("deployment", "laststep-operator")["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "registry.example.com/laststep:NEW"

    follow(block(INSTALL, "sh", "helm uninstall"))
    until(lambda: not get("deployments,statefulsets,pvc,crds")["items"])

    (tmp_path / "ca.crt").write_text("a certificate")
    follow(block(STORE, "sh", "my-etcd"))
    [operator] = get("deployments,statefulsets")["items"]
    assert "https://etcd-0.example.com:2379,https://etcd-1" in json.dumps(operator)

    follow(line(INSTALL, "helm uninstall"))
    follow(line("README.md", "helm install"))
    assert until(members)
