"""Starts the fork server from the launcher, and asks it for ranks. See `forkserver`."""

from __future__ import annotations

import contextlib
import json
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from laststep.launcher import environment
from laststep.launcher.environment import ProcessSpec
from laststep.launcher.output import OutputRelay
from laststep_common import invocation, process_tree
from laststep_common.invocation import NotForkable
from laststep_common.protocol import messages
from laststep_common.protocol.messages import printable

FORK_SECONDS = 30.0
"""How long the launcher waits for the fork server to answer a request for a rank."""
READY = b"ready"
"""The fork server's message that forking is safe. Any other first message says why it is not."""
MAX_PACKET_BYTES = 1 << 16


class ForkServer:
    """The launcher's handle on the process that imports `spec.preload` and forks ranks.

    Without `spec.preload`, or once forking has been disabled, there is no such process, and each
    rank has a cold start as a new process.
    """

    def __init__(self) -> None:
        self.warming = False
        """Whether the fork server is still importing, so that ranks have to wait for it."""
        self.cold_reason: str | None = None
        """Why ranks are not forked although `spec.preload` is set, or `None`."""
        self._process: subprocess.Popen[bytes] | None = None
        self._preload_result: bytes | None = None
        self._environment: Mapping[str, str] = {}

    @property
    def pid(self) -> int | None:
        """Returns the fork server's pid, which is also the session id of its idle processes."""
        return self._process.pid if self._process else None

    def start(
        self,
        command: Sequence[str],
        inherited: Mapping[str, str],
        library: Path,
        on_preload_result: Callable[[], None],
    ) -> None:
        """Starts the fork server if `spec.preload` is set, without waiting for its imports.

        Another thread calls `on_preload_result` when they have ended. Call `poll` after that.
        """
        if not inherited.get(messages.PRELOAD_VARIABLE):
            return
        self._environment = environment.fork_server_environment(inherited, str(library))
        try:
            self._spawn(command, library / "laststep" / "launcher" / "forkserver" / "__main__.py")
        except NotForkable as reason:
            self._use_cold_starts(str(reason))
        except OSError as error:
            self._use_cold_starts(f"cannot start {command[0]}: {error}")
        else:
            self.warming = True
            threading.Thread(
                target=self._await_preload_result, args=(on_preload_result,), daemon=True
            ).start()

    def _spawn(self, command: Sequence[str], program: Path) -> None:
        interpreter = invocation.parse(command).interpreter
        self._channel, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with server_end, OutputRelay().pipes() as pipes:
            self._process = process_tree.spawn(
                [*interpreter, str(program), str(server_end.fileno()), *command],
                self._environment,
                pipes,
                server_end.fileno(),
            )

    def _await_preload_result(self, on_preload_result: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            self._preload_result = self._channel.recv(MAX_PACKET_BYTES)
        on_preload_result()

    def poll(self) -> None:
        """Marks the fork server as ready, or disables it, once it has reported on its imports."""
        if self.warming and self._preload_result == READY:
            self.warming = False
        elif self.warming and self._preload_result:
            self.disable(self._preload_result.decode(errors="replace"))

    def on_exit(self, code: int) -> None:
        """Records the fork server's exit `code`, after which ranks start as new processes."""
        assert self._process
        self._process.returncode, self._process = code, None
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        self._channel.shutdown(socket.SHUT_RDWR)  # its idle processes then exit
        self._use_cold_starts(f"the process that imports spec.preload {how}")

    def disable(self, reason: str) -> None:
        """Kills the fork server and its idle processes, so later ranks start as new processes."""
        if process := self._process:
            process_tree.send(process_tree.descendants_in_session(process.pid), signal.SIGKILL)
            self._channel.shutdown(socket.SHUT_RDWR)
            process.returncode, self._process = -signal.SIGKILL, None  # RankProcesses reaps it
            self._use_cold_starts(reason)

    def _use_cold_starts(self, reason: str) -> None:
        self.warming, self.cold_reason = False, printable(reason)[: messages.MAX_TEXT_LENGTH]

    def fork(self, spec: ProcessSpec, pipes: Sequence[int]) -> int | None:
        """Turns one of the fork server's idle processes into a rank, and returns its pid.

        `spec` describes the rank, and `pipes` become its standard output and error. The process is
        a child of the launcher. The result is `None` if the rank must be started as a new process
        instead.
        """
        if self._process is None:
            return None
        common, own = environment.split(spec.environment)
        if changed := sorted({name for name, _ in common.items() ^ self._environment.items()}):
            self.disable(f"spec.preload was imported with another {', '.join(changed)}")
            return None
        try:
            self._channel.settimeout(FORK_SECONDS)
            socket.send_fds(self._channel, [json.dumps(own).encode()], pipes)
            return int(self._channel.recv(MAX_PACKET_BYTES))
        except (OSError, ValueError):
            self.disable("the process that imported spec.preload could not fork")
            return None
