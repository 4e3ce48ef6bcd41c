"""Runs the fork server: imports the modules, reports whether forking is safe, and forks ranks."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import socket
from collections.abc import Iterator, Sequence

from laststep.launcher import environment
from laststep.launcher.forkserver import (
    fast_exit,
    fork_safety,
    prefork,
    program,
    rank_variables,
    rendezvous,
)
from laststep.launcher.forkserver.seeds import GlobalSeeds
from laststep_common import invocation, process_tree
from laststep_common.invocation import NotForkable
from laststep_common.protocol import messages

PROCESS_NAME = b"laststep-warm"
"""The name that `ps` shows for the fork server and its idle processes."""


def main(descriptor: int, command: Sequence[str]) -> None:
    """Runs the fork server: imports `spec.preload`, and forks a rank whenever the launcher asks.

    `descriptor` is a socket to the launcher, and `command` is the `python` command that each rank
    runs. If forking is unsafe, the server sends the launcher the reason, and waits to be killed.
    """
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    seeds = GlobalSeeds()
    try:
        program.prepare(invocation.parse(command))
        with _gc_paused():
            _preload(os.environ[messages.PRELOAD_VARIABLE].split(","), seeds)
    except NotForkable as reason:
        channel.send(str(reason)[: messages.MAX_TEXT_LENGTH].encode(errors="replace"))
        channel.recv(1)  # until the launcher kills it, with whatever the imports started
        os._exit(1)
    rendezvous.avoid_connect_backoff()
    fast_exit.freeze()
    name = process_tree.rename(PROCESS_NAME)
    own_variables = prefork.serve(channel, int(os.environ.get(messages.RANKS_VARIABLE, 1)))

    channel.close()
    process_tree.rename(name)
    rank_variables.apply(own_variables)
    seeds.reseed()
    with fast_exit.skip_teardown_on_restart():
        program.run(environment.expand(command, own_variables))


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Turns garbage collection off in the block, since imports create hardly any garbage."""
    usual = gc.get_threshold()[0]
    gc.set_threshold(0)
    yield
    if gc.get_threshold()[0] == 0:  # or an import has chosen its own
        gc.set_threshold(usual)


def _preload(modules: Sequence[str], seeds: GlobalSeeds) -> None:
    """Imports the modules, and raises `NotForkable` at the first that makes forking unsafe."""
    known_descriptors = fork_safety.open_descriptors()
    with (
        seeds.watch_imports(),
        rank_variables.watch_imports() as readers,
        fork_safety.without_cuda_initialization(),
    ):
        for module in modules:
            try:
                _import(module)
            except BaseException as error:
                if not readers:
                    raise NotForkable(f"importing {module} failed: {error!r}") from error
            if readers:
                raise NotForkable(f"importing {module} reads {readers[0]}, which only a rank has")
            if problem := fork_safety.find_problem(known_descriptors):
                raise NotForkable(f"importing {module} {problem}")
    fast_exit.flush_output()  # or every rank would print it again


def _import(name: str) -> None:
    """Imports one module of `spec.preload`.

    For one of laststep's own modules, it also triggers the imports that would wait until first use.
    """
    module = importlib.import_module(name)
    if name.startswith("laststep."):  # an adapter may put its imports off until they are used
        for export in getattr(module, "__all__", ()):
            getattr(module, export)
