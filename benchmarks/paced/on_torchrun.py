"""Runs the paced job under torchrun's elastic agents, one for each node.

The rendezvous store outlives every node, and each attempt has a store of its own for its ranks.
"""

from torch.distributed import TCPStore

from benchmarks.paced.journal import step_seconds
from benchmarks.paced.processes import OnProcesses
from benchmarks.paced.shape import WORKERS
from tests.e2e.harness.jobs import write_whole

FIRST_INTERVAL_SECONDS = 2


class OnTorchrun(OnProcesses):
    """The paced job under torchrun, with periodic DCP saves."""

    def __init__(self, folder, shape, mebibytes, replacement_seconds):
        super().__init__(folder, shape, mebibytes, range(WORKERS), replacement_seconds)
        write_whole(folder / "every", max(round(FIRST_INTERVAL_SECONDS / shape.step_seconds), 1))
        self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def save_every(self, seconds):
        steps = max(round(seconds / step_seconds(self.journal.steps())), 1)
        write_whole(self.folder / "every", steps)

    def start(self, node):
        command = ["-m", "torch.distributed.run", f"--nnodes={WORKERS}"]
        command += [f"--nproc-per-node={self.shape.ranks_per_worker}"]
        command += ["--max-restarts=1000", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
        command += [f"--rdzv-endpoint=127.0.0.1:{self._store.port}"]
        command += ["--rdzv-conf=is_host=0,keep_alive_interval=2"]
        command += ["-m", "benchmarks.paced.train_with_dcp", *self.arguments]
        self.python(node, command, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
