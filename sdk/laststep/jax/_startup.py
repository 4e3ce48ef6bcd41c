"""Defines `initialize`, which joins the job's ranks into one JAX cluster."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any

import jax


def initialize(**options: Any) -> None:
    """Joins the job's ranks into one JAX cluster, in place of `jax.distributed.initialize`.

    Call this before any other use of JAX. The coordinator's address, the number of processes and
    this process's id come from the variables that the job or torchrun sets. A process that runs
    alone starts no cluster.

    With several ranks in a pod, local rank `n` gets GPU `n`, unless `JAX_LOCAL_DEVICE_IDS` is set.
    JAX's cluster detection and its preemption service are turned off. After an uncaught exception
    the process exits at once, without the exit handlers that were registered before this call,
    because JAX's own handler would wait five minutes for the other processes.

    Args:
        **options: Keyword arguments for `jax.distributed.initialize`. They take precedence over
            the values that laststep passes.

    Raises:
        RuntimeError: There are several processes, and JAX has already run a computation or has
            already been initialized.

    Example:
        ```python
        import laststep.jax

        laststep.jax.initialize(shutdown_timeout_seconds=600)
        print(jax.process_index(), jax.devices())
        ```
    """
    arguments = {**cluster_of(os.environ), **options}
    if arguments.get("num_processes", 1) == 1:
        return
    # It would take the notice's signal for itself, and pick a step of its own.
    jax.config.update("jax_enable_preemption_service", False)  # type: ignore[no-untyped-call]
    jax.distributed.initialize(**{"cluster_detection_method": "deactivate", **arguments})
    atexit.register(_exit_at_once_after_an_error)


def cluster_of(environment: Mapping[str, str]) -> dict[str, Any]:
    """Returns the arguments for `jax.distributed.initialize` that torchrun's variables imply."""
    if "WORLD_SIZE" not in environment:
        return {}
    host = environment["MASTER_ADDR"]
    host = f"[{host}]" if ":" in host else host
    cluster: dict[str, Any] = {
        "coordinator_address": f"{host}:{environment['MASTER_PORT']}",
        "num_processes": int(environment["WORLD_SIZE"]),
        "process_id": int(environment["RANK"]),
    }
    shares_a_pod = int(environment.get("LOCAL_WORLD_SIZE", 1)) > 1
    if shares_a_pod and not environment.get("JAX_LOCAL_DEVICE_IDS"):
        cluster["local_device_ids"] = [int(environment["LOCAL_RANK"])]  # or each takes every GPU
    return cluster


def _exit_at_once_after_an_error() -> None:
    """Ends the process at once if it is exiting with an uncaught exception."""
    # JAX's own exit handler waits five minutes for the other processes, which wait for this one.
    if getattr(sys, "last_value", None) is not None:
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)
