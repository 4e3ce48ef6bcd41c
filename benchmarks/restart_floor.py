"""Restarts two ranks by a bare fork, which is the least that a restart can cost.

Run as `restart_floor.py FOLDER`, it waits for a rank to die, kills the other and forks both again.
"""

import os
import signal
import socket
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401
from restart_trainer import train

from laststep_common.process_tree import die_with_parent


def fork_rank(rank, port):
    if pid := os.fork():
        return pid
    try:
        die_with_parent()
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        os.environ.update(rendezvous, RANK=str(rank))
        train(Path(sys.argv[1]))
    finally:
        os._exit(1)


if __name__ == "__main__":
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        ranks = {fork_rank(rank, port) for rank in range(2)}
        (survivor,) = ranks - {os.wait()[0]}
        os.kill(survivor, signal.SIGKILL)
        os.wait()
