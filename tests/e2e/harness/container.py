"""Tracks a container across restarts, and builds its status as a kubelet does."""

import signal
import time

from tests.e2e.harness.api import timestamp
from tests.support import children

BACK_OFF_SECONDS = 1
LEAST_GRACE_SECONDS = 2  # The kubelet leaves this much between SIGTERM and SIGKILL in any case.


class Container:
    """One container of a pod on a process node. `runs` holds a Sandbox for each start."""

    def __init__(self, spec, restart_policy, directory):
        self.spec = spec
        self.name = spec["name"]
        self.restart_policy = restart_policy
        self.message_file = directory / f"{self.name}.termination-log"
        self.runs = []
        self.kept_down = False
        """A test sets this to put off the next start, as a long crash loop does."""
        self.state = {"waiting": {"reason": "ContainerCreating"}}
        self._last_state = {}
        self._not_before = 0
        self._terminated_at = None

    @property
    def running(self):
        return "running" in self.state

    @property
    def exit_code(self):
        return self.state.get("terminated", {}).get("exitCode")

    @property
    def finished(self):
        """Returns whether the container has exited and its policy does not restart it."""
        if self.exit_code is None or self.restart_policy == "Always":
            return False
        return self.restart_policy == "Never" or self.exit_code == 0

    @property
    def due(self):
        """Returns whether the container should be started now."""
        waits = self.kept_down or time.monotonic() < self._not_before
        return not (self.running or self.finished or waits)

    def wait(self, reason, message):
        """Puts the container into the waiting state, and delays its next start."""
        self._enter({"waiting": {"reason": reason, "message": message}})
        self._not_before = time.monotonic() + BACK_OFF_SECONDS

    def started(self, sandbox):
        self.runs.append(sandbox)
        self._enter({"running": {"startedAt": timestamp()}})
        self.observe()

    def observe(self):
        """Updates the container's state if its process has exited."""
        if not self.running or (code := self.runs[-1].exit_code) is None:
            return
        log = self.runs[-1].log
        if self.runs[-1].failed_to_start:
            self._end(128, "StartError", children.tail(log))
        else:
            message = self.message_file.read_bytes()[-4096:]
            falls_back = self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError"
            if code and falls_back and not message:
                message = b"".join(log.read_bytes().splitlines(keepends=True)[-80:])[-2048:]
            self._end(code, "Error" if code else "Completed", message.decode(errors="replace"))
        if len(self.runs) > 1 and not self.finished:
            self.wait("CrashLoopBackOff", f"back-off restarting failed container={self.name}")

    def stop(self, deadline):
        """Sends SIGTERM, or SIGKILL after the deadline. Callers repeat this until it exits."""
        if not self.running:
            return
        if self._terminated_at is None:
            self._terminated_at = time.monotonic()
            self.runs[-1].send(signal.SIGTERM)
        elif time.monotonic() >= max(deadline, self._terminated_at + LEAST_GRACE_SECONDS):
            self.runs[-1].send(signal.SIGKILL)

    def lose_power(self):
        if self.running:
            self.runs[-1].kill()
            self._end(255, "Unknown")  # What containerd says after a reboot.

    def abandon(self):
        """Marks a waiting container as terminated, because its pod has ended."""
        if "waiting" in self.state and self._last_state:
            self.state, self._last_state = self._last_state, {}
        elif "waiting" in self.state:
            message = "The container could not be located when the pod was terminated"
            self._end(137, "ContainerStatusUnknown", message)

    def status(self, ready):
        return {
            "name": self.name,
            "image": self.spec["image"],
            "imageID": "",
            "ready": ready,
            "started": self.running,
            "restartCount": max(len(self.runs) - 1, 0),
            "state": self.state,
            "lastState": self._last_state,
        }

    def _enter(self, state):
        if "terminated" in self.state:
            self._last_state = self.state
        self.state = state

    def _end(self, code, reason, message=""):
        ended = {"exitCode": code, "reason": reason, "message": message, "finishedAt": timestamp()}
        self.state = {"terminated": self.state.get("running", {}) | ended}
