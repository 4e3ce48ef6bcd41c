"""The launcher as a process, with the test in the sidecar's place."""

import dataclasses
import json
import os
import signal
import socket
import tempfile

from laststep_common.protocol import codec, messages
from laststep_common.protocol.messages import Launch, LauncherOrders, LauncherStatus
from tests.sidecar.rig import PATIENCE, until
from tests.support import children

IMPORT_PATIENCE = 300
LAUNCH = Launch(
    attempt=2,
    worker=1,
    workers=3,
    ranks_per_worker=1,
    per_worker=False,
    master_address="127.0.0.1",
    master_port=23456,
)


class Launcher:
    def __init__(self, stack, log, interpreter, program, command, environment):
        self.log, self.orders, self.status = log, None, None
        address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/socket"
        self._server = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._server.bind(address)
        self._server.listen()
        self._server.settimeout(PATIENCE)
        self.process = children.spawn(
            [interpreter, "-I", program, "--", *command],
            log,
            env={"PATH": os.defpath, messages.SOCKET_VARIABLE: address, **environment},
        )
        stack.callback(self._end)
        self.accept()

    def accept(self):
        self.peer, _ = self._server.accept()
        self.peer.settimeout(IMPORT_PATIENCE)
        self._lines = self.peer.makefile("rb")
        assert json.loads(self._lines.readline())["version"] == messages.VERSION
        self.peer.sendall(codec.encode(messages.Welcome()))
        self.status = codec.decode(LauncherStatus, self._lines.readline())

    def hang_up(self):
        self._lines.close()
        self.peer.close()

    def _end(self):
        self.process.send_signal(signal.SIGHUP)
        self.process.wait(PATIENCE)
        self.hang_up()

    def order(self, token="first", **orders):
        self.peer.sendall(codec.encode(LauncherOrders(token, **orders)))

    def launch(self, token="first", **changes):
        self.order(token, launch=dataclasses.replace(LAUNCH, **changes))

    def until(self, condition):
        while not condition(self.status):
            self.status = codec.decode(LauncherStatus, self._lines.readline())
        return self.status

    def exits(self):
        return self.until(lambda status: status.exits and not status.running).exits

    def lines(self, count):
        until(lambda: self.log.read_text().count("\n") >= count)
        return self.log.read_text().splitlines()
