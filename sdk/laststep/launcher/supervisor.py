"""The launcher's loop: signals, exits and the sidecar's orders come in, and a status goes out."""

from __future__ import annotations

import contextlib
import os
import queue
import random
import signal
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from laststep.launcher import environment, pod_sigterm
from laststep.launcher.forkserver_client import ForkServer
from laststep.launcher.rank_processes import RankProcesses
from laststep_common import process_tree
from laststep_common.protocol import messages
from laststep_common.protocol.connection import SidecarConnection
from laststep_common.protocol.messages import Hello, LauncherOrders, LauncherStatus

SIDECAR_PATIENCE_SECONDS = 10.0
# Below the ephemeral range, where an outgoing connection could take the port meanwhile.
RENDEZVOUS_PORTS = range(20_000, 30_000)


def main(arguments: Sequence[str], library: Path) -> int:
    socket_path = os.environ.get(messages.SOCKET_VARIABLE)
    if len(arguments) < 2 or arguments[0] != "--" or not socket_path:
        print(f"usage: {messages.SOCKET_VARIABLE}=PATH launcher -- COMMAND...", file=sys.stderr)
        return 2
    process_tree.adopt_orphans()
    return Supervisor(socket_path, arguments[1:], library).run()


class Supervisor:
    def __init__(self, socket_path: str, command: Sequence[str], library: Path) -> None:
        self._command, self._library = command, library
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._orders = LauncherOrders()
        self._template = ForkServer()
        self._rank_processes = RankProcesses(self._template)
        self._token, self._heard = "", 0
        self._past_tokens: set[str] = set()
        self._used_ports: set[int] = set()
        self._port = self._fresh_port()
        self._terminating = False
        self._abandoned: str | None = None
        self._status = LauncherStatus(self._port)
        self._link = SidecarConnection(
            socket_path,
            Hello(messages.VERSION),
            LauncherOrders,
            status=lambda: self._status,
            on_orders=self._hear,
            on_refusal=self._abandon,
        )

    def run(self) -> int:
        process_tree.rename(pod_sigterm.LAUNCHER_NAME)
        # A notice for the whole job. It is not passed on: no rank may stop by itself.
        signal.signal(signal.SIGTERM, lambda *_: self._hear_sigterm())
        signal.signal(signal.SIGHUP, lambda *_: self._abandon("hung up"))
        signal.signal(signal.SIGCHLD, lambda *_: self._wakeups.put(None))
        self._template.start(
            self._command, os.environ, self._library, lambda: self._wakeups.put(None)
        )
        self._publish()
        self._link.start()
        sidecar_seen = time.monotonic()
        while True:
            orders = self._orders
            self._obey(orders)
            self._publish()
            if self._link.connected:
                sidecar_seen = time.monotonic()
            alone = time.monotonic() - sidecar_seen > SIDECAR_PATIENCE_SECONDS
            if (
                not self._rank_processes.running
                and (code := self._exit_code(orders, alone)) is not None
            ):
                self._rank_processes.flush()
                self._link.close()
                return code
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=0.2)

    def _exit_code(self, orders: LauncherOrders, alone: bool) -> int | None:
        if self._abandoned is not None:
            with contextlib.suppress(OSError):
                print(f"laststep: {self._abandoned}", file=sys.stderr)
            return 1
        if self._terminating and alone:
            return messages.TERMINATED
        return orders.exit_code

    def _obey(self, orders: LauncherOrders) -> None:
        current = orders.token == self._token
        if self._abandoned is not None or not current:
            self._rank_processes.end()
        elif orders.launch is None:
            self._rank_processes.end(orders.linger_seconds, orders.dump_stacks)
        elif orders.signal:
            self._rank_processes.signal_once(orders.signal)
        if current:
            self._heard = max(self._heard, orders.version)
        self._template.tend()
        self._rank_processes.tend(self._terminating)
        if not current and not self._rank_processes.running and self._abandoned is None:
            self._begin(orders)

    def _begin(self, orders: LauncherOrders) -> None:
        self._rank_processes.flush()
        self._past_tokens.add(self._token)
        self._token, self._heard = orders.token, orders.version
        self._rank_processes = RankProcesses(self._template)
        self._port = self._fresh_port()
        over = orders.token in self._past_tokens  # a restored store may bring one back
        if orders.launch and not (orders.signal or over or self._terminating):
            if orders.launch.per_worker:
                self._template.give_up("with launch: PerWorker, the command starts its own ranks")
            starts = environment.starts(
                orders.launch, orders.token, self._command, os.environ, str(self._library)
            )
            self._rank_processes.start(starts, orders.launch.directory)

    def _publish(self) -> None:
        rank_processes = self._rank_processes
        status = LauncherStatus(
            self._port,
            self._token,
            rank_processes.running,
            tuple(rank_processes.exits),
            self._terminating,
            rank_processes.signalled,
            self._heard if rank_processes.exits else 0,
            self._template.warming,
            # The SIGTERM may have ended the template, but this pod will start no more ranks.
            self._status.cold if self._terminating else self._template.cold,
        )
        if status != self._status:
            self._status = status
            self._link.nudge()

    def _fresh_port(self) -> int:
        if len(self._used_ports) > len(RENDEZVOUS_PORTS) // 2:
            self._used_ports = {self._port}
        while True:
            port = random.choice(RENDEZVOUS_PORTS)
            if port not in self._used_ports:
                with socket.socket() as probe, contextlib.suppress(OSError):
                    probe.bind(("", port))
                    self._used_ports.add(port)
                    return port

    def _hear(self, orders: LauncherOrders) -> None:
        self._orders = orders
        self._wakeups.put(None)

    def _hear_sigterm(self) -> None:
        self._terminating = True
        process_tree.rename(pod_sigterm.TERMINATING_NAME)
        self._wakeups.put(None)

    def _abandon(self, why: str) -> None:
        self._abandoned = why
        self._wakeups.put(None)
