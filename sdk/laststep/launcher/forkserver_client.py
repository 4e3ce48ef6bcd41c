"""The launcher's hold on the template: the process that imports `spec.preload`, and forks ranks."""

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
from laststep.launcher.environment import Start
from laststep.launcher.output import Output
from laststep_common import invocation, process_tree
from laststep_common.invocation import NotForkable
from laststep_common.protocol import messages
from laststep_common.protocol.messages import printable

FORK_SECONDS = 30.0
READY = b"ready"
MAX_PACKET_BYTES = 1 << 16


class ForkServer:
    """Without `spec.preload` it has no process, and forks nothing."""

    def __init__(self) -> None:
        self.warming = False
        self.cold: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._verdict: bytes | None = None
        self._environment: Mapping[str, str] = {}

    @property
    def pid(self) -> int | None:
        """Also the session of the processes that it has forked and that are not ranks yet."""
        return self._process.pid if self._process else None

    def start(
        self,
        command: Sequence[str],
        inherited: Mapping[str, str],
        library: Path,
        on_verdict: Callable[[], None],
    ) -> None:
        if not inherited.get(messages.PRELOAD_VARIABLE):
            return
        self._environment = environment.ahead_of_time(inherited, str(library))
        try:
            self._spawn(command, library / "laststep" / "launcher" / "forkserver" / "__main__.py")
        except NotForkable as why:
            self._go_cold(str(why))
        except OSError as error:
            self._go_cold(f"cannot start {command[0]}: {error}")
        else:
            self.warming = True
            threading.Thread(target=self._await_verdict, args=(on_verdict,), daemon=True).start()

    def _spawn(self, command: Sequence[str], program: Path) -> None:
        interpreter = invocation.parse(command).interpreter
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, Output().pipes() as pipes:
            self._process = process_tree.spawn(
                [*interpreter, str(program), str(theirs.fileno()), *command],
                self._environment,
                pipes,
                theirs.fileno(),
            )

    def _await_verdict(self, on_verdict: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            self._verdict = self._channel.recv(MAX_PACKET_BYTES)
        on_verdict()

    def tend(self) -> None:
        if self.warming and self._verdict == READY:
            self.warming = False
        elif self.warming and self._verdict:
            self.give_up(self._verdict.decode(errors="replace"))

    def note_exit(self, code: int) -> None:
        assert self._process
        self._process.returncode, self._process = code, None
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        self._channel.shutdown(socket.SHUT_RDWR)  # its standbys then exit
        self._go_cold(f"the process that imports spec.preload {how}")

    def give_up(self, why: str) -> None:
        """Ranks start cold from now on."""
        if process := self._process:
            process_tree.send(process_tree.descendants_in_session(process.pid), signal.SIGKILL)
            self._channel.shutdown(socket.SHUT_RDWR)
            process.returncode, self._process = -signal.SIGKILL, None  # the crew reaps it
            self._go_cold(why)

    def _go_cold(self, why: str) -> None:
        self.warming, self.cold = False, printable(why)[: messages.MAX_TEXT_LENGTH]

    def fork(self, start: Start, pipes: Sequence[int]) -> int | None:
        """The pid of a new child of this process, or `None` if the rank must start cold."""
        if self._process is None:
            return None
        common, own = environment.split(start.environment)
        if changed := sorted({name for name, _ in common.items() ^ self._environment.items()}):
            self.give_up(f"spec.preload was imported with another {', '.join(changed)}")
            return None
        try:
            self._channel.settimeout(FORK_SECONDS)
            socket.send_fds(self._channel, [json.dumps(own).encode()], pipes)
            return int(self._channel.recv(MAX_PACKET_BYTES))
        except (OSError, ValueError):
            self.give_up("the process that imported spec.preload could not fork")
            return None
