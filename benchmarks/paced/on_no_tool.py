"""Runs the paced job undisturbed and without any tool, as the measure for the others."""

import socket

from benchmarks.paced.processes import OnProcesses
from benchmarks.paced.shape import WORKERS


class OnNoTool(OnProcesses):
    """The paced job as one plain process for each rank."""

    def __init__(self, folder, shape, mebibytes):
        self._size = WORKERS * shape.ranks_per_worker
        super().__init__(folder, shape, mebibytes, range(self._size))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]

    def start(self, node):
        script = "train_jax_with_no_tool" if self.shape.layout == "jax" else "train_with_no_tool"
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._port)}
        variables |= {"RANK": str(node), "WORLD_SIZE": str(self._size)}
        self.python(node, ["-m", f"benchmarks.paced.{script}", *self.arguments], variables)
