"""Keeps a pool of idle, pre-forked processes that become ranks when the launcher asks.

They are reparented to the launcher, so it reaps a forked rank like any other child. All wait on one
socket, and whichever receives a request answers it. Until then they stay in the fork server's
session.
"""

from __future__ import annotations

import json
import os
import select
import socket
import time

from laststep.launcher.forkserver_client import MAX_PACKET_BYTES, READY
from laststep_common import process_tree

# Forking replacements at once would take the cores from the ranks that are just starting.
REFILL_SECONDS = 0.5


def serve(channel: socket.socket, count: int) -> dict[str, str]:
    """Keeps `count` idle processes forked, and sends `READY` once the first ones exist.

    In the fork server it never returns. In a process that has become a rank, it returns the
    environment variables that the attempt gives that rank.
    """
    launcher, announced = os.getppid(), False
    idle_pipes: list[int] = []  # each closes when its process becomes a rank, or dies
    while True:
        while len(idle_pipes) < count:
            read_end, write_end = os.pipe()
            idle_pipes.append(read_end)
            if _fork_orphan(launcher):
                own = _await_request(channel)
                for descriptor in (*idle_pipes, write_end):
                    os.close(descriptor)
                return own
            os.close(write_end)
        if not announced:
            announced = bool(channel.send(READY))
        _wait_for_closed(idle_pipes, None)
        time.sleep(REFILL_SECONDS)
        for read_end in _wait_for_closed(idle_pipes, 0):
            idle_pipes.remove(read_end)
            os.close(read_end)


def _wait_for_closed(pipes: list[int], timeout: int | None) -> list[int]:
    """Returns the pipes whose other end is closed, waiting up to `timeout` ms or else forever."""
    poller = select.poll()
    for pipe in pipes:
        poller.register(pipe, select.POLLIN)
    return [pipe for pipe, _ in poller.poll(timeout)]


def _fork_orphan(launcher: int) -> bool:
    """Forks a process whose parent is the launcher, and returns `True` in it and `False` here.

    It forks twice and lets the middle process exit, so that the launcher (a pid) inherits the
    child.
    """
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    process_tree.die_with_parent()
    if os.getppid() != launcher:
        os._exit(0)
    return True


def _await_request(channel: socket.socket) -> dict[str, str]:
    """Waits for the launcher to ask for a rank, and returns that rank's variables.

    The process starts its own session, replies with its pid, and takes the two pipes that came with
    the request as its standard output and error.
    """
    try:
        request, pipes, _, _ = socket.recv_fds(channel, MAX_PACKET_BYTES, 2)
        os.setsid()
        channel.send(b"%d" % os.getpid())
    except OSError:  # the launcher has disabled the fork server
        os._exit(0)
    for pipe, stream in zip(pipes, (1, 2), strict=True):
        os.dup2(pipe, stream)
        os.close(pipe)
    own: dict[str, str] = json.loads(request)
    return own
