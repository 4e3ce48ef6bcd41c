"""Runs the paced job under torchrun's elastic agents, one for each node.

The rendezvous store outlives every node, and each attempt has a store of its own for its ranks.
"""

import contextlib
import os
import sys
import threading

import psutil
from torch.distributed import TCPStore

from benchmarks.paced.journal import Journal, step_seconds
from tests.e2e.harness.jobs import write_whole
from tests.e2e.harness.sandbox import CHECKOUT
from tests.support import children
from tests.support.wait import until

ENVIRON = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
FIRST_INTERVAL_STEPS = 20


class OnTorchrun:
    """The paced job under torchrun, with the same methods as `OnLaststep`."""

    def __init__(self, folder, mebibytes, replacement_seconds):
        self.folder, self.journal = folder, Journal(folder)
        self._mebibytes, self._replacement_seconds = mebibytes, replacement_seconds
        self._agents, self._next_lost, self._replacement = {}, None, None

    def __enter__(self):
        self.folder.mkdir()
        write_whole(self.folder / "every", FIRST_INTERVAL_STEPS)
        self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for node in 0, 1:
            self._start(node)
        until(lambda: len(self.journal.steps()) > 2)
        return self

    def __exit__(self, *_):
        if self._replacement:
            self._replacement.cancel()
            self._replacement.join()
        for node in self._agents:
            self._kill(node)

    def save_every(self, seconds):
        steps = max(round(seconds / step_seconds(self.journal.steps())), 1)
        write_whole(self.folder / "every", steps)

    def choose(self, worker):
        self._next_lost = worker

    def warn(self, seconds):
        """Does nothing, since torchrun does not react to notices."""

    def lose(self):
        """Kills the chosen agent and its rank, and schedules a replacement."""
        self._kill(self._next_lost)
        self._replacement = threading.Timer(
            self._replacement_seconds, self._start, [self._next_lost]
        )
        self._replacement.start()

    def recycle(self):
        """Does nothing, since the agents are plain processes without nodes."""

    def _start(self, node):
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        command += ["--max-restarts=1000", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
        command += [f"--rdzv-endpoint=127.0.0.1:{self._store.port}"]
        command += ["--rdzv-conf=is_host=0,keep_alive_interval=2"]
        command += ["-m", "benchmarks.paced.train_with_dcp", self.folder, self._mebibytes]
        log = self.folder / f"agent-{node}.log"
        self._agents[node] = children.spawn(command, log, env=os.environ | ENVIRON, cwd=CHECKOUT)

    def _kill(self, node):
        agent = self._agents[node]
        if agent.poll() is None:
            parent = psutil.Process(agent.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            agent.wait()
