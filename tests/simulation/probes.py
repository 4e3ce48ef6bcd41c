"""Models the TCP connections with which a sidecar's real detectors probe other pods."""

import errno

from laststep_sidecar.probes.detector import PORT


class ProbeSocket:
    """Stands in for one non-blocking socket of the sidecar `process`."""

    def __init__(self, world, process, _family):
        self._world, self._process = world, process
        self._pod = self._server = None
        self._is_answered = False

    def setblocking(self, _flag):
        pass

    def close(self):
        pass

    def connect_ex(self, address):
        """Sends the one SYN at the first call, and tells what became of it at the later ones."""
        if self._pod:
            return errno.ECONNREFUSED if self._is_answered else errno.EALREADY
        host, port = address
        self._pod = next(pod for pod in self._world.api.pods if pod.ip == host)
        self._is_answered = self._process.host.reaches(self._pod.node)
        if port != PORT and port == self._pod.sidecar.core.worker.listener.port:
            self._server = self._pod.sidecar
        return errno.EINPROGRESS

    def send(self, data):
        self._is_answered |= self._process.host.reaches(self._pod.node)
        if not self._is_answered:
            raise BlockingIOError
        if not (self._server and self._server.alive):
            raise ConnectionRefusedError
        return len(data)

    def recv(self, _size):
        """Returns the answer to the greeting, which a stopped sidecar does not give."""
        is_stopped = self._server.alive and self._server.paused_until > self._world.kernel.now
        if is_stopped or not self._process.host.reaches(self._pod.node):
            raise BlockingIOError
        return b"."
