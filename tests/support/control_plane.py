"""Runs a real Kubernetes control plane on loopback, with no nodes until a test registers some.

with ControlPlane(tmp_path) as plane:
    plane.kubectl("apply", "-f", "-", input=manifest)
    env = {"KUBECONFIG": str(plane.kubeconfig)}
"""

import json
import os
import secrets
import shutil
import ssl
import subprocess
import urllib.request
from pathlib import Path

from tests.support import children
from tests.support.etcd import write_certificates
from tests.support.ports import free_ports
from tests.support.wait import until

CONTROLLERS = [
    "disruption-controller",
    "garbage-collector-controller",
    "namespace-controller",
    "node-lifecycle-controller",
    "persistentvolume-binder-controller",
    "persistentvolumeclaim-protection-controller",
    "pod-garbage-collector-controller",
    "resourcequota-controller",
    "root-ca-certificate-publisher-controller",
    "serviceaccount-controller",
    "serviceaccount-token-controller",
    "taint-eviction-controller",
]


def kubectl(kubeconfig, *arguments, input=None, check=True, timeout=300):
    """Runs kubectl and returns the finished process. `input` is text, or is sent as JSON."""
    result = subprocess.run(
        [children.find("kubectl"), f"--kubeconfig={kubeconfig}", *map(str, arguments)],
        input=input if isinstance(input, str) else json.dumps(input),
        env=os.environ | {"KUBECACHEDIR": str(Path(kubeconfig).parent / "kubectl-cache")},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if check and result.returncode != 0:
        raise RuntimeError(f"kubectl {' '.join(map(str, arguments))} failed:\n{result.stderr}")
    return result


class ControlPlane:
    """Runs etcd, the API server, the controller manager and the scheduler as local processes.

    With `api_only`, the last two are left out, which is enough to check schemas, admission and
    RBAC. Nothing then collects garbage, deletes a namespace, or creates the `default` service
    account that a pod needs.
    """

    def __init__(self, directory, api_only=False, more_controllers=()):
        self.directory = Path(directory) / "control-plane"
        self.directory.mkdir(parents=True)
        self.api_only = api_only
        self._controllers = [*CONTROLLERS, *more_controllers]
        self._port, self._etcd_port, self._peer_port = free_ports(3)
        self.url = f"https://127.0.0.1:{self._port}"
        self.etcd_url = f"http://127.0.0.1:{self._etcd_port}"
        self.ca = self.directory / "ca.crt"
        self.token = secrets.token_hex(16)
        self._processes = {}
        write_certificates(self.directory)
        (self.directory / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.kubeconfig = self._write_kubeconfig("admin", self.token)

    def __enter__(self):
        try:
            self._start_etcd()
            self.start_api_server()
            if not self.api_only:
                self._start_controllers()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for program in reversed(list(self._processes)):
            self._kill(program)

    def kubectl(self, *arguments, **options):
        """Runs kubectl as the cluster's administrator."""
        return kubectl(self.kubeconfig, *arguments, **options)

    def await_crds(self):
        """Waits until all CRDs are established, retrying while a CRD has no conditions yet."""
        wait = "wait", "--for=condition=Established", "crd", "--all", "--timeout=120s"
        until(lambda: self.kubectl(*wait, check=False).returncode == 0, 120, "the CRDs")

    def kubeconfig_for(self, namespace, service_account):
        """Writes a kubeconfig with the rights of a service account, and returns its path."""
        made = self.kubectl("create", "token", service_account, "-n", namespace, "--duration=24h")
        return self._write_kubeconfig(f"{namespace}.{service_account}", made.stdout.strip())

    def kill_api_server(self):
        self._kill("kube-apiserver")

    def start_api_server(self):
        if "kube-apiserver" in self._processes:
            return
        self._start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self._port}",
            "--endpoint-reconciler-type=none",  # It refuses a loopback address.
            "--tls-cert-file=member.crt",
            "--tls-private-key-file=member.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=member.crt",
            "--service-account-signing-key-file=member.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/16",
            # Off by default, but on in OpenShift and hardened clusters, so RBAC must satisfy it.
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--allow-privileged",
        )
        self._await("/readyz")
        self._await("/api/v1/namespaces/default")

    def back_up(self):
        """Copies etcd's files and returns the copy's path. etcd and the API server restart."""
        self.kill_api_server()
        self._kill("etcd")
        backup = shutil.copytree(self.directory / "etcd", self.directory / "backup")
        self._start_etcd()
        self.start_api_server()
        return backup

    def restore(self, backup):
        """Restores etcd from a backup, so that resource versions go backwards."""
        self.kill_api_server()
        self._kill("etcd")
        shutil.rmtree(self.directory / "etcd")
        backup.rename(self.directory / "etcd")
        self._start_etcd()
        self.start_api_server()

    def _start_etcd(self):
        clients, peers = (f"http://127.0.0.1:{p}" for p in (self._etcd_port, self._peer_port))
        self._start(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
            "--logger=zap",
        )

    def _start_controllers(self):
        common = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self._start("kube-scheduler", *common)
        self._start(
            "kube-controller-manager",
            *common,
            f"--controllers={','.join(self._controllers)}",
            "--service-account-private-key-file=member.key",
            "--root-ca-file=ca.crt",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        )
        self._await("/api/v1/namespaces/default/serviceaccounts/default")

    def _start(self, program, *flags):
        log = self.directory / f"{program}.log"
        self._processes[program] = children.spawn([program, *flags], log, cwd=self.directory)

    def _kill(self, program):
        process = self._processes.pop(program)
        process.kill()
        process.wait()

    def _await(self, path):
        """Waits until the API server answers a GET of `path`, and fails if a server exits."""
        tls = ssl.create_default_context(cafile=self.ca)
        request = urllib.request.Request(
            self.url + path, headers={"Authorization": f"Bearer {self.token}"}
        )

        def answers():
            for program, process in self._processes.items():
                if process.poll() is not None:
                    log = children.tail(self.directory / f"{program}.log")
                    raise RuntimeError(f"{program} exited with {process.returncode}:\n{log}")
            try:
                urllib.request.urlopen(request, timeout=10, context=tls).close()
            except OSError as error:
                raise AssertionError(error) from error
            return True

        until(answers, 240, f"{path} (logs are in {self.directory})")

    def _write_kubeconfig(self, user, token):
        path = self.directory / f"{user}.kubeconfig"
        cluster = {"server": self.url, "certificate-authority": str(self.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        path.write_text(json.dumps(config))
        return path
