"""Starts, signals, kills and reaps the processes of one attempt on one worker."""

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
from laststep.launcher.environment import LAUNCH_VARIABLE, ProcessSpec
from laststep.launcher.forkserver_client import ForkServer
from laststep.launcher.output import OutputRelay
from laststep_common import process_tree
from laststep_common.protocol.messages import INTERRUPTED_EXIT_CODE, TERMINATED, Exit, printable

CANNOT_START = 127
"""The exit code that is reported for a command that could not be started, as in a shell."""
MAX_LOGS = 32
"""How many of an attempt's exit reports include the last lines of the process's output."""
FLIGHT_RECORDER_SECONDS = 2.0
"""How long hung ranks have to dump their flight recorders, before they are held by SIGSTOP."""
FREEZE_SECONDS = 2.0
"""How long hung ranks are held by SIGSTOP before SIGABRT, so all workers can stop theirs first.

Otherwise the first death would unblock the ranks that wait for it, and their stacks would be lost.
"""
STACK_DUMP_SECONDS = 3.0
"""How long hung ranks have to print their stacks, between SIGABRT and SIGKILL."""
TRACEBACK_TO_EXIT_SECONDS = 30.0
"""How long before a failed rank's exit a traceback is still taken for its cause."""
_ENDED_BY_SIGTERM = (-signal.SIGTERM, TERMINATED)
_ORDERED_SIGNALS = (signal.SIGKILL, signal.SIGABRT, signal.SIGSEGV)
"""The signals that end a rank when the launcher kills it. A stack dump can end in SIGSEGV."""
OOM_COUNTERS = (
    Path("/sys/fs/cgroup/memory.events"),
    Path("/sys/fs/cgroup/memory/memory.oom_control"),
)


@dataclass
class _RankProcess:
    """A process that the launcher has started: one rank, or a command that starts several."""

    rank: int
    process: subprocess.Popen[bytes] | None
    """The handle of the subprocess, or `None` if the fork server forked it."""
    output: OutputRelay
    session: int
    """The id of the process's session, which is its own pid and is inherited by its children."""
    has_several_ranks: bool
    """Whether the command starts all of the worker's ranks, which then share its output."""
    code: int = 0
    """The command's exit code, which is kept while processes that it started still run."""
    orphaned_at: float | None = None
    """When the command exited and the launcher began to wait for its children instead, or
    `None`.
    """


class RankProcesses:
    """The process tree of one attempt on this worker.

    No method waits for a process to exit. The supervisor calls `poll` in its loop, and reads
    `running` and `exits`.
    """

    def __init__(
        self, fork_server: ForkServer, oom_counters: Sequence[Path] = OOM_COUNTERS
    ) -> None:
        self.exits: list[Exit] = []
        """The exits of this attempt's processes so far, in the order in which they were reaped."""
        self._fork_server = fork_server
        self._pending: Sequence[ProcessSpec] = ()
        """The processes that wait to be started until the fork server has finished its imports."""
        self._by_pid: dict[int, _RankProcess] = {}
        self._outputs: list[OutputRelay] = []
        self._oom_counters = oom_counters
        self._oom_kills = process_tree.out_of_memory_kills(oom_counters)
        self._freeze_at: float | None = None
        self._abort_at: float | None = None
        self._kill_at: float | None = None
        self._killed_on_order = self.signalled = self._has_children = False

    @property
    def running(self) -> bool:
        """Whether any process of the attempt is alive, or a rank is still waiting to be started.

        A rank's leftover children count too, since they may still hold a GPU.
        """
        return self._has_children or bool(self._pending)

    @property
    def ended_abnormally(self) -> bool:
        """Whether a rank has failed or been killed, rather than finished or left after a save."""
        return any(_is_abnormal(exit.code) for exit in self.exits)

    @property
    def has_succeeded(self) -> bool:
        """Whether all processes have exited with code 0, without having been signalled."""
        is_over = bool(self.exits) and not (self.running or self.signalled)
        return is_over and not any(exit.code for exit in self.exits)

    def start(self, process_specs: Sequence[ProcessSpec], directory: str | None) -> None:
        """Creates the checkpoint `directory`, and starts the attempt's processes.

        If the fork server is still importing, a later `poll` starts them.
        """
        try:
            if directory is not None:
                # Here rather than in the sidecar, so that it belongs to the trainer's user.
                Path(directory).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            for spec in process_specs:
                self._report_start_failure(spec, error)
        else:
            self._pending = process_specs
            self._start_pending()

    def _start_pending(self) -> None:
        if self._fork_server.warming:
            return
        process_specs, self._pending = self._pending, ()
        for spec in process_specs:
            try:
                self._spawn(spec)
            except OSError as error:
                self._report_start_failure(spec, error)

    def _report_start_failure(self, spec: ProcessSpec, error: OSError) -> None:
        """Logs that a process could not be started, and records that as its exit."""
        message = printable(f"laststep: cannot start {spec.command[0]}: {error}")
        print(message, file=sys.stderr, flush=True)
        self.exits.append(Exit(spec.rank, CANNOT_START, time.time(), message))

    def _spawn(self, spec: ProcessSpec) -> None:
        output = OutputRelay()
        self._outputs.append(output)
        with output.pipes() as pipes:
            process = None
            if (pid := self._fork_server.fork(spec, pipes)) is None:
                process = process_tree.spawn(spec.command, spec.environment, pipes)
                pid = process.pid
        self._by_pid[pid] = _RankProcess(
            spec.rank, process, output, pid, LAUNCH_VARIABLE in spec.environment
        )
        self._has_children = True

    def signal_once(self, name: str) -> None:
        """Sends the named signal to the ranks, once per attempt, and cancels any pending start.

        This is how a script that never calls `join` is asked to save. A rank that runs behind a
        shell gets the signal in place of the shell.
        """
        if (self._by_pid or self._pending) and not self.signalled:
            self.signalled, self._pending = True, ()
            for pid, rank_process in self._by_pid.items():
                ranks = process_tree.find_ranks(pid) if rank_process.process else [pid]
                process_tree.send(ranks, signal.Signals[name])

    def kill(
        self,
        linger_seconds: float = 0.0,
        dump_stacks: bool = False,
        dumps_flight_recorder: bool = False,
    ) -> None:
        """Schedules a SIGKILL for all processes after `linger_seconds`, which `poll` carries out.

        With `dump_stacks`, they are stopped with SIGSTOP now, get SIGABRT after `FREEZE_SECONDS` so
        that they print their stacks, and are killed `STACK_DUMP_SECONDS` after that. With
        `dumps_flight_recorder`, all that comes `FLIGHT_RECORDER_SECONDS` later. A later call can
        only bring the kill forward.
        """
        if dump_stacks and self._pending:
            self._fork_server.disable("importing spec.preload took longer than the startup timeout")
        self._pending = ()
        delay = FLIGHT_RECORDER_SECONDS if dumps_flight_recorder else 0.0
        if dump_stacks and not self._killed_on_order:
            self._killed_on_order, self._freeze_at = True, time.monotonic() + delay
        grace = delay + FREEZE_SECONDS + STACK_DUMP_SECONDS if dump_stacks else linger_seconds
        at = time.monotonic() + grace
        self._kill_at = min(at, self._kill_at or at)

    def poll(self, terminating: bool = False) -> None:
        """Reaps exited processes, starts pending ones, and sends the signals that are due.

        It also kills any descendant that has outlived all ranks. `terminating` says that the pod
        has received a SIGTERM.
        """
        self._reap(terminating)
        if not terminating:
            self._release_orphans()
        self._start_pending()
        if self._freeze_at is not None and time.monotonic() >= self._freeze_at:
            self._freeze_at = None
            self._freeze()
        if self._abort_at is not None and time.monotonic() >= self._abort_at:
            self._abort_at = None
            for output in self._outputs:
                output.expect_stack()
            process_tree.abort(self.descendants())
        due = self._kill_at is not None and time.monotonic() >= self._kill_at
        if self._has_children and (due or not self._by_pid):
            self._killed_on_order = True
            left = self.descendants()
            process_tree.send(left, signal.SIGKILL)
            self._has_children = bool(left)

    def _freeze(self) -> None:
        """Stops the ranks where they are, and schedules the SIGABRT that prints their stacks."""
        if self._by_pid:
            process_tree.send(descendants := self.descendants(), signal.SIGSTOP)
            # A rank's children share its pipe, and would garble its stack if aborted with it.
            process_tree.abort(process_tree.descendants_of_ranks(descendants))
            self._abort_at = time.monotonic() + FREEZE_SECONDS

    def descendants(self) -> list[int]:
        """Returns the pids of all processes below the launcher, except the fork server's own."""
        return process_tree.descendants(but_session=self._fork_server.pid)

    def flush(self) -> None:
        """Waits briefly until the ranks' remaining output is in the container's log."""
        for output in self._outputs:
            output.flush()

    def _reap(self, terminating: bool) -> None:
        """Reaps every child that has exited, and records the exits of the ranks among them."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self._has_children = False
                return
            if pid == 0:
                return
            code = os.waitstatus_to_exitcode(status)
            if pid == self._fork_server.pid:
                self._fork_server.on_exit(code)
            elif rank_process := self._by_pid.pop(pid, None):
                if rank_process.process and pid == rank_process.session:
                    rank_process.process.returncode = code
                if code not in (0, *_ENDED_BY_SIGTERM) or pid == rank_process.session:
                    rank_process.code = code
                if not self._adopt_orphans(rank_process, terminating):
                    self.exits.append(self._exit_of(rank_process, rank_process.code))

    def _adopt_orphans(self, rank_process: _RankProcess, terminating: bool) -> bool:
        """Tracks the children of a dead wrapper shell in its place, and returns whether it had any.

        A SIGTERM to the whole pod kills the shell while the rank that it started is still saving,
        so the shell's exit must not be reported as the rank's. After any other exit this returns
        `False`.
        """
        if rank_process.orphaned_at is None:
            by_sigterm = rank_process.code in _ENDED_BY_SIGTERM
            if not rank_process.process or self.signalled or not (by_sigterm or terminating):
                return False
            if not (
                by_sigterm
                or process_tree.has_joined_rank(
                    process_tree.children_in_session(rank_process.session)
                )
            ):
                return False
            rank_process.orphaned_at = time.monotonic()
        orphans = process_tree.children_in_session(rank_process.session)
        self._by_pid.update(dict.fromkeys(orphans, rank_process))
        return bool(orphans)

    def _release_orphans(self) -> None:
        """Reports a wrapper shell's death as its rank's exit, if the pod is not terminating.

        `_adopt_orphans` holds that report back, in case the SIGTERM that killed the shell went to
        the whole pod. This gives up if the launcher has had no SIGTERM within `SPREAD_SECONDS`.
        """
        due = time.monotonic() - pod_sigterm.SPREAD_SECONDS
        for pid, rank_process in list(self._by_pid.items()):
            if rank_process.orphaned_at is not None and rank_process.orphaned_at < due:
                del self._by_pid[pid]
                if not any(other is rank_process for other in self._by_pid.values()):
                    self.exits.append(self._exit_of(rank_process, rank_process.code))

    def _exit_of(self, rank_process: _RankProcess, code: int) -> Exit:
        """Builds the report of a rank's exit, with its time, last output and any OOM kill."""
        log = rank_process.output.tail() if code and len(self.exits) < MAX_LOGS else ""
        now, raised = time.time(), rank_process.output.traceback_time
        # A rank that raised can outlast the peers that it brought down, so date it by its error.
        recent = code > 0 and raised is not None and now - raised < TRACEBACK_TO_EXIT_SECONDS
        ordered = self._killed_on_order and -code in _ORDERED_SIGNALS
        out_of_memory = (
            code != 0
            and not ordered
            and process_tree.out_of_memory_kills(self._oom_counters) > self._oom_kills
        )
        when = raised if recent and raised else now
        error = rank_process.output.logged_error() if _is_abnormal(code) else None
        if error and error.kind == "peer" and rank_process.has_several_ranks:
            error = None  # the peer that it has lost may be another of the command's ranks
        return Exit(rank_process.rank, code, when, log, ordered, out_of_memory, error)


def _is_abnormal(code: int) -> bool:
    return code not in (0, INTERRUPTED_EXIT_CODE)
