"""Runs the paced job under torchft, with one replica group for each node.

The lighthouse outlives every node. The job writes no checkpoints, and trains on with one group.
"""

from benchmarks.paced.journal import Journal, Step
from benchmarks.paced.processes import OnProcesses
from benchmarks.paced.shape import WORKERS
from tests.stacks.environments import STACKS, stack_variables

# The benchmark has a network namespace of its own, so the port is free.
ADDRESS = "127.0.0.1:29510"
# The defaults are 5 s, 60 s and 100 ms. Each is time in which the survivor stands still.
TIMING = ["--heartbeat_timeout_ms=500", "--join_timeout_ms=200", "--quorum_tick_ms=20"]
ENVIRON = {"TORCHFT_LIGHTHOUSE": f"http://{ADDRESS}", "TORCHFT_USE_OTEL": "false", "no_proxy": "*"}


class GroupsJournal(Journal):
    """The journal of a job that goes on without rank 0."""

    def steps(self, since=0.0, until=float("inf")):
        """Returns each step once, from the first group that finished it."""
        steps = (Step(e["time"], e["step"], e["attempt"]) for e in self.entries("step")[::-1])
        return sorted(s for s in {s.count: s for s in steps}.values() if since <= s.time <= until)


class OnTorchft(OnProcesses):
    """The paced job under torchft. A spare is a further group that contributes no gradients."""

    def __init__(self, folder, shape, mebibytes, replacement_seconds, spares):
        nodes = ["lighthouse", *range(WORKERS + spares)]
        super().__init__(folder, shape, mebibytes, nodes, replacement_seconds)
        self.journal, self._spares = GroupsJournal(folder), spares

    def start(self, node):
        if node == "lighthouse":
            program = STACKS / "torchft/bin/torchft_lighthouse"
            command = [program, f"--bind={ADDRESS}", "--min_replicas=1", *TIMING]
        else:
            command = ["-m", "benchmarks.paced.train_with_torchft", *self.arguments, self._spares]
        self.python(node, command, stack_variables("torchft") | ENVIRON | {"RANK": str(node)})
