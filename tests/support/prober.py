"""Runs a real failure detector as a process on each node of a `Network`."""

import asyncio
import json
import subprocess
import sys
import threading
import time

from laststep_sidecar.probes.detector import FailureDetector
from laststep_store.schema.records import Peer, Peers
from tests.support.network import Network


class Prober:
    """The detector of one node, whose pod's UID is the node's number."""

    def __init__(self, network, number, nodes):
        command = network.command(number, sys.executable, "-m", __name__, str(number), str(nodes))
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.rounds = 0
        self.silent = set()
        self.alarms = []
        """The monotonic time and the node of each alarm so far."""
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self._reader.join()
        self.process.communicate()

    def until(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, 120), f"the silent nodes are {self.silent}"

    def await_rounds(self, count):
        last = self.rounds + count
        self.until(lambda: self.rounds >= last)

    def _read(self):
        for line in self.process.stdout:
            now, silent = json.loads(line)
            with self._changed:
                self.alarms += [(now, node) for node in silent if node not in self.silent]
                self.rounds, self.silent = self.rounds + 1, set(silent)
                self._changed.notify_all()


def _main(uid, nodes):
    pods = (Peer(str(n), n, f"node-{n}", Network.address(n), 1, "") for n in range(int(nodes)))
    peers = Peers(tuple(pods))

    def show(silent):
        print(json.dumps([time.monotonic(), [int(each) for each in silent]]), flush=True)

    asyncio.run(FailureDetector(uid).run(lambda: peers, show))


if __name__ == "__main__":
    _main(*sys.argv[1:])
