"""Runs the operator as a process, with only the rights of the chart's service account."""

import os
import signal
import sys
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support import children
from tests.support.ports import free_ports
from tests.support.wait import until

NAMESPACE = "laststep"


class OperatorReplica:
    """One operator process, which a test can start, stop, freeze and scrape."""

    def __init__(self, name, kubeconfig, store_environ, log):
        self.name = name
        [port] = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        inherited = {k: os.environ[k] for k in ("PATH", "LD_LIBRARY_PATH") if k in os.environ}
        self._environ = {
            **inherited,
            **store_environ,
            "HOME": str(log.parent),
            "PYTHONUNBUFFERED": "1",
            "KUBECONFIG": str(kubeconfig),
            "LASTSTEP_IMAGE": "laststep:test",
            "LASTSTEP_IMAGE_PULL_POLICY": "IfNotPresent",
            "LASTSTEP_OPERATOR_NAMESPACE": NAMESPACE,
            "LASTSTEP_OPERATOR_POD": name,
            "LASTSTEP_METRICS_ADDRESS": "127.0.0.1",
            "LASTSTEP_METRICS_PORT": str(port),
        }
        self._log = log
        self._log_start = 0
        self._process = None
        self._overrides = {}

    @property
    def running(self):
        return self._process is not None and self._process.poll() is None

    def start(self, **overrides):
        """Starts the replica with `overrides` as extra variables, and waits until it is healthy."""
        assert not self.running, f"{self.name} is already running"
        self._overrides = overrides
        self._process = children.spawn(
            [sys.executable, "-m", "laststep_operator"],
            self._log,
            cwd=self._log.parent,
            env=self._environ | overrides,
        )
        until(self._healthy, 120, f"{self.name} to be healthy (its log is {self._log})")

    def stop(self):
        """Sends SIGTERM, as the deletion of a pod does, and returns the exit code."""
        self.thaw()
        self._process.terminate()
        return self._process.wait(60)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def reset(self):
        """Ensures that the replica is running with its default settings."""
        self.thaw()
        if self._overrides:
            self.stop()
        if not self.running:
            self.start()

    def metrics(self):
        """Returns the text that /metrics serves."""
        return self._get("/metrics")

    def metric(self, name, **labels):
        """Returns the sum of the samples with this name and these labels, or 0 if none exist."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.metrics())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def logs(self):
        """Returns the replica's output since the current test began."""
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def mark_log(self):
        self._log_start = self._log.stat().st_size

    def _get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=30) as response:
            return response.read().decode()

    def _healthy(self):
        if not self.running:
            code = self._process.returncode
            raise RuntimeError(f"{self.name} exited with {code}:\n{children.tail(self._log)}")
        try:
            self._get("/healthz")
        except OSError as error:
            raise AssertionError(error) from error
        return True
