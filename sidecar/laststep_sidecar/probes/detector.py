"""Finds the pods whose kernel has stopped answering.

A probe is a TCP connection attempt to a port on which nobody listens. The other pod's kernel
answers it with a reset, even if every process there is stopped, starved or dead. That fills no
listener's backlog, and Linux drops the connection's conntrack entry with the reset. Each probe is a
new connection, so TCP's retransmission backoff does not prolong a fault, and the probes take
different paths through a network that has several.

Silence is counted in probes and not in seconds. A prober that is paused sends none, and its kernel
keeps the answers to those that it has sent.
"""

import asyncio
import collections
import errno
import ipaddress
import logging
import socket
from collections.abc import Callable, Container

from laststep_sidecar.probes.targets import probed_by
from laststep_store.schema.records import Peer, Peers

log = logging.getLogger(__name__)

# Above Linux's ephemeral ports and Kubernetes' node ports, so that it is closed.
PORT = 61327
INTERVAL_SECONDS = 0.25
# A loss is noticed after 1.75 to 2 s, and a fault of under 1.5 s never is.
MAX_UNANSWERED = 7

# Any other error is this pod's own, such as a lack of ports, and says nothing about the peer.
_NO_ANSWER = (errno.EINPROGRESS, errno.EHOSTUNREACH, errno.ENETUNREACH)

OpenSocket = Callable[[socket.AddressFamily], socket.socket]


class _Target:
    """Probes one pod."""

    def __init__(self, peer: Peer, open_socket: OpenSocket) -> None:
        self.peer, self._open_socket = peer, open_socket
        self.missed = 0
        """How many probes in a row had no answer at the last `probe`, if the pod ever gave one."""
        self._has_answered = self._is_proxied = False
        self._sent = 0
        """How many probes have been sent since the last answer."""
        self._pending: collections.deque[socket.socket] = collections.deque()

    def probe(self) -> None:
        """Looks for an answer to any of the recent probes, and sends the next one."""
        if any(self._is_answer(each.connect_ex((self.peer.host, PORT))) for each in self._pending):
            self._record_answer()
        # A firewall may drop all probes, so only a pod that has answered before can be missed.
        self.missed = self._sent if self._has_answered else 0
        if len(self._pending) >= MAX_UNANSWERED:
            self._pending.popleft().close()
        if not self._is_proxied:
            self._send()

    def close(self) -> None:
        """Closes the sockets of the pending probes."""
        while self._pending:
            self._pending.pop().close()

    def _send(self) -> None:
        try:
            version = ipaddress.ip_address(self.peer.host).version
            stream = self._open_socket(socket.AF_INET6 if version == 6 else socket.AF_INET)
        except (OSError, ValueError):
            return
        self._pending.append(stream)
        stream.setblocking(False)
        code = stream.connect_ex((self.peer.host, PORT))
        if self._is_answer(code):
            self._record_answer()
        elif code in _NO_ANSWER:
            self._sent += 1

    def _is_answer(self, code: int) -> bool:
        """Returns whether `connect` has got an answer, and notes if that came from a proxy."""
        # A service mesh accepts every connection inside this pod, so more probes would be useless.
        self._is_proxied |= code == 0
        return code in (0, errno.ECONNREFUSED)

    def _record_answer(self) -> None:
        self._has_answered, self._sent = True, 0
        self.close()


class FailureDetector:
    """Probes a few of the job's other pods on behalf of the pod `uid`."""

    def __init__(self, uid: str, open_socket: OpenSocket = socket.socket) -> None:
        self._uid, self._open_socket = uid, open_socket
        self._peers = Peers()
        self._assigned: dict[str, Peer] = {}
        self._targets: dict[str, _Target] = {}

    async def run(
        self, peers: Callable[[], Peers], on_result: Callable[[tuple[str, ...]], None]
    ) -> None:
        """Probes until cancelled, and passes the UIDs of the silent pods to `on_result`."""
        silent: tuple[str, ...] = ()
        try:
            while True:
                before, silent = silent, self.probe(peers())
                self._log_changes(before, silent)
                on_result(silent)
                await asyncio.sleep(INTERVAL_SECONDS)
        finally:
            self.close()

    def probe(self, peers: Peers) -> tuple[str, ...]:
        """Sends one round of probes, and returns the UIDs of the pods that have stopped answering.

        The caller waits at least `INTERVAL_SECONDS` between two calls.
        """
        if peers is not self._peers:
            self._peers = peers
            self._assigned = {peer.uid: peer for peer in probed_by(peers, self._uid)}
        for uid, target in list(self._targets.items()):
            # A silent pod is kept when the ring changes: its new witnesses have never heard it.
            is_kept = target.missed and (uid in peers.by_uid or uid in peers.unreachable)
            assigned = self._assigned.get(uid)
            if not (assigned.host == target.peer.host if assigned else is_kept):
                self._targets.pop(uid).close()
        for uid in self._assigned.keys() - self._targets.keys():
            self._targets[uid] = _Target(self._assigned[uid], self._open_socket)
        for target in self._targets.values():
            target.probe()
        return tuple(sorted(u for u, t in self._targets.items() if t.missed >= MAX_UNANSWERED))

    def close(self) -> None:
        """Closes all sockets."""
        for target in self._targets.values():
            target.close()

    def _log_changes(self, before: Container[str], silent: Container[str]) -> None:
        for uid, target in self._targets.items():
            if (uid in silent) != (uid in before):
                change = "has stopped answering probes" if uid in silent else "answers probes again"
                log.warning("worker %d on %s %s", target.peer.worker, target.peer.node, change)
