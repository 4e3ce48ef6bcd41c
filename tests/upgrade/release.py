"""Installs the chart of an earlier commit with Helm, and upgrades it to this checkout."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.chart.helm import create_store_secret, helm
from tests.e2e.harness.operator_replica import NAMESPACE, OperatorReplica
from tests.e2e.harness.sandbox import CHECKOUT, python_path

# The operator and the store run as processes, so the chart's own pods must find no node.
_NOWHERE = {"nodeSelector": {"example.com/none": "true"}}
_VALUES = {"operator": _NOWHERE, "store": {"bundled": _NOWHERE}}


@dataclass(frozen=True)
class Build:
    """A source tree, and the name of the image that stands for it."""

    image: str
    tree: Path

    @classmethod
    def of(cls, ref, tree):
        """Extracts the commit `ref` into the folder `tree`, and returns it as the old build."""
        archive = subprocess.run(["git", "archive", ref], cwd=CHECKOUT, stdout=subprocess.PIPE)
        assert archive.returncode == 0, f"{ref} is no commit of this repository"
        subprocess.run(["tar", "--extract", "--directory", tree], input=archive.stdout, check=True)
        return cls("laststep:old", tree)


NEW = Build("laststep:new", CHECKOUT)


class Release:
    """A Helm release that is installed, upgraded and removed with the documented commands."""

    def __init__(self, cluster, store, directory):
        self._cluster, self._store, self._directory = cluster, store, directory
        self.operator = None

    def install(self, build):
        chart = build.tree / "charts" / "laststep"
        self._helm("install", "laststep", chart, "--create-namespace", values=_VALUES)
        self._start_operator(build)

    def apply_crds(self):
        flags = "--server-side", "--force-conflicts"
        self._cluster.kubectl("apply", *flags, "--filename", CHECKOUT / "crds")

    def upgrade(self):
        """Upgrades the chart, and starts the new operator before it stops the old one."""
        chart = CHECKOUT / "charts" / "laststep"
        self._helm("upgrade", "laststep", chart, "--reset-then-reuse-values", "--set=image.tag=new")
        wanted = self._cluster.api.get("deployment", "laststep-operator", NAMESPACE)["spec"]
        assert wanted["template"]["spec"]["containers"][0]["image"].endswith(":new")
        old = self.operator
        self._start_operator(NEW)
        old.stop()

    def uninstall(self):
        self.operator.stop()
        self._helm("uninstall", "laststep")
        self._cluster.kubectl("delete", "--filename", CHECKOUT / "crds", "--timeout=120s")

    def store_secret(self):
        return self._cluster.api.get("secret", "laststep-etcd", NAMESPACE)["data"]

    def close(self):
        if self.operator:
            self.operator.kill()

    def _helm(self, *arguments, values=None):
        place = "--namespace", NAMESPACE, "--kubeconfig", self._cluster.kubeconfig
        helm(*arguments, *place, values=values)

    def _start_operator(self, build):
        create_store_secret(self._cluster.control_plane, NAMESPACE, "laststep-operator")
        name = build.image.replace(":", "-")
        access = self._cluster.control_plane.kubeconfig_for(NAMESPACE, "laststep-operator")
        log = self._directory / f"{name}.log"
        self.operator = OperatorReplica(name, access, self._store.environ(), log)
        self.operator.start(LASTSTEP_IMAGE=build.image, PYTHONPATH=python_path(build.tree))
