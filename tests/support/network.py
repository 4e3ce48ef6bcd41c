"""Connects network namespaces by a bridge, so that a test can cut a node's link.

It needs `ip`, `unshare` and `nsenter`, but not root, and leaves this machine's own network alone.
"""

import contextlib
import subprocess

from tests.support import children


class _Namespace:
    """A network namespace that lasts until it is closed, or this process ends."""

    def __init__(self, *unshare):
        # One lasting `ip` holds the namespace, and changes a link without the time of a start.
        command = [*unshare, "--net", children.find("ip"), "-oneline", "-batch", "-"]
        self._ip = subprocess.Popen(
            ["stdbuf", "-oL", *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.ip("link set lo up")
        self.pid = self._ip.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--user", "--net"]
        self.enter += ["--preserve-credentials"]

    def ip(self, *lines):
        """Runs commands of `ip` that print nothing, and waits until they have taken effect."""
        print(*lines, "link show lo", sep="\n", file=self._ip.stdin, flush=True)
        assert self._ip.stdout.readline(), f"ip has failed on {lines}"

    def close(self):
        self._ip.communicate()


class Network(contextlib.ExitStack):
    """Some nodes, numbered from 0, each with one address and one link to a bridge."""

    def __init__(self, nodes):
        super().__init__()
        self._hub = self._add("unshare", "--map-root-user")
        self._hub.ip("link add hub type bridge", "link set hub up")
        self._nodes = [self._add(*self._hub.enter, "unshare") for _ in range(nodes)]
        for number, node in enumerate(self._nodes):
            self._hub.ip(
                f"link add port{number} type veth peer name eth0 netns {node.pid}",
                f"link set port{number} master hub up",
            )
            node.ip(f"address add {self.address(number)}/24 dev eth0", "link set eth0 up")

    @staticmethod
    def address(number):
        return f"192.0.2.{number + 1}"

    def command(self, number, *command):
        """Returns a command line that runs `command` on a node, without another process."""
        return [*self._nodes[number].enter, *command]

    def cut(self, number):
        """Drops all packets to and from a node, with no error or loss of carrier to show it."""
        self._hub.ip(f"link set port{number} nomaster")

    def restore(self, number):
        self._hub.ip(f"link set port{number} master hub")

    def _add(self, *unshare):
        namespace = _Namespace(*unshare)
        self.callback(namespace.close)
        return namespace
