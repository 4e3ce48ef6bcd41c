"""Patches torchrun from the inside, so that its elastic agent serves exactly one attempt.

Left alone, the agent restarts ranks within an attempt, numbers nodes as it likes, signals whole
process groups, kills all ranks 30 s after the first has exited, and hides their exit codes.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from datetime import timedelta
from typing import Any

from laststep.launcher.environment import LAUNCH_VARIABLE
from laststep.launcher.rank_monitor import POLL_SECONDS, RankMonitor, RanksEnded, exit_like_a_rank

AGENT_EXIT_SECONDS = 15.0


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
        except RanksEnded as ended:
            exit_like_a_rank(ended.code)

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
    """Patches torchrun's wait for its ranks, so that a `RankMonitor` sees their exits first."""
    context = sys.modules["torch.distributed.elastic.multiprocessing.api"].PContext
    wait, watch = context.wait, functools.cache(lambda ranks: RankMonitor(ranks.pids()))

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
