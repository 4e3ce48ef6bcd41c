"""Real etcd members, started as their pods start them: join.py, then etcd.

They get the chart's configuration and certificates, with only addresses and paths changed.
"""

import base64
import json
import os
import shutil
import socket
import ssl
import sys
import urllib.request

import pytest

from tests.chart.helm import bundled, render
from tests.support import children
from tests.support.ports import free_ports
from tests.support.wait import until

KEY, VALUE = "a2V5", "dmFsdWU="


class Members:
    def __init__(self, directory, count):
        self.directory, self.all, self.processes = directory, range(count), {}
        objects = render(bundled(members=count))
        for name, value in objects["Secret", "laststep-etcd"]["data"].items():
            (directory / name).write_bytes(base64.b64decode(value))
        self.password = (directory / "password").read_text()
        self.tls = ssl.create_default_context(cafile=directory / "ca.crt")
        self.tls.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13.
        free = iter(free_ports(3 * count))
        self.ports = {(i, port): next(free) for i in self.all for port in (2379, 2380, 2381)}
        files = objects["ConfigMap", "laststep-etcd"]["data"]
        (directory / "join.py").write_text(files["join.py"])
        for member in self.all:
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
        command = [sys.executable, "join.py", f"{member}.json", f"{member}.run.json"]
        return self._spawn(member, command, env=os.environ | {"ROOT_PASSWORD": self.password})

    def start(self, *members):
        for member in members:
            assert self.join(member).wait(120) == 0, self.log(member)
            self._spawn(member, ["etcd", "--config-file", f"{member}.run.json"])
            until(lambda member=member: self._listens(member))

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

    def enable_auth(self):
        self.call(0, "auth/user/add", {"name": "root", "password": self.password})
        self.call(0, "auth/role/add", {"name": "root"})
        self.call(0, "auth/user/grant", {"user": "root", "role": "root"})
        self.call(0, "auth/enable", {})

    def log_in(self, member):
        login = {"name": "root", "password": self.password}
        return until(lambda: self.call(member, "auth/authenticate", login))["token"]

    def read(self, member, token=None):
        reply = until(lambda: self.call(member, "kv/range", {"key": KEY}, token))
        return [pair["value"] for pair in reply.get("kvs", [])]

    def _fetch(self, request):
        try:
            with urllib.request.urlopen(request, timeout=10, context=self.tls) as response:
                return json.load(response)
        except OSError as error:
            raise AssertionError(error) from error

    def _listens(self, member):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.ports[member, 2380])) == 0

    def _spawn(self, member, command, **options):
        log = self.directory / f"{member}.log"
        self.processes[member] = children.spawn(command, log, cwd=self.directory, **options)
        return self.processes[member]


@pytest.fixture
def etcd(request, tmp_path):
    members = Members(tmp_path, getattr(request, "param", 3))
    try:
        members.start(*members.all)
        members.await_ready()
        members.call(0, "kv/put", {"key": KEY, "value": VALUE})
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


def test_every_member_in_turn_loses_its_data_and_the_store_loses_none(etcd):
    for member in etcd.all:
        if member == 1:
            etcd.enable_auth()
        etcd.stop(member, wipe=True)
        etcd.start(member)
        etcd.await_ready()
    for member in etcd.all:
        assert etcd.read(member, etcd.log_in(member)) == [VALUE]
    assert len(etcd.call(0, "cluster/member/list", {}, etcd.log_in(0))["members"]) == 3


def test_a_member_stopped_between_removal_and_return_still_returns(etcd):
    own = etcd.call(2, "cluster/member/list", {})["header"]["member_id"]
    etcd.stop(2, wipe=True)
    until(lambda: etcd.call(0, "cluster/member/remove", {"ID": own}))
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
