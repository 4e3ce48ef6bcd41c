"""Models the launcher's `supervisor` and `rank_processes`, without real processes."""

import signal

from laststep.launcher.rank_processes import STACK_DUMP_SECONDS
from laststep.launcher.supervisor import BEAT_SECONDS, SIDECAR_TIMEOUT_SECONDS
from laststep_common.protocol import messages
from laststep_common.protocol.messages import (
    SIGTERM_NOTE,
    TERMINATED,
    Exit,
    Hello,
    LauncherOrders,
    LauncherStatus,
    MemoryBudget,
)
from tests.simulation.kernel import Process
from tests.simulation.sidecar import SidecarConnection
from tests.simulation.trainer import Trainer

MEMORY_LIMIT = 1 << 30


class Launcher(Process):
    """One pod's launcher, which starts, signals and kills ranks as the sidecar orders."""

    def __init__(self, world, pod):
        super().__init__(pod.node, f"{pod.uid}/launcher")
        self._world, self.pod = world, pod
        self.trainers = []
        self._orders, self._token, self._past_tokens = LauncherOrders(), "", set()
        self._exits, self._port, self._orders_version = (), 20_000, 0
        self._terminating = self._signalled = self._ending = self.is_over_budget = False
        self._sidecar_seen = 0.0
        self._link = SidecarConnection(
            self, pod, Hello(messages.VERSION), self._status, self._on_orders, None
        )
        self._beat = None
        if world.scenario.probes:
            self._send_beat()

    def _send_beat(self):
        self._beat = int(self.kernel.now / BEAT_SECONDS) if self._orders.stalled_pids else 0
        self._link.send_status()
        self.after(BEAT_SECONDS, self._send_beat)

    def die(self, noticed=True):
        """Ends the launcher and its ranks. If `noticed`, their peers' collectives fail."""
        self.alive = False
        self._link.close()
        for trainer in self.trainers:
            trainer.die(noticed)
        self.trainers = []

    def on_sigterm(self):
        """Takes the kubelet's SIGTERM as a notice, which the launcher reports to its sidecar."""
        if not self._terminating:
            self._terminating, self._sidecar_seen = True, self.kernel.now
            self.pod.termination_log = SIGTERM_NOTE
            self._reconcile_periodically()

    def _reconcile_periodically(self):
        self._reconcile()
        self.after(2.0, self._reconcile_periodically)

    def _status(self):
        running, memory = bool(self.trainers), self.pod.memory
        return LauncherStatus(
            self._port,
            self._token,
            running,
            self._exits,
            self._terminating,
            self._signalled,
            self._orders_version if self._exits else 0,
            memory=MemoryBudget(MEMORY_LIMIT, memory.budget, self.is_over_budget),
            beat=self._beat,
        )

    def measure_memory(self):
        """Compares the memory tier with its budget, and tells the sidecar the result."""
        self.is_over_budget = self.pod.memory.held > self.pod.memory.budget
        self._link.send_status()

    def _on_orders(self, orders):
        self._orders = orders
        self._reconcile()

    def _reconcile(self):
        """Brings the ranks in line with the latest orders, and exits if the pod is finished."""
        if not self.alive:
            return
        orders = self._orders
        current = orders.token == self._token
        if not current:
            self._end(0.0)
        elif orders.launch is None:
            self._end(STACK_DUMP_SECONDS / 10 if orders.dump_stacks else orders.linger_seconds)
        elif orders.signal and self.trainers and not self._signalled:
            self._signalled = True
            self._send(signal.Signals[orders.signal], 0.0, ordered=False)
        if current:
            self._orders_version = max(self._orders_version, orders.version)
        if not current and not self.trainers:
            self._begin(orders)
        self._link.send_status()
        if self._link.peer:
            self._sidecar_seen = self.kernel.now
        alone = self.kernel.now - self._sidecar_seen > SIDECAR_TIMEOUT_SECONDS
        code = TERMINATED if self._terminating and alone else orders.exit_code
        if not self.trainers and code is not None:
            self._link.flush()
            self.pod.end_container(code)

    def _end(self, linger_seconds):
        """Kills the ranks, after giving them that long to exit by themselves."""
        if self.trainers and not (self._ending and linger_seconds):
            self._ending = True
            self._world.publish("ending_ranks", self, self._token)
            self._send(signal.SIGKILL, linger_seconds, ordered=True)

    def _send(self, number, seconds, ordered):
        for trainer in self.trainers:
            self.after(
                seconds + self.latency(0.02),
                lambda trainer=trainer: self.reap(trainer, -int(number), ordered),
            )

    def _begin(self, orders):
        """Switches to the attempt in `orders`, and starts its ranks unless it is already ending."""
        self._past_tokens.add(self._token)
        self._token, self._exits, self._port = orders.token, (), self._port + 1
        self._signalled = self._ending = False
        self._orders_version = orders.version
        over = orders.token in self._past_tokens
        if (launch := orders.launch) and not (orders.signal or over or self._terminating):
            first = launch.worker * launch.ranks_per_worker
            size = launch.workers * launch.ranks_per_worker
            self.trainers = [
                Trainer(self._world, self.pod, orders.token, number, size, self.reap)
                for number in range(first, first + launch.ranks_per_worker)
            ]

    def reap(self, trainer, code, ordered=False):
        """Records a rank's exit with `code`. `ordered` means that the launcher killed it."""
        if trainer.alive:
            self._world.publish("exiting", trainer, code)
            trainer.die()
            self.trainers = [each for each in self.trainers if each is not trainer]
            time, error = self.kernel.time(), trainer.logged_error
            self._exits += (Exit(trainer.number, code, time, ordered=ordered, error=error),)
            self.after(self.latency(0.02), self._reconcile)
