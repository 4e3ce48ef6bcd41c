"""Real etcd members, started as their pods start them: join.py, then etcd and `secure` beside it.

They get the chart's configuration and a generated Secret, with only addresses and paths changed.
"""

import json
import os
import shutil
import socket
import ssl
import sys
import urllib.request

import pytest

from laststep_operator import store_secret
from tests.chart.helm import bundled, render
from tests.support import children
from tests.support.ports import free_ports
from tests.support.wait import until

KEY, VALUE = "a2V5", "dmFsdWU="


class Members:
    def __init__(self, directory, count):
        self.directory, self.all, self.processes = directory, range(count), {}
        objects = render(bundled(members=count))
        for name, value in store_secret.generate([]).items():
            (directory / name).write_bytes(value)
        self.password = (directory / "password").read_text()
        self.tls = ssl.create_default_context(cafile=directory / "ca.crt")
        self.tls.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13.
        free = iter(free_ports(4 * count))
        self.ports = {(i, port): next(free) for i in self.all for port in range(2378, 2382)}
        pod = objects["StatefulSet", "laststep-etcd"]["spec"]["template"]["spec"]
        containers = pod["initContainers"] + pod["containers"]
        self.commands = {each["name"]: each.get("command") for each in containers}
        files = objects["ConfigMap", "laststep-etcd"]["data"]
        for member in self.all:
            script = files["join.py"].replace(":2378", f":{self.ports[member, 2378]}")
            (directory / f"join-{member}.py").write_text(script)
            text = files[f"laststep-etcd-{member}.json"]
            for (i, port), local in self.ports.items():
                host = f"laststep-etcd-{i}.laststep-etcd.system.svc"
                text = text.replace(f"{host}:{port}", f"127.0.0.1:{local}")
                if i == member:
                    text = text.replace(f'0.0.0.0:{port}"', f'127.0.0.1:{local}"')
            text = text.replace("/etc/etcd/tls", str(directory))
            text = text.replace("/var/lib/etcd/data", str(directory / f"data-{member}"))
            (directory / f"{member}.json").write_text(text)

    def log(self, member):
        return (self.directory / f"{member}.log").read_text()

    def join(self, member):
        self.processes[member] = self._script(member, "join")
        return self.processes[member]

    def start(self, *members):
        self.start_etcd(*members)
        self.secure(*members)

    def start_etcd(self, *members):
        for member in members:
            assert self.join(member).wait(120) == 0, self.log(member)
            self._run_etcd(member)
            until(lambda member=member: self.listens(member, 2380))

    def secure(self, *members):
        """Runs the container `secure`, and restarts an etcd that ends, as a kubelet would."""
        helpers = [self._script(member, "secure") for member in members]

        def all_open():
            for member in members:
                if self.processes[member].poll() is not None:
                    self._run_etcd(member)
            markers = list(self.directory.glob("*.unsecured"))
            return not markers and all(self.listens(member, 2379) for member in members)

        try:
            until(all_open, 120)
            assert all(helper.poll() is None for helper in helpers)
        finally:
            for helper in helpers:
                helper.kill()
                helper.wait()

    def stop(self, *members, wipe=False):
        for member in members:
            process = self.processes.pop(member)
            process.kill()
            process.wait()
            if wipe:
                shutil.rmtree(self.directory / f"data-{member}", ignore_errors=True)

    def call(self, member, path, body, token=None):
        url = f"https://127.0.0.1:{self.ports[member, 2379]}/v3/{path}"
        headers = {"Authorization": token} if token else {}
        return self._fetch(urllib.request.Request(url, json.dumps(body).encode(), headers))

    def await_ready(self):
        for member in self.all:
            url = f"http://127.0.0.1:{self.ports[member, 2381]}/health?exclude=NOSPACE"
            until(lambda url=url: self._fetch(url)["health"] == "true")

    def log_in(self, member):
        login = {"name": "root", "password": self.password}
        return until(lambda: self.call(member, "auth/authenticate", login))["token"]

    def read(self, member):
        token = self.log_in(member)
        reply = until(lambda: self.call(member, "kv/range", {"key": KEY}, token))
        return [pair["value"] for pair in reply.get("kvs", [])]

    def _fetch(self, request):
        try:
            with urllib.request.urlopen(request, timeout=10, context=self.tls) as response:
                return json.load(response)
        except OSError as error:
            raise AssertionError(error) from error

    def listens(self, member, port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.ports[member, port])) == 0

    def _script(self, member, container):
        local = {
            "python": sys.executable,
            "/etc/etcd/config/join.py": f"join-{member}.py",
            "/etc/etcd/config/$(MEMBER).json": f"{member}.json",
            "/run/etcd/etcd.json": str(self.directory / f"{member}.run.json"),
        }
        command = [local.get(each, each) for each in self.commands[container]]
        return self._spawn(member, command, os.environ | {"ROOT_PASSWORD": self.password})

    def _run_etcd(self, member):
        command = ["etcd", "--config-file", str(self.directory / f"{member}.run.json")]
        self.processes[member] = self._spawn(member, command, os.environ)

    def _spawn(self, member, command, environ):
        log = self.directory / f"{member}.log"
        return children.spawn(command, log, cwd=self.directory, env=environ)


@pytest.fixture
def etcd(request, tmp_path):
    members = Members(tmp_path, getattr(request, "param", 3))
    try:
        members.start(*members.all)
        members.await_ready()
        members.call(0, "kv/put", {"key": KEY, "value": VALUE}, members.log_in(0))
        yield members
    finally:
        members.stop(*members.processes)


@pytest.mark.parametrize("etcd", [1, 3], indirect=True)
def test_data_survives_a_restart_of_all_and_a_wipe_starts_afresh(etcd):
    etcd.stop(*etcd.all)
    etcd.start(*etcd.all)
    assert etcd.read(0) == [VALUE]
    etcd.stop(*etcd.all, wipe=True)
    etcd.start(*etcd.all)
    assert etcd.read(0) == []


@pytest.mark.parametrize("etcd", [1], indirect=True)
def test_a_pod_of_the_last_release_restarts_with_the_upgraded_script(etcd):
    etcd.stop(0)
    released = ["/etc/etcd/config/$(MEMBER).json", "/run/etcd/etcd.json"]
    etcd.commands["join"] = ["python", "/etc/etcd/config/join.py", *released]
    etcd.start_etcd(0)
    assert etcd.read(0) == [VALUE]


def test_a_new_store_takes_no_client_until_it_demands_a_password(tmp_path):
    etcd = Members(tmp_path, 1)
    try:
        # The second start is that of a pod that was deleted before authentication was on.
        for _ in range(2):
            etcd.stop(*etcd.processes)
            etcd.start_etcd(0)
            health = f"http://127.0.0.1:{etcd.ports[0, 2378]}/health"
            until(lambda url=health: etcd._fetch(url)["health"] == "true")
            assert not etcd.listens(0, 2379) and not etcd.listens(0, 2381)
        etcd.secure(0)
        assert not etcd.listens(0, 2378)
        with pytest.raises(AssertionError, match="400"):
            etcd.call(0, "kv/put", {"key": KEY, "value": VALUE})
        assert etcd.read(0) == []
    finally:
        etcd.stop(*etcd.processes)


def test_every_member_in_turn_loses_its_data_and_the_store_loses_none(etcd):
    for member in etcd.all:
        etcd.stop(member, wipe=True)
        etcd.start(member)
        etcd.await_ready()
    for member in etcd.all:
        assert etcd.read(member) == [VALUE]
    assert len(etcd.call(0, "cluster/member/list", {}, etcd.log_in(0))["members"]) == 3


def test_a_member_stopped_between_removal_and_return_still_returns(etcd):
    own = etcd.call(2, "cluster/member/list", {}, etcd.log_in(2))["header"]["member_id"]
    etcd.stop(2, wipe=True)
    until(lambda: etcd.call(0, "cluster/member/remove", {"ID": own}, etcd.log_in(0)))
    etcd.start(2)
    assert etcd.read(2) == [VALUE]


def test_a_majority_without_data_waits_and_says_why(etcd):
    etcd.stop(1, 2, wipe=True)
    joining = etcd.join(1)
    until(lambda: "wipe the store" in etcd.log(1))
    assert joining.poll() is None


def test_no_new_cluster_is_founded_while_a_peer_is_silent(tmp_path):
    etcd = Members(tmp_path, 3)
    with socket.create_server(("127.0.0.1", etcd.ports[2, 2380])) as silent:
        silent.settimeout(60)
        joining = etcd.join(0)
        try:
            silent.accept()[0].close()
            until(lambda: "cannot reach" in etcd.log(0))
            assert joining.poll() is None
            silent.close()
            assert joining.wait(60) == 0
        finally:
            etcd.stop(0)
    assert json.loads((tmp_path / "0.run.json").read_text())["initial-cluster-state"] == "new"
