"""Runs a job's nodes as plain processes, which can be killed and replaced."""

import contextlib
import os
import sys
import threading

import psutil

from benchmarks.paced.journal import Journal
from tests.e2e.harness.sandbox import CHECKOUT
from tests.support import children
from tests.support.wait import until

START_SECONDS = 180
ENVIRON = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class OnProcesses:
    """A paced job with the methods of `OnLaststep`. A subclass says how to `start` a node.

    A killed process's connections close at once, which is kinder than the loss of a machine.
    """

    def __init__(self, folder, shape, mebibytes, nodes, replacement_seconds=None):
        self.folder, self.journal, self.shape = folder, Journal(folder), shape
        self.arguments = [folder, mebibytes]
        self._nodes, self._replacement_seconds = nodes, replacement_seconds
        self._processes, self._next_lost, self._replacements = {}, None, []
        folder.mkdir()

    def __enter__(self):
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            for node in self._nodes:
                self.start(node)
            until(self._has_begun, timeout=START_SECONDS)
            on_error.pop_all()
        return self

    def __exit__(self, *_):
        for replacement in self._replacements:
            replacement.cancel()
            replacement.join()
        for node in self._processes:
            self._kill(node)

    def _require_alive(self):
        for node, process in list(self._processes.items()):
            if node != self._next_lost and process.poll() is not None:
                raise RuntimeError(children.tail(self.folder / f"{node}.log"))

    def _has_begun(self):
        self._require_alive()
        return len(self.journal.steps()) > 2

    def start(self, node):
        raise NotImplementedError

    def python(self, node, arguments, variables):
        """Starts Python as the process of `node`."""
        environ = os.environ | ENVIRON | self.shape.variables | variables
        command, log = [sys.executable, *arguments], self.folder / f"{node}.log"
        self._processes[node] = children.spawn(command, log, env=environ, cwd=CHECKOUT)

    def choose(self, worker):
        self._next_lost = worker

    def warn(self, seconds):
        """Does nothing, since neither torchrun nor torchft reacts to notices."""

    def lose(self):
        """Kills the chosen node's processes, and schedules a replacement."""
        self._kill(self._next_lost)
        replacement = threading.Timer(self._replacement_seconds, self.start, [self._next_lost])
        self._replacements.append(replacement)
        replacement.start()

    def recycle(self):
        """Checks that the other nodes have survived. There is no machine to power on."""
        self._require_alive()

    def _kill(self, node):
        if (process := self._processes[node]).poll() is None:
            parent = psutil.Process(process.pid)
            for each in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
