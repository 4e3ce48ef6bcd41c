"""Connects a rank or a launcher to its sidecar, and reconnects whenever the sidecar restarts."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from laststep_common.protocol import codec
from laststep_common.protocol.messages import Hello, Welcome

Orders = TypeVar("Orders")

REDIAL_SECONDS = 0.1
PROGRESS_MILLISECONDS = 200
# Each update takes a core from training, here and in the sidecar. So they are sent less often once
# there have been no orders and no urgent status for `CALM_AFTER_SECONDS`.
CALM_PROGRESS_MILLISECONDS = 1000
CALM_AFTER_SECONDS = 2.0


class SidecarConnection(Generic[Orders]):
    """A connection that keeps sending a process's status to the sidecar, and receives orders.

    After a reconnection it sends the whole status again. All I/O happens on a thread of its own,
    which also runs the three callbacks: `status` returns the current status, `on_orders` takes new
    orders, and `on_refusal` takes the reason why the connection has ended for good.
    """

    def __init__(
        self,
        path: str,
        hello: Hello,
        orders_type: type[Orders],
        *,
        status: Callable[[], object],
        on_orders: Callable[[Orders], None],
        on_refusal: Callable[[str], None],
    ) -> None:
        self._path, self._hello, self._orders_type = path, hello, orders_type
        self._status, self._on_orders, self._on_refusal = status, on_orders, on_refusal
        self._nudged, self._nudge = socket.socketpair()
        self._nudge.setblocking(False)
        self._socket: socket.socket | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="laststep-link", daemon=True)
        self.connected = False
        """Whether the sidecar has accepted the current connection."""

    def start(self) -> None:
        """Starts the connection's thread, which dials until the sidecar answers."""
        os.register_at_fork(after_in_child=self._drop_inherited_sockets)
        self._thread.start()

    def send_status(self) -> None:
        """Wakes the connection's thread, so that it sends the status to the sidecar now."""
        with contextlib.suppress(OSError):  # full: a wake-up is already on its way
            self._nudge.send(b".")

    def close(self) -> None:
        """Sends the status a last time, if the sidecar is connected, and ends the thread."""
        self._closing = True
        self.send_status()
        self._thread.join(timeout=1)

    def _drop_inherited_sockets(self) -> None:
        for inherited in (self._socket, self._nudge, self._nudged):
            if inherited is not None:
                inherited.close()

    def _run(self) -> None:
        try:
            self._keep_dialling()
        except Exception as error:  # otherwise whoever waits for orders would wait for ever
            self._on_refusal(f"the connection to the sidecar has failed: {error!r}")
            raise

    def _keep_dialling(self) -> None:
        while not self._closing:
            with socket.socket(socket.AF_UNIX) as self._socket, contextlib.suppress(OSError):
                self._socket.connect(self._path)
                self._exchange_messages(self._socket)
            self.connected = False
            if not self._closing:
                time.sleep(REDIAL_SECONDS)

    def _exchange_messages(self, peer: socket.socket) -> None:
        """Sends `Hello`, then receives orders and sends each new status until either side ends."""
        peer.sendall(codec.encode(self._hello))
        poller = select.poll()  # select() fails in a process with over 1,024 open files
        poller.register(peer, select.POLLIN)
        poller.register(self._nudged, select.POLLIN)
        unread = b""
        sent: object = None
        last_activity = time.monotonic()
        while True:
            calm = time.monotonic() - last_activity > CALM_AFTER_SECONDS
            timeout = CALM_PROGRESS_MILLISECONDS if calm else PROGRESS_MILLISECONDS
            if readable := {descriptor for descriptor, _ in poller.poll(timeout)}:
                last_activity = time.monotonic()
            if self._nudged.fileno() in readable:
                self._nudged.recv(4096)
            closing = self._closing
            if peer.fileno() in readable:
                if not (data := peer.recv(1 << 16)):
                    return
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    self._receive(line)
            if self.connected and (status := self._status()) != sent:
                peer.sendall(codec.encode(status))
                sent = status
            if closing:
                return

    def _receive(self, line: bytes) -> None:
        """Handles one line from the sidecar: a `Welcome` first, and orders from then on."""
        if self.connected:
            self._on_orders(codec.decode(self._orders_type, line))
        elif refusal := codec.decode(Welcome, line).refusal:
            self._closing = True
            self._on_refusal(refusal)
        else:
            self.connected = True
            self._hello = dataclasses.replace(self._hello, returning=True)
