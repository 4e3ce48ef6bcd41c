"""Patches torchrun from the inside, so that its elastic agent serves exactly one attempt.

Left alone, the agent restarts ranks within an attempt, numbers nodes as it likes, signals whole
process groups, kills all ranks 30 s after the first has exited, and hides their exit codes.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from laststep.launcher.environment import LAUNCH_VARIABLE
from laststep_common import process_tree
from laststep_common.protocol.messages import INTERRUPTED_EXIT_CODE

NOTICE_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# Longer than the operator gives an interrupted script's `finally` blocks.
CLEANUP_SECONDS = 15.0
POLL_SECONDS = 0.1
AGENT_EXIT_SECONDS = 15.0


class _RanksEnded(BaseException):
    """An exception that ends torchrun's agent after its ranks have failed or been signalled.

    `code` is the ranks' exit code, with which torchrun then exits.
    """

    def __init__(self, code: int) -> None:
        self.code = code


def adapt(api: Any) -> None:
    """Patches torchrun so that laststep controls its rendezvous, restarts and signals.

    `api` is the module `torch.distributed.launcher.api`. Only its `launch_agent` is wrapped now,
    and the other patches are made when torchrun calls that.
    """
    launch_agent = api.launch_agent

    @functools.wraps(launch_agent)
    def launch(config: Any, *args: Any, **kwargs: Any) -> Any:
        # Removed, so that a torchrun which a rank starts for its own purposes is left alone.
        if text := os.environ.pop(LAUNCH_VARIABLE, None):
            _configure(config, json.loads(text))
            _watch_ranks()
            _keep_store_until_agents_leave(api.LocalElasticAgent)
        try:
            return launch_agent(config, *args, **kwargs)
        except _RanksEnded as ended:
            _exit_like_a_rank(ended.code)

    api.launch_agent = launch


def _configure(config: Any, launch: dict[str, Any]) -> None:
    """Overrides torchrun's `config` with the attempt's master address, node rank and size.

    `launch` holds those values. Exits with an error if the command's `--nnodes` or
    `--nproc-per-node` contradicts the job's spec.
    """
    workers, ranks, host = launch["workers"], launch["ranks_per_worker"], launch["master_address"]
    if config.nproc_per_node != ranks:
        sys.exit(
            f"laststep: the command's count of processes per node is {config.nproc_per_node}, but "
            f"spec.ranksPerWorker is {ranks}: make them equal"
        )
    if not config.min_nodes <= workers <= config.max_nodes:
        nodes = " to ".join(map(str, sorted({config.min_nodes, config.max_nodes})))
        sys.exit(
            f"laststep: the command's count of nodes is {nodes}, but spec.workers is {workers}: "
            f"make them equal, or leave --nnodes out"
        )
    config.min_nodes = config.max_nodes = workers
    config.max_restarts, config.monitor_interval = 0, POLL_SECONDS
    config.rdzv_backend, config.run_id = "static", f"attempt-{launch['attempt']}"
    config.rdzv_endpoint = f"{f'[{host}]' if ':' in host else host}:{launch['master_port']}"
    config.rdzv_configs["rank"] = launch["worker"]


def _watch_ranks() -> None:
    """Patches torchrun's wait for its ranks, so that a `_RankMonitor` sees their exits first."""
    context = sys.modules["torch.distributed.elastic.multiprocessing.api"].PContext
    wait, watch = context.wait, functools.cache(_RankMonitor)

    def wait_for_ranks(self: Any, *args: Any, **kwargs: Any) -> Any:
        ranks = watch(self)
        # Ranks that are functions do not exit until the agent has read their results.
        if isinstance(self.entrypoint, str) and not ranks.have_succeeded():
            return None
        return wait(self, *args, **kwargs)

    context.wait = wait_for_ranks


def _keep_store_until_agents_leave(agent: Any) -> None:
    """Makes node 0's elastic agent, which hosts the TCPStore, leave the exit barrier last."""
    # An agent that is still in the barrier when the TCPStore goes would print a traceback.
    exit_barrier = agent._exit_barrier

    def leave(self: Any) -> None:
        exit_barrier(self)
        group = self._worker_group
        exit_keys = [f"laststep/left/{rank}" for rank in range(1, group.group_world_size)]
        with contextlib.suppress(RuntimeError):  # the operator reports a lost peer
            if group.group_rank:
                self._store.set(exit_keys[group.group_rank - 1], "")  # awaits no answer
            elif exit_keys:
                self._store.wait(exit_keys, timedelta(seconds=AGENT_EXIT_SECONDS))

    agent._exit_barrier = leave


class _RankMonitor:
    """Forwards signals to torchrun's ranks, and handles their failures in place of torchrun."""

    def __init__(self, context: Any) -> None:
        self._running: dict[int, int] = dict(context.pids())
        self._failure: int | None = None
        self._kill_at = math.inf
        self._signalled = False
        handlers: dict[int, Callable[..., None]] = dict.fromkeys(
            NOTICE_SIGNALS, self._forward_signal
        )
        handlers[signal.SIGABRT] = self._on_sigabrt  # only the ranks print their stacks
        for number, handler in handlers.items():
            signal.signal(number, handler)
        process_tree.become_relay()

    def _forward_signal(self, number: int, _: object) -> None:
        self._signalled = True
        for pid in list(self._running.values()):
            process_tree.send(process_tree.find_ranks(pid), number)

    def _on_sigabrt(self, *_: object) -> None:
        self._signalled = True

    def have_succeeded(self) -> bool:
        """Polls torchrun's ranks, and returns `True` once all have exited with code 0.

        It returns `False` while ranks run. If one has failed, it kills the rest and raises
        `_RanksEnded`. After a forwarded signal, it lets all ranks exit by themselves and then
        raises the same.
        """
        for local_rank, pid in list(self._running.items()):
            if (code := _exit_code(pid)) is not None:
                del self._running[local_rank]
                # A signal is never the consequence of a peer's end.
                if code and (self._failure is None or code < 0 < self._failure):
                    self._record_failure(code)
        if self._running and (self._signalled or time.monotonic() < self._kill_at):
            return False
        if self._failure is None and not self._signalled:
            return True
        process_tree.send(self._running.values(), signal.SIGKILL)
        raise _RanksEnded(self._failure or 0)

    def _record_failure(self, code: int) -> None:
        """Records a rank's exit code, and sets the time at which the other ranks are killed."""
        self._failure = code
        self._kill_at = time.monotonic() + CLEANUP_SECONDS * (code == INTERRUPTED_EXIT_CODE)


def _exit_code(pid: int) -> int | None:
    """Returns a child's exit code, negative for a signal, or `None` while the child runs.

    The process is left for the agent to reap.
    """
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _exit_like_a_rank(code: int) -> NoReturn:
    """Ends torchrun as its rank ended: with the same exit code, or by the same signal."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)
