"""The processes of one attempt on one worker."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from laststep.launcher import pod_sigterm
from laststep.launcher.environment import Start
from laststep.launcher.forkserver_client import ForkServer
from laststep.launcher.output import Output
from laststep_common import process_tree
from laststep_common.protocol.messages import TERMINATED, Exit, printable

CANNOT_START = 127
MAX_LOGS = 32
# For every worker to stop its ranks, before the first death unblocks those that wait for it.
STANDSTILL_SECONDS = 2.0
STACK_DUMP_SECONDS = 3.0
TRACEBACK_TO_EXIT_SECONDS = 30.0
_ENDED_BY_SIGTERM = (-signal.SIGTERM, TERMINATED)
OOM_COUNTERS = (
    Path("/sys/fs/cgroup/memory.events"),
    Path("/sys/fs/cgroup/memory/memory.oom_control"),
)


@dataclass
class _Member:
    rank: int
    process: subprocess.Popen[bytes] | None
    """`None` for one that the template forked."""
    output: Output
    session: int
    code: int = 0
    """How the command has ended, while what it had started still runs."""
    orphaned_at: float | None = None


class RankProcesses:
    def __init__(self, template: ForkServer, oom_counters: Sequence[Path] = OOM_COUNTERS) -> None:
        self.exits: list[Exit] = []
        self._template = template
        self._waiting: Sequence[Start] = ()
        self._members: dict[int, _Member] = {}
        self._outputs: list[Output] = []
        self._oom_counters = oom_counters
        self._oom_kills = process_tree.out_of_memory_kills(oom_counters)
        self._abort_at: float | None = None
        self._kill_at: float | None = None
        self._ordered = self.signalled = self._has_children = False

    @property
    def running(self) -> bool:
        """Until the last descendant is reaped, since that one may still hold a GPU."""
        return self._has_children or bool(self._waiting)

    def start(self, starts: Sequence[Start], directory: str | None) -> None:
        """At once, or as soon as the template is warm."""
        try:
            if directory is not None:
                # Here rather than in the sidecar, so that it belongs to the trainer's user.
                Path(directory).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            for start in starts:
                self._refuse(start, error)
        else:
            self._waiting = starts
            self._start_waiting()

    def _start_waiting(self) -> None:
        if self._template.warming:
            return
        starts, self._waiting = self._waiting, ()
        for start in starts:
            try:
                self._spawn(start)
            except OSError as error:
                self._refuse(start, error)

    def _refuse(self, start: Start, error: OSError) -> None:
        message = printable(f"laststep: cannot start {start.command[0]}: {error}")
        print(message, file=sys.stderr, flush=True)
        self.exits.append(Exit(start.rank, CANNOT_START, time.time(), message))

    def _spawn(self, start: Start) -> None:
        output = Output()
        self._outputs.append(output)
        with output.pipes() as pipes:
            process = None
            if (pid := self._template.fork(start, pipes)) is None:
                process = process_tree.spawn(start.command, start.environment, pipes)
                pid = process.pid
        self._members[pid] = _Member(start.rank, process, output, session=pid)
        self._has_children = True

    def signal_once(self, name: str) -> None:
        if (self._members or self._waiting) and not self.signalled:
            self.signalled, self._waiting = True, ()
            for pid, member in self._members.items():
                ranks = process_tree.behind_shells(pid) if member.process else [pid]
                process_tree.send(ranks, signal.Signals[name])

    def end(self, linger_seconds: float = 0.0, dump_stacks: bool = False) -> None:
        if dump_stacks and self._waiting:
            self._template.give_up("importing spec.preload took longer than the startup timeout")
        self._waiting = ()
        if dump_stacks and not self._ordered:
            self._ordered = True
            if self._members:
                process_tree.send(everyone := self._descendants(), signal.SIGSTOP)
                # These write to their rank's pipe, and would garble its stack if they went with it.
                process_tree.abort(process_tree.helpers_among(everyone))
                self._abort_at = time.monotonic() + STANDSTILL_SECONDS
        grace = STANDSTILL_SECONDS + STACK_DUMP_SECONDS if dump_stacks else linger_seconds
        at = time.monotonic() + grace
        self._kill_at = min(at, self._kill_at or at)

    def tend(self, terminating: bool = False) -> None:
        """Reap what has ended, start what can, and kill what is due or has outlived all ranks."""
        self._reap(terminating)
        if not terminating:
            self._disown_orphans()
        self._start_waiting()
        if self._abort_at is not None and time.monotonic() >= self._abort_at:
            self._abort_at = None
            for output in self._outputs:
                output.expect_stack()
            process_tree.abort(self._descendants())
        due = self._kill_at is not None and time.monotonic() >= self._kill_at
        if self._has_children and (due or not self._members):
            self._ordered = True
            left = self._descendants()
            process_tree.send(left, signal.SIGKILL)
            self._has_children = bool(left)

    def _descendants(self) -> list[int]:
        return process_tree.descendants(but_session=self._template.pid)

    def flush(self) -> None:
        for output in self._outputs:
            output.flush()

    def _reap(self, terminating: bool) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self._has_children = False
                return
            if pid == 0:
                return
            code = os.waitstatus_to_exitcode(status)
            if pid == self._template.pid:
                self._template.note_exit(code)
            elif member := self._members.pop(pid, None):
                if member.process and pid == member.session:
                    member.process.returncode = code
                if code not in (0, *_ENDED_BY_SIGTERM) or pid == member.session:
                    member.code = code
                if not self._adopt_orphans(member, terminating):
                    self.exits.append(self._exit_of(member, member.code))

    def _adopt_orphans(self, member: _Member, terminating: bool) -> bool:
        """Return whether the member lives on in the processes that its command had started.

        A SIGTERM to the whole pod ends a wrapping shell, while the rank behind it is still saving.
        """
        if member.orphaned_at is None:
            by_sigterm = member.code in _ENDED_BY_SIGTERM
            if not member.process or self.signalled or not (by_sigterm or terminating):
                return False
            if not (
                by_sigterm
                or process_tree.has_joined_rank(process_tree.children_in_session(member.session))
            ):
                return False
            member.orphaned_at = time.monotonic()
        orphans = process_tree.children_in_session(member.session)
        self._members.update(dict.fromkeys(orphans, member))
        return bool(orphans)

    def _disown_orphans(self) -> None:
        """Report the end of a command whose SIGTERM has turned out not to be the whole pod's."""
        due = time.monotonic() - pod_sigterm.SPREAD_SECONDS
        for pid, member in list(self._members.items()):
            if member.orphaned_at is not None and member.orphaned_at < due:
                del self._members[pid]
                if not any(other is member for other in self._members.values()):
                    self.exits.append(self._exit_of(member, member.code))

    def _exit_of(self, member: _Member, code: int) -> Exit:
        log = member.output.tail() if code and len(self.exits) < MAX_LOGS else ""
        now, raised = time.time(), member.output.traceback_time
        # A rank that raised can outlast the peers that it brought down, so date it by its error.
        recent = code > 0 and raised is not None and now - raised < TRACEBACK_TO_EXIT_SECONDS
        # A stack dump can end in SIGSEGV.
        ordered = self._ordered and -code in (signal.SIGKILL, signal.SIGABRT, signal.SIGSEGV)
        out_of_memory = (
            code != 0
            and not ordered
            and process_tree.out_of_memory_kills(self._oom_counters) > self._oom_kills
        )
        when = raised if recent and raised else now
        return Exit(member.rank, code, when, log, ordered, out_of_memory)
