"""Brings a member of etcd that has no data into the cluster, and never open to strangers.

Usage: join.py CONFIG OUTPUT [--secure]. It runs `join`, or with the flag `secure`. etcd reads its
configuration from OUTPUT. An upgrade replaces this file before it replaces the pods, so the command
line of the release before has to keep its meaning.

`join` runs before etcd. Raft forbids a member to forget what it has acknowledged, so etcd will not
start an empty member under its old identity. That member is removed, added anew, and then fed by
the leader.

`secure` runs beside etcd. A new etcd accepts any client until one turns authentication on, so
`join` lets an empty member listen for clients only inside its pod. `secure` turns authentication
on there, and then restarts etcd with its real addresses.
"""

import contextlib
import enum
import http.client
import json
import os
import signal
import ssl
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

Member = dict[str, Any]

SETUP_URL = "http://127.0.0.1:2378"


class Move(enum.Enum):
    """What an etcd member without data does next. Each value is the line that it logs."""

    FOUND = "starting as a founding member"
    REMOVE = "this member has lost its data: removing its old identity"
    ADD = "adding this member to the cluster"
    JOIN = "joining the cluster"


def choose(peer_url: str, views: list[list[Member]]) -> tuple[Move, Member | None]:
    """Returns the next move of a member without data, and its old identity if that must go.

    `views` has each running peer's list of the cluster's members.
    """
    entries = [next((m for m in view if peer_url in m["peerURLs"]), None) for view in views]
    for entry in entries:
        # A member publishes its client URLs once it has started.
        if entry and entry.get("clientURLs"):
            return Move.REMOVE, entry
    # Founders are named from the outset; a member that was added has no name until it starts.
    if all(entry and entry.get("name") for entry in entries):
        return Move.FOUND, None
    return (Move.JOIN if all(entries) else Move.ADD), None


class Client:
    """Calls etcd over HTTP. Every failure is an `OSError` with etcd's message."""

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )

    def log_in(self, url: str, password: str) -> str | None:
        """Returns root's token, or `None` while authentication is off."""
        login = {"name": "root", "password": password}
        try:
            return str(self.request(f"{url}/v3/auth/authenticate", login)["token"])
        except OSError as error:
            if "authentication is not enabled" in str(error):
                return None
            raise

    def request(self, url: str, body: object = None, token: str | None = None) -> Any:
        """Sends a GET, or a POST if there is a `body`, and returns the decoded answer."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Authorization": token} if token else {})
        try:
            with self._opener.open(request, timeout=10) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode(errors="replace").strip()) from error
        except http.client.HTTPException as error:
            raise OSError(repr(error)) from error


class Peers:
    """The other members of the etcd cluster, as seen from this member."""

    def __init__(self, config: dict[str, Any], password: str) -> None:
        self.own_url: str = config["initial-advertise-peer-urls"]
        urls = [entry.partition("=")[2] for entry in config["initial-cluster"].split(",")]
        self._urls = [url for url in urls if url != self.own_url]
        self._password = password
        files = config["peer-transport-security"]
        tls = ssl.create_default_context(cafile=files["trusted-ca-file"])
        tls.load_cert_chain(files["cert-file"], files["key-file"])
        self._client = Client(tls)

    def views(self) -> list[list[Member]]:
        """Returns each running peer's list of members.

        The result is empty only if every peer's pod refuses the connection, and so runs no etcd. If
        no peer answers and one is silent, it raises `OSError`, because that peer may have data.
        """
        views, silence = [], None
        for url in self._urls:
            try:
                views.append(self._client.request(f"{url}/members"))
            except OSError as error:
                if not isinstance(getattr(error, "reason", None), ConnectionRefusedError):
                    silence = f"cannot reach {url}: {error}"
        if silence and not views:
            raise OSError(silence)
        return views

    def change(self, views: list[list[Member]], verb: str, body: dict[str, Any]) -> None:
        """Asks the peers to `add` or `remove` a member, until one of them does."""
        others = [member for member in views[0] if self.own_url not in member["peerURLs"]]
        refusals = []
        for url in (url for member in others for url in member.get("clientURLs") or []):
            try:
                token = self._client.log_in(url, self._password)
                self._client.request(f"{url}/v3/cluster/member/{verb}", body, token)
                return
            except OSError as error:
                refusals.append(f"{url}: {error}")
        raise OSError(
            f"cannot {verb} this member ({'; '.join(refusals)}). That needs a majority of "
            "members with their data; if most have lost it, wipe the store."
        )


def enter(peers: Peers) -> str:
    """Makes the cluster ready for this member, and returns etcd's `initial-cluster-state`.

    It is safe to interrupt at any point, and to run again.
    """
    while True:
        try:
            views = peers.views()
            move, old = choose(peers.own_url, views)
            print(move.value, flush=True)
            if move is Move.FOUND:
                return "new"
            if move is Move.JOIN:
                return "existing"
            if old:
                peers.change(views, "remove", {"ID": str(old["id"])})
            else:
                peers.change(views, "add", {"peerURLs": [peers.own_url]})
        except OSError as error:
            print(f"waiting: {error}", flush=True)
        time.sleep(1)


def enable_auth(password: str) -> None:
    """Turns authentication on, retrying until this member accepts root's password.

    Other members may be doing the same.
    """
    client = Client()
    steps = {
        "user/add": {"name": "root", "password": password},
        "role/add": {"name": "root"},
        "user/grant": {"user": "root", "role": "root"},
        "enable": {},
    }
    while True:
        try:
            if client.log_in(SETUP_URL, password):
                return
            for path, body in steps.items():
                try:
                    client.request(f"{SETUP_URL}/v3/auth/{path}", body)
                except OSError as error:
                    if "already exists" not in str(error):
                        raise
        except OSError as error:
            print(f"waiting to turn authentication on: {error}", flush=True)
            time.sleep(1)


def stop_etcd(config_file: Path) -> None:
    """Ends the etcd process that was started with this file. The kubelet then restarts it."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            arguments = (process / "cmdline").read_bytes().split(b"\0")
            if arguments[1:3] == [b"--config-file", bytes(config_file)]:
                os.kill(int(process.name), signal.SIGTERM)


def unsecured_marker(config: dict[str, Any]) -> Path:
    """Returns the file that exists for as long as this member may have authentication off."""
    return Path(config["data-dir"] + ".unsecured")


def join(config: dict[str, Any], output: Path, password: str) -> None:
    """Joins the cluster if this member has no data, and writes etcd's configuration to `output`."""
    if not any(Path(config["data-dir"]).glob("member/wal/*.wal")):
        config["initial-cluster-state"] = enter(Peers(config, password))
        with unsecured_marker(config).open("w") as marker:
            os.fsync(marker.fileno())
    if unsecured_marker(config).exists():
        # Without its metrics port the pod is not ready, so a rolling update waits for it.
        del config["listen-metrics-urls"]
        config.pop("listen-client-http-urls", None)
        config["listen-client-urls"] = SETUP_URL
    output.write_text(json.dumps(config))


def secure(config: dict[str, Any], output: Path, password: str) -> None:
    """Turns authentication on in a new member, restarts it open to clients, and then idles."""
    if unsecured_marker(config).exists():
        enable_auth(password)
        # etcd has data by now, and so ignores `initial-cluster-state`.
        draft = output.with_suffix(".draft")
        draft.write_text(json.dumps(config))
        draft.replace(output)
        stop_etcd(output)
        unsecured_marker(config).unlink()
    print("authentication is on, and this member is open to clients", flush=True)
    # The kubelet would restart a container that ends.
    signal.pause()


if __name__ == "__main__":
    # Process 1 of a container ignores SIGTERM unless it has a handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    source, target, *flags = sys.argv[1:]
    (secure if flags == ["--secure"] else join)(
        json.loads(Path(source).read_text()),
        Path(target),
        # The operator, too, drops the newline that ends a Secret made from a file.
        os.environ["ROOT_PASSWORD"].strip(),
    )
