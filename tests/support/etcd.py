"""Runs a real etcd cluster on loopback, with TLS, into which tests can inject faults.

    with Etcd(tmp_path, members=3) as etcd:
        env = etcd.environ()
        etcd.kill(etcd.leader())

Members are numbered from 0. Every method blocks; use `asyncio.to_thread` beside a running loop.
"""

import contextlib
import datetime
import ipaddress
import os
import secrets
import shutil
import signal
import ssl
import subprocess
import time
import urllib.request
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tests.support import children
from tests.support.ports import free_ports


def write_certificates(directory):
    """Writes ca.crt, and a member.crt and member.key that both servers and clients can use."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "test CA")])
    now = datetime.datetime.now(datetime.UTC)

    def sign(subject, public_key, *extensions):
        builder = x509.CertificateBuilder(
            issuer,
            subject,
            public_key,
            x509.random_serial_number(),
            now - datetime.timedelta(days=1),
            now + datetime.timedelta(days=7),
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(public_key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    (directory / "ca.crt").write_bytes(
        sign(issuer, ca_key.public_key(), x509.BasicConstraints(True, None), signs_certificates)
    )
    # No common name: with auth on, the gateway refuses a client certificate that has one.
    (directory / "member.crt").write_bytes(
        sign(
            x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "test etcd")]),
            key.public_key(),
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]),
            x509.ExtendedKeyUsage(
                [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
            ),
        )
    )
    (directory / "member.key").write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    )


class Etcd:
    """A local etcd cluster. Authentication is off until the operator or a test enables it."""

    def __init__(self, directory, members=1, flags=()):
        self.directory = Path(directory) / "laststep-etcd"
        self.directory.mkdir(parents=True)
        self.members = range(members)
        self.flags = list(flags)
        self.password = secrets.token_hex(16)
        ports = free_ports(2 * members)
        self.endpoints = [f"https://127.0.0.1:{port}" for port in ports[:members]]
        self._peers = [f"http://127.0.0.1:{port}" for port in ports[members:]]
        self._processes = {}
        self._frozen = set()
        write_certificates(self.directory)
        self._tls = ssl.create_default_context(cafile=self.directory / "ca.crt")
        self._tls.load_cert_chain(self.directory / "member.crt", self.directory / "member.key")

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def environ(self):
        """Returns the variables that the chart gives the operator for the bundled etcd."""
        return {
            "LASTSTEP_STORE_ENDPOINTS": ",".join(self.endpoints),
            "LASTSTEP_STORE_CA": (self.directory / "ca.crt").read_text(),
            "LASTSTEP_STORE_USERNAME": "root",
            "LASTSTEP_STORE_PASSWORD": self.password,
            "LASTSTEP_STORE_MANAGE_AUTH": "true",
        }

    def start(self, *members):
        """Starts the members (by default all), and waits for a leader if a quorum is up."""
        for member in members or self.members:
            if member not in self._processes:
                log = self.directory / f"{member}.log"
                self._processes[member] = children.spawn(self._command(member), log)
        if 2 * len(self._awake()) > len(self.members):
            self.leader()

    def kill(self, *members):
        """Sends SIGKILL to the given members, or by default to all members."""
        for member in members or self.members:
            if process := self._processes.pop(member, None):
                process.kill()
                process.wait()
            self._frozen.discard(member)

    def freeze(self, *members):
        """Stops the members with SIGSTOP, so that their connections stay open but go silent."""
        for member in members or self._awake():
            self._processes[member].send_signal(signal.SIGSTOP)
            self._frozen.add(member)

    def thaw(self, *members):
        """Continues the given members, or by default all frozen members."""
        for member in members or list(self._frozen):
            self._processes[member].send_signal(signal.SIGCONT)
            self._frozen.discard(member)

    def leader(self):
        """Waits until the members that are running agree on a leader, and returns its number."""
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                roles = {member: self._role(member) for member in self._awake()}
                leaders = [member for member, role in roles.items() if role == "leader"]
                if len(leaders) == 1 and "lost" not in roles.values():
                    return leaders[0]
            if any(process.poll() is not None for process in self._processes.values()):
                break
            time.sleep(0.05)
        logs = [path.read_text()[-2000:] for path in sorted(self.directory.glob("*.log"))]
        raise RuntimeError("etcd has no leader:\n" + "\n".join(logs))

    def add_learner(self):
        """Adds a member that does not vote yet, and returns its endpoint."""
        member, (client, peer) = len(self.endpoints), free_ports(2)
        self.endpoints.append(f"https://127.0.0.1:{client}")
        self._peers.append(f"http://127.0.0.1:{peer}")
        self.etcdctl("member", "add", f"m{member}", "--learner", f"--peer-urls={self._peers[-1]}")
        self.members = range(member + 1)
        self.flags.append("--initial-cluster-state=existing")
        self.start(member)
        return self.endpoints[member]

    def wipe(self):
        """Erases all data, users included, and restarts the cluster at the same addresses."""
        self._erase()
        self.start()

    def snapshot(self):
        """Saves a snapshot of the data, and returns its path."""
        path = self.directory / f"snapshot-{secrets.token_hex(4)}.db"
        self.etcdctl("snapshot", "save", str(path))
        return path

    def restore(self, snapshot):
        """Replaces every member's data with a snapshot, and restarts the cluster."""
        self._erase()
        # From etcd 3.6 on, only etcdutl restores.
        program = shutil.which("etcdutl") or "etcdctl"
        for member in self.members:
            command = [program, "snapshot", "restore", str(snapshot), *self._membership(member)]
            subprocess.run(command, check=True, capture_output=True)
        self.start()

    def etcdctl(self, *arguments):
        """Runs etcdctl as root against the leader, and returns its output."""
        command = [
            "etcdctl",
            f"--endpoints={self.endpoints[self.leader()]}",
            f"--cacert={self.directory / 'ca.crt'}",
            f"--user=root:{self.password}",
            "--dial-timeout=20s",
            "--command-timeout=20s",
            *arguments,
        ]
        result = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"ETCDCTL_API": "3"}
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def _awake(self):
        return [member for member in self._processes if member not in self._frozen]

    def _erase(self):
        self.kill()
        for member in self.members:
            shutil.rmtree(self.directory / f"data-{member}")

    def _role(self, member):
        """Returns "leader", "follower" or "lost" (no leader known), from a member's metrics."""
        url = f"{self.endpoints[member]}/metrics"
        with urllib.request.urlopen(url, timeout=2, context=self._tls) as response:
            lines = response.read().decode().splitlines()
        if "etcd_server_is_leader 1" in lines:
            return "leader"
        return "follower" if "etcd_server_has_leader 1" in lines else "lost"

    def _membership(self, member):
        cluster = ",".join(f"m{index}={peer}" for index, peer in enumerate(self._peers))
        return [
            f"--name=m{member}",
            f"--data-dir={self.directory / f'data-{member}'}",
            f"--initial-cluster={cluster}",
            f"--initial-advertise-peer-urls={self._peers[member]}",
        ]

    def _command(self, member):
        return [
            "etcd",
            *self._membership(member),
            f"--listen-peer-urls={self._peers[member]}",
            f"--listen-client-urls={self.endpoints[member]}",
            f"--advertise-client-urls={self.endpoints[member]}",
            f"--cert-file={self.directory / 'member.crt'}",
            f"--key-file={self.directory / 'member.key'}",
            "--bcrypt-cost=4",
            "--logger=zap",
            *self.flags,
        ]
